"""Payloads as Flower records: JSON and raw array bytes, never a pickle."""

from typing import Any

from flwr.app import ConfigRecord, RecordDict

from fedgtv import packing

Payload = dict[str, Any]
RECORD = "fedgtv"


def pack(payload: Payload) -> RecordDict:
    text, arrays = packing.split(payload)
    return RecordDict({RECORD: ConfigRecord({"tree": text, "arrays": [array.tobytes() for array in arrays]})})


def unpack(content: RecordDict) -> Payload:
    record: Any = content[RECORD]
    return packing.join(record["tree"], record["arrays"])


def size(content: RecordDict) -> int:
    record: Any = content[RECORD]
    return len(record["tree"]) + sum(map(len, record["arrays"]))
