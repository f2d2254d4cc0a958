"""The commands of `tcc`. The longer ones have files of their own."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import tcc
from tcc.cli.arrays import made_up_inputs, read_inputs, write_outputs
from tcc.cli.bench import bench
from tcc.cli.convert import convert
from tcc.cli.inspect import inspect
from tcc.cli.opening import choose_method, is_generator, open_or_compile
from tcc.cli.options import MethodName, ModelOrModule, Shapes, Target, Threads, Trust, parse_shapes
from tcc.cli.terminal import report, say
from tcc.cli.verify import verify
from tcc.relay_ir.errors import TccError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"tcc {tcc.__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Compile PyTorch and ONNX models to fast C."""


app.command()(convert)


@app.command()
def run(
    model: ModelOrModule,
    inputs: Annotated[
        list[Path] | None, typer.Argument(help="Inputs as .npy or .npz files. The default is made-up values.")
    ] = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="A .npy or .npz file for the results.")] = None,
    target: Target = None,
    input_shapes: Shapes = None,
    threads: Threads = None,
    method: MethodName = None,
    trusted: Trust = False,
) -> None:
    """Run a module once, and show or save its results."""
    shapes = parse_shapes(input_shapes)
    if output is not None and output.suffix.lower() not in (".npy", ".npz"):
        raise typer.BadParameter("name a .npy or .npz file", param_hint="--output")
    whole, _ = open_or_compile(model, shapes, trusted, threads, target=target)
    if is_generator(whole):
        raise TccError(f"'{model}' generates tokens, a step at a time.\nUse `tcc generate` on its saved folder.")
    module = choose_method(whole, method)
    if not inputs and module.inputs:
        report("note", "no input files were given, so the inputs are made up.")
    results = module.run(*(read_inputs(module, inputs) if inputs else made_up_inputs(module, shapes)))
    outputs = {spec.name: np.asarray(result) for spec, result in zip(module.outputs, results, strict=True)}
    for name, array in outputs.items():
        say(f"{name}: {array.dtype} {array.shape}")
        if output is None:
            say(np.array2string(array, precision=5, threshold=24, edgeitems=3, suppress_small=True))
    if output is not None:
        write_outputs(output, outputs)
        say(f"wrote {output}")


@app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def generate(context: typer.Context) -> None:
    """Generate text from a prompt, or hold a chat."""
    from tcc.cli.generate import generate

    generate(context.args)


for command in (verify, bench, inspect):
    app.command()(command)


@app.command()
def doctor() -> None:
    """Show and try the compilers, the CPU, the GPU and the cache."""
    from tcc.cli.doctor import examine

    examine()


@app.command()
def cache(clear: Annotated[bool, typer.Option("--clear", help="Delete all that it holds.")] = False) -> None:
    """Show the build cache, or clear it."""
    from tcc.cache import trim
    from tcc.cli.doctor import describe_cache

    if clear:
        trim(0)
    say(describe_cache())


@app.command()
def ops(
    pattern: Annotated[str, typer.Argument(help="Show only the names that contain this text.")] = "",
    onnx: Annotated[bool, typer.Option("--onnx", help="List only ONNX's operators.")] = False,
) -> None:
    """List the operators that tcc compiles.

    They are PyTorch's, and ONNX's if that package is installed.
    """
    known: list[str] = []
    if onnx or find_spec("onnx"):
        from tcc.frontend.onnx import operators

        known += (f"onnx.{name}" for name in operators.supported_operators())
    if not onnx and (find_spec("torch") or not known):
        from tcc.frontend.aten import supported_operators

        known += supported_operators()
    names = sorted(name for name in known if pattern.lower() in name.lower())
    if not names:
        raise TccError(f"no supported operator has '{pattern}' in its name.\nRun `tcc ops` for the whole list.")
    say("\n".join(names))
