"""The commands of `tcc`: their options, their steps and what they print."""

import contextlib
import statistics
import time
import timeit
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

import tcc
from tcc.cli.arrays import made_up_inputs, read_inputs, write_outputs
from tcc.cli.precision import Calibration, Keep, Precision, lowering_options, show_accuracy
from tcc.cli.reports import show_kernels, show_profile, show_summary
from tcc.cli.terminal import progress, report, say
from tcc.codegen.c.cpu import CPUS
from tcc.frontend.onnx import is_onnx
from tcc.input_shapes import InputShape, parse_input_shapes
from tcc.module import Module, open_saved
from tcc.relay_ir.errors import TccError
from tcc.store import check_checksums, check_destination

if TYPE_CHECKING:
    from tcc.cli.models import ModelFile
    from tcc.cli.onnx_files import OnnxFile

app = typer.Typer(
    help="Compile PyTorch models to fast C.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ModelOrModule = Annotated[Path, typer.Argument(metavar="MODEL", help="A saved module, or a model file to compile.")]
Shapes = Annotated[
    str | None,
    typer.Option("--input-shapes", metavar="SHAPES", help='For example "x:[1,3,224,224] mask:[1,128]:int64".'),
]
Target = Annotated[str | None, typer.Option(help="What to compile a model file for: c (default), cuda or cuda-sim.")]
Cpu = Annotated[str | None, typer.Option(help=f"The machine to build for: native (the default), {', '.join(CPUS)}.")]
Arch = Annotated[str | None, typer.Option(help="The GPUs to build for, as in sm_80,sm_90. The default is this one.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Threads to run on. The default is one for each core.")]

_TIMING_ROUNDS = 20
_MOST_PROFILED = 1000


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"tcc {tcc.__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Compile PyTorch models to fast C."""


@app.command()
def convert(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A TorchScript, torch.export or ONNX file.")],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="The folder to write. The default is MODEL with suffix .tcc.")
    ] = None,
    target: Target = None,
    cpu: Cpu = None,
    arch: Arch = None,
    input_shapes: Shapes = None,
    precision: Precision = None,
    calibration: Calibration = None,
    keep: Keep = None,
    winograd: Annotated[bool, typer.Option(help="Faster 3×3 convolutions, in which a NaN spreads further.")] = True,
    standalone: Annotated[
        bool, typer.Option("--standalone", help="Add a Makefile, an example in C, and a sample for `make check`.")
    ] = False,
) -> None:
    """Compile a model file and save it as a module."""
    shapes = _parse(input_shapes)
    start = time.perf_counter()
    with progress("loading the model") as step:
        file = _open_file(model, shapes)
        output = output or model.with_suffix(".tcc")
        check_destination(output)
        lowering = lowering_options(precision, calibration, keep)
        module = file.compile(target=target, cpu=cpu, arch=arch, winograd=winograd, progress=step, **lowering)
        step("saving")
        if standalone:
            from tcc.standalone import save_standalone

            args, kwargs, expected = file.sample(module)
            # A lowered module is not meant to match the model closely, so its copy in C is held to the module itself.
            save_standalone(module, output, args, kwargs, module.context()(*args, **kwargs) if precision else expected)
        else:
            module.save(output)
    say(f"wrote {output} in {time.perf_counter() - start:.1f} s")
    show_summary(module)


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
) -> None:
    """Run a module once, and show or save its results."""
    shapes = _parse(input_shapes)
    if output is not None and output.suffix.lower() not in (".npy", ".npz"):
        raise typer.BadParameter("name a .npy or .npz file", param_hint="--output")
    module, _ = _open(model, shapes, target=target, threads=threads)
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


@app.command()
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
    """Compare a model with eager PyTorch or ONNX Runtime, or check a saved module's files."""
    shapes = _parse(input_shapes)
    if _is_saved(model):
        check_checksums(model)
        say(f"the files of {model} match their checksums")
        if original is None:
            report("note", "name the model file as well to compare results with eager PyTorch.")
            return
    elif original is not None:
        raise typer.BadParameter("name the saved module first, then its model file", param_hint="MODEL")

    saved, lowering = tcc.load(model) if original else None, lowering_options(precision, calibration, keep)
    if saved and any(lowering.values()):
        raise typer.BadParameter("a saved module is already built: name only its model file", param_hint="--precision")
    if any(lowering.values()) or (saved and saved.precision):
        from tcc.precision import check_lowering

        check_lowering(*lowering.values())
        _verify_plain(original or model, None, saved.target if saved else target, shapes, None, None)
        plain, file = _open(original or model, shapes, target=saved.target if saved else target)
        assert file
        show_accuracy(file, saved, plain, lowering, samples or calibration, shapes, rtol)
    elif samples:
        raise typer.BadParameter("they measure a lower precision, so choose one", param_hint="--samples")
    else:
        _verify_plain(model, original, target, shapes, rtol, atol)


def _verify_plain(
    model: Path,
    original: Path | None,
    target: str | None,
    shapes: list[InputShape] | None,
    rtol: float | None,
    atol: float | None,
) -> None:
    if is_onnx(original or model):
        from tcc.cli.onnx_files import OnnxFile

        module = _open(model, shapes, target=target)[0]
        with progress("comparing with the reference"):
            engine, difference = OnnxFile(original or model, shapes).compare(module, rtol, atol)
        say(f"{model} matches {engine}: the largest difference is {difference:.3g}")
        return

    with progress("loading the model") as step:
        from tcc.cli.models import ModelFile, source_for
        from tcc.comparison import assert_agrees
        from tcc.diagnosis import diagnose

        file = ModelFile.open(original or model, None if original else shapes)
        if original is None:
            module, source = file.compile(target=target, progress=step), file.source()
            eager, inputs = source.eager, (source.args, source.kwargs)
        else:
            module = tcc.load(model)
            eager, inputs = source_for(module, file.archive, shapes)
        step("comparing with eager PyTorch")
        try:
            difference = assert_agrees(module, eager, *inputs, rtol=rtol, atol=atol)
        except AssertionError as error:
            step("looking for the first wrong layer")
            cause = diagnose(file.archive.model, eager, inputs, module.target, rtol, atol)
            raise AssertionError(f"{error}.\n{cause}") from None
    say(f"{model} matches eager PyTorch: the largest difference is {difference:.3g}")


@app.command()
def bench(
    model: ModelOrModule,
    target: Target = None,
    cpu: Cpu = None,
    arch: Arch = None,
    input_shapes: Shapes = None,
    threads: Threads = None,
    precision: Precision = None,
    calibration: Calibration = None,
    keep: Keep = None,
    profile: Annotated[bool, typer.Option("--profile", help="Time each kernel, beside this machine's limits.")] = False,
    seconds: Annotated[float, typer.Option(min=0, help="Roughly how long to time each engine for.")] = 2.0,
) -> None:
    """Time a saved module, or a model file beside eager PyTorch or ONNX Runtime."""
    shapes = _parse(input_shapes)
    lowering = lowering_options(precision, calibration, keep)
    module, file = _open(model, shapes, target=target, cpu=cpu, arch=arch, threads=threads, **lowering)
    # Timing runs with no progress display, whose thread would compete with the model.
    if file is None or profile:
        arrays = made_up_inputs(module, shapes)
        median = _time("tcc", lambda: module.run(*arrays), seconds)
        if profile:
            show_profile(module, module.profile(*arrays, calls=min(max(int(seconds / median), 3), _MOST_PROFILED)))
        return
    if is_onnx(model):
        from tcc.cli.onnx_files import OnnxFile

        arrays = made_up_inputs(module, shapes)
        ours = _time("tcc", lambda: module.run(*arrays), seconds)
        engine, call = OnnxFile(model, shapes).rival(module)
        say(f"tcc runs at {_time('onnx', call, seconds) / ours:.2f}× the speed of {engine}")
        return

    import torch

    from tcc.cli.models import ModelFile

    assert isinstance(file, ModelFile)
    source = file.source()
    torch.set_num_threads(module.threads)
    with torch.no_grad():
        compiled = _time("tcc", lambda: module(*source.args, **source.kwargs), seconds)
        eager = _time("eager", lambda: source.eager(*source.args, **source.kwargs), seconds)
    say(f"tcc runs at {eager / compiled:.2f}× the speed of eager")


@app.command()
def inspect(
    model: ModelOrModule,
    target: Target = None,
    cpu: Cpu = None,
    arch: Arch = None,
    input_shapes: Shapes = None,
    ir: Annotated[bool, typer.Option("--ir", help="Print only the optimised graph.")] = False,
    source: Annotated[bool, typer.Option("--source", help="Print only the generated source.")] = False,
    passes: Annotated[bool, typer.Option("--passes", help="List the passes, and the nodes that each leaves.")] = False,
    after: Annotated[str | None, typer.Option(metavar="PASS", help="Print the graph after a pass, or import.")] = None,
    fusion: Annotated[bool, typer.Option("--fusion", help="Say why each kernel ends where it does.")] = False,
    why: Annotated[
        tuple[str, str] | None, typer.Option(metavar="LAYER LAYER", help="Say why two layers are not fused.")
    ] = None,
    picture: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the kernels as .svg, .png, .pdf or .dot.")
    ] = None,
) -> None:
    """Show a module's inputs, outputs, memory and kernels, or how the compiler arrived at them."""
    if picture is not None and picture.suffix.lower() not in (".svg", ".png", ".pdf", ".dot"):
        raise typer.BadParameter("name a .svg, .png, .pdf or .dot file", param_hint="--picture")
    if passes or after is not None or fusion or why or picture:
        from tcc.cli.insides import Insides

        if _is_saved(model):
            raise typer.BadParameter("a saved module keeps no passes: name its model file", param_hint="MODEL")
        with progress("compiling the model"):
            insides = Insides(_open_file(model, _parse(input_shapes)).capture(), target, cpu, arch)
        insides.show(passes, after, fusion, why, picture)
        if not (ir or source):
            return
    module, _ = _open(model, _parse(input_shapes), target=target, cpu=cpu, arch=arch)
    if ir or source:
        say("\n".join([module.ir] * ir + [module.source] * source))
    else:
        say(str(model))
        show_summary(module)
        show_kernels(module.kernels)


@app.command()
def doctor() -> None:
    """Show the compiler, CPU and cache that tcc finds here, and try them."""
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
    """List the operators that tcc compiles: PyTorch's, and ONNX's if that package is installed."""
    known: list[str] = []
    if find_spec("onnx"):
        from tcc.frontend.onnx import operators

        known += (f"onnx.{name}" for name in operators.supported_operators())
    if not onnx:
        with contextlib.suppress(ModuleNotFoundError):
            from tcc.frontend.aten import supported_operators

            known += supported_operators()
    names = sorted(name for name in known if pattern.lower() in name.lower())
    if not names:
        raise TccError(f"no supported operator has '{pattern}' in its name.\nRun `tcc ops` for the whole list.")
    say("\n".join(names))


def _parse(input_shapes: str | None) -> list[InputShape] | None:
    try:
        return None if input_shapes is None else parse_input_shapes(input_shapes)
    except TccError as error:
        raise typer.BadParameter(str(error), param_hint="--input-shapes") from error


def _is_saved(path: Path) -> bool:
    if not path.exists():
        raise TccError(f"'{path}' does not exist.\nCheck the path.")
    return path.is_dir()


def _open(path: Path, shapes: list[InputShape] | None, **options: Any) -> tuple[Module, "ModelFile | OnnxFile | None"]:
    """A saved module, or else one compiled from a model file, and that file."""
    if _is_saved(path):
        for name, value in options.items():
            if name != "threads" and value is not None:
                flag = f"--{name.replace('_', '-')}"
                raise typer.BadParameter("a saved module is already built: name its model file", param_hint=flag)
        return open_saved(path, options.get("threads")), None
    with progress("loading the model") as step:
        file = _open_file(path, shapes)
        return file.compile(progress=step, **options), file


def _open_file(path: Path, shapes: list[InputShape] | None) -> "ModelFile | OnnxFile":
    if is_onnx(path):
        from tcc.cli.onnx_files import OnnxFile

        return OnnxFile(path, shapes)

    from tcc.cli.models import ModelFile

    return ModelFile.open(path, shapes)


def _time(engine: str, call: Callable[[], Any], seconds: float) -> float:
    """Print and return the median time of a call. TorchScript optimises itself during its first calls."""
    timer = timeit.Timer(call)
    once = min(timer.repeat(3, 1))
    calls = max(1, int(seconds / _TIMING_ROUNDS / once))
    rounds = max(3, min(_TIMING_ROUNDS, int(seconds / once)))
    times = [total / calls for total in timer.repeat(rounds, calls)]
    median = statistics.median(times)
    say(f"{engine:<6}{median * 1e3:10.4f} ms median, {min(times) * 1e3:.4f} ms best, over {rounds * calls} calls")
    return median
