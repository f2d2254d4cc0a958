"""Reads model files. A file is known by its content, never by its name, and none of its code runs."""

import io
import os
import pickle
import pickletools
import warnings
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from tcc.frontend.pytorch.files.errors import NeedsTrust
from tcc.frontend.pytorch.files.examples import Recorded
from tcc.frontend.pytorch.files.script_text import check_source
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.limits import check_nesting

_HOW_TO_SAVE = (
    "Save the model with torch.jit.trace(model, inputs).save(path) "
    "or torch.export.save(torch.export.export(model, inputs), path)."
)
_ZIP_START, _MOBILE_MARK = b"PK\x03\x04", b"PTMF"
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)
_DAMAGED = "its record of traced inputs is damaged"
_LONGEST_RECORD = 1 << 20
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


@dataclass(frozen=True)
class Archive:
    """A loaded model file. `traced_inputs` holds nested `Recorded` values if it was saved straight from a trace."""

    model: torch.jit.ScriptModule | torch.export.ExportedProgram
    traced_inputs: tuple[Any, ...] | None = None


def read_archive(location: str | os.PathLike[str]) -> Archive:
    """Load a TorchScript or torch.export file, or say why it is neither."""
    path = Path(location)
    entries = _entries(path)
    exported = "archive_format" in entries or "serialized_exported_program.json" in entries
    scripted = "constants.pkl" in entries and any(name.startswith("code/") for name in entries)
    if not exported and not scripted:
        if "data.pkl" in entries:
            raise _checkpoint_error(path)
        raise TccError(f"'{path}' is a zip file, but holds no TorchScript or exported model.\n{_HOW_TO_SAVE}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return Archive(_load_exported(path, entries)) if exported else _load_scripted(path, entries)
    except NeedsTrust as error:
        loader = "torch.export.load" if exported else "torch.jit.load"
        raise TccError(
            f"'{path}' holds {error}, and tcc runs no code from a model file.\n"
            f"If you trust the file, load it in Python: tcc.compile({loader}({str(path)!r}))."
        ) from error
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise TccError(
            f"torch {torch.__version__} cannot load '{path}': {reason}\n"
            "If the file is damaged or comes from a newer torch, save it again. "
            "If it uses custom operators, import their library and call tcc.compile from Python."
        ) from error


def _entries(path: Path) -> dict[str, str]:
    """The names in the zip file, keyed by their path below the archive's one top folder. Each one's CRC is checked."""
    if path.is_dir():
        raise TccError(
            f"'{path}' is a folder, not a model file.\n"
            "Name a TorchScript or torch.export file. A module that tcc saved is opened with tcc.load."
        )
    start = b""
    try:
        with path.open("rb") as file:
            start = file.read(len(_ZIP_START) + len(_MOBILE_MARK))
        with zipfile.ZipFile(path) as archive:
            # Where the end is cut off, an archive that this one holds is found in its place.
            if min((entry.header_offset for entry in archive.infolist()), default=0):
                raise zipfile.BadZipFile
            if (name := archive.testzip()) is not None:
                raise TccError(
                    f"'{path}' is damaged: {name!r} does not match its checksum.\nCopy, download or save it again."
                )
            # torch tells a file's format by how it starts, and a zip file may have anything before it.
            if archive.namelist() and (not start.startswith(_ZIP_START) or start.endswith(_MOBILE_MARK)):
                raise zipfile.BadZipFile
            return {name.split("/", 1)[-1]: name for name in archive.namelist()}
    except TccError:
        raise
    except OSError as error:
        raise TccError(f"cannot read '{path}': {error.strerror}.\nCheck the path and its permissions.") from error
    except _ZIP_FAULTS as error:
        if _ZIP_START.startswith(start[: len(_ZIP_START)]):
            raise TccError(f"'{path}' is cut short or damaged.\nCopy, download or save it again.") from error
        if start.startswith(_PICKLE_STARTS):
            raise _checkpoint_error(path) from error
        raise TccError(f"'{path}' is not a TorchScript, torch.export or ONNX file.\n{_HOW_TO_SAVE}") from error


def _checkpoint_error(path: Path) -> TccError:
    return TccError(
        f"'{path}' is a torch.save checkpoint: it holds weights but no graph.\n"
        f"Build the model in Python and load the checkpoint into it. {_HOW_TO_SAVE}"
    )


def _load_exported(path: Path, entries: dict[str, str]) -> torch.export.ExportedProgram:
    from tcc.frontend.pytorch.files.exported import read_exported  # which takes a second to import sympy

    with zipfile.ZipFile(path) as archive:
        return read_exported(entries, lambda name: archive.read(entries.get(name, name)))


def _load_scripted(path: Path, entries: dict[str, str]) -> Archive:
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if entry.filename.lower().endswith(".py") and not entry.filename.partition("/")[2].startswith("extra/"):
                check_source(archive.read(entry).decode(errors="replace"))
    model = torch.jit.load(path, map_location="cpu")
    _move_code_to_cpu(model)
    if "traced_inputs.pkl" not in entries:
        return Archive(model)
    with zipfile.ZipFile(path) as archive, archive.open(entries["traced_inputs.pkl"]) as record:
        return Archive(model, _read_traced_inputs(record.read(_LONGEST_RECORD)))


def _read_traced_inputs(record: bytes) -> tuple[Any, ...] | None:
    # The unpickler makes room for whatever length or number an instruction names, so those are checked first.
    if any("PUT" in op.name and cast(int, number) > len(record) for op, number, _ in pickletools.genops(record)):
        raise pickle.UnpicklingError(_DAMAGED)
    by_method = _ShapeUnpickler(io.BytesIO(record)).load()
    if "forward" not in by_method:
        return None
    inputs = tuple(by_method["forward"])
    found = [(item, 0) for item in inputs]
    for item, depth in found:
        check_nesting(depth, "its traced inputs")
        if isinstance(item, tuple | list | dict):
            found += [(part, depth + 1) for part in (item.values() if isinstance(item, dict) else item)]
        # A pickle can name one list many times over, and so hold far more items than it has bytes.
        if len(found) > len(record) or not isinstance(item, Recorded | tuple | list | dict | int | float | str | None):
            raise pickle.UnpicklingError(_DAMAGED)
    return inputs


def _recorded(dtype: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Recorded:
    counts = [number for pair in zip(shape, strides, strict=True) for number in pair]
    if not isinstance(dtype, torch.dtype) or not all(type(number) is int and number >= 0 for number in counts):
        raise pickle.UnpicklingError(_DAMAGED)
    return Recorded(tuple(shape), tuple(strides), dtype)


def _move_code_to_cpu(model: Any) -> None:
    """`map_location` moves the tensors, but not the devices that tracing on a GPU wrote into the code."""
    for module in model.modules():
        for name in module._c._method_names():
            for node in module._c._get_method(name).graph.findAllNodes("prim::Constant"):
                value = node.output()
                is_device = str(value.type()) == "Device" or any(x.user.kind() == "aten::device" for x in value.uses())
                if is_device and str(value.toIValue()).startswith("cuda"):
                    node.s_("value", "cpu")


class _ShapeUnpickler(pickle.Unpickler):
    """Reads `traced_inputs.pkl` into `Recorded` values. It resolves only the few names that torch writes there."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        if (module, name) not in _BUILDERS:
            raise pickle.UnpicklingError(f"its record of traced inputs refers to {module}.{name}")
        return _BUILDERS[module, name]

    def persistent_load(self, pid: Any) -> torch.dtype:
        _tag, dtype, *_ = pid
        return dtype


_STORAGE_DTYPES = {name: dtype for dtype, name in torch.storage._dtype_to_storage_type_map().items()}
_BUILDERS: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): dict,
    ("torch._utils", "_rebuild_tensor_v2"): _recorded,
    ("torch.jit._pickle", "build_tensorlist"): list,
    ("torch.jit._pickle", "restore_type_tag"): lambda value, tag: value,
}
