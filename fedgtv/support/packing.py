"""Trees of plain values and arrays as JSON plus a list of arrays: the form of messages and checkpoints."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array

KINDS = "biuf"  # booleans, integers and floats


def split(tree: Any) -> tuple[str, list[Array]]:
    arrays: list[Array] = []

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, sparse.csr_array):
            return {"$csr": [value.data, value.indices, value.indptr], "shape": value.shape}
        if not isinstance(value, np.ndarray) or value.dtype.kind not in KINDS:
            raise TypeError(f"cannot pack a {type(value).__name__}")
        arrays.append(value)
        return {"$array": len(arrays) - 1, "dtype": value.dtype.str, "shape": value.shape}

    return json.dumps(tree, default=set_aside), arrays


def join(text: str, buffers: Sequence[Any]) -> Any:
    """The inverse of `split`, from each array's raw bytes. Arrays made from `bytes` are read-only."""

    def put_back(node: dict[str, Any]) -> Any:
        if "$array" in node:
            return np.frombuffer(buffers[node["$array"]], node["dtype"]).reshape(node["shape"])
        return sparse.csr_array(tuple(node["$csr"]), tuple(node["shape"])) if "$csr" in node else node

    return json.loads(text, object_hook=put_back)
