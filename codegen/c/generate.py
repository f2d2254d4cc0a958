"""Generates a module's C source: a function for each distinct kernel, and one that launches them in order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tcc.codegen.artifact import Artifact
from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.choices import CROWDING_PITCH, HABITS, LINES_PER_PART, MOST_PARTS, STEPS_PER_FUNCTION
from tcc.codegen.c.choices.convolutions import depthwise_choices
from tcc.codegen.c.choices.lines import line_choices
from tcc.codegen.c.choices.pointwise import pointwise_choices
from tcc.codegen.c.choices.products import attention_choices, blocking_choices
from tcc.codegen.c.choices.winograd import block_choices
from tcc.codegen.c.machine import Cpu
from tcc.codegen.c.prepare import prepare
from tcc.codegen.c.printer import CPrinter
from tcc.codegen.c.schedules.attention import schedule_attention
from tcc.codegen.c.schedules.depthwise import Depthwise, schedule_depthwise
from tcc.codegen.c.schedules.matmul import PackedMatmul, schedule_matmul
from tcc.codegen.c.schedules.pointwise import schedule_nest
from tcc.codegen.c.schedules.serial import (
    Shuffle,
    Top,
    schedule_scan,
    schedule_scatter,
    schedule_shuffle,
    schedule_sort,
)
from tcc.codegen.c.schedules.transposing import Squares, schedule_squares
from tcc.codegen.c.schedules.winograd.schedule import Winograd, schedule_winograd
from tcc.codegen.loops.ir import Function
from tcc.codegen.memory.access import Access
from tcc.codegen.memory.arena import count_slots, pack_arena
from tcc.codegen.memory.plan import Plan, make_plan
from tcc.codegen.options import Config, Options
from tcc.codegen.source import Definition, Source, with_sizes
from tcc.relay_ir.ops.linear import Attention
from tcc.relay_ir.ops.measures import measured
from tcc.relay_ir.ops.movement import Scatter
from tcc.relay_ir.ops.ordering import Sort
from tcc.relay_ir.ops.reductions import Scan
from tcc.relay_ir.passes import Pass, optimize
from tcc.relay_ir.passes.fold_constants import fold_constants
from tcc.relay_ir.passes.simplify import simplify
from tcc.relay_ir.passes.split_reductions import split_reductions
from tcc.relay_ir.program import Program
from tcc.relay_ir.symbolic import Dim, Symbol, maximum

_Choices = Callable[[Cpu, Access, Any], Sequence[Config]]
SCHEDULES: dict[type, tuple[_Choices, Callable[[CpuBuilder, Access, Any, Any], None]]] = {
    PackedMatmul: (blocking_choices, schedule_matmul),
    Winograd: (block_choices, schedule_winograd),
    Depthwise: (depthwise_choices, schedule_depthwise),
    Attention: (attention_choices, schedule_attention),
    Scan: (line_choices, schedule_scan),
    Scatter: (line_choices, schedule_scatter),
    Sort: (line_choices, schedule_sort),
    Top: (line_choices, schedule_sort),
    Shuffle: (line_choices, schedule_shuffle),
}


def passes(cpu: Cpu, options: Options) -> list[Pass]:
    return [functools.partial(prepare, cpu=cpu, options=options), simplify, fold_constants, split_reductions]


def generate(program: Program, cpu: Cpu, options: Options) -> Artifact:
    plan = make_plan(optimize(program, passes(cpu, options)), CROWDING_PITCH)
    arena_bytes = pack_arena(plan.steps)
    source = _Source(cpu, plan.sizes, options)
    run = source.run_function(plan, program)
    known = dict.fromkeys(x.scratch_bytes for x in source.definitions.values() if not measured(x.scratch_bytes))
    scratch_bytes = functools.reduce(maximum, [0, *known])
    parts = source.parts()
    text = source.text(parts, run, arena_bytes, scratch_bytes, plan)
    kernels = tuple(source.kernels)
    return Artifact(text, len(parts), tuple(plan.weights), plan.weights_bytes, kernels, arena_bytes, scratch_bytes)


@dataclass
class _Definition(Definition):
    tasks: Dim
    scratch_bytes: Dim


class _Source(Source[_Definition]):
    printer: CPrinter

    def __init__(self, cpu: Cpu, sizes: Sequence[Symbol], options: Options) -> None:
        super().__init__(options)
        self.cpu, self.printer = cpu, CPrinter(sizes, cpu)
        self.helpers: dict[str, Function] = {}

    def launch(self, number: int, definition: _Definition, access: Access) -> str:
        buffers, tasks = ", ".join(map(self.memory, access.arguments)), self.printer.dim(definition.tasks)
        launch = f"tcc_launch(call, {number}, {definition.name}, (void *[]){{{buffers}}}, {tasks});"
        if measured(definition.scratch_bytes):
            return f"tcc_reserve_scratch(call, {self.printer.dim(definition.scratch_bytes)}), {launch}"
        return launch

    def define(self, access: Access, name: str) -> _Definition:
        b = CpuBuilder(self.cpu, HABITS, self.helpers)
        if access.group.anchor:
            choices, schedule = SCHEDULES[type(op := access.anchor.op)]
            schedule(b, access, op, config := self.options.pick(choices(self.cpu, access, op)))
        elif isinstance(config := self.options.pick(pointwise_choices(self.cpu, access)), Squares):
            schedule_squares(b, config)
        else:
            schedule_nest(b, config)
        buffers = [f"    {self.printer.parameter(x)} = buffers[{n}];" for n, x in enumerate(access.buffers.values())]
        body = with_sizes([*buffers, *self.printer.block(b.body)], "call->sizes")
        return _Definition(name, body, b.task_count, b.scratch_bytes, configuration=str(config))

    def run_function(self, plan: Plan, program: Program) -> list[str]:
        """A long one is cut into pieces."""
        starts, pieces = range(0, len(plan.steps), STEPS_PER_FUNCTION), []
        if len(starts) < 2 or len(plan.sizes) > len(program.sizes):  # sizes found on the way are local variables
            body = self.run(plan, program)
        else:
            for number, start in enumerate(starts):
                piece = self.run(replace(plan, steps=plan.steps[start : start + STEPS_PER_FUNCTION]), program)
                pieces += ["", f"TCC_HELPER void run_{number}(tcc_call *call) {{", *piece, "}"]
            body = [f"    run_{number}(call);" for number in range(len(starts))]
        return [*pieces, "", "static void run(tcc_call *call) {", *body, "}"]

    def parts(self) -> list[list[_Definition]]:
        """Runs of kernels of about equal length, which are compiled side by side."""
        lines = sum(len(definition.body) for definition in self.definitions.values())
        count = max(1, min(MOST_PARTS, lines // LINES_PER_PART))
        parts: dict[int, list[_Definition]] = {0: []}
        done = 0
        for definition in self.definitions.values():
            parts.setdefault(done * count // lines, []).append(definition)
            done += len(definition.body)
        return list(parts.values())

    def text(self, parts: list[list[_Definition]], run: list[str], arena: Dim, scratch: Dim, plan: Plan) -> str:
        lines: list[str] = []
        for helper in self.helpers.values():
            parameters = ", ".join(map(self.printer.parameter, helper.parameters))
            lines += ["", f"TCC_HELPER void {helper.name}({parameters}) {{", *self.printer.block(helper.body), "}"]
        lines += ["", *(f"TCC_KERNEL tcc_kernel {definition.name};" for definition in self.definitions.values())]
        for number, part in enumerate(parts):
            lines += ["", f"#if TCC_IN_PART({number})"]
            for definition in part:
                parameters = "tcc_call *call, void *const *buffers, int64_t first, int64_t last, char *scratch"
                lines += ["", *definition.comment(), f"TCC_KERNEL void {definition.name}({parameters}) {{"]
                lines += [*definition.body, "}"]
            lines += ["", "#endif"]
        lines += ["", "#if TCC_IN_PART(0)", *run]
        lines += [*self.size_function("arena_bytes", arena), *self.size_function("scratch_bytes", scratch)]
        model = f"run, arena_bytes, scratch_bytes, {plan.state_bytes}, {len(self.kernels)}, {count_slots(plan.steps)}"
        lines += self.failure_table()
        lines += ["", f"const tcc_model tcc_the_model = {{{model}, failures}};", "", "#endif", ""]
        head = [f"/* Generated by tcc for {self.cpu.name}. */", f"#define TCC_VECTOR_BYTES {self.cpu.vector_bytes}"]
        head += [f'#include "tcc_{name}.h"' for name in ("kernel", "sort", "vector")]
        return "\n".join([*head, "", *sorted(self.printer.typedefs.values()), *lines])
