"""Race tcc against eager PyTorch, Inductor, ONNX Runtime and OpenVINO, and print the results as Markdown.

Each peer runs the fastest of its variants. Finding that takes long, so it is done once and kept in build/race.
Exit status 1 means that tcc did not match eager on some model, or that an engine failed.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

from benchmarks.cases import PRECISIONS, Case, relative_distance
from benchmarks.engines import AVX2_ONLY, ENGINES, PEERS, load_eager
from benchmarks.report import Heat, Result, Settings, matches, to_json, to_markdown
from benchmarks.variants import fastest, read_trials, run_trials, trials_path
from benchmarks.worker import EngineError, Worker

# Workers import this module again, so benchmarks.models, which brings in torch, is imported inside functions.

MODEL_PACKAGES = {"timm", "torchvision", "transformers"}


@contextmanager
def _recording_failure(result: Result) -> Iterator[None]:
    """Let the race go on without an engine that fails."""
    try:
        yield
    except (EngineError, ConnectionError, ValueError) as error:
        result.failure = str(error)


def _load(case: Case, workers: dict[str, Worker], cached_only: bool) -> Heat:
    """Load one model into every engine, and compare each one's output with eager's."""
    workers["eager"].begin_load(partial(load_eager, case))
    try:
        expected = workers["eager"].finish_load().output
    except EngineError as error:
        return {name: Result(failure=f"the model could not be built: {error}") for name in workers}

    heat = {name: Result() for name in workers}
    loads = {name: partial(ENGINES[name].load, case) for name in workers if name not in ("eager", *PEERS)}
    for name in (name for name in workers if name in PEERS):
        if cached_only and not trials_path(name, case).exists():
            heat[name].left_out = True
            continue
        with _recording_failure(result := heat[name]):
            workers[name].run(partial(run_trials, name, case))
            result.trials = read_trials(name, case)
            result.variant = fastest(result.trials, case.precision)
            loads[name] = partial(ENGINES[name].load, case, result.variant)
    # Compile times count only in a cold race; a warm one saves time by loading all engines at once.
    for group in [[name] for name in loads] if case.cold else [list(loads)]:
        for name in group:
            workers[name].begin_load(loads[name])
        for name in group:
            with _recording_failure(heat[name]):
                loaded = workers[name].finish_load()
                heat[name].compile_seconds = loaded.compile_seconds
                heat[name].arena_bytes = loaded.arena_bytes
                heat[name].relative_error = relative_distance(loaded.output, expected)
    return heat


def _run_heat(case: Case, workers: dict[str, Worker], settings: Settings) -> Heat:
    heat = _load(case, workers, settings.cached_only)
    # Interleaving spreads any drift in the machine's speed over all engines, and each takes a turn at going first.
    order = list(workers)
    for _ in range(settings.rounds):
        for name in order:
            if not (heat[name].failure or heat[name].left_out):
                with _recording_failure(heat[name]):
                    heat[name].round_ms.append(1e3 * workers[name].time_round())
        order.append(order.pop(0))
    return heat


def race(models: Sequence[str], settings: Settings) -> Iterator[tuple[str, Heat]]:
    """Run each model on every engine."""
    with ExitStack() as stack:
        # Workers inherit the environment. Inductor keeps precompiled headers under TMPDIR.
        stack.enter_context(patch.dict(os.environ, AVX2_ONLY if settings.avx2 else {}))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tcc-race-")))
        if settings.cold:
            os.environ.update(TCC_CACHE_DIR=str(folder / "tcc"), TMPDIR=str(folder))
        workers = {name: stack.enter_context(closing(Worker(name))) for name in settings.engines}
        cpu = "x86-64-v3" if settings.avx2 else "native"
        for model in models:
            cold = folder / model if settings.cold else None
            case = Case(model, settings.batch, settings.threads, cpu, settings.precision, cold)
            yield model, _run_heat(case, workers, settings)


def _progress(engine: str, result: Result) -> str:
    if result.latency_ms:
        return f"{engine} {result.latency_ms:.4g} ms"
    return f"{engine} {'left out' if result.left_out else 'failed'}"


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", metavar="NAME", help="names, with spaces or commas between (default: all twelve)")
    add("--held-out", action="store_true", help="race the ten models that tcc is not tuned on, not the twelve")
    add("--engines", nargs="+", metavar="NAME", help=f"any of {', '.join(ENGINES)} (default: all); eager always runs")
    add("--precision", choices=PRECISIONS, default="float32", help="of all engines but eager (default: float32)")
    add("--threads", type=_positive, default=2, help="threads for each engine (default: 2)")
    add("--batch", type=_positive, default=1, help="batch size (default: 1)")
    add("--rounds", type=_positive, default=5, help="interleaved rounds for each model (default: 5)")
    add("--cold", action="store_true", help="compile from empty caches, so that compile times count")
    add("--cached-only", action="store_true", help="leave a peer out where its variants have not been built yet")
    add("--avx2", action="store_true", help="build tcc for AVX2, and hold to it the peers that allow that")
    add("--json", type=Path, metavar="PATH", help="also write the results, with every round, after each model")
    return parser


def _choose(parser: argparse.ArgumentParser, kind: str, words: list[str] | None, known: Iterable[str]) -> list[str]:
    names = " ".join(words or []).replace(",", " ").split() or list(known)
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown {kind} {', '.join(unknown)}; choose from {', '.join(known)}")
    return list(dict.fromkeys(names))


def _missing_packages(engines: Sequence[str]) -> list[str]:
    needed = {package for name in engines for package in ENGINES[name].packages} | MODEL_PACKAGES
    return sorted(package for package in needed if find_spec(package) is None)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    from benchmarks.models import HELD_OUT, MODELS, NAMED

    models = _choose(parser, "model", args.models or [*(HELD_OUT if args.held_out else MODELS)], NAMED)
    able = [name for name, engine in ENGINES.items() if args.precision in engine.precisions]
    chosen = _choose(parser, f"{args.precision} engine", args.engines, able)
    engines = [name for name in ENGINES if name == "eager" or name in chosen]
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json needs the name of a file in a folder that exists, got {args.json}")
    if missing := _missing_packages(engines):
        sys.exit(
            f"error: this race needs {', '.join(missing)}, which cannot be imported.\n"
            "Install the bench extra (pip install -e '.[bench]'), or narrow the race with --engines."
        )
    if "openvino" in engines and find_spec("openvino_telemetry"):
        sys.exit("error: OpenVINO would send usage data.\nRun `pip uninstall openvino-telemetry`; it works without.")

    settings = Settings(
        engines, args.threads, args.batch, args.rounds, args.cold, args.avx2, args.precision, args.cached_only
    )
    heats = {}
    for model, heat in race(models, settings):
        heats[model] = heat
        print(f"{model}: {', '.join(_progress(name, result) for name, result in heat.items())}", file=sys.stderr)
        if args.json:
            args.json.write_text(json.dumps(to_json(heats, settings), indent=2) + "\n")
    print(to_markdown(heats, settings))
    failed = any(result.failure for heat in heats.values() for result in heat.values())
    verdicts = [matches(heat, args.precision, name) for heat in heats.values() for name in ("tcc", "tcc-onnx")]
    return int(failed or False in verdicts)


if __name__ == "__main__":
    sys.exit(main())
