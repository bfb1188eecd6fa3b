"""Grades Countdown and Sudoku by their rules."""

import ast
import json
import operator
import re
from fractions import Fraction

from rlx.data.sudoku import solutions
from rlx.data.task import Task
from rlx.rewards.reasoning import reply_of, tagged_answer
from rlx.trajectory import Grade, Verdict

_OPERATIONS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_SPELLINGS = {
    **dict.fromkeys(("\\times", "\\cdot", "\u00d7"), "*"),
    **dict.fromkeys(("\\div", "\u00f7"), "/"),
    **dict.fromkeys(("\\left", "\\right", "$"), ""),
    "\u2212": "-",
}
# What d1 pays for any Countdown answer in the right tags.
_FOR_THE_TAGS = 0.1


def grade_puzzle(task: Task, completion: str, partial_credit: bool = False, prompt: str = "") -> Grade:
    """1 for a solved puzzle. `partial_credit` pays something for an unsolved one, much as d1 does."""
    answer = _answer(reply_of(completion, prompt), needs_tags="<answer>" in task.question)
    detail = None
    if task.kind == "countdown":
        correct = answer is not None and _reaches_target(answer, task.givens, str(task.answer))
        partial = _FOR_THE_TAGS * (answer is not None and "</answer>" in completion)
    else:
        correct, partial, cells = _score_sudoku(answer or "", task)
        detail = json.dumps({"components": {"cells": cells}})
    verdict: Verdict = "passed" if correct else "wrong" if answer else "no_answer"
    reward = 1.0 if correct else partial * partial_credit
    return Grade(reward=reward, correct=correct, verdict=verdict, answer=answer, detail=detail)


def _answer(reply: str, needs_tags: bool) -> str | None:
    """What the last tags hold. Where the prompt asks for none, the whole reply will do."""
    inside = tagged_answer(reply)
    opened = inside is not None
    if needs_tags and not opened:
        return None
    text = reply if inside is None else inside
    boxes = re.findall(r"\\boxed\{([^{}]*)\}", text)
    # Several boxes in the tags are several guesses.
    return (boxes[-1] if len(boxes) == 1 or (boxes and not opened) else text).strip()


def _reaches_target(answer: str, numbers: list[int], target: str) -> bool:
    for spelling, sign in _SPELLINGS.items():
        answer = answer.replace(spelling, sign)
    expression = " ".join(answer.split()).removesuffix(f"= {target}").removesuffix(f"={target}").strip()
    if not re.fullmatch(r"[0-9+\-*/() ]{1,500}", expression):
        return False
    if sorted(map(int, re.findall("[0-9]+", expression))) != sorted(numbers):
        return False
    try:
        return _value(ast.parse(expression, mode="eval").body) == int(target)
    except (SyntaxError, ZeroDivisionError, RecursionError, MemoryError):
        return False


def _value(node: ast.expr) -> Fraction:
    """Only the four operations count: no powers, floor division or signs."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and (operation := _OPERATIONS.get(type(node.op))):
        return operation(_value(node.left), _value(node.right))
    raise SyntaxError("not plain arithmetic")


def _score_sudoku(answer: str, task: Task) -> tuple[bool, float, float]:
    """Whether it is solved, its partial credit, and d1's share of blanks that match the stored solution."""
    puzzle, digits = "".join(map(str, task.givens)), "".join(re.findall("[0-9]", answer))
    blanks = puzzle.count("0")
    if len(digits) == blanks and "<answer>" not in task.question:
        digits = puzzle.replace("0", "{}").format(*digits)
    cells = list(zip(puzzle, digits.ljust(16, "0"), str(task.answer), strict=False))
    matched = sum(given == "0" and digit == due for given, digit, due in cells)
    # Unlike d1, charge for changed givens and surplus digits, so that only a solution earns 1.
    spoilt = sum(given not in ("0", digit) for given, digit, _ in cells) + len(digits[16:])
    return digits in solutions(puzzle), max(0, matched - spoilt) / blanks, matched / blanks
