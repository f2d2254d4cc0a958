"""Runs a captured program on the reference interpreter, and compares any compiled form with eager PyTorch."""

import copy
from itertools import combinations

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from tcc import TccError
from tcc.frontend.pytorch import trees
from tcc.frontend.pytorch.capture import capture
from tcc.frontend.pytorch.sources import open_source
from tcc.frontend.pytorch.tensors import to_array
from tcc.relay_ir.interpreter import interpret
from tcc.relay_ir.program import Record, Slot, Update
from tcc.relay_ir.symbolic import free, holds, stride_of, substitute
from tcc.relay_ir.verifier import verify


class Interpreted:
    """Is made and called like a compiled module, but needs no C compiler and shows faults of the frontend alone."""

    def __init__(self, model, example_inputs=None, dynamic_shapes=None):
        self.program = capture(open_source(model, example_inputs, dynamic_shapes))
        self.state = list(self.program.state)
        verify(self.program.graph)

    def __call__(self, *args, **kwargs):
        program, signature = self.program, self.program.signature
        given, inputs = dict(zip(signature.positional, args, strict=False)) | kwargs, []
        for name in signature.arguments:
            trees.describe(given[name], name, lambda _, leaf: inputs.append(leaf) if torch.is_tensor(leaf) else None)
        inputs = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in inputs]
        sizes = self._sizes(inputs)
        measures = program.graph.measures
        graph = program.graph.with_outputs([*measures, *program.graph.outputs])
        outputs = interpret(graph, [*map(to_array, inputs), *self.state], sizes)
        sizes |= {measure.op.symbol: int(outputs.pop(0)) for measure in measures}
        for role, new in zip(program.output_roles, outputs, strict=True):
            if not isinstance(role, Update):
                continue
            if (number := role.input) < len(inputs):
                inputs[number].copy_(_tensor(new))
            else:
                self.state[number - len(inputs)] = new
        buffers, results = [*map(_tensor, outputs)], []
        for result in signature.results:
            base = (inputs if result.of_input else buffers)[result.source]
            shape, strides = ([substitute(size, sizes) for size in each] for each in (result.shape, result.strides))
            start = base.storage_offset() * base.element_size() // result.dtype.size + substitute(result.offset, sizes)
            window = torch.empty(0, dtype=getattr(torch, result.dtype.value))
            results.append(window.set_(base.untyped_storage(), start, shape, strides))
        return _arranged(signature.returns, results)

    def _sizes(self, inputs):
        sizes = {}
        for value, tensor in zip(self.program.graph.inputs, inputs, strict=False):
            for dim, size in zip(value.shape, tensor.shape, strict=True):
                for symbol in free(dim):
                    sizes[symbol] = (size - substitute(dim, {symbol: 0})) // stride_of(dim, symbol)
        for value, tensor in zip(self.program.graph.inputs, inputs, strict=False):
            if tuple(substitute(dim, sizes) for dim in value.shape) != tensor.shape:
                raise TccError(f"needs the shape {value.shape}")
        for symbol in self.program.sizes:
            if not symbol.lo <= sizes[symbol] <= symbol.hi:
                raise TccError(f"needs {symbol} from {symbol.lo} to {symbol.hi}")
        for condition in self.program.signature.conditions:
            if not holds(condition.dim, condition.relation, sizes):
                raise TccError(f"needs {condition.text}")
        return sizes


def _tensor(array):
    array = np.array(array, order="C")
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _arranged(tree, results):
    if isinstance(tree, Slot):
        result = results[tree.index]
        return result.item() if tree.is_number else torch.view_as_complex(result) if tree.is_complex else result
    if isinstance(tree, Record):
        tree = tuple(tree.fields.values()) if tree.is_tuple else tree.fields
    if isinstance(tree, dict):
        return {key: _arranged(item, results) for key, item in tree.items()}
    return type(tree)(_arranged(item, results) for item in tree) if isinstance(tree, tuple | list) else tree


def sharing(tensors):
    """The pairs that have one storage."""
    stored = [(n, x.untyped_storage()) for n, x in enumerate(tensors) if torch.is_tensor(x) and x.numel()]
    spans = [(n, storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for n, storage in stored]
    return [(a[0], b[0]) for a, b in combinations(spans, 2) if a[1] < b[2] and b[1] < a[2]]


def assert_agrees(compiled, eager, inputs, **tolerances):
    """Compares values, shapes, dtypes, the inputs after the call, and which tensors share storage."""
    ours = copy.deepcopy(inputs)
    assert_same_call((compiled(*ours), ours), eager, inputs, **tolerances)


def assert_same_call(call, eager, inputs, **tolerances):
    """`call` is what a compiled form returned for copies of the inputs, and those copies afterwards."""
    actual, theirs = tree_leaves(call), copy.deepcopy(inputs)
    with torch.no_grad():
        expected = tree_leaves((eager(*theirs), theirs))
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        if torch.is_tensor(wanted) or isinstance(wanted, float):
            loose = {"rtol": 1e-4, "atol": 1e-5} if torch.as_tensor(wanted).dtype.to_real() == torch.float32 else {}
            torch.testing.assert_close(got, wanted, equal_nan=True, **tolerances or loose)
        else:
            assert (got, type(got)) == (wanted, type(wanted))
    assert sharing(actual) == sharing(expected)


def check(model, *inputs, **tolerances):
    """Captures the model, and holds it to eager on the example."""
    compiled = Interpreted(model, inputs)
    assert_agrees(compiled, model, inputs, **tolerances)
    return compiled
