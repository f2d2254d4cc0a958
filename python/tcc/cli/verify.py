"""`tcc verify`: compares a module with its model, or a lowered module with the plain one."""

from pathlib import Path
from typing import Annotated

import typer

from tcc.cli.opening import is_saved, open_file, refuse_build_options
from tcc.cli.options import Calibration, Keep, ModelOrModule, Precision, Shapes, Target, parse_shapes
from tcc.cli.precision import lowering_options, show_accuracy
from tcc.cli.terminal import progress, report, say
from tcc.loading import load
from tcc.saved.reading import check_checksums


def verify(
    model: ModelOrModule,
    original: Annotated[Path | None, typer.Argument(help="The model file that a saved module was made from.")] = None,
    target: Target = None,
    input_shapes: Shapes = None,
    rtol: Annotated[float | None, typer.Option(min=0, help="Relative tolerance.")] = None,
    atol: Annotated[float | None, typer.Option(min=0, help="Absolute tolerance.")] = None,
    precision: Precision = None,
    calibration: Calibration = None,
    keep: Keep = None,
    samples: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Inputs on which to measure a lower precision, as a .npz file.")
    ] = None,
) -> None:
    """Compare a model with eager PyTorch or ONNX Runtime.

    For a saved module, check its files, and compare it with ORIGINAL.
    """
    shapes, lowering, saved = parse_shapes(input_shapes), lowering_options(precision, calibration, keep), None
    if is_saved(model):
        refuse_build_options(target=target, **lowering)
        check_checksums(model)
        say(f"the files of {model} match their checksums")
        if original is None:
            report("note", "name the model file as well to compare results with it.")
            return
        saved = load(model)
        target, precision = saved.target, saved.precision
    elif original is not None:
        raise typer.BadParameter("name the saved module first, then its model file", param_hint="MODEL")
    if precision and atol is not None:
        raise typer.BadParameter("a lower precision is held to a relative error: use --rtol", param_hint="--atol")
    for flag, given in (("--samples", samples), ("--calibration", calibration), ("--keep-float32", keep)):
        if given and not precision:
            raise typer.BadParameter("it is for a lower precision, so choose one with --precision", param_hint=flag)

    with progress("loading the model") as step:
        # The shapes that are given may make a lowered module's plain twin dynamic, as its samples need.
        if saved and not (precision and shapes):
            file = open_file(original or model, None).like(saved, shapes)
        else:
            file = open_file(original or model, shapes)
        module = saved if saved and not precision else file.compile(target=target, progress=step)
        reference, difference = file.compare(module, None if precision else rtol, atol, step)
    subject = f"{original or model} before lowering" if precision else model
    say(f"{subject} matches {reference}: the largest difference is {difference:.3g}")
    if precision:
        show_accuracy(file, saved, module, lowering, samples or calibration, shapes, rtol)
