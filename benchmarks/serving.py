"""Measure what matters beside latency: start-up, memory, a busy neighbour, idling, and the matmuls' share of peak."""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import tcc
from benchmarks.cases import Case, onnx_file
from benchmarks.engines import load_eager
from benchmarks.models import MODELS
from tcc.inspection.peaks import measure_limits

THREADS = 2
REPEATS = 5
PEAK_ROUNDS = 41

# Each runs in a fresh process. Its peak memory comes from /proc, since getrusage counts the parent's too.
_PROBE = """
import sys, time, numpy
x = numpy.ones((1, 3, 224, 224), "float32")
{imports}
started = time.perf_counter()
{first_result}
print(time.perf_counter() - started, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
_STARTS = {
    "tcc": ("from tcc import load", f"load(sys.argv[1], threads={THREADS})(x)"),
    "ONNX Runtime": (
        "import os; os.environ['ORT_DISABLE_TELEMETRY'] = '1'; import onnxruntime as ort",
        f"options = ort.SessionOptions(); options.intra_op_num_threads = {THREADS}\n"
        "session = ort.InferenceSession(sys.argv[1], options); session.run(None, {session.get_inputs()[0].name: x})",
    ),
}


def _start_up(engine: str, model: Path) -> str:
    imports, first_result = _STARTS[engine]
    command = [sys.executable, "-c", _PROBE.format(imports=imports, first_result=first_result), str(model)]
    runs = [subprocess.check_output(command, text=True).split() for _ in range(REPEATS)]
    seconds, kilobytes = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    return f"{seconds:.3f} s, {kilobytes * 1024 / 1e6:.0f} MB"


def _latency(call: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(call, number=1, repeat=40))


def _slowdown_beside_a_busy_process(call: Callable[[], object]) -> float:
    quiet = _latency(call)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            time.sleep(0.2)
            return _latency(call) / quiet
        finally:
            busy.kill()


def _rate_and_peak(module: tcc.Module, inputs: list[object]) -> tuple[float, float]:
    """The peak is measured anew just before and after, since it drifts. The higher one counts."""
    before = measure_limits(THREADS, 1 << 20).flops
    times = [(kernel.flops, seconds) for kernel, seconds in module.profile(*inputs, calls=3) if "matmul" in kernel.name]
    peak = max(before, measure_limits(THREADS, 1 << 20).flops)
    return sum(flops for flops, _ in times) / sum(seconds for _, seconds in times), peak


def _compiled(name: str) -> tuple[tcc.Module, list[object]]:
    model, inputs = MODELS[name]()
    return tcc.compile(model, inputs, threads=THREADS), [x.numpy() for x in inputs]


def main() -> None:
    rows = {}
    load_eager(case := Case("resnet50", 1, THREADS))
    with tempfile.TemporaryDirectory() as folder:
        _compiled("resnet50")[0].save(saved := Path(folder, "resnet50.tcc"))
        for engine, model in (("tcc", saved), ("ONNX Runtime", onnx_file(case))):
            rows[f"ResNet-50 from load to first result, and peak memory: {engine}"] = _start_up(engine, model)

    for name in ("resnet50", "mobilenet_v3_large", "bert_base"):
        module, inputs = _compiled(name)
        slowdown = _slowdown_beside_a_busy_process(lambda: module(*inputs))  # noqa: B023
        rows[f"Latency beside one busy process, over the quiet figure: {name}"] = f"{slowdown:.2f}×"

    time.sleep(0.1)
    used = time.process_time()
    time.sleep(1)
    rows["CPU time of an idle module in one second"] = f"{(time.process_time() - used) * 1e3:.2f} ms"

    rates, peaks = zip(*(_rate_and_peak(module, inputs) for _ in range(PEAK_ROUNDS)), strict=True)
    for title, pick in (("median", statistics.median), ("best", max)):
        result = f"{pick(rates) / 1e9:.0f} GFLOP/s, {pick(rates) / pick(peaks):.0%} of {pick(peaks) / 1e9:.0f}"
        rows[f"BERT-base's matmuls with their epilogues, and the multiply-add peak: the {title} of each"] = result
    print("| measure | result |", "|---|---|", *(f"| {name} | {value} |" for name, value in rows.items()), sep="\n")


if __name__ == "__main__":
    main()
