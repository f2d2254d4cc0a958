"""OpenVINO: from the ONNX export or converted from PyTorch, in float32 or bf16, and quantised by NNCF."""

import logging
import os
import time
from importlib.metadata import version
from pathlib import Path

from benchmarks.cases import Case, Runner, cached, example, onnx_file, onnx_operators, read_sample

_REST_IN_BF16 = ", the rest in bf16"


def variants(case: Case) -> list[str]:
    import openvino

    # Its own converter keeps attention and linear layers whole. Quantising takes long, so only the first is.
    sources = ["from PyTorch", "from ONNX"] if "MatMul" in onnx_operators(case) else ["from ONNX"]
    if case.precision == "int8" and "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        return [sources[0], sources[0] + _REST_IN_BF16]
    return sources[:1] if case.precision == "int8" else sources


def load(case: Case, variant: str) -> Runner:
    import openvino

    source = variant.removesuffix(_REST_IN_BF16)
    path = onnx_file(case) if source == "from ONNX" else _converted(case)
    # Without the precision hint, OpenVINO drops to bfloat16 on CPUs that have it.
    floats = "bf16" if case.precision == "bf16" or source != variant else "f32"
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": floats, "INFERENCE_NUM_THREADS": case.threads}
    started = time.perf_counter()
    if case.precision == "int8":
        path = cached(case.path("nncf", f"{source}.xml"), lambda new: _quantise(case, path, new))
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    inputs = [read_sample(case).input]
    return Runner(lambda: request.infer(inputs, share_inputs=True), started, unwrap=lambda outputs: outputs[0])


def _converted(case: Case) -> Path:
    import openvino

    def convert(path: Path) -> None:
        model, (x,) = example(case)
        converted = openvino.convert_model(model, example_input=x, input=[list(x.shape)])
        openvino.save_model(converted, path, compress_to_fp16=False)

    # Like the export to ONNX, this is no part of the time to compile.
    return cached(case.folder / f"openvino-{version('openvino')}" / "model.xml", convert)


def _quantise(case: Case, source: Path, path: Path) -> None:
    os.environ["NNCF_CI"] = "1"  # turns its telemetry off
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    samples = list(read_sample(case).calibration)
    kind = nncf.ModelType.TRANSFORMER if "Softmax" in onnx_operators(case) else None
    model = openvino.Core().read_model(source)
    model = nncf.quantize(model, nncf.Dataset(samples), subset_size=len(samples), model_type=kind)
    openvino.save_model(model, path, compress_to_fp16=False)
