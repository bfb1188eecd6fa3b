"""Trajectories as Parquet, one flat row each."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlx.errors import RlxError
from rlx.trajectory import Completion, Grade, Trajectory, lazy_list

_FILE = "trajectories.parquet"
_INTEGERS = pa.list_(pa.int32())
_SAMPLED = {
    "task": pa.int64(),
    "task_id": pa.string(),
    "sample": pa.int32(),
    "variant": pa.string(),
    "dataset": pa.string(),
    "agent": pa.int32(),
    "turn": pa.int32(),
    "joint": pa.int64(),
    "parent": pa.int64(),
    "prompt": pa.string(),
    "text": pa.string(),
    "prompt_ids": _INTEGERS,
    "tokens": _INTEGERS,
    "logprobs": pa.list_(pa.float32()),
    "versions": _INTEGERS,
    "step_map": _INTEGERS,
    "stop_reason": pa.string(),
    "tail_tokens": _INTEGERS,
    "tail_step_map": _INTEGERS,
}
_GRADED = _SAMPLED | {
    "reward": pa.float64(),
    "correct": pa.bool_(),
    "verdict": pa.string(),
    "answer": pa.string(),
    "detail": pa.string(),
    "feedback": pa.string(),
    "ending": pa.string(),
    "chunk_scores": pa.list_(pa.float32()),
}
_PER_TOKEN = ("tokens", "logprobs", "versions", "step_map")
# With what stands for them when they are left out.
_TEXTS = {"prompt": "", "text": "", "answer": None, "feedback": None}
# To read one response is to read its row group.
_ROW_GROUP_TOKENS = 2**16


def write_shard(folder: Path, trajectories: Sequence[Trajectory], *, graded: bool) -> None:
    rows = [
        vars(item) | vars(item.completion) | (vars(item.grade) if item.grade else {}) for item in trajectories
    ]
    table = pa.Table.from_pylist(rows, pa.schema(_GRADED if graded else _SAMPLED))
    tokens = sum(len(item.prompt_ids) + len(item.completion.tokens) for item in trajectories)
    pq.write_table(
        table,
        folder / _FILE,
        row_group_size=1 + _ROW_GROUP_TOKENS * len(rows) // max(tokens, _ROW_GROUP_TOKENS),
        compression="zstd",
        write_page_checksum=True,
        # They would repeat two texts of each row group in the footer, which every reader holds.
        write_statistics=False,
    )


def read_shard(folder: Path, task_ids: Collection[str] | None = None) -> list[Trajectory]:
    table = _read(folder)
    if task_ids is not None:
        table = table.filter(
            pa.array([each in task_ids for each in table["task_id"].to_pylist()], pa.bool_())
        )
    return [_trajectory(row) for row in table.to_pylist()]


def open_shard(folder: Path, *, texts: bool) -> list[Trajectory]:
    """As `read_shard` for a graded one, but the lists with an entry for each token stay in the file.

    Equal prompts are one list. Without `texts`, the prompt, text, answer and feedback are empty.
    """
    found: list[Trajectory] = []
    left_out, prompt = {} if texts else _TEXTS, list[int]()
    with _opened(folder) as file:
        columns = [name for name in file.schema_arrow.names if name not in left_out]
        for number in range(file.num_row_groups):
            table = file.read_row_group(number, columns, use_threads=False)
            group = _RowGroup(folder, file.metadata, number)
            for place, row in enumerate(table.drop_columns(["prompt_ids", *_PER_TOKEN]).to_pylist()):
                own = _numbers(table["prompt_ids"], place)
                if own != prompt:
                    # An episode's next turn shares the numbers of its last.
                    prompt = prompt + own[len(prompt) :] if own[: len(prompt)] == prompt else own
                for name in _PER_TOKEN:
                    row[name] = lazy_list(partial(_fetch, group, name, place), len(table[name][place]))
                found.append(_trajectory(row | left_out | {"prompt_ids": prompt}))
    return found


@dataclass(frozen=True, eq=False)
class _RowGroup:
    folder: Path
    metadata: pq.FileMetaData
    number: int


def _fetch(group: _RowGroup, name: str, place: int) -> list[Any]:
    return _numbers(_column(group, name), place)


# Neighbours are read together, since they answer one prompt.
@lru_cache(maxsize=2 * len(_PER_TOKEN))
def _column(group: _RowGroup, name: str) -> pa.ChunkedArray:
    with _opened(group.folder, group.metadata) as file:
        return file.read_row_group(group.number, [name], use_threads=False)[name]


def _numbers(column: pa.ChunkedArray, place: int) -> list[Any]:
    return column[place].values.to_numpy().tolist()


def _trajectory(row: dict[str, Any]) -> Trajectory:
    return Trajectory(
        completion=Completion(**_take(row, Completion)),
        grade=Grade(**_take(row, Grade)) if "reward" in row else None,
        **row,
    )


def read_rewards(folder: Path) -> list[tuple[str, float | None]]:
    """Each row's task id and reward, or each episode's and its return, without the cost of their tokens."""
    episode = ["task_id", "dataset", "variant", "task", "sample"]
    table = _read(folder, [*episode, "reward", "ending"])
    if "ending" in table.column_names and table["ending"].null_count < len(table):
        table = table.group_by(episode, use_threads=False).aggregate([("reward", "sum")])
        table = table.rename_columns({"reward_sum": "reward"})
    return [(row["task_id"], row.get("reward")) for row in table.to_pylist()]


def read_columns(folder: Path, columns: list[str]) -> list[dict[str, Any]]:
    return _read(folder, columns).to_pylist()


def _read(folder: Path, columns: list[str] | None = None) -> pa.Table:
    with _opened(folder) as file:
        return file.read(columns, use_threads=False)


@contextmanager
def _opened(folder: Path, metadata: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(folder / _FILE, metadata=metadata, page_checksum_verification=True) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise RlxError(f"{folder / _FILE} cannot be read: {error}. Delete {folder} and resume.") from error


def _take(row: dict[str, Any], record: type) -> dict[str, Any]:
    return {item.name: row.pop(item.name) for item in fields(record)}
