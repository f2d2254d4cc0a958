"""The logged ATen calls. The old `.vec` backward overloads are replayed through today's `.default` ones."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.operators.cases import Row, noise, read_rows


def rows(small: bool) -> list[Row]:
    return [_row(logged, small) for logged in read_rows("aten_calls.jsonl")]


def _row(logged: dict[str, Any], small: bool) -> Row:
    _, name, overload = logged["op"].split(".")
    tensor, *args = logged["args"]
    shape = tensor["shape"]
    if name.startswith("upsample") and name.endswith("backward"):
        _, input_shape, *corners, factors = args
        overload, args = "default", [shape[2:], input_shape, *corners, *(factors or ())]
    if small:
        shape, args = _shrunk(name, shape, args)
    operator = getattr(getattr(torch.ops.aten, name), overload)

    def call(x: Tensor) -> Any:
        # An alias, so that `unsqueeze_` does not add an axis to the input at every call.
        return operator(x.detach() if name.endswith("_") else x, *args, **logged["kwargs"])

    def inputs() -> tuple[Tensor]:
        return (noise(shape, getattr(torch, tensor["dtype"]), tensor.get("stride")),)

    options = ", ".join(str(arg) for arg in args if arg is not None)
    detail = f"{logged['model']} {tensor['dtype']}{shape}{' strided' * ('stride' in tensor)} {options}"
    return Row("aten", name, detail.strip(), call, inputs)


def _shrunk(name: str, shape: list[int], args: list[Any]) -> tuple[list[int], list[Any]]:
    """Fewer images, channels and pixels, at the same strides and about the same scale."""

    def cut(sizes: list[int]) -> list[int]:
        return [min(sizes[0], 2), min(sizes[1], 3), *(n if n <= 20 else 9 + n % 11 for n in sizes[2:])]

    def scaled(old: list[int], new: list[int]) -> list[int]:
        return [n * after // before for n, before, after in zip(cut(old)[2:], old[2:], new, strict=True)]

    if name == "unfold_backward":
        return cut(shape), [cut(args[0]), *args[1:]]
    if name.endswith("backward"):
        size = scaled(args[1], shape[2:])
        return [*cut(shape)[:2], *size], [size, cut(args[1]), *args[2:]]
    if name.startswith("upsample"):
        return cut(shape), [args[0] and scaled(shape, args[0]), *args[1:]]
    return [n if name == "var_mean" and axis == 1 else min(n, 5) for axis, n in enumerate(shape)], args
