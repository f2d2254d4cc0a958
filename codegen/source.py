"""What the source of every target has in common: each distinct kernel once, and host code that follows the plan."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from tcc.codegen.artifact import Kernel
from tcc.codegen.loops.printer import Printer, as_comment, as_string
from tcc.codegen.memory.access import Access
from tcc.codegen.memory.arena import count_slots
from tcc.codegen.memory.plan import Allocation, Branch, Define, Launch, Place, Plan, Reserve, Step, Stop
from tcc.codegen.options import Options
from tcc.relay_ir.errors import INDEX_FAULT
from tcc.relay_ir.program import Program
from tcc.relay_ir.symbolic import Dim

_LAYERS_SHOWN = 8


@dataclass
class Definition:
    name: str
    body: list[str]
    layers: dict[str, None] = field(default_factory=dict, kw_only=True)
    configuration: str = field(default="", kw_only=True)

    def comment(self) -> list[str]:
        shown = [as_comment(layer) for layer in list(self.layers)[:_LAYERS_SHOWN]]
        shown += [f"and {len(self.layers) - len(shown)} more"] * (len(self.layers) > len(shown))
        return ["/* " + "\n   ".join(shown) + " */"] if shown else []


D = TypeVar("D", bound=Definition)


class Source(Generic[D]):
    printer: Printer

    def __init__(self, options: Options) -> None:
        self.options = options
        self.definitions: dict[Hashable, D] = {}
        self.kernels: list[Kernel] = []

    # What a target supplies.

    def define(self, access: Access, name: str) -> D:
        raise NotImplementedError

    def launch(self, number: int, definition: D, access: Access) -> str:
        raise NotImplementedError

    def read(self, c_type: str, place: Place) -> str:
        """An expression that gives host code the value of a 0-d tensor."""
        return f"((const {c_type} *)({self.memory(place.allocation)}))[{self.printer.dim(place.offset)}]"

    def key(self, access: Access) -> Hashable:
        return access.key()

    # Host code.

    def run(self, plan: Plan, program: Program) -> list[str]:
        """The body of the function that runs a call. The printer must know all of `plan.sizes`."""
        body, given = list(self.steps(plan.steps)), len(program.sizes)
        if len(plan.sizes) == given:
            return with_sizes(body, "call->sizes")
        # The caller's array has room only for the sizes that it is told.
        first = ", ".join(f"told[{n}]" for n in range(given)) or "0"
        head = [f"    int64_t *told = call->sizes, sizes[{len(plan.sizes)}] = {{{first}}};", "    call->sizes = sizes;"]
        head += [f"    int64_t size{n} = sizes[{n}];" for n in sizes_in(body)]
        if any("reserved[" in line for line in body):
            head.append(f"    char *reserved[{count_slots(plan.steps)}];")
        return [
            *head,
            *body,
            *(f"    told[{n}] = sizes[{n}];" for n in range(given, given + len(program.reported_sizes))),
        ]

    def steps(self, steps: Sequence[Step], indent: str = "    ") -> Iterator[str]:
        for step in steps:
            if isinstance(step, Launch):
                yield indent + self._launch(Access(step))
            elif isinstance(step, Branch):
                yield f"{indent}if ({self.read('uint8_t', step.condition)}) {{"
                yield from self.steps(step.then, indent + "    ")
                yield indent + "} else {"
                yield from self.steps(step.otherwise, indent + "    ")
                yield indent + "}"
            elif isinstance(step, Define):
                name = self.printer.dim(step.symbol)
                yield f"{indent}{name} = sizes[{name.removeprefix('size')}] = {self.read('int64_t', step.value)};"
                yield f"{indent}if (call->fault) return;"
            elif isinstance(step, Stop):
                yield f"{indent}if (!({self.printer.dim(step.dim)} {step.relation} 0)) {{"
                yield from self.steps(step.first, indent + "    ")
                yield f"{indent}    if (!call->fault) call->fault = {INDEX_FAULT};"
                yield from (f"{indent}    return;", indent + "}")
            elif isinstance(step, Reserve):
                # Where the size is negative, the branch that needs the memory is not taken, or it stops.
                memory, size = self.memory(step.allocation), f"tcc_max({self.printer.dim(step.allocation.bytes)}, 0)"
                yield f"{indent}if (!({memory} = (char *)tcc_reserve(call, {step.slot}, {size}))) return;"
            else:
                yield f"{indent}while ({self.read('uint8_t', step.condition)} && !call->fault) {{"
                yield from self.steps(step.body, indent + "    ")
                yield indent + "}"

    def memory(self, allocation: Allocation) -> str:
        position = self.printer.dim(allocation.position)
        if allocation.region in ("inputs", "outputs"):
            return f"call->{allocation.region}[{position}]"
        return f"reserved[{position}]" if allocation.region == "reserved" else f"call->{allocation.region} + {position}"

    def size_function(self, name: str, size: Dim) -> list[str]:
        body = with_sizes([f"    return {self.printer.dim(size)};"], "sizes")
        return ["", f"static int64_t {name}(const int64_t *sizes) {{", *body, "}"]

    def failure_table(self) -> list[str]:
        """The text for each negative status, from -1 on. It ends with a null pointer."""
        texts = [f"    {as_string(str(failure))}," for failure in self.printer.failures]
        return ["", "static const char *const failures[] = {", *texts, "    0,", "};"]

    def _launch(self, access: Access) -> str:
        key = self.key(access)
        if key not in self.definitions:
            self.definitions[key] = self.define(access, f"{access.title()}_{len(self.definitions)}")
        definition = self.definitions[key]
        self.kernels.append(kernel := replace(access.describe(definition.name), configuration=definition.configuration))
        definition.layers |= dict.fromkeys(kernel.layers)
        return self.launch(len(self.kernels) - 1, definition, access)


def sizes_in(lines: Sequence[str]) -> list[int]:
    """The numbers of the dynamic sizes that some code uses."""
    return sorted({int(number) for line in lines for number in re.findall(r"\bsize(\d+)", line)})


def with_sizes(body: list[str], array: str) -> list[str]:
    return [*(f"    const int64_t size{n} = {array}[{n}];" for n in sizes_in(body)), *body]
