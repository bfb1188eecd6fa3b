"""Splits a task's asserts or its `check` function into tests, by syntax tree."""

import __future__

import ast
import builtins
import dis
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from types import CodeType

from rlx.data.task import CodeTests
from rlx.rewards.code.extraction import compile_source, given_helpers, names_in, with_body
from rlx.rewards.sandbox.checker import LIBRARY_NAMES, MODULE_NAMES, ON_COPIES, SAME_JSON

_BUILT_INS = frozenset(vars(builtins))
_HARMLESS = {
    "collections",
    "copy",
    "functools",
    "heapq",
    "itertools",
    "math",
    "random",
    "re",
    "string",
    "typing",
}
_INTRUSIVE = {"eval", "exec", "open", "setattr", "__builtins__", "__import__"} | (
    MODULE_NAMES.keys() - _HARMLESS
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass
class Test:
    source: str
    # The statements since the previous test, which check nothing of the program's.
    preparation: list[CodeType]
    body: list[CodeType]


@dataclass
class Suite:
    # The names that the program is asked to define.
    subjects: list[str]
    tests: list[Test]
    # The starter code. The checker runs its own copy, so the program cannot replace its helpers.
    given: list[CodeType]
    # The set-up's imports, which a program may rely on as if it shared the tests' namespace.
    imports: list[CodeType]
    # It names nothing that could change its process for the next task's tests.
    leaves_no_trace: bool
    # The subjects, and the tests' other names for them, such as `candidate`.
    handles: set[str]

    def only(self, chosen: slice) -> "Suite":
        """The first or last tests. Of those before them, only the preparation that they rely on is run."""
        skipped = self.tests[: chosen.indices(len(self.tests))[0]]
        first, *rest = self.tests[chosen]
        own = [step for test in (first, *rest) for step in test.preparation + test.body]
        kept, needed = list[CodeType](), set[str]()
        earlier = [step for test in skipped for step in test.preparation]
        for number, step in reversed(list(enumerate(earlier + own))):
            written, read = _names(step, "STORE_NAME"), _names(step, "LOAD_NAME", "LOAD_GLOBAL")
            # One that binds nothing may change what it reads, as `stack.push(1)` does.
            changed = written or read - self.handles - _BUILT_INS
            if number >= len(earlier) or changed & needed:
                needed = needed - written | read
                kept[:0] = [step] if number < len(earlier) else []
        return replace(self, tests=[replace(first, preparation=kept + first.preparation), *rest])


def _names(code: CodeType, *operations: str) -> set[str]:
    inner = (_names(constant, "LOAD_GLOBAL") for constant in code.co_consts if isinstance(constant, CodeType))
    own = {step.argval for step in dis.get_instructions(code) if step.opname in operations}
    return own.union(*inner) if "LOAD_GLOBAL" in operations else own


def build_suite(tests: CodeTests, prefix: str, tolerance: float) -> Suite:
    starter = tests.starter or given_helpers(prefix)
    calls = tuple(zip(tests.calls, tests.returns, strict=True))
    return _build(
        tuple(tests.asserts), calls, tolerance, tests.check, tests.entry_point, starter, tests.setup
    )


def _as_assert(function: str, arguments: str, result: str, tolerance: float) -> str:
    call = f"{function}({repr(json.loads(arguments))[1:-1]})"
    return f"assert {SAME_JSON}({call}, {json.loads(result)!r}, {tolerance})"


# The samples of a group arrive together.
@lru_cache(maxsize=256)
def _build(
    asserts: tuple[str, ...],
    calls: tuple[tuple[str, str], ...],
    tolerance: float,
    check: str,
    entry_point: str,
    starter: str,
    setup: str,
) -> Suite:
    asserts += tuple(_as_assert(entry_point, *call, tolerance) for call in calls)
    given = ast.parse(with_body(starter))
    subjects = {node.name for node in given.body if isinstance(node, _DEFINITIONS) and _is_stub(node)}
    subjects.update(re.findall(r"^\w+", entry_point))
    set_up = _parse(setup)
    if check:
        statements = set_up + _unfold_check(check, entry_point)
    else:
        statements = set_up + [statement for source in asserts for statement in _parse(source.strip())]
        subjects = subjects or _infer_subjects([node for node, _ in statements], given)
    tests = _split(statements, subjects)
    if not tests:
        raise ValueError("the task has no test that asserts anything about the program")
    imports = [_compile(node) for node, _ in set_up if isinstance(node, (ast.Import, ast.ImportFrom))]
    # Its annotations may name what it never imports, such as List.
    helpers = [compile(given, "<starter>", "exec", __future__.annotations.compiler_flag, True, optimize=0)]
    steps = helpers + [step for test in tests for step in test.preparation + test.body]
    names = {name.partition(".")[0] for step in steps for name in names_in(step)}
    handles = subjects.union(re.findall(r"^def check\(\s*(\w+)", check, re.MULTILINE))
    return Suite(sorted(subjects), tests, helpers, imports, names.isdisjoint(_INTRUSIVE), handles)


Statement = tuple[ast.stmt, list[str]]


def _parse(source: str) -> list[Statement]:
    """Each statement, with the lines of the source that it came from."""
    lines = re.split(r"\r\n?|\n", source)
    return [(node, lines) for node in ast.parse(source, "<tests>").body]


def _unfold_check(source: str, entry_point: str) -> list[Statement]:
    """The module's statements, then those of `check`, or a call of it if they cannot stand alone."""
    module = [(node, lines) for node, lines in _parse(source) if not _calls_check(node)]
    for node, lines in reversed(module):
        if isinstance(node, ast.FunctionDef) and node.name == "check":
            others = [statement for statement in module if statement[0] is not node]
            needs_its_frame = re.search(r"\b(return|nonlocal|yield)\b", source) and _needs_frame(node)
            is_used = any("check" in names_in(_compile(other)) for other, _ in others)
            if len(node.args.args) != 1 or node.decorator_list or needs_its_frame or is_used:
                return module + _parse(f"check({entry_point})")
            binding = _parse(f"{node.args.args[0].arg} = {entry_point}")
            return others + binding + [(child, lines) for child in node.body]
    raise ValueError("the task's test defines no function named check")


def _calls_check(node: ast.stmt) -> bool:
    match node:
        case ast.Expr(ast.Call(ast.Name("check"))):
            return True
    return False


def _needs_frame(function: ast.FunctionDef) -> bool:
    try:
        compile_source(ast.Module(function.body, []), "<tests>")
    except SyntaxError:
        return True
    return False


def _split(statements: Sequence[Statement], subjects: set[str]) -> list[Test]:
    """A test asserts something that depends on the program, so `assert True` earns no partial credit."""
    dependent, asserting = set(subjects), set[str]()
    tests, waiting = list[Test](), list[CodeType]()
    for node, lines in statements:
        code = _compile(node)
        names = set(names_in(code))
        depends = not names.isdisjoint(dependent)
        if depends:
            dependent |= names - _BUILT_INS
            code = _compile(node) if _protect_inputs(node) else code
        asserts = _asserts(node) or any(name in asserting or name.startswith("assert") for name in names)
        if isinstance(node, _DEFINITIONS):
            asserting.update([node.name] if asserts else [])
        elif asserts and depends:
            source = "\n".join(line[node.col_offset :] for line in lines[node.lineno - 1 : node.end_lineno])
            tests.append(Test(source, waiting, [code]))
            waiting = []
            continue
        waiting.append(code)
    if tests:
        tests[-1].body += waiting
    return tests


def _protect_inputs(statement: ast.stmt) -> bool:
    """In `f(xs) == sorted(xs)`, f gets a copy, or it could empty xs. Returns whether it changed a call."""
    found = False
    for node in ast.walk(statement):
        match node:
            case ast.Compare(ast.Call(args=arguments, keywords=[]) as call, [ast.Eq()], [expected]):
                if _is_computed_from(expected, arguments):
                    wrapped = ast.Call(ast.Name(ON_COPIES, ast.Load()), [call.func], [])
                    call.func, found = wrapped, True
    if found:
        ast.fix_missing_locations(statement)
    return found


def _is_computed_from(expected: ast.expr, arguments: list[ast.expr]) -> bool:
    match expected:
        case ast.Subscript(slice=ast.Slice()):
            pass
        # These are how a test looks at what a function did to its argument.
        case ast.Name() | ast.Attribute() | ast.Subscript(ast.Name()) | ast.Call(ast.Name("len")):
            return False
    used = {node.id for node in ast.walk(expected) if isinstance(node, ast.Name)}
    return bool(arguments) and all(isinstance(node, ast.Name) and node.id in used for node in arguments)


def _asserts(node: ast.stmt) -> bool:
    return any(isinstance(child, (ast.Assert, ast.Raise)) for child in ast.walk(node))


def _infer_subjects(statements: list[ast.stmt], given: ast.Module) -> set[str]:
    """The names that tests use and nothing else defines. Failing that, they test a namesake of a built-in."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    called = {
        node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    }
    defined = {name for node in [*nodes, *given.body] for name in _defines(node)}
    unknown = used - defined - _BUILT_INS - LIBRARY_NAMES.keys() - (MODULE_NAMES.keys() - called)
    if unknown:
        return unknown
    return {name for node in nodes if isinstance(node, ast.Assert) for name in _calls(node.test)[-1:]}


def _defines(node: ast.AST) -> list[str]:
    match node:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()) | ast.arg(name):
            return [name]
        case ast.Import(aliases) | ast.ImportFrom(_, aliases):
            return [alias.asname or alias.name.partition(".")[0] for alias in aliases]
        case ast.Assign(targets):
            return [name for target in targets for name in _defines(target)]
    return []


def _calls(node: ast.expr) -> list[str]:
    """The calls down an assert's left side: `set(sum(1, 2)) == {3}` gives set, sum."""
    match node:
        case ast.Compare(inner) | ast.BinOp(inner) | ast.UnaryOp(_, inner) | ast.Subscript(inner):
            return _calls(inner)
        case ast.Call(function, arguments):
            name = [function.id] if isinstance(function, ast.Name) else []
            return name + (_calls(arguments[0]) if arguments else [])
    return []


def _is_stub(node: ast.stmt) -> bool:
    match node:
        case ast.ClassDef(body=body):
            return any(isinstance(child, _DEFINITIONS) and _is_stub(child) for child in body)
        case ast.FunctionDef(body=body) | ast.AsyncFunctionDef(body=body):
            return all(map(_is_stub, body))
        case ast.Pass() | ast.Expr(ast.Constant()) | ast.Raise():
            return True
    return False


def _compile(node: ast.stmt) -> CodeType:
    return compile_source(ast.Module([node], []), "<tests>")
