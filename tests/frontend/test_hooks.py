"""Hooks change a compiled model as they change eager's, whatever its form."""

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from tests.frontend.agreement import Interpreted, assert_agrees, check


def shift(module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    return output + 3


def scripted_with_a_hook(model, x):
    model.register_forward_hook(shift)
    return torch.jit.script(model)


OPEN_FORMS = {
    "plain": lambda model, x: model,
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "traced": torch.jit.trace,
    "exported module": lambda model, x: torch.export.export(model, (x,)).module(),
}
FORMS = OPEN_FORMS | {"scripted": lambda model, x: torch.jit.script(model), "scripted hook": scripted_with_a_hook}


def before(module, inputs):
    return (inputs[0] * 2,)


def after(module, inputs, output):
    return None if output is None else output.sin() + len(type(module).__name__)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_global_hooks_run(form):
    x = torch.randn(2, 4)
    model = form(nn.Sequential(nn.Linear(4, 4)), x)
    with register_module_forward_pre_hook(before), register_module_forward_hook(after):
        check(model, x)
    check(model, x)


@pytest.mark.parametrize("form", OPEN_FORMS.values(), ids=OPEN_FORMS)
def test_a_modules_own_hooks_run_but_not_for_its_forward(form):
    x = torch.randn(2, 4)
    model = form(nn.Sequential(nn.Linear(4, 4)), x)
    model.register_forward_pre_hook(before)
    model.register_forward_hook(after)
    check(model, x)
    assert_agrees(Interpreted(lambda y: model.forward(y), x), model.forward, (x,))


def test_global_hooks_run_around_an_exported_program_as_around_its_module():
    x = torch.randn(2, 4)
    program = torch.export.export(nn.Linear(4, 4), (x,))
    with register_module_forward_hook(after):
        assert_agrees(Interpreted(program), program.module(), (x,))


def test_an_fx_module_is_what_it_runs_and_not_what_its_graph_says():
    x = torch.randn(3)
    edited, replaced = (torch.fx.symbolic_trace(lambda x: torch.relu(x)) for _ in range(2))
    edited.graph.find_nodes(op="call_function", target=torch.relu)[0].target = torch.tanh
    replaced.forward = lambda x: x + 1
    check(edited, x)
    check(replaced, x)
