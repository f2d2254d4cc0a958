"""Each open case matches eager from end to end, plain and traced."""

import copy

import pytest
import torch

import tcc
from tests import open_cases
from tests.frontend.agreement import Interpreted, assert_agrees

CASES = {name.removeprefix("case_"): case for name, case in vars(open_cases).items() if name.startswith("case_")}


@pytest.mark.parametrize("compiler", [Interpreted, tcc.compile], ids=["interpreter", "c"])
@pytest.mark.parametrize("form", ["plain", "traced"])
@pytest.mark.parametrize("name", CASES)
def test_open_case_matches_eager(name, form, compiler):
    model, inputs = CASES[name]()
    given = torch.jit.trace(model, copy.deepcopy(inputs), check_trace=False) if form == "traced" else model
    assert_agrees(compiler(given, inputs), model, inputs)
