"""Opens the models of the transformers library that the command line names by a folder or by a name on the hub."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import transformers

from tcc.cli.model_files.generator import GeneratorFile
from tcc.cli.model_files.pytorch import TorchFile, with_shapes
from tcc.frontend.pytorch.files.archives import Archive
from tcc.frontend.transformers.examples import dynamic_shapes, example_inputs
from tcc.frontend.transformers.pretrained import load_model, load_tokenizer
from tcc.input_shapes import InputShape
from tcc.relay_ir.errors import TccError


@dataclass(frozen=True)
class EncoderFile(TorchFile):
    """Any such model that does not generate."""

    files: tuple[Path, ...] = ()

    def other_files(self) -> list[Path]:
        return list(self.files)


def open_pretrained(path: Path, shapes: list[InputShape] | None, trusted: bool) -> GeneratorFile | EncoderFile:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    model = load_model(path, trusted, generative=False)
    files = tuple(file for file in path.glob("*") if file.suffix in (".safetensors", ".bin"))
    if model.can_generate():
        if shapes:
            raise TccError("a generator takes any batch and any length.\nLeave --input-shapes out.")
        return GeneratorFile(model, path, trusted, files)
    model, is_text = model.float(), model.main_input_name == "input_ids"
    examples = example_inputs(model, load_tokenizer(path, trusted) if is_text else None)
    if shapes:
        given = with_shapes(Archive(model), [_typed(entry, is_text) for entry in shapes])
        return EncoderFile(given.archive, given.examples, given.dynamic_shapes, files)
    if examples is None:
        raise TccError(
            f"tcc cannot tell the inputs of a {type(model).__name__}.\n"
            f'Give them with --input-shapes, as in "{model.main_input_name}:[batch,...]".'
        )
    return EncoderFile(Archive(model), examples, dynamic_shapes(model, examples), files)


def _typed(entry: InputShape, is_text: bool) -> InputShape:
    is_whole = entry.name.endswith(("_ids", "_mask")) if entry.name else is_text
    return replace(entry, dtype=entry.dtype or ("int64" if is_whole else None))
