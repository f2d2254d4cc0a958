"""`verify_model` for a model that generates."""

import os
from collections.abc import Sequence
from typing import Any

from tcc.frontend.transformers.pretrained import load_model
from tcc.generation.compiling import compile_generator
from tcc.verify.generation.cases import Cases
from tcc.verify.generation.steps import compare_steps


def verify_generator(model: Any, prompt: Any, targets: Sequence[str], rtol: float | None, atol: float | None) -> None:
    """Neither compiling nor comparing changes the model, so it needs no copy."""
    if isinstance(model, str | os.PathLike):
        model = load_model(model)
    for target in targets:
        generator = compile_generator(model, target=target)
        cases = Cases(generator, model)
        try:
            given = [] if prompt is None else [cases.given(prompt)]
            compare_steps(generator, model, [*given, *cases.thorough()], rtol, atol)
        except AssertionError as error:
            raise AssertionError(f"on target '{target}', {error}") from None
