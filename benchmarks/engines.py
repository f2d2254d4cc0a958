"""How each engine of the race loads a model, at its best float32 settings.

Imports are local so that a worker process holds one engine's libraries and thread pool, and no other's.
"""

import logging
import os
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from benchmarks.models import Example

ONNX_CACHE = Path(__file__).resolve().parent.parent / "build" / "race"
#: Holds PyTorch, Inductor and OpenVINO to AVX2. ONNX Runtime has no such setting, nor has the MLAS inside OpenVINO.
AVX2_ONLY = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}


@dataclass(frozen=True)
class Case:
    """One model at one batch size, on a number of threads."""

    model: str
    batch: int
    threads: int
    cpu: str = "native"  # that tcc builds for

    @property
    def onnx_path(self) -> Path:
        return ONNX_CACHE / f"torch-{version('torch')}" / f"{self.model}-batch{self.batch}.onnx"

    @property
    def sample_path(self) -> Path:
        """The inputs, then eager's output, of the model from which the ONNX file was exported."""
        return self.onnx_path.with_suffix(".npz")


@dataclass(frozen=True)
class Runner:
    """A loaded model. `call` is what a user would write; `unwrap` takes the one output from what it returns."""

    call: Callable[[], Any]
    compile_started: float
    unwrap: Callable[[Any], Any] = lambda output: output
    arena_bytes: int | None = None


@dataclass(frozen=True)
class Engine:
    title: str
    load: Callable[[Case], Runner]
    packages: tuple[str, ...]
    reads_onnx: bool = False


def _example(case: Case) -> "Example":
    import torch

    from benchmarks.models import NAMED, batched

    torch.set_num_threads(case.threads)
    torch.set_grad_enabled(False)
    model, inputs = NAMED[case.model]()
    return model, batched(inputs, case.batch)


def _read_sample(case: Case) -> list[np.ndarray]:
    with np.load(case.sample_path) as arrays:
        return list(arrays.values())


def _export_is_current(case: Case, sample: list[np.ndarray]) -> bool:
    """Judge the cached file by what its model computed, so that any change to the model is noticed."""
    from benchmarks.models import relative_error

    if not (case.onnx_path.exists() and case.sample_path.exists()):
        return False
    cached = _read_sample(case)
    if [array.shape for array in cached] != [array.shape for array in sample]:
        return False
    return all(relative_error(old, new) < 1e-5 for old, new in zip(cached, sample, strict=True))


def _export_onnx(case: Case, example: "Example") -> None:
    import torch

    model, inputs = example
    sample = [tensor.numpy() for tensor in (*inputs, model(*inputs))]
    if _export_is_current(case, sample):
        return
    case.onnx_path.parent.mkdir(parents=True, exist_ok=True)
    # The sample appears last and at once, so an interrupted export is never taken for a finished one.
    case.sample_path.unlink(missing_ok=True)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, inputs, case.onnx_path, dynamo=True, external_data=False, verbose=False)
    unfinished = case.sample_path.with_suffix(".tmp.npz")
    np.savez(unfinished, *sample)
    unfinished.replace(case.sample_path)


def load_eager(case: Case, export_onnx: bool = False) -> Runner:
    """Load the reference. Having the model at hand, it also exports it for the engines that read ONNX."""
    model, inputs = example = _example(case)
    if export_onnx:
        _export_onnx(case, example)
    return Runner(partial(model, *inputs), time.perf_counter())


def load_tcc(case: Case) -> Runner:
    import tcc

    model, inputs = _example(case)
    started = time.perf_counter()
    module = tcc.compile(model, inputs, cpu=case.cpu, threads=case.threads)
    return Runner(partial(module, *(x.numpy() for x in inputs)), started, arena_bytes=module.arena_bytes)


def load_tcc_onnx(case: Case) -> Runner:
    import tcc

    *inputs, _ = _read_sample(case)
    started = time.perf_counter()
    module = tcc.compile(case.onnx_path, cpu=case.cpu, threads=case.threads)
    return Runner(partial(module, *inputs), started, arena_bytes=module.arena_bytes)


def load_inductor(case: Case) -> Runner:
    import torch
    from torch._inductor import config

    # Dynamo reads `freezing` too, before the options of `torch.compile` take effect.
    config.freezing = True
    config.cpp_wrapper = True
    torch.compiler.reset()
    model, inputs = _example(case)
    started = time.perf_counter()
    return Runner(partial(torch.compile(model, fullgraph=True, dynamic=False), *inputs), started)


def load_onnxruntime(case: Case) -> Runner:
    # The variable covers start-up, which is over before the function can be called.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    *inputs, _ = _read_sample(case)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = case.threads
    started = time.perf_counter()
    session = onnxruntime.InferenceSession(case.onnx_path, options, providers=["CPUExecutionProvider"])
    feed = {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return Runner(partial(session.run, None, feed), started, unwrap=lambda outputs: outputs[0])


def load_openvino(case: Case) -> Runner:
    import openvino

    *inputs, _ = _read_sample(case)
    # Without the precision hint, OpenVINO drops to bfloat16 on CPUs that have it.
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": case.threads}
    started = time.perf_counter()
    request = openvino.Core().compile_model(case.onnx_path, "CPU", config).create_infer_request()
    return Runner(partial(request.infer, inputs, share_inputs=True), started, unwrap=lambda outputs: outputs[0])


ENGINES = {
    "eager": Engine("eager", load_eager, ("torch",)),
    "tcc": Engine("tcc", load_tcc, ("tcc",)),
    "tcc-onnx": Engine("tcc from ONNX", load_tcc_onnx, ("tcc", "onnx", "onnxscript"), reads_onnx=True),
    "inductor": Engine("Inductor", load_inductor, ("torch",)),
    "onnxruntime": Engine("ONNX Runtime", load_onnxruntime, ("onnxruntime", "onnx", "onnxscript"), reads_onnx=True),
    "openvino": Engine("OpenVINO", load_openvino, ("openvino", "onnx", "onnxscript"), reads_onnx=True),
}
PEERS = ("inductor", "onnxruntime", "openvino")
