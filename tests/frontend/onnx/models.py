"""Small ONNX models written as text, and their comparison with ONNX's own evaluator."""

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from benchmarks.onnx_nodes import interpreted
from tcc.onnx_backend import PreparedModel


def parse(text, opset=21, functions="", **weights):
    """`text` is "(inputs) => (outputs) { nodes }". The keywords become initializers."""
    imports = f'["" : {opset}, "local" : 1]' if functions else f'["" : {opset}]'
    imports = imports.replace("]", ', "com.microsoft" : 1]') if "com.microsoft" in text else imports
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> model {text} {functions}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def floats(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), np.float32)


def made_up(model):
    """Floats for inputs of fixed shapes."""
    shapes = [[d.dim_value for d in x.type.tensor_type.shape.dim] for x in model.graph.input]
    return [floats(*shape, seed=n) for n, shape in enumerate(shapes)]


def named(model, inputs):
    return {x.name: np.asarray(value) for x, value in zip(model.graph.input, inputs, strict=True)}


def reference(model, *inputs):
    return ReferenceEvaluator(model).run(None, named(model, inputs))


def through_interpreter(model, *inputs):
    return tuple(PreparedModel(model, interpreted).run(inputs))


def assert_close(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual if isinstance(actual, tuple) else [actual], expected, strict=True):
        np.testing.assert_allclose(ours, np.asarray(theirs), tolerance, tolerance, strict=True)
