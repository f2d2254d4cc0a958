"""The arrays that go into and come out of a module on the command line: read from files, made up, or saved."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tcc.calls.tensors import numpy_dtype
from tcc.input_shapes import InputShape, example_shapes, make_arrays, match_names
from tcc.module import Method
from tcc.relay_ir.errors import TccError
from tcc.saved.folders import replacing

if TYPE_CHECKING:
    from tcc.generation.generator import Generator

_PROMPT_TOKENS, _NEW_TOKENS = 128, 32
GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}


def made_up_inputs(module: Method, shapes: list[InputShape] | None) -> list[np.ndarray]:
    """An array for each of the module's inputs, of the shape given for it or else the one it was compiled for."""
    given = match_names(shapes or [], [spec.name for spec in module.inputs])
    known = module.example_shapes
    entries = [
        given.get(s.name) or InputShape(None, shape, None) for s, shape in zip(module.inputs, known, strict=True)
    ]
    dtypes = [entry.dtype or spec.dtype for entry, spec in zip(entries, module.inputs, strict=True)]
    return make_arrays(zip(example_shapes(entries, known), dtypes, strict=True))


def made_up_prompt(generator: "Generator") -> np.ndarray:
    """One row of what its `generate` takes."""
    if generator.is_encoder_decoder and (encode := generator.module.methods["encode"]).inputs[0].dtype != "int64":
        return make_arrays([((1, *encode.example_shapes[0][1:]), "float32")])[0]
    return np.arange(min(_PROMPT_TOKENS, generator.max_length // 2))[None] % generator.vocabulary


def timed_generation(generator: "Generator") -> dict[str, Any]:
    """Options for the same number of steps, whichever tokens come out."""
    count = max(1, min(_NEW_TOKENS, generator.max_length // 4))
    return GREEDY | {"max_new_tokens": count, "min_new_tokens": count}


def read_inputs(module: Method, paths: Sequence[Path]) -> list[np.ndarray]:
    """The module's inputs from .npy and .npz files: by name where an archive uses its names, else in order."""
    names = [spec.name for spec in module.inputs]
    found = [entry for path in paths for entry in _read(path)]
    named = {name: array for name, array in found if name in names}
    others = [array for name, array in found if name not in names]
    labels = [name for name, _ in found if name and not name.startswith("arr_")]
    # With several inputs, the order of misnamed arrays would be a guess.
    if len(named) + len(others) != len(names) or (len(names) > 1 and not set(labels) <= set(names)):
        raise TccError(
            f"the module takes {len(names)} inputs ({', '.join(names)}), "
            f"but the files hold {len(found)}{f' ({joined})' if (joined := ', '.join(labels)) else ''}.\n"
            "Give one .npy file for each input in order, or one .npz file that uses these names."
        )
    arrays = [named[name] if name in named else others.pop(0) for name in names]
    # A .npy file cannot hold bfloat16, so float32 stands in for it.
    return [
        array.astype(numpy_dtype(spec.dtype)) if (spec.dtype, array.dtype.name) == ("bfloat16", "float32") else array
        for array, spec in zip(arrays, module.inputs, strict=True)
    ]


def _read(path: Path) -> list[tuple[str | None, np.ndarray]]:
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            return [(None, content)] if isinstance(content, np.ndarray) else list(content.items())
    except OSError as error:
        raise TccError(f"cannot read '{path}': {error.strerror}.\nCheck the path and its permissions.") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise TccError(
            f"'{path}' is not a whole .npy or .npz file of numbers.\nWrite it with numpy.save or numpy.savez."
        ) from error


def write_outputs(path: Path, outputs: dict[str, np.ndarray]) -> None:
    """Save one output as .npy, or any number by name as .npz. A failure leaves an earlier file as it was."""
    plain = {name: y.astype(np.float32) if y.dtype.name == "bfloat16" else y for name, y in outputs.items()}
    single = path.suffix.lower() == ".npy"
    if single and len(plain) != 1:
        raise TccError(f"the module has {len(plain)} outputs, and a .npy file holds one.\nName a .npz file with -o.")
    with replacing(path) as file:
        if single:
            np.save(file, next(iter(plain.values())))
        else:
            # numpy.savez takes names as keywords, and so would mistake an output named "file" for its own.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in plain.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                        np.save(entry, array)
