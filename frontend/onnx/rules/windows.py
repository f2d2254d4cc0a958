"""The attributes with which convolutions and pools say how a window slides."""

from collections.abc import Sequence
from dataclasses import replace

from tcc.frontend.assumptions import is_at_most
from tcc.frontend.onnx.registry import one_of
from tcc.relay_ir.ops.pooling import Window
from tcc.relay_ir.symbolic import Dim, at_most, ceil_div, maximum, minimum


def per_axis(values: Sequence[int] | None, rank: int) -> list[int]:
    """Strides or dilations."""
    if values is not None and (len(values) != rank or min(values) < 1):
        raise ValueError(f"{list(values)} must have a positive number for each of {rank} axes")
    return [1] * rank if values is None else list(values)


def ends(pads: Sequence[int] | None, rank: int) -> list[tuple[int, int]]:
    """The padding before and after each axis."""
    if pads is not None and (len(pads) != 2 * rank or min(pads) < 0):
        raise ValueError(f"the pads {list(pads)} must be {2 * rank} numbers, none of them negative")
    return [(0, 0)] * rank if pads is None else list(zip(pads[:rank], pads[rank:], strict=True))


def halves(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def slide(
    shape: Sequence[Dim],
    kernel_shape: Sequence[Dim],
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    ceil_mode: int = 0,
) -> list[Window]:
    rank, windows = len(shape), []
    same = one_of(auto_pad, {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True})
    explicit = ends(None if auto_pad == "VALID" else pads, rank)
    axes = zip(shape, kernel_shape, per_axis(strides, rank), per_axis(dilations, rank), explicit, strict=True)
    for length, size, stride, dilation, padding in axes:
        window, reach = Window(ceil_div(length, stride), size, stride, dilation=dilation), (size - 1) * dilation + 1
        if same:
            before, after = halves(maximum((window.count - 1) * stride + reach - length, 0), auto_pad)
            windows.append(replace(window, before=before, after=after))
            continue
        room = length + sum(padding) - reach
        if not is_at_most(reach - sum(padding) - (stride - 1 if ceil_mode else 0), length):
            raise ValueError("the window is larger than the padded input")
        count = (ceil_div(room, stride) if ceil_mode else room // stride) + 1
        if ceil_mode and not at_most(padding[1] + stride, reach):  # a window may not start in the padding at the end
            count = minimum(count, ceil_div(length + padding[0], stride))
        windows.append(replace(window, count=count, before=padding[0], after=padding[1]))
    return windows
