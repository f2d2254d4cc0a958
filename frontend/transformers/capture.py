"""Makes a generator's entries, and the description by which they are run.

The caches are arguments that a step writes in place, so that whoever runs it owns their memory. A step takes `ids` and
`positions` [batch, count], a `mask` [batch, total] over all the tokens so far, the encoder's memories and the caches.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.export import Dim

from tcc.frontend.pytorch.capture import FrozenSizeError, capture_internal
from tcc.frontend.pytorch.sources import Source
from tcc.frontend.pytorch.tracing.run import Stopped
from tcc.frontend.transformers import positions
from tcc.frontend.transformers.caches import Place, refusal
from tcc.frontend.transformers.encoders import BATCH
from tcc.frontend.transformers.interfaces import evaluating, substituted
from tcc.frontend.transformers.steps import Step
from tcc.frontend.transformers.weights import Widening, narrow_tensors, replaced
from tcc.relay_ir.errors import InvalidGraphError, TccError
from tcc.relay_ir.passes.fold_constants import widen_weights
from tcc.relay_ir.program import Entry
from tcc.relay_ir.symbolic import holds, substitute

_COUNT, _TOTAL = 7, 61  # of the example
_UNLIMITED = 1 << 16
_MOST_STEPS = 6


class _Sizes(NamedTuple):
    batch: int
    count: int  # type: ignore[assignment]
    total: int


def capture_generator(
    model: Any, max_length: int | None = None, cache_dtype: torch.dtype = torch.float32
) -> tuple[list[Entry], dict[str, Any]]:
    """The entry `encode`, if the model has an encoder, and the steps. Changes nothing of the model.

    A model of 16-bit weights is computed as if it had been converted to float32.
    """
    narrow, stated = narrow_tensors(model), positions.stated_limit(model.config.get_text_config(True))
    if max_length and (limit := positions.dynamic_limit(model)) and max_length > limit:
        raise TccError(
            f"the model has dynamic rotary scaling, so past {limit} tokens its results depend on its earlier calls.\n"
            f"Pass a max_length of at most {limit}, or configure it for linear or yarn scaling."
        )
    with evaluating(model):
        layers = list(model.modules())
        with Widening(narrow) if narrow else nullcontext():
            step = Step(model)
            if list(model.modules()) != layers:
                raise refusal("replaces some of its layers for good when it is given a short text")
            unsafe = step.unsafe()
        places = [_stored(place, cache_dtype) for place in step.places]
        with substituted(model), positions.unscaled(model), _explaining():
            tracer = _Tracer(step, places, narrow)
            steps = tracer.steps(max_length := max_length or stated or _UNLIMITED, stated, "chunks" in unsafe)
        description = {
            "steps": [entry.name for entry in steps],
            "caches": [{"dtype": str(x.dtype).removeprefix("torch."), "shape": list(x.shape)} for x in places],
            "packed": any(place.field == "compressed_states" for place in places),
            "max_length": max_length,
            "vocabulary": steps[0].signature.results[0].shape[-1],
            "model_type": model.config.model_type,
            "unsafe": unsafe,
        }
        if (length := positions.switching_length(model)) and max_length > length:
            unsafe["chunks"] = f"the model's rotary frequencies change past {length} tokens, for all of a step"
            description["reread_after"] = length if positions.rereads_at(model, step.own, length) else None
    return [*tracer.encoders, *steps], description


@contextmanager
def _explaining() -> Iterator[None]:
    """The tracer's advice is for those who choose dynamic sizes and write the model."""
    try:
        yield
    except FrozenSizeError as error:
        raise refusal("has code that fixes the size of its batch or the length of its text") from error
    except Stopped as error:
        raise refusal(f"runs in PyTorch, but {str(error).splitlines()[0].rstrip('.')}") from error
    except InvalidGraphError as error:
        raise refusal("has sizes that tcc cannot relate to each other") from error


def _stored(place: Place, cache_dtype: torch.dtype) -> Place:
    """Keys and values are narrowed, but never widened. Errors in a recurrent state would add up."""
    is_narrowed = place.key is None and cache_dtype.itemsize < place.dtype.itemsize
    return place._replace(dtype=cache_dtype) if is_narrowed else place


class _Tracer:
    def __init__(self, step: Step, places: list[Place], narrow: list[torch.Tensor]) -> None:
        self.step, self.places, self.narrow, self.model = step, places, narrow, step.model
        self.rewritten, self.batch = positions.rewritten_buffers(self.model), Dim("batch", min=1)
        self.encoders: list[Entry] = []
        self.memory_axes: list[dict[int, Any]] = []
        if encoder := step.encoder:
            axes = {0: self.batch} | ({1: Dim("source", min=1)} if encoder.has_mask else {})
            self.encoders = [self._entry("encode", encoder, {name: (x, axes) for name, x in encoder.inputs.items()})]
            shapes = [result.shape for result in self.encoders[0].signature.results]
            lengths = dict.fromkeys(size for shape in shapes for size in shape[1:] if not isinstance(size, int))
            dims = {size: Dim(f"source{n or ''}", min=1) for n, size in enumerate(lengths)}
            self.memory_axes = [{axis: dims[n] for axis, n in enumerate(shape) if n in dims} for shape in shapes]

    def steps(self, max_length: int, stated: int | None, reads_whole: bool) -> list[Entry]:
        """Most models need one. Where a model's code branches on sizes, each way has its own."""
        entries: list[Entry] = []
        for sizes in _needed(max_length, min(stated or _TOTAL, _TOTAL), self.step.is_serial, reads_whole):
            if any(_serves(entry, sizes) for entry in entries):
                continue
            if len(entries) == _MOST_STEPS:
                raise refusal("takes too many different ways through its code as its text grows")
            name = f"step{len(entries) or ''}"
            try:
                try:
                    entries.append(self._step(name, sizes, is_fixed=False))
                except FrozenSizeError:
                    if not entries:
                        raise
                    entries.append(self._step(name, sizes, is_fixed=True))  # an edge of the range may be a case apart
            except TccError as error:
                if stated and sizes.total > stated:
                    raise TccError(
                        f"the model takes at most {stated} tokens, but max_length is {max_length}.\nPass a smaller one."
                    ) from error
                raise
        return entries

    def _step(self, name: str, sizes: _Sizes, is_fixed: bool) -> Entry:
        """Sizes of 1 are fixed, and with `is_fixed` so is the number of tokens."""

        def argument(shape: tuple[int, ...], dtype: torch.dtype, axes: dict[int, Any]) -> Any:
            example = torch.empty(shape, dtype=dtype, device=self.model.device)
            return example, {axis: dim for axis, dim in ({0: self.batch} | axes).items() if shape[axis] != 1}

        count, total = (None if is_fixed else Dim(each, min=1) for each in ("count", "total"))
        capacity = Dim("capacity", min=1)
        arguments = {
            "ids": argument((sizes.batch, sizes.count), torch.int64, {1: count}),
            "positions": argument((sizes.batch, sizes.count), torch.int64, {1: count}),
            "mask": argument((sizes.batch, sizes.total), torch.int64, {1: total}),
        }
        for n, (x, axes) in enumerate(zip(self.step.memories, self.memory_axes, strict=True)):
            arguments[f"memory{n}"] = argument((sizes.batch, *x.shape[1:]), x.dtype, axes)
        for n, place in enumerate(self.places):
            axes = {1 + axis: capacity for axis, size in enumerate(place.shape) if size is None}
            arguments[f"cache{n}"] = argument(place.sized(sizes.batch, sizes.total + 66), place.dtype, axes)
        return self._entry(name, self.step, arguments)

    def _entry(self, name: str, function: Callable[..., Any], arguments: dict[str, Any]) -> Entry:
        """Each argument is an example and its dynamic axes."""

        def traced(*args: Any) -> Any:
            others = {id(x): x.clone() for x in self.rewritten} | {id(x): x.float() for x in self.narrow}
            with replaced(self.model, others):
                return function(*args)

        examples, axes = zip(*arguments.values(), strict=True)
        entry = capture_internal(Source(traced, traced, self.model, examples, {}, tuple(arguments), axes))
        if entry.state:
            raise refusal("keeps state outside its cache")
        return replace(entry, name=name, graph=widen_weights(entry.graph) if self.narrow else entry.graph)


def _needed(max_length: int, total: int, is_serial: bool, reads_whole: bool) -> Iterator[_Sizes]:
    """Samples of the sizes that must be served, with the best example first. A prompt can be read token by token."""
    edges = {n + extra for n in (1 << bits for bits in range(max_length.bit_length())) for extra in (0, 1)}
    totals = sorted({n for n in edges if n < max_length} | {max_length}, key=lambda n: abs(n - _TOTAL))
    if not is_serial:
        yield _Sizes(BATCH, total if reads_whole else min(_COUNT, total // 2), total)
    for batch in (BATCH, 1):
        yield from (_Sizes(batch, 1, n) for n in (total, *totals))
        if not is_serial:
            yield from (_Sizes(batch, n, n) for n in (totals if reads_whole else [min(_COUNT, total)]))


def _serves(entry: Entry, sizes: _Sizes) -> bool:
    given = sizes._asdict() | {"capacity": sizes.total}
    values = {symbol: given[symbol.name] for symbol in entry.sizes if symbol.name in given}
    ids, _, mask, *_ = entry.arguments
    fits = tuple(substitute(size, values) for size in (*ids.shape, mask.shape[1])) == sizes
    return fits and all(holds(x.dim, x.relation, values) for x in entry.signature.conditions)
