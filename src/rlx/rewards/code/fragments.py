"""Tells a whole solution from a stub, a quoted part of one, or a way to try it."""

import ast
from collections.abc import Iterable, Sequence

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def is_fragment(block: list[ast.stmt], earlier: Iterable[list[ast.stmt]], subjects: Sequence[str]) -> bool:
    """`earlier` are the blocks before it. A stdin/stdout task has no `subjects`."""
    earlier = list(earlier)
    if subjects:
        own = [node for node in block if isinstance(node, _DEFINITIONS) and node.name in subjects]
        loose = [node for node in block if not isinstance(node, (*_DEFINITIONS, ast.If))]
        # A new solution is the answer, even with lines that try it.
        known = {ast.dump(node) for other in earlier for node in other}
        only_tries = _reads(loose) and known.issuperset(map(ast.dump, own))
        is_partial = (bool(own) and all(map(_is_hollow, own))) or _has_gap(own) or only_tries
    else:
        is_partial = not (_reads(block) and _writes(block)) or _has_gap(block) or _fakes_input(block)
    return is_partial or any(_is_quoted(block, other) for other in earlier)


def _nodes(statements: Iterable[ast.stmt]) -> list[ast.AST]:
    return [node for statement in statements for node in ast.walk(statement)]


def _is_hollow(node: ast.stmt) -> bool:
    match node:
        case ast.FunctionDef(body=body) | ast.AsyncFunctionDef(body=body) | ast.ClassDef(body=body):
            return all(map(_is_hollow, body))
        case ast.Pass() | ast.Expr(ast.Constant()) | ast.Raise() | ast.Return(None | ast.Constant(None)):
            return True
        case ast.Return(ast.Name("NotImplemented")):
            return True
    return False


def _has_gap(statements: Iterable[ast.stmt]) -> bool:
    """In an `except` clause, an ellipsis is another way to write `pass`."""
    nodes = _nodes(statements)
    handlers = {each for node in nodes if isinstance(node, ast.ExceptHandler) for each in node.body}
    values = (
        node.value
        for node in nodes
        if isinstance(node, (ast.Expr, ast.Return, ast.Assign)) and node not in handlers
    )
    return any(isinstance(value, ast.Constant) and value.value is ... for value in values)


def _names(statements: Iterable[ast.stmt], context: type[ast.expr_context]) -> set[str]:
    """Variables and attributes that are read, or that are bound."""
    names = set()
    for node in _nodes(statements):
        match node:
            case ast.Name(name, ctx) | ast.Attribute(_, name, ctx) if isinstance(ctx, context):
                names.add(name)
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.arg(name) if context is ast.Store:
                names.add(name)
            case ast.alias(name, alias) if context is ast.Store:
                names.add(alias or name)
            case ast.alias(name, str()):
                # It will be read under its other name.
                names.add(name)
    return names


def _reads(statements: Iterable[ast.stmt]) -> bool:
    return not _names(statements, ast.Load).isdisjoint({"input", "stdin", "open", "read"})


def _writes(statements: Iterable[ast.stmt]) -> bool:
    return not _names(statements, ast.Load).isdisjoint({"print", "stdout", "write", "writelines"})


def _fakes_input(statements: Sequence[ast.stmt]) -> bool:
    for node in _nodes(statements):
        match node:
            case ast.Assign([ast.Attribute(attr="stdin")], ast.Call(args=[ast.Constant(str()) | ast.Name()])):
                return True
    return False


def _is_quoted(block: list[ast.stmt], other: list[ast.stmt]) -> bool:
    """Whether its lines are a part of the other's that cannot stand alone. A deletion is a correction."""
    ours, theirs = (ast.unparse(ast.Module(each, [])).split("\n") for each in (block, other))
    bare = [line.strip() for line in ours]
    for start in range(len(theirs) - len(ours) + 1):
        if [line.strip() for line in theirs[start : start + len(ours)]] == bare and ours != theirs:
            edges = [theirs[start], *theirs[start + len(ours) :][:1]]
            missing = _names(block, ast.Load) - _names(block, ast.Store)
            is_cut = any(line.startswith((" ", "else", "elif")) for line in edges)
            return is_cut or not missing.isdisjoint(_names(other, ast.Store))
    return False
