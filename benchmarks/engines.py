"""The engines of the race, and how eager PyTorch and tcc load a model.

Imports are local so that a worker process holds one engine's libraries and thread pool, and no other's.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from benchmarks.cases import PRECISIONS, Case, Runner, example, onnx_file, read_sample, record_sample
from benchmarks.peers import inductor, ort, vino

#: Holds PyTorch, Inductor and OpenVINO to AVX2. ONNX Runtime has no such setting, nor has the MLAS inside OpenVINO.
AVX2_ONLY = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
_EXPORT = ("onnx", "onnxscript")


@dataclass(frozen=True)
class Engine:
    title: str
    load: Callable[..., Runner]  # takes a case, and for a peer the name of a variant
    packages: tuple[str, ...]
    precisions: tuple[str, ...] = PRECISIONS  # of the races that it takes part in
    variants: Callable[[Case], list[str]] | None = None


def load_eager(case: Case) -> Runner:
    """Load the reference, which is always float32, and record its answer for the others."""
    model, (x,) = example(case)
    record_sample(case, x.numpy(), model(x).numpy())
    return Runner(partial(model, x), time.perf_counter())


def load_tcc(case: Case, calibrated: bool = True) -> Runner:
    import torch

    import tcc

    model, (x,) = example(case)
    precision = None if case.precision == "float32" else case.precision
    calibration = list(torch.from_numpy(read_sample(case).calibration)) if calibrated and precision == "int8" else None
    started = time.perf_counter()
    module = tcc.compile(model, x, cpu=case.cpu, threads=case.threads, precision=precision, calibration=calibration)
    return Runner(partial(module, x.numpy()), started, arena_bytes=module.arena_bytes)


def load_tcc_float32(case: Case) -> Runner:
    return load_tcc(replace(case, precision="float32"))


def load_tcc_onnx(case: Case) -> Runner:
    import tcc

    path = onnx_file(case)
    started = time.perf_counter()
    module = tcc.compile(path, cpu=case.cpu, threads=case.threads)
    return Runner(partial(module, read_sample(case).input), started, arena_bytes=module.arena_bytes)


ENGINES = {
    "eager": Engine("eager", load_eager, ("torch",)),
    "tcc": Engine("tcc", load_tcc, ("tcc",)),
    "tcc-onnx": Engine("tcc from ONNX", load_tcc_onnx, ("tcc", *_EXPORT), ("float32",)),
    "tcc-dynamic": Engine("tcc uncalibrated", partial(load_tcc, calibrated=False), ("tcc",), ("int8",)),
    "tcc-float32": Engine("tcc in float32", load_tcc_float32, ("tcc",), ("bf16", "int8")),
    "inductor": Engine("Inductor", inductor.load, ("torch",), ("float32", "bf16"), inductor.variants),
    "onnxruntime": Engine("ONNX Runtime", ort.load, ("onnxruntime", *_EXPORT), ("float32", "int8"), ort.variants),
    "openvino": Engine("OpenVINO", vino.load, ("openvino", "nncf", *_EXPORT), PRECISIONS, vino.variants),
}
PEERS = tuple(name for name, engine in ENGINES.items() if engine.variants)
