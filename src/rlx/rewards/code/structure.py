"""What a program's text shows without running it: which functions it has, and how they use one another."""

import ast
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from rlx.rewards.code.extraction import COMPILE_ERRORS, parse

Use = Literal["uncalled", "discarded", "used"]

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_SCOPES = (*_FUNCTIONS, ast.ClassDef, ast.Lambda)


def bound_names(node: ast.AST) -> set[str]:
    """The names that it binds in the scope where it stands."""
    names = set()
    for child in _in_scope(node):
        match child:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                names.add(name)
            case ast.Name(name, ast.Store()) | ast.arg(name):
                names.add(name)
            case ast.alias(name, other_name):
                names.add(other_name or name.partition(".")[0])
    return names


def defines(pieces: Sequence[str], name: str) -> bool:
    try:
        return name in _definitions(pieces)
    except COMPILE_ERRORS:
        return bool(_bodies_in_text(pieces, name))


def returns_a_value(pieces: Sequence[str], name: str) -> bool:
    """Code that does not parse is judged by its indentation, since this level comes before parsing."""
    try:
        node = _definitions(pieces).get(name)
    except COMPILE_ERRORS:
        bodies = _bodies_in_text(pieces, name)
        return any(re.search(r"(?m)^[^#\n]*\b(return|yield)\b *(?!None *$)[^\s#]", body) for body in bodies)
    if not isinstance(node, _FUNCTIONS):
        # A class, a lambda or an import.
        return node is not None
    for child in (child for statement in node.body for child in _in_scope(statement)):
        match child:
            case ast.Return(None | ast.Constant(None)):
                pass
            case ast.Return() | ast.Yield() | ast.YieldFrom():
                return True
    return False


def use_of(pieces: Sequence[str], main: str, helper: str) -> tuple[Use, list[str]]:
    """How `main` uses `helper`, directly or through other functions, and the calls whose result is lost."""
    definitions = _definitions(pieces)
    waiting, seen, lost = [main], {main}, list[str]()
    while waiting:
        node = definitions.get(name := waiting.pop())
        if node is None or name == helper:
            continue
        called = _called(node)
        if helper in called:
            lost += map(ast.unparse, _discarding(node, helper))
        waiting += sorted(called - seen)
        seen |= called
    return "uncalled" if helper not in seen else "discarded" if lost else "used", lost


def is_wrapper(pieces: Sequence[str], main: str, helpers: Collection[str]) -> bool:
    """Whether `main` does no more than return what a helper gives it."""
    node = _definitions(pieces).get(main)
    if not isinstance(node, _FUNCTIONS):
        return not isinstance(node, ast.ClassDef)
    match [statement for statement in node.body if not _is_filler(statement)]:
        case []:
            return True
        case [ast.Return() as only]:
            return not _read(only).isdisjoint(helpers)
        case [
            ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), value=ast.expr() as value),
            ast.Return(ast.Name(returned)),
        ]:
            return name == returned and not _read(value).isdisjoint(helpers)
    return False


def _definitions(pieces: Sequence[str]) -> dict[str, ast.stmt]:
    """The last statement to bind each global name."""
    return {name: node for piece in pieces for node in parse(piece) for name in bound_names(node)}


def _bodies_in_text(pieces: Sequence[str], name: str) -> list[str]:
    pattern = rf"^(?:async )?def +{re.escape(name)}\b.*(?:\n(?:[ \t#)].*|$))*"
    return re.findall(pattern, "\n".join(pieces), re.MULTILINE)


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but not into functions, classes and comprehensions' variables."""
    waiting = [node]
    while waiting:
        yield (current := waiting.pop())
        if not isinstance(current, (*_SCOPES, ast.comprehension)):
            waiting += ast.iter_child_nodes(current)


def _called(definition: ast.stmt) -> set[str]:
    """The global names that it calls, or hands to a call as in `map(aux, xs)`."""
    called, local = set(), set[str]()
    for node in ast.walk(definition):
        if isinstance(node, ast.Call):
            operands = [node.func, *node.args, *(keyword.value for keyword in node.keywords)]
            called |= {operand.id for operand in operands if isinstance(operand, ast.Name)}
        elif isinstance(node, (*_FUNCTIONS, ast.Lambda)):
            local.update(*map(bound_names, ast.iter_child_nodes(node)))
    return called - local


def _discarding(definition: ast.stmt, helper: str) -> Iterator[ast.stmt]:
    """Calls that stand alone, or are assigned to a name that nothing reads."""
    read = _read(definition)
    for node in ast.walk(definition):
        match node:
            case ast.Expr(ast.Call(ast.Name(name))) if name == helper:
                yield node
            case ast.Assign([ast.Name(to)], ast.Call(ast.Name(name))) if name == helper and to not in read:
                yield node


def _read(node: ast.AST) -> set[str]:
    names = (child for child in ast.walk(node) if isinstance(child, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Load)}


def _is_filler(node: ast.stmt) -> bool:
    match node:
        case ast.Pass() | ast.Expr(ast.Constant()) | ast.Import() | ast.ImportFrom():
            return True
    return False
