"""Checks a call's tensors against the manifest, and learns the dynamic sizes from them."""

from collections.abc import Sequence
from typing import Any

from tcc.calls.dims import evaluate, show, show_shape
from tcc.calls.tensors import Layout
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.symbolic import holds

_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth")


def check_inputs(manifest: dict[str, Any], layouts: Sequence[Layout], device: str = "cpu") -> dict[str, int]:
    """The value of each dynamic size, in the manifest's order."""
    specs = manifest["inputs"]
    for spec, layout in zip(specs, layouts, strict=True):
        _check_type(spec, layout, device)
    sizes: dict[str, int] = {}
    for size in manifest["sizes"]:
        extent = layouts[size["input"]].shape[size["axis"]]
        sizes[size["name"]] = (extent - size["offset"]) // size["scale"]
    for size in manifest["sizes"]:
        low, high = size["min"], None if size["max"] is None else evaluate(size["max"], sizes)
        if sizes[size["name"]] < low or (high is not None and sizes[size["name"]] > high):
            raise _wrong_shape(
                specs[size["input"]],
                layouts[size["input"]],
                f" with {size['name']} " + (f"at least {low}" if high is None else f"from {low} to {high}"),
                "Compile it with a wider range in dynamic_shapes: the model itself, if this was its export.",
            )
    for spec, layout in zip(specs, layouts, strict=True):
        for dim, extent in zip(spec["shape"], layout.shape, strict=True):
            if evaluate(dim, sizes) != extent:
                raise _wrong_shape(
                    spec,
                    layout,
                    f", and {show(dim)} is {evaluate(dim, sizes)} here",
                    f"Pass inputs whose sizes agree: {_origins(manifest, sizes)}.",
                )
    for condition in manifest["conditions"]:
        if not holds(evaluate(condition["dim"], sizes), condition["relation"], {}):
            raise TccError(
                f"this module was compiled for sizes where {condition['text']}, but {_origins(manifest, sizes)}.\n"
                "Compile it again with an example of these sizes, leaving any of 0 or 1 out of dynamic_shapes."
            )
    return sizes


def _check_type(spec: dict[str, Any], layout: Layout, device: str) -> None:
    if layout.device != device:
        raise TccError(
            f"input '{spec['name']}' is on the device {layout.device}, but this module was compiled for the CPU.\n"
            "Move it with .cpu()."
        )
    if layout.dtype != spec["dtype"]:
        raise TccError(
            f"input '{spec['name']}' has dtype {layout.dtype}, but this module was compiled for {spec['dtype']}.\n"
            f"Convert it to {spec['dtype']}, or compile the model with an example of that dtype."
        )
    if len(layout.shape) != len(spec["shape"]):
        raise _wrong_shape(spec, layout, "", "Reshape it, or compile the model with an example of that shape.")
    for axis, (dim, extent) in enumerate(zip(spec["shape"], layout.shape, strict=True)):
        if isinstance(dim, int) and dim != extent:
            which = f"{_ORDINALS[axis]} dimension" if axis < len(_ORDINALS) else f"dimension {axis}"
            what = "batch size" if axis == 0 and len(layout.shape) > 1 else "size there"
            raise _wrong_shape(spec, layout, "", f"Compile it with a dynamic {which} to accept any {what}.")


def _wrong_shape(spec: dict[str, Any], layout: Layout, constraint: str, remedy: str) -> TccError:
    return TccError(
        f"input '{spec['name']}' has shape {layout.shape}, "
        f"but this module was compiled for {show_shape(spec['shape'])}{constraint}.\n{remedy}"
    )


def _origins(manifest: dict[str, Any], sizes: dict[str, int]) -> str:
    return ", ".join(
        f"{size['name']} is {sizes[size['name']]} in input '{manifest['inputs'][size['input']]['name']}'"
        for size in manifest["sizes"]
    )
