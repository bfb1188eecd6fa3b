"""Tasks from reasoning-gym.

Several of its generators depend on Python's hash seed, so they run in a process of their own, as
`python -m rlx.data.gym SETTINGS`.
"""

import base64
import importlib.util
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from rlx.data.config import DatasetConfig
from rlx.data.files import Rows
from rlx.data.records import Row
from rlx.data.task import Puzzle
from rlx.errors import RlxError
from rlx.seeds import derive_seed

_REQUEST = "Give your final answer between <answer> and </answer>, with nothing else inside the tags."
# One question in so many is for evaluation, whatever the sizes, the options and the other tasks.
_ONE_IN = 5
# Some tasks have few questions. After so many draws in a row without a new one, nearly all are found.
_PATIENCE = 200
# The size of one of reasoning-gym's datasets. Some are generated whole, even to score, and some have a limit.
_BATCH = 100


def gym_rows(cfg: DatasetConfig, key: str, split: str) -> Rows:
    if importlib.util.find_spec("reasoning_gym") is None:
        raise RlxError(f"{key}=reasoning_gym needs a package. Install it with: pip install 'rlx[gym]'")
    settings = json.dumps({"key": key, "subset": cfg.subset, **asdict(cfg.reasoning_gym)})
    for row in _generated(settings)[split]:
        yield f"reasoning_gym task {row['id']}", dict(row)


def gym_puzzle(row: Row) -> Puzzle:
    """Five of its tasks store no answer."""
    answer = row["answer"] or ""
    question = f"{row['question'].rstrip()}\n\n{_REQUEST}"
    return Puzzle(question, [], answer, answer and f"<answer>\n{answer}\n</answer>", row["question"])


@lru_cache(maxsize=1)
def _generated(settings: str) -> dict[str, list[Row]]:
    command = [sys.executable, "-P", "-m", "rlx.data.gym", settings]
    variables = os.environ | {"PYTHONHASHSEED": "0"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        raise RlxError(last or f"reasoning-gym's process exited with status {done.returncode}.")
    return dict(json.loads(done.stdout))


def _generate(key: str, subset: str, options: dict[str, Any], train_tasks: int, eval_tasks: int) -> Any:
    from reasoning_gym.factory import DATASETS

    known = sorted(DATASETS.keys() - {"composite"})
    names = known if subset == "all" else list(dict.fromkeys(name.strip() for name in subset.split("+")))
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"{key}.subset: reasoning-gym has no task {unknown[0]!r}. It has {', '.join(known)}.")
    shares = []
    for place, name in enumerate(names):
        sizes = {"train": train_tasks, "test": eval_tasks}
        wanted = {split: len(range(place, size, len(names))) for split, size in sizes.items()}
        try:
            shares.append(_draw(name, options, wanted))
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            sys.exit(f"{name} cannot be generated with {key}.reasoning_gym.options={options}: {cause}")
    # In turns, so that the start of a split has every task.
    return {
        split: [row for rows in zip_longest(*(share[split] for share in shares)) for row in rows if row]
        for split in ("test", "train")
    }


def _draw(name: str, options: dict[str, Any], wanted: dict[str, int]) -> dict[str, list[Row]]:
    """Distinct questions. A smaller set is the start of a larger one."""
    rows: dict[str, list[Row]] = {split: [] for split in wanted}
    distinct = _distinct(name, options)
    while any(len(rows[split]) < wanted[split] for split in wanted) and (row := next(distinct, None)):
        split = "train" if derive_seed("reasoning_gym", row["question"]) % _ONE_IN else "test"
        if len(rows[split]) < wanted[split]:
            rows[split].append(row)
    return rows


def _distinct(name: str, options: dict[str, Any]) -> Iterator[Row]:
    seen, misses = set(), 0
    for index, (settings, entry) in enumerate(_entries(name, options)):
        misses = misses + 1 if entry["question"] in seen else 0
        if misses == _PATIENCE:
            return
        if not misses:
            seen.add(entry["question"])
            yield {
                "id": f"{name}/{index}",
                "task": name,
                "question": entry["question"],
                "answer": None if entry["answer"] is None else str(entry["answer"]),
                # JSON would turn tuples into lists, which some scorers refuse. Only the sandbox unpickles it.
                "entry": base64.b64encode(pickle.dumps((settings, entry))).decode(),
            }


def _entries(name: str, options: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each with the settings that its scorer is built from."""
    from reasoning_gym import create_dataset

    seed, size = options.get("seed", 1), options.get("size", 1_000_000)
    for first in range(0, size, _BATCH):
        # An entry's own seed is the dataset's plus its index.
        settings = options | {"seed": seed + first, "size": min(_BATCH, size - first)}
        dataset = create_dataset(name, **settings)
        for index in range(settings["size"]):
            yield settings, dataset[index]


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        splits = _generate(**json.loads(sys.argv[1]))
    json.dump(splits, sys.stdout)
