"""What may end a call with an error is listed with the graph, branch or loop body in which it has to hold."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from tcc.frontend.assumptions import Assumptions, collecting, demanding
from tcc.frontend.onnx.folding import scoped
from tcc.relay_ir.errors import Failure
from tcc.relay_ir.graph import Node, Value, current_location, setting
from tcc.relay_ir.ops.checks import Check, Demand
from tcc.relay_ir.ops.control import FLAG
from tcc.relay_ir.ops.regions import mark

_checks: ContextVar[list[Value]] = ContextVar("checks")


@contextmanager
def checking() -> Iterator[list[Value]]:
    with setting(_checks, checks := list[Value]()):
        yield checks


def listed() -> list[Value]:
    return _checks.get()


def insist(condition: Value, message: str) -> None:
    text = f"{message}\nThe model reaches that at {current_location()}. Check the values of the inputs."
    listed().append(Check(Failure(("RuntimeError",), text))(condition))


@contextmanager
def region(is_branch: bool = False) -> Iterator[list[Value]]:
    """Gives the checks that are made inside. What a branch assumes of dynamic sizes need hold only if it is taken."""
    start, assumed = mark(), Assumptions()
    with checking() as checks, scoped(), ExitStack() as stack:
        stack.enter_context(demanding(lambda each: checks.append(Demand((), each.dim, each.relation)())))
        if is_branch:
            stack.enter_context(collecting(assumed))
        yield checks
    # With the mark's serial number, these come before all else in the branch.
    checks += [Value(Node(Demand((), *key), (), (FLAG,), serial=start.node.serial)) for key in assumed]
