"""Reads the bytecode that asks for the truth of a traced value, to tell whether it is only a check.

In `assert x.all()` and `if x.any(): raise ...`, one answer leads straight to an exception. The trace can go on with the
other, provided that the compiled module raises the same exception where the data gives the first.
"""

import builtins
import dis
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch

from tcc.frontend.pytorch.locations import FRONTEND, model_frames

UNKNOWN = "..."
"""Stands in a message for a value that is not known until the model runs."""

_TORCH = Path(torch.__file__).parent
_PLUMBING = (
    FRONTEND,
    *(str(_TORCH / name) for name in ("fx/experimental", "_dynamo", "_subclasses", "utils")),
    *(str(_TORCH / name) for name in ("_ops.py", "_compile.py", "overrides.py")),
)
_BRANCHES = ("POP_JUMP", "JUMP_IF")
_ENDS = ("RETURN", "YIELD", "RERAISE", "FOR_ITER", "JUMP_BACKWARD", "BEFORE_WITH", "SEND")
_WRITES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "STORE_DEREF", "DELETE")
_REPORTERS = ("print", "debug", "info", "warn", "warning", "error", "critical")


class Raise(NamedTuple):
    when: bool  # the answer that leads to it
    kind: type[BaseException]
    message: str


def on_either_side() -> Raise | None:
    """What the code that is now asking for a truth value raises for one of the answers, if nothing catches that."""
    frames = _callers()
    asker = next(n for n, frame in enumerate(frames) if not _is_plumbing(frame))
    frame, code = frames[asker], _Code(frames[asker])
    for when, start in code.sides():
        if path := code.path_to_raise(start):
            kind = next((x for x in _named(frame, path) if isinstance(x, type) and issubclass(x, Exception)), None)
            places = [(frame, path[-1].offset), *((each, each.f_lasti) for each in frames[asker + 1 :])]
            if kind and not _is_caught(kind, places):
                name = "" if kind.__module__ == "builtins" else f"{kind.__name__}: "
                return Raise(when, kind, name + _message(path, {**frame.f_globals, **frame.f_locals}))
    return None


def in_torch_check() -> Raise | None:
    """What the running `torch._check`, or one of its kin, raises."""
    frame = next(frame for frame in _callers() if not _is_plumbing(frame))
    if frame.f_code is not torch._check_with.__code__:
        return None
    kind, message = frame.f_locals["error_type"], frame.f_locals["message"]
    if hasattr(message, "__code__"):  # calling it would ask for the text of traced numbers
        message = _message(dis.get_instructions(message), {})
    return Raise(False, kind, message if isinstance(message, str) else "")


def _callers() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]


def _is_plumbing(frame: FrameType) -> bool:
    """Whether it only passes a question on."""
    code = frame.f_code
    return code.co_filename.startswith(_PLUMBING) or (code.co_name, code.co_filename) == ("__bool__", torch.__file__)


class _Code:
    def __init__(self, frame: FrameType) -> None:
        self.frame = frame
        self.steps = [step for step in dis.get_instructions(frame.f_code) if step.opname != "EXTENDED_ARG"]

    def at(self, offset: int) -> int:
        return next(n for n, step in enumerate(self.steps) if step.offset >= offset)

    def sides(self) -> list[tuple[bool, int]]:
        """Each answer and the instruction that it leads to, if the running one is a test whose result picks a way."""
        number = max(n for n, step in enumerate(self.steps) if step.offset <= self.frame.f_lasti)
        if self._calls_bool(self.steps[number]):
            number += 1 + (self.steps[number].opname == "PRECALL")
        step = self.steps[number]
        number += step.opname == "TO_BOOL" or (step.opname == "COMPARE_OP" and step.argrepr.startswith("bool("))
        jump = self.steps[number]
        if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
            return []
        taken = jump.opname.endswith("TRUE")
        return [(not taken, number + 1), (taken, self.at(jump.argval))]

    def _calls_bool(self, call: dis.Instruction) -> bool:
        """A call's source begins where that of its function does."""
        first = next(step for step in self.steps if step.opname != "PUSH_NULL" and _start(step) == _start(call))
        return call.opname in ("PRECALL", "CALL") and _loaded(self.frame, first) is bool

    def path_to_raise(self, number: int) -> list[dis.Instruction]:
        """The instructions from here to a `raise`, if every way leads to one and changes nothing. Else none."""
        path: list[dis.Instruction] = []
        statement = 0
        while (step := self.steps[number]).opname != "RAISE_VARARGS":
            if step.opname.startswith(_ENDS + _WRITES) or "BACKWARD" in step.opname:
                return []
            if step.opname.startswith(_BRANCHES) and not self.path_to_raise(self.at(step.argval)):
                return []
            path.append(step)
            if step.opname == "POP_TOP":  # a call made for its effect, which may only be to tell the user
                if len(path) > statement + 1 and not any(each.argval in _REPORTERS for each in path[statement:]):
                    return []
                del path[statement:]
            if step.opname == "BINARY_OP" and step.argrepr.endswith("=") and not self._is_text(path[statement:]):
                return []
            statement = len(path) if step.opname.startswith("STORE_") else statement
            number = self.at(step.argval) if step.opname == "JUMP_FORWARD" else number + 1
        return [*path, step]

    def _is_text(self, statement: list[dis.Instruction]) -> bool:
        return any(step.opname == "LOAD_CONST" and isinstance(step.argval, str) for step in statement)


def _start(step: dis.Instruction) -> Any:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _loaded(frame: FrameType, step: dis.Instruction) -> Any:
    """What an instruction loads, if that is a global or a class that the language provides."""
    if step.opname == "LOAD_ASSERTION_ERROR":
        return AssertionError
    if step.opname == "LOAD_COMMON_CONSTANT":
        return step.argval if isinstance(step.argval, type) else getattr(builtins, step.argrepr, None)
    if step.opname == "LOAD_GLOBAL":
        return frame.f_globals.get(step.argval, getattr(builtins, step.argval, None))
    return frame.f_locals.get(step.argval) if step.opname == "LOAD_DEREF" else None


def _named(frame: FrameType, steps: Iterable[dis.Instruction]) -> Iterator[Any]:
    """What each instruction loads, following names through modules and classes as in `errors.BadInput`."""
    last = None
    for step in steps:
        is_member = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(last, ModuleType | type)
        yield (last := vars(last).get(step.argval) if is_member else _loaded(frame, step))


def _message(steps: Iterable[dis.Instruction], names: Any) -> str:
    """The strings that some code puts together, with a mark for each other value that it formats."""
    parts: list[str] = []
    is_text = False
    for step in steps:
        if step.opname.startswith("FORMAT_") and not is_text:
            parts.append(UNKNOWN)
        value = step.argval if step.opname in ("LOAD_CONST", "RETURN_CONST") else None
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")):
            value = names.get(step.argval)
        if is_text := isinstance(value, str):
            parts.append(value)
        if step.opname == "FORMAT_WITH_SPEC" or (step.opname == "FORMAT_VALUE" and (step.arg or 0) & 4):
            parts[-1] = UNKNOWN  # the last string was the format
    return "".join(parts)


def _is_caught(kind: type[BaseException], places: Iterable[tuple[FrameType, int]]) -> bool:
    """Whether an `except` or a `suppress` in the model may catch it."""
    return any(issubclass(kind, caught) for place in model_frames(places) for caught in _caught(*place))


def _caught(frame: FrameType, offset: int) -> Iterator[type]:
    """The classes that the handlers around an instruction name, and `BaseException` where that is not plain."""
    code, entries = _Code(frame), dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    while entry := next((each for each in entries if each.start <= offset < each.end), None):
        offset, number = entry.target, code.at(entry.target)
        if code.steps[number].opname != "PUSH_EXC_INFO":
            continue
        number += 1
        if code.steps[number].opname == "WITH_EXCEPT_START":
            yield from [BaseException] * ("suppress" in frame.f_code.co_names)
            continue
        while code.steps[number].opname != "RERAISE":
            end = next(
                n for n in range(number, len(code.steps)) if not code.steps[n].opname.startswith(("LOAD", "BUILD"))
            )
            if code.steps[end].opname != "CHECK_EXC_MATCH":  # a bare `except`, or a `finally`
                yield from [BaseException] * (code.steps[number].opname == "POP_TOP")
                break
            for step in code.steps[number:end]:
                if step.opname.startswith("LOAD"):
                    yield named if isinstance(named := _loaded(frame, step), type) else BaseException
            number = code.at(code.steps[end + 1].argval)
