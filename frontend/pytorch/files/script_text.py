"""Checks the source in a TorchScript file, before torch sees it.

Loading runs each `__setstate__` and computes each default value, and TorchScript can write files.
"""

import re
from collections.abc import Iterator

from tcc.frontend.pytorch.files.errors import NeedsTrust

_NOT_CODE = re.compile(
    r"""("{3}|'{3})(?:\\.|[^\\])*?\1|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|#[^\n]*|\\\n""", re.DOTALL
)
_HEADING = re.compile(r"\s*(?:def|class)\s+\w+")
_CALL = re.compile(r"((?<![\w.])[\w.]+|[)\]])\s*\(")
_LITERALS = ("torch.device", "float", "complex", "annotate")


def check_source(source: str) -> None:
    if re.search(r"\b__setstate__\b", source):
        raise NeedsTrust("a __setstate__ method")
    for line in _outside_functions(_NOT_CODE.sub(" ", source)):
        rest = line[heading.end() :] if (heading := _HEADING.match(line)) else line
        if callee := next((name for name in _CALL.findall(rest) if name not in _LITERALS), None):
            raise NeedsTrust(f"a default value that calls {callee[:100]}")


def _outside_functions(code: str) -> Iterator[str]:
    """Each statement that is not in the body of a function."""
    statement, depth, function_indent = "", 0, None
    for line in code.split("\n"):
        statement += line
        depth += sum(map(line.count, "([{")) - sum(map(line.count, ")]}"))
        if depth > 0:
            continue
        indent = len(statement) - len(statement.lstrip())
        if statement.strip() and (function_indent is None or indent <= function_indent):
            function_indent = indent if re.match(r"\s*def\s", statement) else None
            yield statement
        statement, depth = "", 0
    yield statement
