"""ONNX's standard back-end interface: `prepare`, `run_model`, `run_node` and `supports_device`.

A model is compiled when it is first run, and again for each new set of input shapes. It is also compiled for each
value of an input that decides a shape or an axis, such as the second input of Reshape, and of no other input.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend import base

from tcc.calls.tensors import common_kind, numpy_dtype
from tcc.compiler import compile_program
from tcc.frontend.onnx.elements import as_stored, numpy_type, storage
from tcc.frontend.onnx.folding import UnknownValueError
from tcc.frontend.onnx.importer import import_onnx, model_inputs
from tcc.frontend.onnx.loading import Source, read_model
from tcc.frontend.onnx.operators import check_operators
from tcc.onnx_models import name_inputs, shape_of
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.program import Entry
from tcc.targets import FOR_DEVICE

_TARGETS = {"CPU": FOR_DEVICE["cpu"], "CUDA": FOR_DEVICE["cuda"]}
_MODULES_KEPT = 32


class PreparedModel(base.BackendRep):
    """`build` turns an entry into a module."""

    def __init__(self, model: Source, build: Callable[[Entry], Callable[..., Any]]) -> None:
        self._model, self._build = read_model(model), build
        check_operators(self._model)
        self._types = {x.name: _element_type(x.type) for x in model_inputs(self._model)}
        self._modules: OrderedDict[str, Callable[..., Any]] = OrderedDict()
        self.specialised: set[str] = set()
        """The inputs that have turned out to decide a shape or an axis."""

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Takes the inputs in order or by name. The outputs can be read in either way too."""
        given = {name: _as_arrays(x) for name, x in name_inputs(list(self._types), inputs).items()}
        stored = {name: _as_stored(name, self._types[name], x) for name, x in given.items()}
        module = self._module_for(given)
        results = module(*(x for name, x in stored.items() if name not in self.specialised))
        ports = self._model.graph.output
        typed = map(
            _as_declared, (_element_type(port.type) for port in ports), [results] if len(ports) == 1 else results
        )
        return base.namedtupledict("Outputs", [port.name for port in ports])(*typed)

    def _module_for(self, given: Mapping[str, Any]) -> Callable[..., Any]:
        while True:
            constants = {name: given[name] for name in sorted(self.specialised)}
            sizes = {name: shape_of(x) for name, x in given.items() if name not in constants}
            key = repr((sizes, [(x.shape, x.dtype.name, x.tobytes()) for x in constants.values()]))
            if key not in self._modules:
                arrays = {name for name in sizes if isinstance(given[name], np.ndarray)}
                try:
                    self._modules[key] = self._build(import_onnx(self._model, sizes, None, constants, arrays))
                except UnknownValueError as error:
                    if not (deciding := arrays.intersection(error.names)):
                        raise
                    self.specialised |= deciding
                    continue
            self._modules.move_to_end(key)
            if len(self._modules) > _MODULES_KEPT:
                self._modules.popitem(last=False)
            return self._modules[key]


def _as_arrays(x: Any) -> Any:
    if isinstance(x, list):
        return [_as_arrays(part) for part in x]
    return None if x is None else numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def _element_type(declared: onnx.TypeProto) -> np.dtype | None:
    """Of a tensor, or of those in a sequence or an optional, if the model says."""
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _element_type(getattr(declared, kind).elem_type)
    return numpy_type(code) if (code := declared.tensor_type.elem_type) else None


def _as_stored(name: str, format: np.dtype | None, x: Any) -> Any:
    """A module takes the bit patterns of types such as float8, so it cannot tell one of those from another."""
    if x is None or isinstance(x, list):
        return x and [_as_stored(name, format, part) for part in x]
    if not x.dtype.isnative or storage(x.dtype).numpy == x.dtype:
        return x
    if x.dtype != format:
        raise TccError(f"input '{name}' has dtype {x.dtype}, but the model declares {format}.\nConvert it to that.")
    return as_stored(x)


def _as_declared(format: np.dtype | None, result: Any) -> Any:
    """A module gives bit patterns too, and may give torch's tensors if it was passed no array."""
    if result is None or isinstance(result, list):
        return result and [_as_declared(format, part) for part in result]
    kind, (tensor,) = common_kind([result], [""])
    array = kind.as_array(tensor).view(numpy_dtype(kind.layout(tensor).dtype))
    return array.view(format) if format is not None and storage(format).numpy == array.dtype else array


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: Source, device: str = "CPU", **options: Any) -> PreparedModel:
        """Of the options, `threads` and `target` mean what they do in `tcc.compile`."""
        if not cls.supports_device(device):
            raise TccError(f"tcc cannot run on the device '{device}' here.\nUse 'CPU'.")
        target, threads = options.get("target", _TARGETS[device.partition(":")[0]].name), options.get("threads")
        return PreparedModel(model, lambda entry: compile_program(entry, target=target, threads=threads))

    @classmethod
    def run_model(cls, model: Source, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **options).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """The option `opset_version` defaults to the newest."""
        arrays = dict(zip(filter(None, node.input), map(_as_arrays, inputs), strict=True))
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, options.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], node.op_type, ports, results), opset_imports=[opset])
        return cls.run_model(onnx.shape_inference.infer_shapes(model), arrays, device, **options)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        target = _TARGETS.get(device.removesuffix(":0"))
        return target is not None and target.runs_here()


prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
supports_device, is_compatible = Backend.supports_device, Backend.is_compatible
