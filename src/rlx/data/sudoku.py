"""4x4 Sudoku. A grid is its 16 digits, row by row, with 0 for a blank."""

import re
from functools import cache
from itertools import permutations
from random import Random

from rlx.data.cells import BadRow, brief, is_blank
from rlx.data.config import SudokuConfig
from rlx.data.records import Row
from rlx.data.task import Puzzle
from rlx.seeds import derive_seed

_QUESTION = (
    "Solve this 4x4 Sudoku: {puzzle}\nIts 16 digits are the cells, row by row from the top left, and 0 is an "
    "empty cell. Fill the empty cells so that every row, every column and each of the four 2x2 boxes holds "
    "1, 2, 3 and 4. Reason inside <reasoning></reasoning> tags. Then give all 16 digits, with nothing "
    "between them, inside <answer></answer> tags."
)
# Of the 288, as in SPG's split.
_TEST_GRIDS = 88


@cache
def grids() -> tuple[str, ...]:
    """Every complete grid that keeps the rules."""
    rows = ["".join(row) for row in permutations("1234")]
    # Two rows that make two boxes.
    halves = [a + b for a in rows for b in rows if set(a[:2]) == set(b[2:])]
    whole = (top + bottom for top in halves for bottom in halves)
    return tuple(grid for grid in whole if all(len(set(grid[column::4])) == 4 for column in range(4)))


def solutions(puzzle: str) -> list[str]:
    return re.findall(f"(?m)^{puzzle.replace('0', '.')}$", _listed())


@cache
def _listed() -> str:
    return "\n".join(grids())


def read(cells: object, solution: object, short: bool) -> Puzzle:
    puzzle, stored = (re.sub(r"[\s,\[\]]", "", str(each)) for each in (cells, solution))
    if not is_blank(solution):
        # Read as a number, it has lost its leading zeros. Its solution shows whether that is all.
        puzzle = puzzle.zfill(16)
    if not re.fullmatch("[0-4]{16}", puzzle := puzzle.replace(".", "0")) or "0" not in puzzle:
        raise BadRow(f"its puzzle must be 16 digits from 0 to 4, with 0 for a blank, not {brief(cells)}.")
    if is_blank(solution):
        stored = next(iter(solutions(puzzle)), "")
    if stored not in grids() or any(a not in ("0", b) for a, b in zip(puzzle, stored, strict=True)):
        fault = f"{brief(solution)} does not solve it" if stored else "it has no solution"
        raise BadRow(f"its puzzle is {puzzle}, and {fault}. Correct the row, and keep both as text.")
    missing = "".join(digit for given, digit in zip(puzzle, stored, strict=True) if given == "0")
    question, reply = (f"{puzzle}=", missing) if short else (_QUESTION.format(puzzle=puzzle), stored)
    return Puzzle(question, list(map(int, puzzle)), stored, reply, key=puzzle)


@cache
def _splits() -> dict[str, list[str]]:
    order = sorted(grids(), key=lambda grid: derive_seed("sudoku", grid))
    return {"test": order[:_TEST_GRIDS], "train": order[_TEST_GRIDS:]}


def draw(cfg: SudokuConfig, split: str, rng: Random) -> tuple[str, Row] | None:
    """A random puzzle, or None if it has several solutions. The splits share no grid to be memorised."""
    grid, blanks = rng.choice(_splits()[split]), rng.sample(range(16), cfg.blanks)
    puzzle = "".join("0" if cell in blanks else digit for cell, digit in enumerate(grid))
    return (puzzle, {"puzzle": puzzle, "solution": grid}) if len(solutions(puzzle)) == 1 else None
