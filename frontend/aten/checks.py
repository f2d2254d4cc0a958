"""Conditions on data that eager tests as it goes, and so a call must too."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar

from tcc.relay_ir.dtypes import BOOL
from tcc.relay_ir.errors import Failure
from tcc.relay_ir.graph import Value, current_location, setting
from tcc.relay_ir.ops.checks import Check
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import reshape

_keep: ContextVar[Callable[[Value], None]] = ContextVar("keep")


def keeping_checks(keep: Callable[[Value], None]) -> AbstractContextManager[None]:
    return setting(_keep, keep)


def everywhere(condition: Value) -> Value:
    return reshape(fold("min", condition.cast(BOOL), range(condition.rank)), ())


def check(condition: Value, message: str, *kinds: type[BaseException]) -> None:
    """Unless every element is true, the call raises an error of all these kinds, or else a `RuntimeError`."""
    failure = Failure.of(kinds or [RuntimeError], message, current_location())
    _keep.get()(Check(failure)(everywhere(condition)))
