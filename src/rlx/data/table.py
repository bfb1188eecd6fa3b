"""Task tables: written once from any source, then read by jobs that need neither it nor a network."""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rlx.data.config import DatasetConfig
from rlx.data.ledger import Ledger, open_ledger
from rlx.data.selection import Part, Role, select
from rlx.data.source import open_source
from rlx.data.spool import FIELDS, batches, decode_task
from rlx.data.task import Task
from rlx.errors import RlxError

# One JSON text a task, because the source's own columns may change type from row to row.
_SCHEMA = pa.schema([("task", pa.large_string())])
# A take decodes whole row groups, so they are small. The footer lists them all, so not smaller.
_GROUP_BYTES = 1 << 18


@dataclass(frozen=True, kw_only=True)
class DataSummary:
    train: int
    eval: int
    # Evaluation tasks whose question is also in training.
    overlap: int
    kinds: list[str]
    # `answer` and `tests` if every task has them, and `solution` if every training task has one.
    fields: list[str]
    # A setting such as `dataset.path` -> the hash of its local data.
    digests: dict[str, str]
    # Likewise -> the commit of its hub dataset.
    revisions: dict[str, str]
    # Lines for the user.
    notes: list[str]


def export_tasks(dataset: DatasetConfig, eval_dataset: DatasetConfig | None, folder: Path) -> DataSummary:
    """Fetch or read the data, check every row, and write `train.parquet` and `eval.parquet` in `folder`."""
    sources = [open_source(dataset, "dataset")]
    roles: list[list[Role]] = [["train", "eval"]]
    if eval_dataset is not None:
        sources.append(open_source(eval_dataset, "eval.dataset"))
        roles = [["train"], ["eval"]]
    folder.mkdir(parents=True, exist_ok=True)
    parts: dict[Role, Part] = {}
    notes: list[str] = []
    with ExitStack() as stack:
        for source, source_roles in zip(sources, roles, strict=True):
            source_parts, source_notes = stack.enter_context(select(source, source_roles, folder))
            parts |= source_parts
            notes += source_notes
        questions = stack.enter_context(open_ledger())
        train = _write(parts["train"], folder, "train", questions)
        evaluation = _write(parts["eval"], folder, "eval", questions)
        overlap = questions.count_shared(b"eval")
    notes.append(f"Training on {train.count:,} tasks: {parts['train'].description}.")
    notes.append(f"Evaluating on {evaluation.count:,} tasks: {parts['eval'].description}.")
    if overlap:
        notes.append(
            f"Overlap: {overlap:,} of the {evaluation.count:,} evaluation questions are also in training, "
            "which may inflate accuracy."
        )
    shared_fields = train.fields & (evaluation.fields | {"solution"})
    return DataSummary(
        train=train.count,
        eval=evaluation.count,
        overlap=overlap,
        kinds=sorted(train.kinds | evaluation.kinds),
        fields=[name for name in FIELDS if name in shared_fields],
        digests={f"{source.key}.path": digest for source in sources if (digest := source.digest())},
        revisions={f"{source.key}.path": source.commit for source in sources if source.commit},
        notes=notes,
    )


@dataclass
class _Tally:
    count: int = 0
    kinds: set[str] = field(default_factory=set)
    fields: set[str] = field(default_factory=lambda: set(FIELDS))


def _write(part: Part, folder: Path, role: Role, questions: Ledger) -> _Tally:
    path = folder / f"{role}.parquet"
    tally = _Tally()
    with pq.ParquetWriter(
        path, _SCHEMA, compression="zstd", use_dictionary=False, write_statistics=False
    ) as writer:
        for group in batches(part, _GROUP_BYTES):
            writer.write_table(
                pa.Table.from_arrays([_ascii_array([entry.encoded for entry in group])], schema=_SCHEMA)
            )
            for entry in group:
                questions.add(entry.fingerprint, role.encode())
            tally.count += len(group)
            tally.kinds.update(entry.kind for entry in group)
            tally.fields.intersection_update(*{entry.fields for entry in group})
    if not tally.count:
        raise RlxError(f"No tasks are left in {part.description}. Choose other slices, or add rows.")
    return tally


def _ascii_array(texts: list[str]) -> pa.Array:
    # `pa.array` would import pandas, which takes longer than a small export.
    offsets = array("q", accumulate(map(len, texts), initial=0))
    data = "".join(texts).encode("ascii")
    return pa.LargeStringArray.from_buffers(len(texts), pa.py_buffer(offsets), pa.py_buffer(data))


class TaskTable:
    """The tasks in a file that `export_tasks` wrote."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._metadata = pq.read_metadata(path)
        sizes = (self._metadata.row_group(index).num_rows for index in range(self._metadata.num_row_groups))
        self._group_starts = [0, *accumulate(sizes)]

    def __len__(self) -> int:
        return self._group_starts[-1]

    def __iter__(self) -> Iterator[Task]:
        with self._open() as file:
            for group in range(self._metadata.num_row_groups):
                yield from map(decode_task, _column(file, group).to_pylist())

    def take(self, positions: Sequence[int]) -> list[Task]:
        """The tasks at `positions`, in that order."""
        by_group = defaultdict(list)
        for position in positions:
            if not 0 <= position < len(self):
                raise IndexError(f"{self._path} has {len(self)} tasks, and none at position {position}")
            by_group[bisect_right(self._group_starts, position) - 1].append(position)
        encoded = {}
        with self._open() as file:
            for group, members in by_group.items():
                column = _column(file, group)
                for position in members:
                    encoded[position] = column[position - self._group_starts[group]].as_py()
        return [decode_task(encoded[position]) for position in positions]

    def _open(self) -> pq.ParquetFile:
        return pq.ParquetFile(self._path, metadata=self._metadata, pre_buffer=False)


def _column(file: pq.ParquetFile, group: int) -> pa.ChunkedArray:
    return file.read_row_group(group, use_threads=False).column(0)
