"""Follows the model's own Python code while it is traced: what it reaches, what it asks, and what it catches."""

from __future__ import annotations

import contextvars
import gc
import re
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from tcc.frontend.aten.table import Refusal
from tcc.frontend.pytorch.effects import bytecode, files
from tcc.frontend.pytorch.effects.bytecode import Fate
from tcc.frontend.pytorch.effects.disguises import BUILTINS, disguised, tensors_disguised
from tcc.frontend.pytorch.effects.heap import Heap
from tcc.frontend.pytorch.effects.holders import is_a
from tcc.frontend.pytorch.effects.ownership import asking_frame, is_model_frame
from tcc.frontend.pytorch.effects.stand_ins import stand_in
from tcc.frontend.pytorch.effects.unknown import TEXT, Origins, Unknown, origins_of
from tcc.frontend.pytorch.locations import model_line
from tcc.frontend.pytorch.sizes.symbols import SYMBOLIC, Sizes
from tcc.frontend.pytorch.tracing.control import Detour
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.graph import Value

_ONE_AT_A_TIME = threading.RLock()  # tracing changes objects and classes that threads share
_MOST_QUESTIONS = 256
_OF_TRACING = (
    *(TccError, Detour, Refusal, GuardOnDataDependentSymNode, fake_tensor.UnsupportedOperatorException),
    *(fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException),
)
_WORDS_OF_TRACING = re.compile(r"Sym(Int|Float|Bool)|Fake ?Tensor|symbolic|meta tensor|tensor subclass|'Unknown'", re.I)
_WAITING = (threading.Thread.join.__code__, Future.result.__code__)
_HASH = torch.Tensor.__hash__.__code__
_SEEDING = frozenset(("manual_seed", "_manual_seed_impl", "set_rng_state"))


@dataclass(frozen=True)
class Question:
    """A choice that the model made on something that differs from call to call."""

    answer: bool
    origins: Origins = frozenset()
    """Of the unknown value, if it was one."""
    value: Value | None = None
    """Or else the condition, which generated code can compute from the state."""
    line: str = ""


class Fiction(NamedTuple):
    """A made-up text or number that the model was given for a traced or unknown value. No result may depend on it."""

    where: str
    origins: Origins


@dataclass
class Run:
    """What was seen in one call. `answers` are for its first questions; the rest are answered no."""

    answers: Sequence[bool] = ()
    questions: list[Question] = field(default_factory=list)
    touched: set[Any] = field(default_factory=set)
    needed: set[Any] = field(default_factory=set)
    """The origins of the unknown values that the model could not do without."""
    numbers: dict[Any, Any] = field(default_factory=dict)
    """The spot that each symbol for a number in the state comes from."""
    decided: dict[Any, bool] = field(default_factory=dict)
    bypassed: str | None = None
    """A cached function that was run although its cache may have had the answer."""
    seeded: set[int] = field(default_factory=set)
    seeds_torch_at: str | None = None
    appended: Fiction | None = None
    """One that is being appended, until its container is seen to be a record."""
    stored: dict[str, Fiction] = field(default_factory=dict)
    """By the name that would have to be read to get each back."""
    passed: Fiction | None = None
    """The last text that was given to a function."""
    failure: BaseException | None = None
    """The first error that is due to tracing, which the model may have caught."""

    def ask(self, origins: Origins = frozenset(), value: Value | None = None) -> bool:
        if (number := len(self.questions)) == _MOST_QUESTIONS:
            self.failure = self.failure or TccError("it makes too many choices on it")
            raise self.failure
        self.questions.append(Question(number < len(self.answers) and self.answers[number], origins, value, _where()))
        return self.questions[-1].answer


class Watcher:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.heap, self.run = Heap(partial(stand_in, self), by_name=True), Run()
        self.names: set[str] = set()
        self.loaded: set[str] = set()
        self.compared: set[str] = set()
        self.compares_objects = False
        """Those four sum up the `bytecode.Facts` of the model's code that has run."""
        self._codes: set[tuple[CodeType, int]] = set()
        self._imported: set[str] = set()  # what the code's own import statements may name
        self._shadowed: list[tuple[dict[str, Any], str]] = []
        self._imports, self._has_seeded, self._asks_class, self._later = 0, False, False, ExitStack()
        self._thread: int | None = None

    @contextmanager
    def watching(self, *roots: Any) -> Iterator[None]:
        """Afterwards all that the model reached is as it was."""
        with _ONE_AT_A_TIME, disguised(self), self._later:
            generator = torch.get_rng_state()
            try:
                for root in roots:
                    self.heap.watch(root)
                yield
            finally:
                self.heap.restore()
                if self._has_seeded:
                    torch.set_rng_state(generator)
                for scope, name in self._shadowed:
                    scope.pop(name, None)

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def traced() -> Any:
            outer, self._thread = sys.gettrace(), threading.get_ident()
            # A collection would run other code's callbacks and finalisers, which would be taken for the model's.
            was_collecting = gc.isenabled()
            gc.disable()
            sys.settrace(self._entered)
            try:
                with files.refusing_state_in_files():
                    return function(*args, **kwargs)
            finally:
                sys.settrace(outer)
                if was_collecting:
                    gc.enable()
                self._thread, self._imports = None, 0

        before, dtype = contextvars.copy_context(), torch.get_default_dtype()
        try:
            result = (after := before.copy()).run(traced)
            if torch.get_default_dtype() != dtype:
                self.refuse("leaves PyTorch's default dtype changed", "Set it before the model is compiled.")
        finally:
            torch.set_default_dtype(dtype)
        if "default_generator" in self.names:  # its methods are not Python, so that no call of one is seen
            self.run.seeds_torch_at, self._has_seeded = self.run.seeds_torch_at or "", True
        for variable, value in after.items():
            if id(variable) in self.heap.holders and value is not variable.get(value if variable in before else None):
                self.refuse(f"leaves the context variable '{variable.name}' changed", "Keep the value in an attribute.")
        if self.run.failure or self.run.needed:
            raise self.read(frozenset())
        return result

    @property
    def is_tracing(self) -> bool:
        return self._thread == threading.get_ident() and not self._imports

    def is_asked_by(self, frame: FrameType) -> bool:
        return self.is_tracing and is_model_frame(frame)

    @contextmanager
    def paused(self) -> Iterator[None]:
        tracing, thread, self._thread = sys.gettrace(), self._thread, None
        sys.settrace(None)
        try:
            yield
        finally:
            sys.settrace(tracing)
            self._thread = thread

    def unknown(self, deed: str, bounds: Any = None) -> Unknown:
        origins = frozenset([f"{deed}{_where()}"])
        self.touch(origins)
        return Unknown(self, origins, float, bounds)

    def refuse(self, deed: str, remedy: str) -> NoReturn:
        self.run.failure = self.run.failure or TccError(f"the model {deed}{_where()}.\n{remedy}")
        raise self.run.failure

    def refuse_identity(self) -> NoReturn:
        self.refuse("applies `is` to a number that is not known until it runs", "Use ==, or torch.where.")

    def read(self, origins: Origins) -> BaseException:
        self.run.needed |= origins
        self.run.failure = self.run.failure or TccError("the model needs a value that differs from call to call")
        return self.run.failure

    def touch(self, origins: Origins) -> None:
        self.run.touched |= origins

    def guess(self, origins: Origins) -> bool:
        self.touch(origins)
        return self.run.ask(origins)

    def decide(self, number: Any) -> bool | None:
        """The answer to a question about numbers in the state. None for any other."""
        symbols = free_unbacked_symbols(number)
        if not symbols or not symbols <= self.run.numbers.keys():
            return None
        condition = number if type(number) is torch.SymBool else number != 0
        if (expr := condition.node.expr) not in self.run.decided:
            self.run.decided[expr] = self.run.ask(value=self.sizes.value(condition))
        return self.run.decided[expr]

    def is_compared(self, name: str) -> bool:
        return not self.compared.isdisjoint(name.split("."))

    def pretend(self, frame: FrameType, origins: Origins, is_text: bool) -> None:
        """The frame is about to be given a made-up value. Raises unless it only reports or records that."""
        self.touch(origins)
        self._judge(bytecode.fate_of_value(frame), Fiction(_where(), origins), is_text)

    def _judge(self, fates: set[Fate | str], fiction: Fiction, is_text: bool) -> None:
        # Only text can be recognised in the function that it is passed to.
        if Fate.USED in fates or (Fate.PASSED in fates and not is_text):
            self.run.needed |= fiction.origins
            self.run.failure = self.run.failure or text_error(fiction.where)
            raise self.run.failure
        self.run.appended = fiction if Fate.APPENDED in fates else self.run.appended
        self.run.passed = fiction if Fate.PASSED in fates else self.run.passed
        self.run.stored |= {fate: fiction for fate in fates if isinstance(fate, str)}

    def note_append(self) -> bool:
        """Whether the item is known to be real."""
        fiction, self.run.appended = self.run.appended, None
        return fiction is None

    def _entered(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if not is_model_frame(frame):
            if code.co_name == "_find_and_load":  # what an import does is no effect of the call
                self._imports += 1
                frame.f_trace_lines = False
                return self._importing
            if code.co_name == "forward":  # of one of torch's layers, which reads what the model may set
                self.loaded.update(code.co_names)
            if code.co_name in ("join", "result") and code in _WAITING and asking_frame(frame):
                self.run.needed.add(f"waits for another thread{_where()}")
            if code is _HASH and frame.f_back and is_model_frame(frame.f_back):
                self.compares_objects = True
            if code.co_name in _SEEDING and not self._imports:
                self.run.seeds_torch_at, self._has_seeded = self.run.seeds_torch_at or _where(), True
            return None
        if self._imports:
            return None
        facts = bytecode.facts(code)
        if (code, id(frame.f_globals)) not in self._codes:
            self._codes.add((code, id(frame.f_globals)))
            self._meet(facts, frame.f_globals)
        if facts.is_reflective:
            self.heap.open([*frame.f_locals.values(), *map(frame.f_globals.get, facts.globals)])
        for name, value in frame.f_locals.items() if self.run.passed else ():
            if self.run.passed and any(
                type(x) is str and TEXT in x for x in (value if type(value) is tuple else [value])
            ):
                self._judge(bytecode.fate_of_variable(frame, name), self.run.passed, is_text=True)
        frame.f_trace_lines = bool(facts.fresh)
        return self._inside

    def _meet(self, facts: bytecode.Facts, scope: dict[str, Any]) -> None:
        files.expect(facts.names)
        self.names |= facts.names
        self.loaded |= facts.loaded
        self.compared |= facts.compared
        self.compares_objects |= facts.compares_objects
        if facts.asks_class and not self._asks_class:
            self._asks_class = True
            self._later.enter_context(tensors_disguised())
        for name in facts.globals & BUILTINS.keys() - scope.keys():
            scope[name] = BUILTINS[name]
            self._shadowed.append((scope, name))
        self.heap.watch_globals(scope, sorted(facts.names - BUILTINS.keys()), facts.stored)
        parts = str(scope.get("__name__")).split(".")
        packages = ["".join(f"{part}." for part in parts[:end]) for end in range(len(parts) + 1)]
        self._imported |= {package + name for package in packages for name in facts.imported}
        self._watch_imported()

    def _watch_imported(self) -> None:
        for name in sorted(self._imported & sys.modules.keys()):
            self.heap.watch(sys.modules[name])

    def _importing(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._imports -= event == "return"
        if not self._imports:
            self._watch_imported()
        return self._importing

    def _inside(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and _is_due_to_tracing(argument[1]):
            self.run.failure = self.run.failure or argument[1]
        elif event == "line" and (step := bytecode.facts(frame.f_code).fresh.get(frame.f_lineno)) is not None:
            deed = f"reads the date, or draws a random number in Python{_where()}"
            self._judge(bytecode.fate_of_step(frame, step), Fiction(_where(), frozenset([deed])), is_text=False)
        elif event == "return" and (names := bytecode.facts(frame.f_code).compared):
            for value in map(frame.f_locals.get, names):
                if type(value) is Unknown:
                    self.run.needed |= origins_of(value)
                if is_a(value, (Unknown, *SYMBOLIC)):
                    self.refuse_identity()
        return self._inside


def text_error(where: str) -> TccError:
    return TccError(
        f"the model makes text{where} from a tensor or a number that is not known until it runs, and uses that text.\n"
        "Compare the number itself, or only print the text. For a size, leave its axis out of dynamic_shapes."
    )


def _is_due_to_tracing(error: BaseException) -> bool:
    is_torch_or_python = type(error) in (TypeError, ValueError, RuntimeError, AttributeError, NotImplementedError)
    with torch._C.DisableTorchFunction():
        return isinstance(error, _OF_TRACING) or (is_torch_or_python and bool(_WORDS_OF_TRACING.search(str(error))))


def _where() -> str:
    line = model_line((frame, n) for frame, n in traceback.walk_stack(sys._getframe(1)) if is_model_frame(frame))
    return f" at {line}" if line else ""
