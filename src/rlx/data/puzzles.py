"""Puzzles, which are graded by their rules: generated, or read from the rows of a file."""

from dataclasses import replace
from random import Random

from rlx.data import countdown, sudoku
from rlx.data.cells import BadRow
from rlx.data.columns import Cells
from rlx.data.config import DatasetConfig
from rlx.data.files import Rows
from rlx.data.layouts import PUZZLE_NAMES
from rlx.data.records import Row
from rlx.data.task import Puzzle
from rlx.seeds import derive_seed

# Small sizes have few problems. After so many draws in a row without a new one, nearly all are found.
_PATIENCE = 1000


class Unwanted(BadRow):
    """A sound row that the settings leave out."""


def puzzle_rows(cfg: DatasetConfig, split: str) -> Rows:
    """Distinct problems. A smaller set is the start of a larger one."""
    sizes = cfg.countdown if cfg.kind == "countdown" else cfg.sudoku
    rng = Random(derive_seed(str(cfg.kind), split))
    seen: set[str] = set()
    misses = 0
    while len(seen) < (sizes.eval_tasks if split == "test" else sizes.train_tasks) and misses < _PATIENCE:
        if cfg.kind == "countdown":
            drawn = countdown.draw(cfg.countdown, split, rng)
        else:
            drawn = sudoku.draw(cfg.sudoku, split, rng)
        misses += 1
        if drawn and drawn[0] not in seen:
            misses = 0
            seen.add(drawn[0])
            yield f"{cfg.kind} task {drawn[0]}", drawn[1]


def read_puzzle(cfg: DatasetConfig, key: str, cells: Cells, row: Row) -> Puzzle:
    cells.forget(*cells.names.keys() - {"id", "question", "answer", "solution", "split"})
    if "question" not in cells.names:
        raise BadRow(
            f"it has no {cfg.kind} problem. Its columns are {', '.join(row)}; the usual names are "
            f"{', '.join(PUZZLE_NAMES[str(cfg.kind)]['question'])}. Set {key}.columns.question=NAME."
        )
    givens, answer = cells.values.get("question", ""), cells.values.get("answer")
    if cfg.kind == "sudoku":
        short = cfg.sudoku.short
        puzzle = sudoku.read(givens, answer, short)
    else:
        short = cfg.countdown.short
        puzzle = countdown.read(givens, answer, cells.text("solution"), short)
        if cfg.countdown.numbers not in (None, len(puzzle.givens)):
            raise Unwanted(f"{key}.countdown.numbers={cfg.countdown.numbers}")
    if short or not puzzle.solution or "<answer>" in puzzle.solution:
        return puzzle
    return replace(puzzle, solution=f"<answer>\n{puzzle.solution}\n</answer>")
