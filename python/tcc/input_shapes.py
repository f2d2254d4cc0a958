"""Parses `--input-shapes`, such as "x:[1,3,224,224] mask:[1,128]:int64", and makes up arrays to match."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tcc.calls.tensors import numpy_dtype
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.limits import check_rank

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
_SIZE = re.compile(r"(?P<fixed>\d{1,18})|(?P<name>[A-Za-z_]\w*)(?:=(?P<usual>\d{1,18}))?", re.ASCII)
# For a dynamic size of which nothing is known: enough for the strides of an image model, and a short sentence.
_USUAL_SIZE = 32
_FORMAT = (
    'Write each input as name:[sizes]:dtype, as in "x:[1,3,224,224] mask:[1,128]:int64". Name and dtype are optional.'
    "\nA word such as batch, or batch=8 with its usual value, is a dynamic size."
)


@dataclass(frozen=True)
class InputShape:
    """One entry. The name and dtype are None where the user left them out."""

    name: str | None
    shape: tuple[int | str, ...]
    """A dynamic size is its name."""
    dtype: str | None
    usual: dict[str, int] = field(default_factory=dict)
    """The values given to dynamic sizes, as in "batch=8"."""


def parse_input_shapes(text: str) -> list[InputShape]:
    """The entries of an `--input-shapes` value, in order."""
    entries: list[InputShape] = []
    rest = text.strip()
    while rest or not entries:
        found = _ENTRY.match(rest)
        if found is None:
            raise TccError(f"cannot read a shape at {rest!r}.\n{_FORMAT}")
        sizes = found["square"] or found["round"] or found["bare"] or ""
        shape, usual = _shape(sizes)
        entries.append(InputShape(found["name"], shape, found["dtype"] and _dtype(found["dtype"]), usual))
        rest = rest[found.end() :]
    names = [entry.name for entry in entries if entry.name]
    if len(set(names)) != len(names):
        raise TccError(f"an input is named twice in {text!r}.\nGive each input one shape.")
    return entries


def _shape(text: str) -> tuple[tuple[int | str, ...], dict[str, int]]:
    plain = re.sub(r"(?<=\d)\s*[x×]\s*(?=\d)", ",", re.sub(r"\s*=\s*", "=", text.strip().removesuffix(",").strip()))
    parts = re.split(r"\s*,\s*|\s+", plain) if plain else []
    sizes = [found for part in parts if (found := _SIZE.fullmatch(part))]
    if len(sizes) != len(parts):
        raise TccError(f"the sizes in [{text}] must be whole numbers, 0 or more, or names.\n{_FORMAT}")
    check_rank(len(sizes), "an input")
    usual = {size["name"]: int(size["usual"]) for size in sizes if size["usual"]}
    return tuple(size["name"] or int(size["fixed"]) for size in sizes), usual


def example_shapes(entries: Sequence[InputShape], known: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """The entries' shapes in numbers. A dynamic size with no value takes that in the `known` shape of its input."""
    values: dict[str, int] = {}
    for entry, shape in zip(entries, known, strict=True):
        if len(shape) == len(entry.shape):
            values |= {size: n for size, n in zip(entry.shape, shape, strict=True) if isinstance(size, str)}
    for entry in entries:
        values |= entry.usual
    return [tuple(values.get(n, _USUAL_SIZE) if isinstance(n, str) else n for n in entry.shape) for entry in entries]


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
    arrays = []
    for shape, dtype in types:
        try:
            values = generator.standard_normal(shape) if dtype in _FLOATS else generator.integers(2, size=shape)
            arrays.append(values.astype(numpy_dtype(dtype)))
        except (MemoryError, ValueError) as error:
            raise TccError(f"cannot make an input of shape {shape}: {error}\nGive a smaller shape.") from error
    return arrays
