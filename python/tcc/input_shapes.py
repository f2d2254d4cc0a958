"""Parses `--input-shapes`, such as "x:[1,3,224,224] mask:[1,128]:int64", and makes up arrays to match."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tcc.calls.tensors import numpy_dtype
from tcc.relay_ir.errors import TccError

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_DTYPES = (*_FLOATS, "bool", "uint8", "int8", "int16", "int32", "int64")
_ALIASES = {"half": "float16", "float": "float32", "double": "float64", "int": "int32", "long": "int64"}
_ENTRY = re.compile(
    r"""
    (?: (?P<name> [^\s:=,;()\[\]]+ ) \s* [:=] \s* )?
    (?: \[ (?P<square> [^\[\]()]* ) \]
      | \( (?P<round> [^\[\]()]* ) \)
      | (?P<bare> \d+ (?: (?:,\s*|x) \d+ )* (?![\w.]) ) )
    (?: \s* : \s* (?P<dtype> [\w.]+ ) )?
    [\s,;]*
    """,
    re.VERBOSE,
)
_FORMAT = (
    'Write each input as name:[sizes]:dtype, as in "x:[1,3,224,224] mask:[1,128]:int64". Name and dtype are optional.'
)


@dataclass(frozen=True)
class InputShape:
    """One entry. The name and dtype are None where the user left them out."""

    name: str | None
    shape: tuple[int, ...]
    dtype: str | None


def parse_input_shapes(text: str) -> list[InputShape]:
    """The entries of an `--input-shapes` value, in order."""
    entries: list[InputShape] = []
    rest = text.strip()
    while rest or not entries:
        found = _ENTRY.match(rest)
        if found is None:
            raise TccError(f"cannot read a shape at {rest!r}.\n{_FORMAT}")
        sizes = found["square"] or found["round"] or found["bare"] or ""
        entries.append(InputShape(found["name"], _shape(sizes), found["dtype"] and _dtype(found["dtype"])))
        rest = rest[found.end() :]
    names = [entry.name for entry in entries if entry.name]
    if len(set(names)) != len(names):
        raise TccError(f"an input is named twice in {text!r}.\nGive each input one shape.")
    return entries


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x]\s*|\s+", text.strip().removesuffix(",").strip()) if text.strip() else []
    if not all(size.isdecimal() for size in sizes):
        raise TccError(f"the sizes in [{text}] must be whole numbers, 0 or more.\n{_FORMAT}")
    return tuple(map(int, sizes))


def _dtype(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in _DTYPES:
        raise TccError(f"{text!r} is not a dtype.\nUse one of {', '.join(_DTYPES)}.")
    return name


def match_names(entries: list[InputShape], names: Iterable[str]) -> dict[str, InputShape]:
    """Give each entry one of the model's input names: its own, or else the next one that no entry claims."""
    names = list(names)
    claimed = {entry.name for entry in entries if entry.name in names}
    unknown = [entry.name for entry in entries if entry.name and entry.name not in names]
    # Names that match nothing at all are labels, like the "input0" that other converters ask for.
    if claimed and unknown:
        raise TccError(f"the model has no input named '{unknown[0]}'.\nIts inputs are: {', '.join(names)}.")
    if len(entries) > len(names):
        raise TccError(f"{len(entries)} shapes were given, but the model's inputs are: {', '.join(names) or 'none'}.")
    free = (name for name in names if name not in claimed)
    matched = {entry.name if entry.name in claimed else next(free): entry for entry in entries}
    return {name: matched[name] for name in names if name in matched}


def make_arrays(types: Iterable[tuple[tuple[int, ...], str]]) -> list[np.ndarray]:
    """A repeatable array for each shape and dtype. Integers are 0 or 1, which suit a mask or any table."""
    generator = np.random.default_rng(0)
    return [
        (generator.standard_normal(shape) if dtype in _FLOATS else generator.integers(2, size=shape)).astype(
            numpy_dtype(dtype)
        )
        for shape, dtype in types
    ]
