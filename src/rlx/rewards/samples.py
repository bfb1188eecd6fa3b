"""Completions that need no model: a task's own solution, and a wrong one."""

import re

from rlx.data.task import Task

# Not likely to be any task's answer.
_NUMBER = "-8675309"
_FORMS = ("{}", "\\boxed{{{}}}", "#### {}", "Answer: {}", "<answer>{}</answer>")


def reference_answer(task: Task) -> str | None:
    """What should be graded as correct, if the task says."""
    if task.solution is not None:
        text = task.solution
    elif task.answer is None or task.kind in ("countdown", "reasoning_gym"):
        return None
    elif task.kind == "math":
        boxed = task.answer if "\\boxed" in task.answer else f"\\boxed{{{task.answer}}}"
        text = f"The answer is {boxed}."
    else:
        return task.answer.removeprefix(task.prefix)
    return text if "</think>" in text else _end_of_thought(task) + text


def wrong_answer(task: Task) -> str:
    """It has the right form, and takes no time to run or compare."""
    if task.tests is not None:
        return _end_of_thought(task) + _wrong_program(task)
    if task.kind != "math":
        return _NUMBER
    letters = (letter for letter, _ in zip("AB", task.choices, strict=False) if letter != task.answer)
    return f"{_end_of_thought(task)}The answer is \\boxed{{{next(letters, _NUMBER)}}}."


def in_other_forms(task: Task, *, right: bool) -> list[str]:
    """The task's answer, or a wrong one, in each form that users' rewards commonly ask for."""
    if task.answer is None or task.kind not in ("math", "text"):
        return []
    return [_end_of_thought(task) + form.format(task.answer if right else _NUMBER) for form in _FORMS]


def _wrong_program(task: Task) -> str:
    name = re.findall(r"\w+", task.entry_point or "solve")[-1]
    if task.kind == "stdio":
        code = f"print({_NUMBER})"
    elif "Solution" in (task.entry_point or ""):
        code = f"class Solution:\n    def {name}(self, *arguments, **named):\n        return {_NUMBER}"
    else:
        code = f"def {name}(*arguments, **named):\n    return {_NUMBER}"
    # A prefix may have left a fence open.
    closing = "\n```\n" if task.prefix.count("```") % 2 else "\n" if task.prefix else ""
    return f"{closing}```python\n{code}\n```"


def _end_of_thought(task: Task) -> str:
    return "\n</think>\n" if task.prefix.rfind("<think>") > task.prefix.rfind("</think>") else ""
