"""Questions about dynamic sizes. The example decides each, and the answer becomes a check at every call."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from tcc.relay_ir.graph import setting
from tcc.relay_ir.ops.measures import measured
from tcc.relay_ir.program import Condition
from tcc.relay_ir.symbolic import Dim, at_most, typical

Assumptions = dict[tuple[Dim, str], Condition]
_made: ContextVar[Assumptions] = ContextVar("assumptions")
_Demand = Callable[[Condition], None]
_demand: ContextVar[tuple[_Demand, bool] | None] = ContextVar("demand", default=None)
_is_needed: ContextVar[bool] = ContextVar("is_needed", default=False)


def collecting(assumptions: Assumptions) -> AbstractContextManager[None]:
    return setting(_made, assumptions)


def demanding(demand: _Demand, needs_too: bool = False) -> AbstractContextManager[None]:
    """Takes the assumptions about sizes that depend on data, so that each can be checked only where it is needed.

    With `needs_too`, it also takes what `needing` assumes of any other size.
    """
    return setting(_demand, (demand, needs_too))


@contextmanager
def needing() -> Iterator[None]:
    """Marks assumptions that an operator cannot run without, as opposed to those that pick one way to compute.

    Sizes that depend on data have no example, so here every question about them is answered yes.
    """
    made: Assumptions = {}
    with collecting(made), setting(_is_needed, True):
        yield
    taker = _demand.get()
    for key, condition in made.items():
        if taker and taker[1]:
            taker[0](condition)
        else:
            _made.get().setdefault(key, condition)


@contextmanager
def tentative() -> Iterator[None]:
    """What is assumed inside is forgotten if it ends in an exception."""
    made = _made.get()
    inner: Assumptions = {}
    with collecting(inner):
        yield
    made.update(inner)


def is_equal(a: Dim, b: Dim) -> bool:
    holds = typical(a) == typical(b) or _is_demanded(a - b)
    if not isinstance(a - b, int) and (holds or not (at_most(a + 1, b) or at_most(b + 1, a))):
        _assume(a, "==" if holds else "!=", b)
    return holds


def is_at_least(a: Dim, b: Dim) -> bool:
    if typical(a) < typical(b) and not _is_demanded(a - b):
        return not is_at_least(b - 1, a)
    if not at_most(b, a):
        _assume(a, ">=", b)
    return True


def is_at_most(a: Dim, b: Dim) -> bool:
    holds = typical(a) <= typical(b) or _is_demanded(b - a)
    if not (at_most(a, b) if holds else at_most(b + 1, a)):
        _assume(a, "<=" if holds else ">", b)
    return holds


def assume_nonempty(sizes: Iterable[Dim]) -> None:
    """For the axes along which eager refuses an empty tensor."""
    with needing():
        for size in sizes:
            is_at_least(size, 1)


def assume_equal(shape: Iterable[Dim], other: Iterable[Dim]) -> None:
    """For sizes that eager requires to agree, where the rule would compute something even if they did not."""
    with needing():
        for a, b in zip(shape, other, strict=True):
            is_equal(a, b)


def fixed(size: Dim) -> int:
    """For a size that cannot be dynamic, such as a stride."""
    is_equal(size, typical(size))
    return typical(size)


def _is_demanded(difference: Dim) -> bool:
    return _is_needed.get() and bool(measured(difference))


def _assume(a: Dim, comparison: str, b: Dim) -> None:
    dim, relation = {"<=": (b - a, ">="), ">": (a - b - 1, ">=")}.get(comparison, (a - b, comparison))
    condition = Condition(dim, relation, f"{a} {comparison} {b}")
    if measured(dim) and (taker := _demand.get()):
        taker[0](condition)
    else:
        _made.get().setdefault((dim, relation), condition)
