"""What the source of every target has in common: each distinct kernel once, and host code that follows the plan."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tcc.codegen.access import Access
from tcc.codegen.artifact import Kernel
from tcc.codegen.plan import Allocation, Branch, Launch, Place, Step
from tcc.codegen.printer import Printer, as_comment
from tcc.relay_ir.symbolic import Dim

_LAYERS_SHOWN = 8


@dataclass
class Definition:
    name: str
    body: list[str]
    layers: dict[str, None] = field(default_factory=dict, kw_only=True)

    def comment(self) -> list[str]:
        shown = [as_comment(layer) for layer in list(self.layers)[:_LAYERS_SHOWN]]
        shown += [f"and {len(self.layers) - len(shown)} more"] * (len(self.layers) > len(shown))
        return ["/* " + "\n   ".join(shown) + " */"] if shown else []


D = TypeVar("D", bound=Definition)


class Source(Generic[D]):
    printer: Printer

    def __init__(self) -> None:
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
            else:
                yield f"{indent}while ({self.read('uint8_t', step.condition)} && !call->fault) {{"
                yield from self.steps(step.body, indent + "    ")
                yield indent + "}"

    def memory(self, allocation: Allocation) -> str:
        position = self.printer.dim(allocation.position)
        if allocation.region in ("inputs", "outputs"):
            return f"call->{allocation.region}[{position}]"
        return f"call->{allocation.region} + {position}"

    def size_function(self, name: str, size: Dim) -> list[str]:
        body = with_sizes([f"    return {self.printer.dim(size)};"], "sizes")
        return ["", f"static int64_t {name}(const int64_t *sizes) {{", *body, "}"]

    def _launch(self, access: Access) -> str:
        key = self.key(access)
        if key not in self.definitions:
            self.definitions[key] = self.define(access, f"{access.title()}_{len(self.definitions)}")
        definition = self.definitions[key]
        self.kernels.append(kernel := access.describe(definition.name))
        definition.layers |= dict.fromkeys(kernel.layers)
        return self.launch(len(self.kernels) - 1, definition, access)


def sizes_in(lines: Sequence[str]) -> list[int]:
    """The numbers of the dynamic sizes that some code uses."""
    return sorted({int(number) for line in lines for number in re.findall(r"\bsize(\d+)", line)})


def with_sizes(body: list[str], array: str) -> list[str]:
    return [*(f"    const int64_t size{n} = {array}[{n}];" for n in sizes_in(body)), *body]
