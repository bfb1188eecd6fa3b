"""Generated tasks. In the default one, `3141592=` gives its digits in order, `1123459`."""

from collections.abc import Iterator
from itertools import count, islice

from rlx.data.config import ToyConfig
from rlx.data.files import Rows
from rlx.seeds import derive_seed


def toy_rows(cfg: ToyConfig, split: str) -> Rows:
    # The test tasks are drawn first, so they stay the same when the training set grows.
    bounds = (0, cfg.eval_tasks) if split == "test" else (cfg.eval_tasks, cfg.eval_tasks + cfg.train_tasks)
    for digits in islice(_distinct_numbers(cfg.digits), *bounds):
        yield f"toy task {digits}", _sort(digits) if cfg.task == "sort" else _last_digit(digits)


def _sort(digits: str) -> dict[str, str]:
    ordered, middle = "".join(sorted(digits)), (len(digits) + 1) // 2
    # The halves are for a team whose members each write one.
    halves = {"low": ordered[:middle], "high": ordered[middle:]}
    return {"question": f"{digits}=", "answer": ordered, "solution": ordered} | halves


def _last_digit(digits: str) -> dict[str, str]:
    return {
        "question": f"The last digit of {int(digits)} is",
        "answer": digits[-1],
        "solution": f" {digits[-1]}",
    }


def _distinct_numbers(digits: int) -> Iterator[str]:
    seen = set()
    for draw in count():
        number = derive_seed("toy", draw) % 10**digits
        if number not in seen:
            seen.add(number)
            yield f"{number:0{digits}}"
