"""Assignment to a tensor's `data`, which gives it other memory and leaves its views with the old."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tcc.frontend.pytorch.effects.heap import Heap
from tcc.frontend.pytorch.tracing.calls import Escape
from tcc.frontend.pytorch.tracing.storage import Cell, make_rivals
from tcc.relay_ir.errors import TccError

if TYPE_CHECKING:
    from tcc.frontend.pytorch.tracing.dispatch import Tracer


class Rebinding:
    def __init__(self, tracer: "Tracer") -> None:
        self.tracer, self._own = tracer, list[Tensor]()

    def assign(self, tensor: Tensor, data: Tensor) -> None:
        tracer = self.tracer
        old, new = tracer.handle(tensor), tracer.handle(data)
        if old.cell is new.cell and old.read() == new.read():  # as after `x.data += 1`
            return
        if tracer.type_of(tensor) != tracer.type_of(data) or tensor.dtype != data.dtype:
            raise Escape("assigns a tensor of another shape or dtype to `data`")
        if tracer.checks.is_in_region or (old.tensor is tensor and tracer.checks.is_home(old.cell)):
            raise Escape("assigns to `data` inside a branch or a loop, or to that of an input")
        if old.tensor is tensor:
            with torch._C._DisableTorchDispatch(), tracer.sizes.unguarded():
                like, assign = new.tensor, vars(torch._C.TensorBase)["data"].__set__
                assign(tensor, tracer.fake(like.shape, like.stride(), like.dtype, like.device, like.storage_offset()))
            tracer.handles[id(tensor)] = replace(new, tensor=tensor)
            return
        # One of the model's own keeps its cell, which is the module's state. So it is the views that move.
        value, left = new.read(), Cell(old.cell.value, old.cell.strides, old.cell.offset)
        for rival in old.cell.rivals:
            rival.rivals.discard(old.cell)
        old.cell.rivals = set()
        for handle in tracer.handles.values():
            if handle.cell is old.cell and handle is not old:
                handle.cell = left
        old.write(value)
        make_rivals(old.cell, new.cell)
        self._own.append(tensor)

    def settle(self, heap: Heap) -> None:
        """At the end of a call."""
        own, self._own = self._own, []
        for tensor in own:
            cell = self.tracer.handle(tensor).cell
            if len(heap.storages.get(heap.storage_of(tensor), ())) > 1 or any(
                each.handle.cell in cell.rivals for each in self.tracer.outside.state
            ):
                raise TccError(
                    "the model assigns to the `data` of one of its tensors, which shares memory with another.\n"
                    "Assign a clone(), to a tensor that has memory of its own."
                )
            for rival in cell.rivals:
                rival.rivals.discard(cell)
            cell.rivals = set()
