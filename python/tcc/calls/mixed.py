"""Calls that write to a numpy input while others are torch's.

torch cannot view every array: not one that is reversed, byte-swapped or read-only, and a write to a copy would be
lost. numpy can view every tensor, so such a call is made on arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tcc.calls.tensors import common_kind, is_viewable, numpy_dtype
from tcc.relay_ir.errors import TccError


def writes_to_a_copy(tensors: Sequence[Any], adopted: Sequence[Any], updated: Sequence[int]) -> bool:
    """Whether `common_kind` has put a copy in the place of an input that the model writes to."""
    return any(tensors[index] is not adopted[index] and not is_viewable(tensors[index]) for index in updated)


def run_on_arrays(
    run: Callable[..., list[Any]], manifest: dict[str, Any], tensors: Sequence[Any], out: Sequence[Any] | None
) -> list[Any]:
    specs = manifest["inputs"]
    kind: Any = common_kind(tensors, [spec["name"] for spec in specs])[0]
    for spec, tensor in zip(specs, tensors, strict=True):
        if spec["is_updated"] and isinstance(tensor, np.generic):
            raise TccError(
                f"the model writes to input '{spec['name']}', which is a numpy scalar, and so read-only.\n"
                "Pass numpy.array of it."
            )

    def as_array(tensor: Any) -> np.ndarray:
        if isinstance(tensor, np.ndarray | np.generic):
            return np.asarray(tensor)
        if not (layout := kind.layout(tensor)).is_plain or layout.device != "cpu":
            raise TccError(
                "the model writes to a numpy array that torch cannot view, beside a tensor that numpy cannot view.\n"
                "Pass only tensors, or only arrays."
            )
        return kind.as_array(tensor).view(numpy_dtype(layout.dtype))

    written = [tensor for spec, tensor in zip(specs, tensors, strict=True) if spec["is_updated"]]
    try:
        results = run(list(map(as_array, tensors)), None if out is None else list(map(as_array, out)))
    finally:
        for tensor in (*written, *(out or ())):
            if not isinstance(tensor, np.ndarray):
                kind.note_write(tensor)
    return list(map(kind.from_array, results) if out is None else out)
