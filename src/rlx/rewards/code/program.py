"""One program from what each agent wrote."""

import ast
import re
from dataclasses import dataclass, replace
from types import CodeType

from rlx.data.task import CodeTests
from rlx.rewards.attempt import Attempt
from rlx.rewards.code.extraction import COMPILE_ERRORS, compile_source, extract_program, parse, with_body
from rlx.rewards.code.habits import ASSUMED_IMPORTS, method_as_function, without_own_tests
from rlx.rewards.code.structure import bound_names, defines
from rlx.rewards.code.suite import Suite
from rlx.rewards.sandbox.channel import describe


@dataclass(frozen=True)
class AgentCode:
    """One agent's code."""

    # What it is asked to define. A helper's function has the agent's name.
    function: str
    pieces: list[str]

    @property
    def error(self) -> str | None:
        """Why it does not compile."""
        for piece in self.pieces:
            try:
                compile_source(piece)
            except COMPILE_ERRORS as error:
                if not isinstance(error, SyntaxError) or not error.lineno:
                    return describe(error)
                line = piece.split("\n")[error.lineno - 1 :][:1]
                place = f"line {error.lineno}, column {error.offset or 1}: {''.join(line).strip()[:100]}"
                return f"{type(error).__name__}: {error.msg[:200]} ({place})"
        return None


@dataclass(frozen=True)
class Program:
    # What the task provides, such as its starter code.
    given: list[str]
    # In the team's order, so the last is the one under test.
    parts: list[AgentCode]

    @property
    def pieces(self) -> list[str]:
        return [*self.given, *(piece for part in self.parts for piece in part.pieces)]

    def compiled(self, tests: CodeTests) -> list[CodeType]:
        code = list(map(without_own_tests, self.pieces))
        if any(re.search(r"^class Solution\b", piece, re.MULTILINE) for piece in self.pieces):
            code.insert(0, ASSUMED_IMPORTS)
            if tests.calls and tests.entry_point.isidentifier():
                code.append(method_as_function(tests.entry_point))
        return code


def join(attempt: Attempt, suite: Suite | None) -> Program:
    """All of the agents' code, to run in order in one namespace."""
    task = attempt.task
    assert task.tests is not None
    starter, subjects = task.tests.starter, suite.subjects if suite else []
    sought = [*subjects, "Solution"] if task.tests.calls else subjects
    pieces = extract_program(attempt.completion, sought, starter, attempt.prompt)
    given = [with_body(starter)] if starter else []
    if attempt.team:
        # The prefix is in the last agent's completion, and the helpers run before that.
        given += re.findall(r"^(?:from [\w.]+ )?import [\w.*, ]*[\w*](?=\r?$)", task.prefix, re.MULTILINE)
    elif pieces[:1] != given or len(pieces) == 1:
        # A bare body has become one piece with the starter.
        given = []
    if starter and len(pieces) > 1:
        pieces = pieces[1:]
    helpers = [
        AgentCode(member.name, extract_program(member.text, [member.name], prompt=member.prompt))
        for member in attempt.team[:-1]
    ]
    function = task.entry_point if task.entry_point in subjects else next(iter(subjects), "")
    return Program(given, [*helpers, AgentCode(function or "", pieces)])


def keep_to_roles(program: Program) -> Program:
    """A helper counts only if it has its function, and no teammate can replace that. `math` is imported."""
    *helpers, main = program.parts
    helpers = [part if defines(part.pieces, part.function) else replace(part, pieces=[]) for part in helpers]
    owned = {part.function for part in helpers if part.pieces}
    parts = [_without(part, owned - {part.function}) for part in [*helpers, main]]
    return Program(["import math", *program.given], parts)


def _without(part: AgentCode, names: set[str]) -> AgentCode:
    if not names or part.error:
        return part
    pieces = []
    for piece in part.pieces:
        statements = parse(piece)
        kept = [node for node in statements if names.isdisjoint(bound_names(node))]
        pieces.append(piece if kept == statements else ast.unparse(ast.Module(kept, [])))
    return replace(part, pieces=pieces)
