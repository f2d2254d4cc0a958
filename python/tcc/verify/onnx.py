"""Checks a compiled ONNX model against ONNX Runtime, or where that cannot run it, ONNX's reference evaluator."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from tcc import compiler
from tcc.frontend.onnx.elements import as_stored
from tcc.frontend.onnx.importer import model_inputs
from tcc.frontend.onnx.loading import Source, read_model
from tcc.input_shapes import make_arrays
from tcc.module import Module
from tcc.onnx_models import name_inputs
from tcc.relay_ir.errors import TccError

# Relative and absolute tolerance. The absolute one is a share of the result's typical magnitude.
_TOLERANCES = {"float64": (1e-7, 1e-7), "float32": (1e-4, 1e-4), "float16": (4e-3, 4e-3), "bfloat16": (3e-2, 3e-2)}
# Made-up floats are spread this widely, to reach every piece of a function such as HardSwish.
_SPREAD = 4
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


def reference_for(
    model: Source, inputs: Mapping[str, Any], threads: int | None = None, optimize: bool = False
) -> tuple[str, Callable[[], list[Any]]]:
    """The name of an engine that can run the model on these inputs, and a function that does so.

    ONNX Runtime's rewrites of quantised models change their results, so they are off unless it is to be timed.
    """
    try:
        session = runtime_session(model, threads, optimize)
        session.run(None, inputs)
        return "ONNX Runtime", lambda: session.run(None, inputs)
    except Exception:
        # It is missing, or lacks an operator or a type. Its errors have no common base.
        from onnx.reference import ReferenceEvaluator

    def evaluate() -> Any:
        try:
            return ReferenceEvaluator(read_model(model)).run(None, dict(inputs))
        except Exception as error:
            raise TccError(f"ONNX's reference evaluator cannot run the model: {error}.\nCheck the inputs.") from error

    return "ONNX's reference evaluator", evaluate


def assert_agrees(
    module: Module, model: Source, inputs: Mapping[str, Any], rtol: float | None = None, atol: float | None = None
) -> tuple[str, float]:
    """The reference's name and the largest difference from it. Raises AssertionError at the worst element."""
    actual = module.run(*map(as_stored, _leaves(list(inputs.values()))))
    engine, run = reference_for(model, inputs)
    expected = _leaves(run())
    if len(actual) != len(expected):
        raise AssertionError(f"tcc gives {len(actual)} tensors, but {engine} gives {len(expected)}")
    pairs = zip(module.outputs, actual, map(as_stored, expected), strict=True)
    return engine, max((_compare(spec.name, a, b, engine, rtol, atol) for spec, a, b in pairs), default=0)


def _leaves(x: Any) -> list[np.ndarray]:
    return (
        [leaf for part in x for leaf in _leaves(part)] if isinstance(x, list) else [] if x is None else [np.asarray(x)]
    )


def _compare(
    name: str, actual: np.ndarray, expected: np.ndarray, engine: str, rtol: float | None, atol: float | None
) -> float:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise AssertionError(
            f"output '{name}' is {actual.dtype} {actual.shape} from tcc, "
            f"but {expected.dtype} {expected.shape} from {engine}"
        )
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    magnitude = np.abs(np.nan_to_num(theirs, posinf=0, neginf=0))
    relative, share = _TOLERANCES.get(expected.dtype.name, (0, 0))
    typical = float(np.median(magnitude[magnitude > 0])) if magnitude.any() else 1
    rtol, atol = relative if rtol is None else rtol, share * typical if atol is None else atol
    with np.errstate(invalid="ignore"):
        # Large integers can differ by less than float64 shows.
        gap = np.maximum(np.nan_to_num(np.abs(ours - theirs), nan=np.inf), expected.dtype.kind in "iu")
    distance = np.where((actual == expected) | (np.isnan(ours) & np.isnan(theirs)), 0, gap)
    excess = distance - (atol + rtol * magnitude)
    if (excess > 0).any():
        worst = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
        raise AssertionError(
            f"output '{name}' differs from {engine} in {(excess > 0).sum()} of {excess.size} elements "
            f"(rtol {rtol:.3g}, atol {atol:.3g}). The worst is at {worst}: "
            f"tcc gives {actual[worst]}, {engine} gives {expected[worst]}"
        )
    return float(distance.max(initial=0))


def _as_numpy(x: Any) -> Any:
    if isinstance(x, list):
        return [_as_numpy(part) for part in x]
    return None if x is None else np.asarray(x.detach().cpu() if hasattr(x, "detach") else x)


def verify_model(
    model: Source,
    input_data: Any = None,
    *,
    targets: str | Sequence[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """`tcc.verify_model` for ONNX. Without inputs they are made up, and open dimensions are left dynamic."""
    proto = read_model(model)
    names = [x.name for x in model_inputs(proto)]
    given = None if input_data is None else {k: _as_numpy(x) for k, x in name_inputs(names, input_data).items()}
    for target in compiler.targets_to_verify(targets):
        module = compiler.compile(proto, given, target=target, dynamic_shapes=given is None or None)
        try:
            assert_agrees(module, model, _made_up(module) if given is None else given, rtol, atol)
        except AssertionError as error:
            raise AssertionError(f"on target '{target}', {error}") from None


def _made_up(module: Module) -> dict[str, np.ndarray]:
    arrays = make_arrays(zip(module.example_shapes, (spec.dtype for spec in module.inputs), strict=True))
    spread = [np.asarray(x * _SPREAD, x.dtype) if "float" in x.dtype.name else x for x in arrays]
    return {spec.name: x for spec, x in zip(module.inputs, spread, strict=True)}
