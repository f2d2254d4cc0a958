"""Answers from a function's bytecode the questions that no hook is asked: what `is` compares, and where text goes."""

import dis
from enum import Enum
from functools import lru_cache
from itertools import dropwhile, pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple

from tcc.frontend.pytorch.effects.ownership import asking_frame

_REPORTS = frozenset(
    (
        *("print", "pprint", "log", "debug", "info", "warn", "warning", "warning_once", "error", "critical"),
        *(
            "exception",
            "set_description",
            "set_postfix",
            "add_scalar",
            "_assert",
            "_assert_async",
            "_check",
            "_check_value",
            "_check_with",
        ),
    )
)
_NAMED_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD")
_STORES = frozenset(("insert", "extend", "add", "update", "setdefault", "appendleft", "put", "setattr", "__setitem__"))
_READERS = ("getvalue", "read", "readline", "readlines")
# With no argument, these give something new at each call. They are classes or methods of one, and can have no stand-in.
_FRESH = frozenset(("now", "utcnow", "today", "localtime", "gmtime", "ctime", "asctime", "uuid1", "uuid4"))
_FRESH |= {"Random", "SystemRandom", "RandomState", "SeedSequence", "PCG64", "MT19937", "Philox", "SFC64"}
_REFLECTION = frozenset(("vars", "__dict__", "__setattr__", "__getattribute__", "attrgetter", "methodcaller", "eval"))
_SIMPLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST")
_ENDS = (
    "POP_TOP",
    "BEFORE_WITH",
    "RAISE_VARARGS",
    "RETURN_VALUE",
    "YIELD_VALUE",
    "STORE_",
    "POP_JUMP",
    "JUMP_IF",
    "FOR_ITER",
)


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
    """The attributes and globals that it reads, other than to put an item in."""
    stored: frozenset[str]
    imported: frozenset[str]
    """Names that may be those of modules that it imports."""
    compared: frozenset[str]
    """The variables and attributes that `is` compares with anything but None."""
    compares_objects: bool
    """Whether both sides of an `is` may be tensors that were passed in."""
    is_reflective: bool
    """Whether it computes the name of an attribute."""
    asks_class: bool
    fresh: dict[int, int]
    """For each line that makes a date or an unseeded generator, the step that does."""


class Fate(Enum):
    REPORTED = "printed, logged or raised"
    APPENDED = "appended to a container"
    PASSED = "given to a function whose result is dropped"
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
    used, stored, imported = (
        frozenset(step.argument for step in steps if step.name == name)
        for name in ("LOAD_GLOBAL", "STORE_ATTR", "IMPORT_NAME")
    )
    filled = {_container(steps, n) for n, step in enumerate(steps) if step.name == "STORE_SUBSCR"}
    reads = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
    return Facts(
        names,
        used,
        frozenset(x.argument for x in steps if x.name in reads and x not in filled) | (names - set(code.co_names)),
        stored,
        names if imported or not names.isdisjoint(("import_module", "__import__", "sys")) else imported,
        frozenset(compared),
        compares_objects or "id" in used or not names.isdisjoint(("is_", "is_not", "is_set_to")),
        not names.isdisjoint(_REFLECTION) or any(_computes_name(steps, n) for n in range(len(steps))),
        any(b.argument == "__class__" and a.argument != "self" for a, b in pairwise(steps) if b.name == "LOAD_ATTR"),
        {step.start[0]: n for n, step in enumerate(steps) if _is_fresh(steps, n)},
    )


def _container(steps: list[Step], number: int) -> Step | None:
    """The step that loads `b` in `a.b[key] = value`, if it is an attribute or a global and no item of it is read."""
    chain = [step for step in steps[:number] if step.start == steps[number].start]
    return chain[-1] if chain and chain[-1].name in ("LOAD_ATTR", "LOAD_GLOBAL") else None


def _computes_name(steps: list[Step], number: int) -> bool:
    if steps[number].name != "LOAD_GLOBAL" or steps[number].argument not in ("getattr", "setattr", "delattr"):
        return False
    rest = [step.name for step in dropwhile(lambda step: step.name == "LOAD_ATTR", steps[number + 2 : number + 12])]
    return rest[:1] != ["LOAD_CONST"] or not (
        rest[1:2] == ["CALL"] or (rest[2:3] == ["CALL"] and rest[1] in _SIMPLE_LOADS)
    )


def _is_fresh(steps: list[Step], number: int) -> bool:
    step = steps[number]
    if step.name not in _NAMED_LOADS or step.argument not in _FRESH:
        return False
    call = next((each for each in steps[number + 1 :] if each.name != "PUSH_NULL"), step)
    return step.argument == "now" or (call.name, call.argument) == ("CALL", 0)


def _operand(steps: list[Step], after: int) -> list[Step]:
    """The steps of the expression that ends just before a step."""
    first = after - 1
    if steps[first].name not in _SIMPLE_LOADS:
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


def fate_of_value(frame: FrameType) -> set[Fate | str]:
    """What becomes of the value that the frame is making. A string names what would have to be read to get it back."""
    return _fate(frame, *_current(frame), set())


def fate_of_variable(frame: FrameType, name: str) -> set[Fate | str]:
    return _fate_of_loads(frame, _steps(frame.f_code), name, set())


def fate_of_step(frame: FrameType, number: int) -> set[Fate | str]:
    return _fate(frame, _steps(frame.f_code), number, set())


def _fate_of_loads(frame: FrameType, steps: list[Step], name: str, followed: set[str]) -> set[Fate | str]:
    if name in frame.f_code.co_cellvars:
        return {Fate.USED}
    loads = [n for n, step in enumerate(steps) if (step.name, step.argument) == ("LOAD_FAST", name)]
    return set().union(*(_fate(frame, steps, n, followed | {name}) for n in loads if name not in followed))


def _fate(frame: FrameType, steps: list[Step], number: int, followed: set[str]) -> set[Fate | str]:
    here = steps[number]
    for step in steps[number + 1 :]:
        is_jump = "JUMP" in step.name or step.name == "FOR_ITER"
        if step.name.startswith(_ENDS) and (not is_jump or (step.start <= here.start and here.end <= step.end)):
            break
    if step.name == "RAISE_VARARGS":
        return {Fate.REPORTED}
    if step.name in ("POP_TOP", "BEFORE_WITH"):
        callee = _callee(steps[: number + 1], steps[steps.index(step) - 1])
        if callee == "write":
            return set(_READERS)
        inner = [each for each in steps[number + 1 : steps.index(step) - 1] if each.start <= here.start < each.end]
        is_text_no_more = any(each.name in ("CALL", "COMPARE_OP", "CONTAINS_OP", "BINARY_SUBSCR") for each in inner)
        if callee is None or callee in _STORES or (is_text_no_more and callee not in (*_REPORTS, "append")):
            return {Fate.USED}
        return {Fate.REPORTED if callee in _REPORTS else Fate.APPENDED if callee == "append" else Fate.PASSED}
    if step.name == "STORE_ATTR":
        return {step.argument}
    if step.name == "STORE_SUBSCR" and (container := _container(steps, steps.index(step))):
        return {container.argument}
    if step.name == "STORE_FAST":
        code, last = frame.f_code, steps[steps.index(step) - 1]
        if (
            last.name == "BINARY_OP"
            and last.start == step.start
            and step.argument in code.co_varnames[: code.co_argcount]
        ):
            return {Fate.USED}  # `y *= ...` writes to the caller's tensor
        return _fate_of_loads(frame, steps, step.argument, followed)
    if step.name in ("RETURN_VALUE", "YIELD_VALUE"):
        caller = asking_frame(frame.f_back)
        if caller is not None:
            return fate_of_value(caller)
        # A message that torch asks for is an assertion's.
        if frame.f_back and frame.f_back.f_code.co_name in _REPORTS:
            return {Fate.REPORTED}
    return {Fate.USED}


def _callee(before: list[Step], call: Step) -> str | None:
    """The last name in `a.b.name(...)`."""
    chain = [step for step in before if step.start == call.start and step.name in _NAMED_LOADS]
    return chain[-1].argument if chain and call.name.startswith("CALL") else None
