"""Rewrites a function's code so that each statement is a closure, which `statements.py` may run once for each answer.

`if a: b()` becomes `def step(): if a: return block(...)`. A closure returns how it ended, or None to go on.
"""

import ast
import linecache
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

_RUNTIME = "<the module that runs statements>"  # a constant, so that the function's globals stay as they are
_UNFOLLOWED = (ast.Yield, ast.YieldFrom, ast.Await, ast.Global, ast.Nonlocal, ast.TryStar)
_REFLECTIVE = frozenset(("locals", "vars", "eval", "exec", "_getframe", "currentframe"))
_LATER = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)
_NUMERIC, _SEQUENTIAL = ("int", "float", "min", "max"), ("range", "zip", "enumerate")
_KEEP_NO_LIST = frozenset(("len", "zip", "enumerate", "stack", "cat", "concat", "concatenate"))
Names = frozenset[str]


def rewritten(code: CodeType, scope: dict[str, Any], runtime: Any) -> CodeType | None:
    """None unless the function's source is at hand, is what the code was compiled from, and can be followed."""

    def compiled() -> CodeType | None:
        found = _codes(compile(tree, code.co_filename, "exec", dont_inherit=True))
        return next((x for x in found if (x.co_name, x.co_firstlineno) == (code.co_name, code.co_firstlineno)), None)

    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, scope)))
        if compiled() != code or not _REFLECTIVE.isdisjoint(code.co_names):
            return None
        functions = (x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef) and x.name == code.co_name)
        function = next((x for x in functions if _first_line(x) == code.co_firstlineno), None)
        if function is None or any(isinstance(node, _UNFOLLOWED) for node in ast.walk(function)):
            return None
        _Rewriter(function, code).rewrite()
        new = compiled()
    except SyntaxError:
        return None
    return _bound(new, runtime) if new and new.co_freevars == code.co_freevars else None


def _first_line(function: ast.FunctionDef) -> int:
    return min([function.lineno, *(each.lineno for each in function.decorator_list)])


def _codes(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from _codes(inner)


def _bound(x: Any, runtime: Any) -> Any:
    if isinstance(x, CodeType):
        return x.replace(co_consts=tuple(_bound(each, runtime) for each in x.co_consts))
    return runtime if isinstance(x, str) and x == _RUNTIME else x


def _names(*nodes: ast.AST | None, stored: bool = False) -> Names:
    found = (x for node in nodes if node for x in ast.walk(node) if isinstance(x, ast.Name))
    return frozenset(x.id for x in found if isinstance(x.ctx, ast.Store) == stored)


def _bound_by(*targets: ast.AST) -> Names:
    return _names(*targets, stored=True) - _names(*targets)


def _live_before(block: Iterable[ast.stmt], after: Names, jumping: Names) -> Names:
    """The variables that may be read before they are assigned. `jumping` are those after a `break` or `continue`."""
    live = after
    for each in reversed(list(block)):
        match each:
            case ast.Assign(targets):
                live = live - _bound_by(*targets) | _names(each)
            case ast.If(test, body, orelse):
                live = _names(test) | _live_before(body, live, jumping) | _live_before(orelse, live, jumping)
            case ast.For() | ast.While():
                live = _live_at_head(each, live | jumping) | _names(getattr(each, "iter", None))
            case ast.Return():
                live = _names(each)
            case _:
                updated = (x.target for x in ast.walk(each) if isinstance(x, ast.AugAssign))
                jumps = any(isinstance(x, ast.Break | ast.Continue) for x in ast.walk(each))
                live = live | _names(each) | _names(*updated, stored=True) | (jumping if jumps else frozenset())
    return live


def _live_at_head(loop: ast.For | ast.While, after: Names) -> Names:
    inside = _live_before(loop.body, after, after)
    own = (
        inside - _bound_by(loop.target) | _names(loop.target)
        if isinstance(loop, ast.For)
        else inside | _names(loop.test)
    )
    return own | after | _live_before(loop.orelse, after, after)


def _private_lists(function: ast.FunctionDef) -> Names:
    """The variables that hold a list to which nothing else can refer while the function runs."""
    made, fine = set[str](), set[ast.AST | None]()
    for node in ast.walk(function):
        match node:
            case ast.Assign([ast.Name() as target], ast.List() | ast.ListComp()) | ast.AnnAssign(
                ast.Name() as target, _, ast.List() | ast.ListComp()
            ):
                made.add(target.id)
                fine.add(target)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                pairs = [a for a, b in zip(targets, values, strict=False) if isinstance(b, ast.List)]
                if not any(isinstance(x, ast.Starred) for x in (*targets, *values)):
                    made.update(x.id for x in pairs if isinstance(x, ast.Name))
                    fine.update(pairs)
            case ast.Call(ast.Attribute(owner, "append" | "extend")):
                fine.add(owner)
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), arguments) if name in _KEEP_NO_LIST:
                fine.update(arguments)
            case ast.Subscript(x) | ast.If(x) | ast.IfExp(x) | ast.UnaryOp(_, x) | ast.For(_, x) | ast.AugAssign(x):
                fine.add(x)
            case ast.Return(x):
                fine.update(x.elts if isinstance(x, ast.Tuple) else [x])
    others = {x.id for x in ast.walk(function) if isinstance(x, ast.Name) and x not in fine}
    return frozenset(made - others - {x.arg for x in ast.walk(function) if isinstance(x, ast.arg)})


def _parsed(text: str, at: ast.AST, **parts: Any) -> list[Any]:
    """Statements from a template, in which `R_` is the runtime and each of the parts replaces its name."""

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            return ast.copy_location(ast.Constant(_RUNTIME), at) if node.id == "R_" else parts.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> Any:
            part = parts.get(getattr(node.value, "id", ""))
            return part if isinstance(part, list) else self.generic_visit(node)

    tree = ast.parse(text)
    for node in ast.walk(tree):
        ast.copy_location(node, at)
    return Filler().visit(tree).body


def _expression(text: str, at: ast.AST, **parts: Any) -> Any:
    return _parsed(text, at, **parts)[0].value


class _Expressions(ast.NodeTransformer):
    """Has the runtime perform the builtins that would force a number, and the comprehensions."""

    def __init__(self, owner: str) -> None:
        self.owner = owner

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, _LATER) else super().visit(node)

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        if (name := getattr(node.func, "id", "")) in _NUMERIC:
            node.func = _expression("R_.numeric(F_)", node, F_=node.func)
        elif name == "super" and not node.args:
            node.args = [_expression(each, node) for each in ("__class__", self.owner)]
        return node

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        self.generic_visit(node)
        if any(isinstance(x, ast.NamedExpr) for x in ast.walk(node)):
            return node
        source, node.generators[0].iter = _iterable(node.generators[0].iter), _expression("(item_,)", node)
        return _expression("R_.collect(S_, lambda item_: L_)", node, S_=source, L_=node)


def _iterable(node: Any) -> Any:
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") in _SEQUENTIAL:
        node.func, node.args = _expression("R_.numeric(F_)", node, F_=node.func), [*map(_iterable, node.args)]
    return node


class _Rewriter:
    def __init__(self, function: ast.FunctionDef, code: CodeType) -> None:
        self.function, self.locals = function, sorted({*code.co_varnames, *code.co_cellvars})
        self.expressions = _Expressions(code.co_varnames[0] if code.co_argcount else "None")
        later = (x for each in function.body for x in ast.walk(each) if isinstance(x, (*_LATER, ast.Try)))
        self.always, self.private, self.count = _names(*later), _private_lists(function), 0

    def rewrite(self) -> None:
        function = self.function
        definitions, steps = self._block(function.body, frozenset(), frozenset())
        declared = _parsed(f"if 0: {' = '.join([*self.locals, 'None'])}", function.body[0])
        function.body = declared + _parsed(f"D_\nreturn R_.call({steps})", function.body[0], D_=definitions)

    def _block(self, block: list[ast.stmt], after: Names, jumping: Names) -> tuple[list[ast.stmt], str]:
        """The definitions of the closures, and the text of a `Block` of them."""
        lives = [_live_before(block[n + 1 :], after, jumping) for n in range(len(block))]
        definitions, steps = [], []
        for each, live in zip(block, lives, strict=True):
            place = each.lineno, each.end_lineno, each.col_offset
            name, closure = self._closure(each, "", lambda: self._statement(each, live, jumping))  # noqa: B023
            definitions += closure
            steps.append(f"R_.Statement({name}, {place}, {self._kept(live | jumping)})")
        return definitions, f"R_.Block([{', '.join(steps)}], {self._kept(after | jumping)}, {tuple(self.private)})"

    def _kept(self, live: Names) -> tuple[str, ...]:
        return tuple(sorted(live | self.always))

    def _closure(self, at: ast.AST, parameter: str, body: Any) -> tuple[str, list[ast.stmt]]:
        self.count += 1
        name, mentioned = f"{self.function.name}_{self.count}_", ast.dump(at)
        shared = ", ".join(each for each in self.locals if each in mentioned)
        text = f"def {name}({parameter}):\n    {f'nonlocal {shared}' if shared else 'pass'}\n    B_"
        return name, _parsed(text, at, B_=body())

    def _nested(self, block: list[ast.stmt], after: Names, jumping: Names) -> list[ast.stmt]:
        """A block that only raises stays as it is, where the tracer can see that it is a check."""
        jumps = (ast.Return, ast.Break, ast.Continue, ast.AnnAssign)
        if not block or (
            isinstance(block[-1], ast.Raise) and not any(isinstance(x, jumps) for y in block for x in ast.walk(y))
        ):
            return block
        first, (definitions, steps) = block[0], self._block(block, after, jumping)
        return _parsed(f"D_\nif end_ := R_.run({steps}): return end_", first, D_=definitions)

    def _statement(self, node: Any, after: Names, jumping: Names) -> list[ast.stmt]:
        visit = self.expressions.visit
        match node:
            case ast.Return(value):
                return _parsed("return 'return', V_", node, V_=visit(value) if value else _expression("None", node))
            case ast.Break() | ast.Continue():
                return _parsed(f"return {type(node).__name__.lower()!r}, None", node)
            case ast.AnnAssign(target, _, value):
                return [ast.copy_location(ast.Assign([target], visit(value)) if value else ast.Pass(), node)]
            case ast.For() | ast.While():
                head = _live_at_head(node, after | jumping)
                definitions, steps = self._block(node.body, head, head)
                if isinstance(node, ast.For):
                    assign = [ast.copy_location(ast.Assign([node.target], _expression("item_", node)), node)]
                    name, closure = self._closure(node.target, "item_", lambda: assign)
                    definitions, call, source = definitions + closure, f"for_(S_, {name}", _iterable(visit(node.iter))
                else:
                    test = _parsed("return V_", node, V_=visit(node.test))
                    name, closure = self._closure(test[0], "", lambda: test)
                    definitions, call, source = definitions + closure, f"while_({name}", None
                text = f"D_\nif end_ := R_.{call}, {steps}): return None if end_[0] == 'break' else end_\nE_"
                return _parsed(text, node, D_=definitions, S_=source, E_=self._nested(node.orelse, after, jumping))
            case ast.If() | ast.With() | ast.Try() | ast.Match():
                for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                    for name in {"body", "orelse", "finalbody"} & {*part._fields}:
                        setattr(part, name, self._nested(getattr(part, name), after, jumping))
                if isinstance(node, ast.If):
                    node.test = visit(node.test)
                return [node]
        return [visit(node)]
