"""Countdown: reach a target with arithmetic that uses each of some numbers once."""

import re
from random import Random

from rlx.data.cells import BadRow, brief
from rlx.data.config import CountdownConfig
from rlx.data.records import Row
from rlx.data.task import Puzzle
from rlx.seeds import derive_seed

_QUESTION = (
    "Combine the numbers {numbers} into an expression that equals {target}. Use each number exactly once, "
    "with +, -, * and / and any brackets. Reason inside <reasoning></reasoning> tags. Then give the "
    "expression alone, with no equals sign, inside <answer></answer> tags. For the numbers [2, 3, 7] and the "
    "target 15, that would be:\n<answer>\n(7 - 2) * 3\n</answer>"
)


def read(numbers: object, target: object, solution: str, short: bool) -> Puzzle:
    """`numbers` is a list, or its text with or without brackets."""
    items = re.split(r"[\s,;]+", str(numbers).strip().strip("[]()").replace("'", "").replace('"', "").strip())
    if not 2 <= len(items) <= 20:
        raise BadRow(f"it needs a list of 2 to 20 numbers, such as 3,5,7, not {brief(numbers)}.")
    givens, goal = [_whole(item, "each of its numbers") for item in items], _whole(target, "its target", "-?")
    question = _QUESTION.format(numbers=givens, target=goal)
    if short:
        question = f"{' '.join(map(str, givens))}>{goal}="
    return Puzzle(question, givens, str(goal), solution, key=f"{sorted(givens)} {goal}")


def _whole(value: object, what: str, sign: str = "") -> int:
    if number := re.fullmatch(rf"({sign}[0-9]{{1,18}})(\.0+)?", str(value).strip()):
        return int(number[1])
    raise BadRow(f"{what} must be a whole number, not {brief(value)}.")


def draw(cfg: CountdownConfig, split: str, rng: Random) -> tuple[str, Row] | None:
    """A random problem and what tells it from others. None if the draw gives none for this split."""
    numbers = [rng.randint(1, cfg.max_number) for _ in range(cfg.numbers or 3)]
    target, expression, is_sum = numbers[0], str(numbers[0]), False
    for number in numbers[1:]:
        sign = rng.choice(cfg.operators)
        if sign == "/" and target % number:
            return None
        target = {"+": target + number, "-": target - number, "*": target * number, "/": target // number}[
            sign
        ]
        expression = (
            f"({expression}){sign}{number}" if is_sum and sign in "*/" else f"{expression}{sign}{number}"
        )
        is_sum = sign in "+-"
    key = f"{sorted(numbers)} {target}"
    # By the problem alone, so that no choice of sizes or order puts it in both splits.
    if not 1 <= target <= cfg.max_target or (derive_seed("countdown", key) % 5 == 0) != (split == "test"):
        return None
    rng.shuffle(numbers)
    return key, {"nums": numbers, "target": target, "solution": expression}
