"""Where `tcc convert` saves when it is not told. model.pt and model.onnx both lead to model.tcc."""

import zipfile
from pathlib import Path

from tcc.frontend.onnx import is_onnx
from tcc.frontend.transformers.names import is_pretrained
from tcc.relay_ir.errors import TccError
from tcc.saved.reading import MANIFEST, recorded_origin
from tcc.saved.writing import check_destination


def origin_of(model: Path) -> Path:
    """A model on the hub counts as one that lies here, with its owner in its name. "." needs its real name."""
    return model.resolve() if model.name in ("", "..") else model if model.exists() else Path("--".join(model.parts))


def choose_destination(given: Path, output: Path | None) -> Path:
    """Raises if saving there would cost the user a file, or another model's module."""
    model = origin_of(given)
    name = model.name if given.exists() else given.name
    folder = output or (model.with_name(f"{name}.tcc") if is_pretrained(given) else model.with_suffix(".tcc"))
    check_destination(folder)
    if output is None and (folder / MANIFEST).exists():
        if origin := recorded_origin(folder):
            fault = None if origin == model.name else f"was converted from '{origin}'"
        else:
            others = [
                x for x in folder.parent.iterdir() if x.stem == folder.stem and _is_model(x) and not x.samefile(model)
            ]
            fault = f"may have been made from '{others[0].name}'" if others else None
        if fault:
            raise TccError(
                f"the module '{folder}' {fault}, so it is left as it is.\n"
                "Name another folder with -o, or name this one with -o to replace it."
            )
    return folder


def _is_model(path: Path) -> bool:
    return path.is_file() and (is_onnx(path) or (zipfile.is_zipfile(path) and path.suffix not in (".npz", ".zip")))
