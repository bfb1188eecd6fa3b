"""The generated task: sort the digits, so that `3141592=` gives `1123459`."""

from collections.abc import Iterator
from itertools import count, islice

from rlx.data.config import ToyConfig
from rlx.data.files import Rows
from rlx.seeds import derive_seed


def toy_rows(cfg: ToyConfig, split: str) -> Rows:
    # The test tasks are drawn first, so they stay the same when the training set grows.
    bounds = (0, cfg.eval_tasks) if split == "test" else (cfg.eval_tasks, cfg.eval_tasks + cfg.train_tasks)
    for digits in islice(_distinct_numbers(cfg.digits), *bounds):
        ordered = "".join(sorted(digits))
        row = {"question": f"{digits}=", "answer": ordered, "solution": ordered}
        # For a team whose members each write a half.
        middle = (cfg.digits + 1) // 2
        yield f"toy task {digits}", row | {"low": ordered[:middle], "high": ordered[middle:]}


def _distinct_numbers(digits: int) -> Iterator[str]:
    seen = set()
    for draw in count():
        number = derive_seed("toy", draw) % 10**digits
        if number not in seen:
            seen.add(number)
            yield f"{number:0{digits}}"
