"""The errors that tcc raises at its users. Each message says what went wrong, where, and what to do."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

_LOCATIONS_SHOWN = 3
INDEX_FAULT, DIVISION_FAULT = 1, 2  # as tcc.h numbers them


class TccError(Exception):
    """The base of every error that tcc raises on purpose."""


class UnsupportedOpError(TccError):
    """The model uses operators that tcc lacks. `missing` maps each one to the places in the model that call it."""

    def __init__(self, missing: dict[str, list[str]], other: str = "") -> None:
        """`other` explains an obstacle of another kind that was met on the way."""
        # Pickling rebuilds an exception from its arguments, so they are the table and not the message.
        super().__init__(missing, other)
        self.missing, self.other = missing, other

    def __str__(self) -> str:
        count = len(self.missing)
        subject, pronoun = ("an operator", "it") if count == 1 else (f"{count} operators", "them")
        return "\n".join(
            [
                f"the model uses {subject} that tcc does not support:",
                *(f"  {operator}{_describe(places)}" for operator, places in sorted(self.missing.items())),
                f"Express {pronoun} with the operators that `tcc ops` lists, in the model or with tcc.define_operator, "
                "or compile the rest of the model alone.",
                *[f"Besides, {self.other}"] * bool(self.other),
            ]
        )


def _describe(locations: list[str]) -> str:
    places = [place for place in dict.fromkeys(locations) if place]
    if not places:
        return ""
    hidden = len(places) - _LOCATIONS_SHOWN
    return f", at {'; '.join(places[:_LOCATIONS_SHOWN])}" + (f" and {hidden} more" if hidden > 0 else "")


class InvalidGraphError(TccError):
    """A graph breaks a rule of the IR, such as an operator's type rule."""


class IndexOutOfRangeError(TccError, IndexError, RuntimeError):
    def __str__(self) -> str:
        return "an index is out of range.\nCheck the values of the inputs that the model uses as indices."


class DivisionByZeroError(TccError, ZeroDivisionError, RuntimeError):
    def __str__(self) -> str:
        return "an integer was divided by zero.\nCheck the values of the inputs that the model divides by."


FAULTS = {INDEX_FAULT: IndexOutOfRangeError, DIVISION_FAULT: DivisionByZeroError}


@dataclass(frozen=True)
class Failure:
    """An error that a model raises. As text, in which a library holds it, it is "ValueError, IndexError: message"."""

    kinds: tuple[str, ...]  # of built-in exceptions
    message: str

    @staticmethod
    def of(kinds: Iterable[type[BaseException]], message: str, location: str) -> Failure:
        """A kind that is not built in, or that needs more than a message, counts as the nearest of its bases."""
        names = (next(base.__name__ for base in kind.__mro__ if _is_plain(base)) for kind in kinds)
        where = f" at {location}" if location else ""
        remedy = f"The model's check{where} fails, as it does in PyTorch. Check the values of the inputs."
        return Failure(tuple(dict.fromkeys(names)), f"{message or 'a condition does not hold.'}\n{remedy}")

    @staticmethod
    def read(text: str) -> Failure:
        kinds, _, message = text.partition(": ")
        return Failure(tuple(kinds.split(", ")), message)

    def __str__(self) -> str:
        return f"{', '.join(self.kinds)}: {self.message}"

    def error(self) -> CheckError:
        return _error_class(self.kinds)(self)


class CheckError(TccError):
    """An assertion or another check of the model has failed. Each is also of the built-in class that eager raises."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure

    def __str__(self) -> str:
        return self.failure.message

    def __reduce__(self) -> tuple[Any, ...]:
        return Failure.error, (self.failure,)


def _is_plain(kind: type) -> bool:
    is_built_in = getattr(builtins, kind.__name__, None) is kind
    return is_built_in and not kind.__name__.endswith(("Group", "codeError", "TranslateError"))


@functools.cache
def _error_class(kinds: tuple[str, ...]) -> type[CheckError]:
    return type(CheckError.__name__, (CheckError, *(getattr(builtins, kind) for kind in kinds)), {})
