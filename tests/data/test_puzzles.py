"""Countdown and Sudoku: what is generated, what is read, and how it is graded."""

import json

import pytest

from rlx.data.sudoku import grids
from rlx.rewards.puzzles import grade_puzzle

GRID = "1234341221434321"
FEW = {"train_tasks": 300, "eval_tasks": 100}


def tagged(answer):
    return f"<reasoning>\nPerhaps <answer>1</answer>.\n</reasoning>\n<answer>\n{answer}\n</answer>"


def keeps_the_rules(grid):
    rows = [grid[start : start + 4] for start in range(0, 16, 4)]
    boxes = [rows[r][c : c + 2] + rows[r + 1][c : c + 2] for r in (0, 2) for c in (0, 2)]
    return all(sorted(unit) == list("1234") for unit in [*rows, *zip(*rows, strict=True), *boxes])


def test_there_are_288_grids():
    assert len(set(grids())) == 288 and all(map(keeps_the_rules, grids()))


@pytest.mark.parametrize("sizes", [{}, {"numbers": 4}, {"numbers": 2, "max_number": 9, "short": True}])
def test_countdown_is_solvable_and_its_splits_share_no_problem(data, sizes):
    export = data.export(name="countdown", countdown=FEW | sizes)
    tasks = export.train + export.eval
    assert len({(*sorted(task.givens), task.answer) for task in tasks}) == len(tasks) > 100
    for task in tasks:
        assert eval(task.row["solution"]) == int(task.answer) <= 100
        assert grade_puzzle(task, task.solution).correct


@pytest.mark.parametrize("sizes", [{"blanks": 8}, {"blanks": 1, "short": True}])
def test_sudoku_has_one_solution_and_its_splits_share_no_grid(data, sizes):
    export = data.export(name="sudoku", sudoku=FEW | sizes)
    assert (len(export.train), len(export.eval)) == (300, 100)
    assert not {task.answer for task in export.train} & {task.answer for task in export.eval}
    for task in export.eval:
        fits = [g for g in grids() if all(n in (0, int(d)) for n, d in zip(task.givens, g, strict=True))]
        assert fits == [task.answer] and task.givens.count(0) == sizes["blanks"]
        assert grade_puzzle(task, task.solution).correct


def test_d1s_countdown_files(data):
    rows = [{"nums": [3, 5, 7], "target": 15}, {"input": "3,5,7", "output": "15"}]
    path = data.write(
        "a.jsonl", [*rows, {"nums": [1, 2, 3, 4], "target": 10}, {"nums": [1, 2, 3], "target": 6}]
    )
    first, second, *others = data.tasks(path, "countdown")
    assert (first.messages, first.givens, first.answer) == (second.messages, [3, 5, 7], "15") and len(
        others
    ) == 2
    assert "numbers=3 leaves out 1 rows" in data.export(path, "countdown", countdown={"numbers": 3}).notes
    assert "line 1: its target" in data.refusal(data.write("b.jsonl", [{"nums": [1, 2]}]), "countdown")


def test_d1s_sudoku_files(data):
    path = data.write("a.csv", f"Puzzle,Solution\n0034341221434321,{GRID}\n34341221434321,{GRID}\n")
    assert [task.givens[:3] for task in data.tasks(path, "sudoku")] == [[0, 0, 3]] * 2
    path = data.write("b.csv", f"Puzzle,Solution\n2034341221434321,{GRID}\n")
    assert "line 2" in data.refusal(path, "sudoku") and "does not solve it" in data.refusal(path, "sudoku")


@pytest.mark.parametrize(
    ("numbers", "target", "answer", "correct"),
    [
        ([3, 3, 8, 8], 24, "8 / (3 - 8 / 3)", True),
        ([2, 3, 7], 15, r"\boxed{(7 - 2) \times 3 = 15}", True),
        ([2, 3, 7], 15, "2 ** 3 + 7", False),
        ([2, 3, 7], 6, "7 // 2 + 3", False),
        ([2, 3, 7], 8, "-2 + 3 + 7", False),
        ([2, 3, 7], 10, "3 + 7", False),
        ([2, 3, 7], 30, "23 + 7", False),
        ([2, 3, 7], 15, "2 + 3 + 7 = 15", False),
        ([2, 3, 7], 15, r"\boxed{2+3+7} or \boxed{(7-2)*3}", False),
        ([2, 2, 7], 7, "7 / (2 - 2)", False),
        ([99, 99, 99], 1, "99**99**99", False),
        ([2, 3, 7], 12, "(" * 240 + "2+3+7" + ")" * 240, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_countdown_takes_only_the_four_operations_on_each_number_once(data, numbers, target, answer, correct):
    task = data.task({"nums": numbers, "target": target}, "countdown")
    grade = grade_puzzle(task, tagged(answer))
    assert (grade.correct, grade.reward) == (correct, correct)
    assert grade_puzzle(task, tagged(answer), partial_credit=True).reward == (1 if correct else 0.1)


def test_an_answer_counts_only_where_the_prompt_asks_for_it(data):
    row = {"nums": [1, 2], "target": 3}
    for text in ("1+2", "<answer>1+2", "<think><answer>1+2</answer>"):
        grade = grade_puzzle(data.task(row, "countdown"), text, partial_credit=True)
        assert (grade.verdict, grade.reward) == ("no_answer", 0)
    own = data.task(row, "countdown", prompt="Make {target} of {nums}, and box it.")
    assert own.question == "Make 3 of [1, 2], and box it."
    assert grade_puzzle(own, r"So \boxed{1+2}.").correct


@pytest.mark.parametrize(
    ("answer", "correct", "partial", "cells"),
    [
        (GRID, True, 1, 1),
        ("2134 3412 1243 4321", True, 1, 0),
        ("1234341212434321", False, 0.5, 0.5),
        ("1244341221434321", False, 0.75, 1),
        (GRID + "1", False, 0.75, 1),
        ("1221", False, 0, 0.5),
        ("", False, 0, 0),
    ],
)
def test_sudoku_is_graded_by_its_rules_with_d1s_figure_beside(data, answer, correct, partial, cells):
    task = data.task({"Puzzle": "0034341200434321", "Solution": GRID}, "sudoku")
    grade = grade_puzzle(task, tagged(answer))
    assert (grade.correct, grade.reward) == (correct, correct)
    assert json.loads(grade.detail)["components"] == {"cells": cells}
    assert grade_puzzle(task, tagged(answer), partial_credit=True).reward == partial
