"""Payloads as Flower records: JSON and raw array bytes, never a pickle."""

from typing import Any

from flwr.app import ConfigRecord, RecordDict

from fedgtv.support import packing

Payload = dict[str, Any]
RECORD = "fedgtv"
BEFORE, AFTER = "$before", "$after"  # further operations that ride with a request, to save round trips
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
"""What reading a payload raises if it is not what it should be."""


def pack(payload: Payload) -> RecordDict:
    text, arrays = packing.split(payload)
    return RecordDict(
        {RECORD: ConfigRecord({"parts": [text.encode(), *(array.tobytes() for array in arrays)]})}
    )


def unpack(content: RecordDict, writable: bool = False) -> Payload:
    record: Any = content[RECORD]
    text, *buffers = record["parts"]
    return packing.join(text.decode(), list(map(bytearray, buffers)) if writable else buffers)


def size(content: RecordDict) -> int:
    record: Any = content[RECORD]
    return sum(map(len, record["parts"]))
