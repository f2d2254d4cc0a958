"""Runs ONNX models in ONNX Runtime, or where that cannot run them, in ONNX's reference evaluator."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import onnx

from tcc.frontend.onnx.loading import Source, read_model
from tcc.relay_ir.errors import TccError

Engine = Callable[[Mapping[str, Any]], list[Any]]
_ERRORS_ONLY = 4


def runtime_session(model: Source, threads: int | None = None, optimize: bool = True) -> Any:
    """An ONNX Runtime session on the CPU."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, _ERRORS_ONLY
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else os.fspath(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def engine_for(
    model: Source, inputs: Mapping[str, Any], threads: int | None = None, optimize: bool = False
) -> tuple[str, Engine]:
    """The name of an engine that can run the model on inputs like these, and a function that does so.

    ONNX Runtime's rewrites of quantised models change their results, so they are off unless it is to be timed.
    """
    try:
        run = partial(runtime_session(model, threads, optimize).run, None)
        run(inputs)
        return "ONNX Runtime", run
    except Exception:
        # It is missing, or lacks an operator or a type. Its errors have no common base.
        from onnx.reference import ReferenceEvaluator

    def evaluate(inputs: Mapping[str, Any]) -> Any:
        try:
            with np.errstate(all="ignore"):
                return ReferenceEvaluator(read_model(model)).run(None, dict(inputs))
        except Exception as error:
            advice = "Check the inputs." if find_spec("onnxruntime") else "Install onnxruntime, which runs more models."
            raise TccError(f"ONNX's reference evaluator cannot run the model: {error}.\n{advice}") from error

    return "ONNX's reference evaluator", evaluate
