"""The verifier of the loop IR refuses each kind of broken function, and finds what a sound one uses."""

import pytest
import torch
from torch.export import Dim

import tcc
from tcc.codegen.loops.builder import Builder
from tcc.codegen.loops.ir import (
    Address,
    Apply,
    Assign,
    Buffer,
    Call,
    Declare,
    For,
    Function,
    If,
    Let,
    Literal,
    Point,
    Register,
    Store,
)
from tcc.codegen.loops.verifier import InvalidLoopsError, verify
from tcc.relay_ir.dtypes import BOOL, FLOAT32, INT32, INT64
from tcc.relay_ir.symbolic import Symbol, counter
from tcc.relay_ir.terms import as_index

IN, OUT, LOCAL = Buffer("in", FLOAT32, False), Buffer("out", FLOAT32, True), Buffer("local", INT64, True)
X, Y, VECTOR = Register("x", FLOAT32), Register("y", FLOAT32), Register("vector", FLOAT32, 8)
ONE, TRUE, STEP = Literal(1.0, FLOAT32), Literal(True, BOOL), counter("step", 4)
HELPERS = {"fill": Function("fill", (OUT, Symbol("count", 0, None, 0)), [])}

BROKEN = {
    "a register before its definition": ([Let(Y, X), Let(X, ONE)], "'x'.* is not defined"),
    "a register in its own definition": ([Let(X, Apply("neg", (X,)))], "'x'.* is not defined"),
    "a register after its loop": ([For(STEP, 0, 4, [Let(X, ONE)]), Let(Y, X)], "'x'.* is not defined"),
    "a register of the other branch": ([If(TRUE, [Let(X, ONE)], [Let(Y, X)])], "'x'.* is not defined"),
    "a register as another type": ([Let(Register("x", INT32), Literal(1, INT32)), Let(Y, X)], "'x'.* is not defined"),
    "a counter after its loop": ([For(STEP, 0, 4, []), Store(Address(OUT, STEP), ONE)], "index step is not defined"),
    "a counter in its own limit": ([For(STEP, 0, STEP // 2, [])], "index step is not defined"),
    "a float as an index": ([Let(X, ONE), Store(Address(OUT, counter("x", 4)), ONE)], "index x is not defined"),
    "data as an index": ([Store(Address(OUT, as_index(LOCAL[0])), ONE)], "in no register"),
    "a name twice": ([Let(X, ONE), If(TRUE, [Let(X, ONE)], [])], "x is defined twice"),
    "an unknown buffer": ([Store(Address(LOCAL), Literal(1, INT64))], "local is not declared"),
    "an array after its branch": ([If(TRUE, [Declare(LOCAL, 2)], []), Call("f", (Address(LOCAL),))], "not declared"),
    "a store to an input": ([Store(Address(IN), ONE)], "in is read-only"),
    "a store of another type": ([Store(Address(OUT), TRUE)], "out cannot hold"),
    "a load of another type": ([Let(Register("x", INT32), Apply("load", (Address(IN),)))], "cannot hold"),
    "an assignment to a constant": ([Let(X, ONE), Assign(X, ONE)], "is constant"),
    "a scalar assigned to a vector": ([Let(VECTOR, Apply("splat", (ONE,)), True), Assign(VECTOR, ONE)], "cannot hold"),
    "mixed types": ([Let(X, Apply("add", (ONE, Literal(1, INT32))))], "cannot hold"),
    "mixed lanes": ([Let(VECTOR, Apply("add", (Literal(1.0, FLOAT32, 8), ONE)))], "cannot hold"),
    "a comparison as a float": ([Let(X, Apply("lt", (ONE, ONE)))], "cannot hold"),
    "a bitcast to another size": ([Let(Register("x", INT64), Apply("bitcast", (ONE,)))], "cannot hold"),
    "a branch on a mask": ([If(Literal(True, BOOL, 8), [], [])], "is no condition"),
    "a pointer from a float": ([Point(LOCAL, ONE)], "is no address"),
    "too few arguments": ([Call("fill", (Address(OUT),))], "fill does not take"),
    "an input for a helper to write": ([Call("fill", (Address(IN), 4))], "fill does not take"),
}


@pytest.mark.parametrize(("body", "message"), BROKEN.values(), ids=BROKEN)
def test_a_broken_function_is_refused(body, message):
    with pytest.raises(InvalidLoopsError, match=f"in kernel, .*{message}"):
        verify(Function("kernel", (IN, OUT), body), helpers=HELPERS)


def test_a_function_uses_only_the_sizes_that_it_computes_with():
    rows, bound, namesake = (Symbol(name, 1, None, 8) for name in ("rows", "bound", "step"))
    step = counter("step", bound)
    body = [For(step, 0, rows // 2, [Let(X, Apply("load", (Address(IN, step),))), Call("fill", (Address(OUT), step))])]
    uses = verify(Function("kernel", (IN, OUT), body), {rows, bound, namesake}, HELPERS)
    assert (uses.sizes, uses.may_fault) == ({rows}, False)


@pytest.mark.parametrize("target", ["c", "cuda-sim"])
def test_compiling_checks_every_kernel(target, monkeypatch):
    emit = Builder.emit
    monkeypatch.setattr(Builder, "emit", lambda b, statement: isinstance(statement, Let) or emit(b, statement))
    with pytest.raises(InvalidLoopsError, match="is not defined"):
        tcc.compile(torch.relu, torch.randn(3, 5), target=target, dynamic_shapes=({0: Dim("rows")},))
