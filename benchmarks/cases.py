"""What an engine is asked to run, and the cache of everything about it that does not depend on tcc.

torch is imported inside functions, so that a worker holds one engine's libraries and thread pool, and no other's.
"""

import hashlib
import logging
import os
import platform
import shutil
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from benchmarks.models import Example

CACHE = Path(__file__).resolve().parent.parent / "build" / "race"
PRECISIONS = ("float32", "bf16", "int8")
CALIBRATION_SAMPLES = 4
VECTOR_EXTENSIONS = {"amx_tile": "AMX", "avx512f": "AVX-512", "avx2": "AVX2", "asimd": "NEON"}


@dataclass(frozen=True)
class Case:
    """One model at one batch size and precision, on a number of threads."""

    model: str
    batch: int
    threads: int
    cpu: str = "native"  # that tcc builds for
    precision: str = "float32"
    cold: Path | None = None  # an empty folder that stands in for the peers' caches

    @property
    def folder(self) -> Path:
        return CACHE / f"torch-{version('torch')}" / f"{self.model}-batch{self.batch}"

    @property
    def setting(self) -> str:
        """Names all else that a measurement depends on."""
        digest = hashlib.sha256(f"{hardware()} {self.cpu}".encode()).hexdigest()[:8]
        return f"{self.precision}-threads{self.threads}-cpu{digest}"

    def path(self, package: str, name: str) -> Path:
        """Where a file belongs that `package` makes from this model."""
        return (self.cold or self.folder) / f"{package}-{version(package)}" / name


@dataclass(frozen=True)
class Runner:
    """A loaded model. `call` is what a user would write; `unwrap` takes the one output from what it returns."""

    call: Callable[[], Any]
    compile_started: float
    unwrap: Callable[[Any], Any] = lambda output: output
    arena_bytes: int | None = None


@dataclass(frozen=True)
class Sample:
    """A model's input, eager's output for it, and other inputs of the same kind for every engine to calibrate on."""

    input: np.ndarray
    output: np.ndarray
    calibration: np.ndarray


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = fields.get("flags", fields.get("Features", "")).split()
    widest = [title for flag, title in VECTOR_EXTENSIONS.items() if flag in flags][:1]
    name = fields.get("model name", platform.machine())
    return ", ".join([name, *widest, f"{os.cpu_count()} logical CPUs", platform.system()])


def relative_distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return ‖actual − expected‖ / ‖expected‖, computed in float64."""
    got, want = actual.astype(np.float64), expected.astype(np.float64)
    if got.shape != want.shape:
        raise ValueError(f"the result has shape {got.shape}, but {want.shape} was expected")
    # np.linalg.norm would wake BLAS threads, which then spin while an engine is being timed.
    return float(np.sqrt(np.square(got - want).sum() / np.square(want).sum()))


def cached(path: Path, write: Callable[[Path], object]) -> Path:
    """Make a file unless it is there. It appears last and at once, so an interrupted one is never taken for whole."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            write(Path(folder, path.name))
            for made in sorted(Path(folder).iterdir(), key=lambda made: made.name == path.name):
                made.replace(path.with_name(made.name))
    return path


def example(case: Case) -> "Example":
    import torch

    from benchmarks.models import NAMED, batched

    torch.set_num_threads(case.threads)
    torch.set_grad_enabled(False)
    model, inputs = NAMED[case.model]()
    return model, batched(inputs, case.batch)


def read_sample(case: Case) -> Sample:
    with np.load(case.folder / "sample.npz") as arrays:
        return Sample(**arrays)


def record_sample(case: Case, x: np.ndarray, output: np.ndarray) -> None:
    """Keep what the model computes, and empty its cache if that has changed."""
    path = case.folder / "sample.npz"
    if path.exists():
        old = read_sample(case)
        pairs = (old.input, x), (old.output, output)
        if not all(then.shape == now.shape and relative_distance(then, now) < 1e-4 for then, now in pairs):
            shutil.rmtree(case.folder)
    random, shape = np.random.default_rng(0), (CALIBRATION_SAMPLES, *x.shape)
    others = random.standard_normal(shape) if x.dtype.kind == "f" else random.integers(x.max() + 1, size=shape)
    cached(path, lambda new: np.savez(new, input=x, output=output, calibration=others.astype(x.dtype)))


def onnx_file(case: Case) -> Path:
    def export(path: Path) -> None:
        import torch

        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        torch.onnx.export(*example(case), path, dynamo=True, external_data=False, verbose=False)

    return cached(case.folder / "model.onnx", export)


def onnx_operators(case: Case) -> set[str]:
    """The kinds of node in the model's export, which tell the variants that could differ on it."""

    def write(path: Path) -> None:
        import onnx

        path.write_text(" ".join(sorted({node.op_type for node in onnx.load(onnx_file(case)).graph.node})))

    return set(cached(case.folder / "operators.txt", write).read_text().split())
