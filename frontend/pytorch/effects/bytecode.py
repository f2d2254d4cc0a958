"""Answers from a function's bytecode the questions that no hook is asked: what `is` compares, and where text goes."""

import dis
from enum import Enum
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from tcc.frontend.pytorch.effects.ownership import asking_frame

_REPORTS = frozenset(
    (
        *("print", "pprint", "write", "log", "debug", "info", "warn", "warning", "warning_once", "error", "critical"),
        *("exception", "set_description", "_assert", "_assert_async", "_check", "_check_value", "_check_with"),
    )
)
_NAMED_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD")
_DATES = ("now", "utcnow", "today")
_ENDS = ("POP_TOP", "RAISE_VARARGS", "RETURN_VALUE", "YIELD_VALUE", "STORE_", "POP_JUMP", "JUMP_IF", "FOR_ITER")


class Step(NamedTuple):
    offset: int
    name: str
    argument: Any
    start: tuple[int, int]
    end: tuple[int, int]


class Facts(NamedTuple):
    names: frozenset[str]
    """Of the globals and attributes that the code may touch, even through `getattr` or `globals()`."""
    globals: frozenset[str]
    loaded: frozenset[str]
    """The attributes that it reads."""
    stored: frozenset[str]
    imported: frozenset[str]
    """Names that may be those of modules that it imports."""
    compared: frozenset[str]
    """The variables and attributes that `is` compares with anything but None."""
    compares_objects: bool
    """Whether both sides of an `is` may be tensors that were passed in."""


class Fate(Enum):
    REPORTED = "printed, logged or raised"
    APPENDED = "appended to a container"
    USED = "anything else"


@lru_cache(4096)
def _steps(code: CodeType) -> list[Step]:
    steps = []
    for each in dis.get_instructions(code):
        line, last, column, end = (part or 0 for part in each.positions or (0, 0, 0, 0))
        name = each.opname.replace("_BORROW", "").removesuffix("_CHECK")
        # Python 3.13 fuses pairs of loads and stores of local variables.
        pair = [f"{half.strip('_')}_FAST" for half in name.split("FAST")[:2]] if name.count("FAST") == 2 else None
        for part, argument in zip(pair, each.argval, strict=True) if pair else [(name, each.argval)]:
            if part not in ("EXTENDED_ARG", "NOP", "PRECALL", "TO_BOOL"):
                steps.append(Step(each.offset, part, argument, (line, column), (last, end)))
    return steps


@lru_cache(4096)
def facts(code: CodeType) -> Facts:
    names = frozenset((*code.co_names, *(x for x in code.co_consts if isinstance(x, str) and x.isidentifier())))
    steps, compared, compares_objects = _steps(code), set(), False
    for number, step in enumerate(steps):
        if step.name == "IS_OP":
            right = _operand(steps, number)
            sides = _operand(steps, number - len(right)), right
            if not any(side[-1].name == "LOAD_CONST" and side[-1].argument is None for side in sides):
                compared |= {side[-1].argument for side in sides if side[-1].name in _NAMED_LOADS}
                compares_objects |= not any(side[0].name in ("LOAD_CONST", "LOAD_GLOBAL") for side in sides)
    used, loaded, stored, imported = (
        frozenset(step.argument for step in steps if step.name == name)
        for name in ("LOAD_GLOBAL", "LOAD_ATTR", "STORE_ATTR", "IMPORT_NAME")
    )
    imported = names if imported or not names.isdisjoint(("import_module", "__import__", "sys")) else imported
    compares_objects |= "id" in used or not names.isdisjoint(("is_", "is_not", "is_set_to"))
    return Facts(names, used, loaded, stored, imported, frozenset(compared), compares_objects)


def _operand(steps: list[Step], after: int) -> list[Step]:
    """The steps of the expression that ends just before a step."""
    first = after - 1
    if steps[first].name not in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST"):
        while first and steps[after - 1].start <= steps[first - 1].start <= steps[after - 1].end:
            first -= 1
    return steps[first:after] or steps[:1]


def _current(frame: FrameType) -> tuple[list[Step], int]:
    steps = _steps(frame.f_code)
    number = max(n for n, step in enumerate(steps) if step.offset <= frame.f_lasti)
    # Python 3.11 may make a call in the step that prepares it.
    return steps, number + (frame.f_code.co_code[frame.f_lasti] == dis.opmap.get("PRECALL"))


def is_discarded(frame: FrameType) -> bool:
    """Whether the frame drops the result of the call that it is making."""
    steps, number = _current(frame)
    return steps[number + 1].name == "POP_TOP"


def is_compared_by_identity(frame: FrameType) -> bool:
    """Whether the value that the frame is computing meets `is True` or `is False`."""
    steps, number = _current(frame)
    following, then = [*steps[number + 1 :], steps[-1]][:2]
    if following.name == "RETURN_VALUE":
        return (caller := asking_frame(frame.f_back)) is not None and is_compared_by_identity(caller)
    if following.name.startswith("STORE_") or then.name == "STORE_ATTR":
        return (then if then.name == "STORE_ATTR" else following).argument in facts(frame.f_code).compared
    return then.name == "IS_OP" and isinstance(following.argument, bool)


def fate_of_text(frame: FrameType) -> set[Fate | str]:
    """What becomes of the text that the frame is making. A string is the name of an attribute that receives it."""
    return _fate(frame, *_current(frame), set())


def uses_date(frame: FrameType) -> bool:
    """Whether code that is about to run does more with `datetime.now()` than report it."""
    if {"datetime", "date"}.isdisjoint(frame.f_code.co_names):
        return False
    steps = _steps(frame.f_code)
    reads = [n for n, step in enumerate(steps) if step.name in _NAMED_LOADS and step.argument in _DATES]
    return any(Fate.USED in _fate(frame, steps, number, set()) for number in reads)


def _fate(frame: FrameType, steps: list[Step], number: int, followed: set[str]) -> set[Fate | str]:
    here = steps[number]
    for step in steps[number + 1 :]:
        is_jump = "JUMP" in step.name or step.name == "FOR_ITER"
        if step.name.startswith(_ENDS) and (not is_jump or (step.start <= here.start and here.end <= step.end)):
            break
    if step.name == "RAISE_VARARGS":
        return {Fate.REPORTED}
    if step.name == "POP_TOP":
        call = steps[steps.index(step) - 1]
        callee = _callee(steps[: number + 1], call)
        return {Fate.REPORTED if callee in _REPORTS else Fate.APPENDED if callee == "append" else Fate.USED}
    if step.name == "STORE_ATTR":
        return {step.argument}
    if step.name == "STORE_FAST":
        loads = [n for n, each in enumerate(steps) if (each.name, each.argument) == ("LOAD_FAST", step.argument)]
        loads = [] if step.argument in followed else loads
        return set().union(*(_fate(frame, steps, n, followed | {step.argument}) for n in loads))
    if step.name in ("RETURN_VALUE", "YIELD_VALUE"):
        caller = asking_frame(frame.f_back)
        if caller is not None:
            return fate_of_text(caller)
        # A message that torch asks for is an assertion's.
        if frame.f_back and frame.f_back.f_code.co_name in _REPORTS:
            return {Fate.REPORTED}
    return {Fate.USED}


def _callee(before: list[Step], call: Step) -> str | None:
    """The last name in `a.b.name(...)`."""
    chain = [step for step in before if step.start == call.start and step.name in _NAMED_LOADS]
    return chain[-1].argument if chain and call.name.startswith("CALL") else None
