"""Checks the text in a serialised program, before torch sees it.

torch evaluates its sizes with `eval`, pastes its names into Python source, and imports the modules that it names.
"""

import ast
import dataclasses
import enum
import json
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch._export.serde.union import _Union
from torch.utils._sympy import functions

from tcc.frontend.pytorch.files.errors import OUTSIDE_OPERATORS, NeedsTrust

_SYMPY_FUNCTIONS = re.compile(
    "Symbol|Integer|Float|Rational|Add|Mul|Pow|Mod|Abs|Max|Min|floor|ceiling|Piecewise|ExprCondPair|And|Or|Not|Xor|ITE"
    r"|Eq|Ne|Lt|Le|Gt|Ge|Equality|Unequality|(Strict)?(Less|Greater)Than|(OpaqueUnaryFn|BitwiseFn)_\w+"
)
_SYMPY_VALUE = re.compile(r"[a-z]+\d+|true|false|True|False|oo|int_oo|zoo|nan")
_SYMPY_TEXT = {"Symbol": re.compile(r"[A-Za-z]\w*"), "Float": re.compile(r"[-+]?([\d.]+(e[-+]?\d+)?|inf)|nan")}
_ARITHMETIC = (ast.Expression, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.Tuple, ast.keyword, ast.Load)
_OPERATORS = (ast.operator, ast.unaryop, ast.boolop, ast.cmpop)
_OPERATOR = re.compile(r"torch\.ops\.(?!__)\w+\.(\w+)(\.(?!__)\w+)?")
# torch's verifier then holds these to a list of its own. One on that list imports whatever its argument names.
_FUNCTION = re.compile(r"(_operator|math|torch(?!\.export\.|\.ops\.))(\.(?!__)\w+)+")


def check_program(program: Any) -> None:
    for field, text in _texts(program):
        if check := _CHECKS.get(field):
            check(text)


def _texts(program: Any) -> Iterator[tuple[str, Any]]:
    """Each plain value, with the name of the field that holds it."""
    pending = [("", program)]
    while pending:
        field, value = pending.pop()
        if isinstance(value, _Union):
            pending.append((str(value.type), value.value))
        elif dataclasses.is_dataclass(value):
            pending += [(each.name, getattr(value, each.name)) for each in dataclasses.fields(value)]
        elif isinstance(value, list | dict):
            pending += [(field, part) for part in (value.values() if isinstance(value, dict) else value)]
        elif value is not None:
            yield field, value


def _refusal(what: str, text: Any) -> NeedsTrust:
    return NeedsTrust(f"{what} {repr(text)[:100]}")


def _check_name(name: str) -> None:
    if not re.fullmatch(r"\w*", name):
        raise _refusal("code in the place of a name,", name)


def check_attribute(path: str) -> None:
    if not path.isprintable() or re.search(r'["\\]|(^|\.)__\w+__($|\.)', path):
        raise _refusal("code in the place of a weight's name,", path)


def _check_operator(name: str) -> None:
    if not (found := _OPERATOR.fullmatch(name)) or found[1] in OUTSIDE_OPERATORS:
        raise _refusal("a call of", name)


def _check_target(name: str) -> None:
    # With "#" starts an operator whose handler the user has registered.
    if not name.startswith("#") and not _FUNCTION.fullmatch(name):
        _check_operator(name)


def _check_size(text: str) -> None:
    """Arithmetic over numbers, symbols and sympy's functions. Most of those would evaluate a string too."""
    cleared: set[ast.AST] = set()
    for node in ast.walk(ast.parse(text, mode="eval")):
        match node:
            case ast.Call(ast.Name(name) as function, arguments):
                is_safe = bool(_SYMPY_FUNCTIONS.fullmatch(name)) or _is_torchs_function(name)
                cleared.add(function)
                match arguments:
                    case [ast.Constant(str(word)) as first] if name in _SYMPY_TEXT and _SYMPY_TEXT[name].fullmatch(
                        word
                    ):
                        cleared.add(first)
            case ast.Name(name):
                is_safe = bool(_SYMPY_VALUE.fullmatch(name))
            case ast.Constant(value):
                is_safe = isinstance(value, int | float)
            case _:
                is_safe = isinstance(node, _ARITHMETIC + _OPERATORS)
        if not is_safe and node not in cleared:
            raise _refusal("code in the place of a size,", text)


def _is_torchs_function(name: str) -> bool:
    found = vars(functions).get(name)
    return isinstance(found, type) and found.__module__ == functions.__name__


def _check_tree(text: str) -> dict[str, Any]:
    _, root = json.loads(text)
    nodes = [root]
    for node in nodes:
        nodes += node["children_spec"]
        if isinstance(context := node["context"], dict) and "default_factory_module" in context:
            _check_imported(context["default_factory_module"], context["default_factory_name"], object)
        elif isinstance(context, str) and context.lstrip().startswith(("[", "{")):
            try:
                json.loads(context, object_hook=_check_enum)
            except json.JSONDecodeError:
                continue  # it is in the format of a class that the user has registered
    return root


def _check_arguments(text: str) -> None:
    match _check_tree(text)["children_spec"]:
        case [_, {"type": "builtins.dict", "context": keywords}]:
            for name in json.loads(keywords):
                _check_name(name)


def _check_enum(fields: dict[str, Any]) -> dict[str, Any]:
    if "__enum__" in fields:
        module, _, name = fields["fqn"].partition(":")
        _check_imported(module, name, enum.Enum)
    return fields


def _check_imported(module: str, name: str, base: type) -> None:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise _refusal("an import of", f"{module}.{name}")


_CHECKS: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(("name", "as_name", "forward_arg_names", "user_input_name"), _check_name),
    **dict.fromkeys(("parameter_name", "buffer_name", "tensor_constant_name", "custom_obj_name"), check_attribute),
    "fqn": check_attribute,
    "target": _check_target,
    "as_operator": _check_operator,
    "expr_str": _check_size,
    "in_spec": _check_arguments,
    "out_spec": _check_tree,
}
