"""Models made from a few lines of text, so that a table can hold many and each can be made twice."""

import textwrap

import torch
from torch.utils._pytree import tree_leaves

from tests.frontend.agreement import Interpreted

_PRELUDE = """
import collections, contextlib, contextvars, dataclasses, datetime, functools, itertools, logging, math, numbers, random
import threading, time, types
import numpy as np, torch
from torch import nn
"""


def make(setup, body, parameters="x"):
    """`setup` runs in `__init__`, and `body` in `forward`. Each model has globals of its own."""
    parts = (textwrap.indent(textwrap.dedent(text).strip() or "pass", " " * 8) for text in (setup, body))
    source = "class Model(nn.Module):\n    def __init__(self):\n        super().__init__()\n{}\n"
    source += f"    def forward(self, {parameters}):\n" + "{}\n"
    scope = {"__name__": "user_model"}
    exec(compile(_PRELUDE + source.format(*parts), "model.py", "exec"), scope)
    return scope["Model"]().eval()


def assert_same_calls(compiled, eager, inputs):
    for x in inputs:
        with torch.no_grad():
            expected = tree_leaves(eager(x.clone()))
        torch.testing.assert_close(tree_leaves(compiled(x.clone())), expected, equal_nan=True)


def check_calls(setup, body, calls=8, compiler=Interpreted):
    """The model that was compiled is also the reference, which shows that compiling left it as it was."""
    model, inputs = make(setup, body), torch.randn(calls, 3)
    compiled = compiler(model, torch.randn(3))
    assert_same_calls(compiled, model, inputs)
    return compiled
