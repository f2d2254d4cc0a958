"""Finds out whether a model notices what a compiled module would by default ignore in its arguments.

Where its code gives cause, it is traced again with that one thing changed. Unless the entries are proved the same,
each call must be like the example in that.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tcc.frontend.pytorch import trees
from tcc.frontend.pytorch.equivalence import same_function
from tcc.frontend.pytorch.sizes.short_cuts import Settled
from tcc.frontend.pytorch.sources import Source
from tcc.frontend.pytorch.tracing.control import ACTIVE
from tcc.frontend.pytorch.tracing.run import named_arguments
from tcc.relay_ir.errors import TccError, UnsupportedOpError
from tcc.relay_ir.program import Entry, Strictness

Arguments = dict[str, Any]
Change = Callable[[Arguments], Arguments]

_MOST_PAIRED, _MOST_ROTATIONS = 4, 8
_TELLS_SEQUENCES_APART = ("list", "tuple", "type", "__class__", "MutableSequence")


def with_demands(main: Settled, settle: Callable[[Source], Settled]) -> Settled:
    probe, trace = _Probe(main, settle), main.trace
    demands = {
        Strictness.ORDER: probe.notices_order(),
        Strictness.KINDS: probe.notices_kinds(),
        Strictness.IDENTITY: trace.watcher.compares_objects and probe.notices_identity(),
        Strictness.STRIDES: trace.tracer.layouts.may_matter and probe.notices_strides(),
    }
    if demands[Strictness.IDENTITY] and len(set(map(id, trace.examples.values()))) < len(trace.examples):
        main = settle(replace(trace.source, keeps_twins=True))
    cells = [handle.cell for _, handle in main.trace.inputs.values()]
    signature = replace(
        main.entry.signature,
        demands=frozenset(demand for demand, is_made in demands.items() if is_made),
        compacted=frozenset(n for n, cell in enumerate(cells) if cell in main.trace.tracer.layouts.compacted),
    )
    return replace(main, entry=replace(main.entry, signature=signature))


class _Probe:
    def __init__(self, main: Settled, settle: Callable[[Source], Settled]) -> None:
        self.main, self.trace, self.source, self.settle = main.entry, main.trace, main.trace.source, settle
        self.containers = list(_containers(list(named_arguments(self.source).values())))[1:]

    def notices_order(self) -> bool:
        loose = [name for name in self.source.kwargs if name not in self.source.parameters]
        longest = max([len(loose), *(len(each) for each in self.containers if isinstance(each, dict))])
        # Each pair of keys comes in both orders, and each key comes first and last.
        orders = [partial(_rotated, n) for n in range(1, min(longest, _MOST_ROTATIONS))]
        orders += [partial(_rotated, None)] * (longest > 2)
        return any(self._differs(partial(self._reordered, order)) for order in orders)

    def _reordered(self, order: Callable[[list[Any]], list[Any]], arguments: Arguments) -> Arguments:
        def change(node: Any) -> Any:
            return {key: node[key] for key in order(list(node))} if isinstance(node, dict) else node

        changed = {name: _mapped(each, change) for name, each in arguments.items()}
        names = list(changed)
        return {name: changed[name] for name in names[: len(self.source.args)] + order(names[len(self.source.args) :])}

    def notices_kinds(self) -> bool:
        def change(node: Any) -> Any:
            return tuple(node) if type(node) is list else list(node) if type(node) is tuple else node

        if not any(type(each) in (list, tuple) for each in self.containers):
            return False
        has_cause = self.main.signature.writes or not self.trace.watcher.names.isdisjoint(_TELLS_SEQUENCES_APART)
        return bool(has_cause) and self._differs(lambda given: {name: _mapped(x, change) for name, x in given.items()})

    def _differs(self, change: Change) -> bool:
        try:
            return bool(self.main.signature.writes) or not same_function(self.main, self._entry(change, False))
        except TccError:
            return True

    def notices_identity(self) -> bool:
        groups: dict[Any, list[str]] = defaultdict(list)
        for label, (value, _) in self.trace.inputs.items():
            groups[value.dtype, value.rank].append(label)
        groups = {key: group for key, group in groups.items() if len(group) > 1}
        pairs: list[Any] = [
            [pair] for x in groups.values() if 2 < len(x) <= _MOST_PAIRED for pair in itertools.combinations(x, 2)
        ]
        for merged in [list(groups.values()), *pairs] if groups else ():
            same, alike = (self._outcome(partial(self._merged, merged, x)) for x in (lambda x: x, torch.ops.aten.alias))
            if (same is None) != (alike is None) or (same and alike and not same_function(same, alike)):
                return True
        return False

    def _merged(self, groups: Sequence[Sequence[str]], twin: Callable[[Any], Any], arguments: Arguments) -> Arguments:
        firsts: dict[Any, torch.Tensor] = {}

        def leaf(label: str, x: Any) -> Any:
            number = next((n for n, group in enumerate(groups) if label in group), None)
            if number is None:
                return x
            # Dynamic sizes of different names may yet be equal at a call.
            fixed = tuple(size if isinstance(size, int) else None for size in self.trace.declaration.shapes[label])
            first = firsts.setdefault((number, fixed), x)
            return x if first is x else twin(first)

        return {name: trees.rebuild(each, name, leaf) for name, each in arguments.items()}

    def notices_strides(self) -> bool:
        try:
            usual = self._entry(lambda arguments: arguments, True)
        except TccError:
            return True
        layouts = [(_row_major, 1), (_row_major, 2), (lambda rank: range(rank)[::-1], 1), (_channels_last, 1)]
        examples = self.trace.examples.values()
        is_plain = all(each.is_contiguous() for each in examples)
        tried = {tuple((tuple(range(each.dim())), 1) for each in examples)} if is_plain else set()
        for order, step in layouts:
            if (key := tuple((tuple(order(each.dim())), step) for each in examples)) not in tried:
                tried.add(key)
                try:
                    if not same_function(usual, self._entry(partial(_laid_out, order, step), True)):
                        return True
                except UnsupportedOpError:
                    return True
                except TccError:
                    continue  # PyTorch fails on such tensors too
        return False

    def _outcome(self, change: Change) -> Entry | None:
        try:
            return self._entry(change, True)
        except TccError:
            return None

    def _entry(self, change: Change, by_value: bool) -> Entry:
        """With `by_value`, its results are copies of the model's results and of its arguments after the call."""
        source, count = self.source, len(self.source.args)

        def copied(_: str, leaf: Any) -> Any:
            return leaf.clone(memory_format=torch.contiguous_format) if isinstance(leaf, torch.Tensor) else leaf

        def function(*args: Any, **kwargs: Any) -> Any:
            named = list(change(named_arguments(replace(source, args=args, kwargs=kwargs))).items())
            result = source.function(*(x for _, x in named[:count]), **dict(named[count:]))
            return trees.rebuild((result, [x for _, x in named]), "", copied) if by_value else result

        return self.settle(replace(source, function=function)).entry


def _rotated(steps: int | None, keys: list[Any]) -> list[Any]:
    """None reverses them."""
    return keys[::-1] if steps is None else keys[steps:] + keys[:steps]


def _containers(node: Any) -> Iterator[Any]:
    if (parts := trees.children(node)) is not None:
        yield node
        for part in parts.values():
            yield from _containers(part)


def _mapped(node: Any, change: Callable[[Any], Any]) -> Any:
    """Changes the plain containers, from the inside out."""
    if type(node) in (list, tuple):
        return change(type(node)(_mapped(part, change) for part in node))
    if isinstance(node, dict) and not hasattr(node, "__dataclass_fields__"):
        return type(node)(change({key: _mapped(part, change) for key, part in node.items()}))
    return node


def _row_major(rank: int) -> Sequence[int]:
    return range(rank)


def _channels_last(rank: int) -> Sequence[int]:
    return (0, *range(2, rank), 1) if rank > 2 else range(rank)


def _laid_out(order: Callable[[int], Sequence[int]], step: int, arguments: Arguments) -> Arguments:
    tracer = ACTIVE.get().tracer

    def leaf(_: str, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        strides, stride = [0] * x.dim(), step
        for axis in reversed(order(x.dim())):
            strides[axis], stride = stride, stride * x.shape[axis]
        with torch._C.DisableTorchFunction():
            return tracer.bind(tracer.fake(x.shape, strides, x.dtype, x.device), tracer.handle(x).read()).tensor

    return {name: trees.rebuild(each, name, leaf) for name, each in arguments.items()}
