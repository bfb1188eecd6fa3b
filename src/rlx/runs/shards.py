"""Trajectories as Parquet, one flat row each."""

from collections.abc import Collection, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlx.errors import RlxError
from rlx.trajectory import Completion, Grade, Trajectory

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
    "chunk_scores": pa.list_(pa.float32()),
}


def write_shard(folder: Path, trajectories: Sequence[Trajectory], *, graded: bool) -> None:
    rows = [
        vars(item) | vars(item.completion) | (vars(item.grade) if item.grade else {}) for item in trajectories
    ]
    table = pa.Table.from_pylist(rows, pa.schema(_GRADED if graded else _SAMPLED))
    pq.write_table(table, folder / _FILE, compression="zstd", write_page_checksum=True)


def read_shard(folder: Path, task_ids: Collection[str] | None = None) -> list[Trajectory]:
    table = _read(folder)
    if task_ids is not None:
        table = table.filter(
            pa.array([each in task_ids for each in table["task_id"].to_pylist()], pa.bool_())
        )
    return [
        Trajectory(
            completion=Completion(**_take(row, Completion)),
            grade=Grade(**_take(row, Grade)) if "reward" in row else None,
            **row,
        )
        for row in table.to_pylist()
    ]


def read_rewards(folder: Path) -> list[tuple[str, float | None]]:
    """Each row's task id and reward, without the cost of its tokens."""
    return [(row["task_id"], row.get("reward")) for row in _read(folder, ["task_id", "reward"]).to_pylist()]


def _read(folder: Path, columns: list[str] | None = None) -> pa.Table:
    try:
        with pq.ParquetFile(folder / _FILE, page_checksum_verification=True) as file:
            return file.read(columns, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise RlxError(f"{folder / _FILE} cannot be read: {error}. Delete {folder} and resume.") from error


def _take(row: dict[str, Any], record: type) -> dict[str, Any]:
    return {item.name: row.pop(item.name) for item in fields(record)}
