"""Task tables: written once from any source, then read by jobs that need neither it nor a network."""

import re
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rlx.data.config import DatasetConfig
from rlx.data.ledger import Ledger, open_ledger
from rlx.data.selection import Part, Role, select
from rlx.data.source import Source, open_source
from rlx.data.spool import FIELDS, TRAINING_FIELDS, batches, decode_task
from rlx.data.task import Task
from rlx.errors import RlxError, require

# One JSON text a task, because the source's own columns may change type from row to row.
_SCHEMA = pa.schema([("task", pa.large_string())])
# A take decodes whole row groups, so they are small. The footer lists them all, so not smaller.
_GROUP_BYTES = 1 << 18


@dataclass(frozen=True, kw_only=True)
class SetSummary:
    """One evaluation set."""

    count: int
    # Its tasks whose question is also in training.
    overlap: int
    kinds: list[str]
    # `answer` and `tests` if each of its tasks has them.
    fields: list[str]


@dataclass(frozen=True, kw_only=True)
class DataSummary:
    train: int
    eval: int
    # Evaluation tasks whose question is also in training.
    overlap: int
    # The further evaluation sets, by name. What follows covers them too.
    more: dict[str, SetSummary]
    kinds: list[str]
    # `answer` and `tests` if all tasks have them; `solution`, `chosen` and `rejected` if all in training do.
    fields: list[str]
    # A setting such as `dataset.path` -> the hash of its local data.
    digests: dict[str, str]
    # Likewise -> the commit of its hub dataset.
    revisions: dict[str, str]
    # Lines for the user.
    notes: list[str]


def export_tasks(
    dataset: DatasetConfig,
    eval_dataset: DatasetConfig | None,
    folder: Path,
    more: Mapping[str, DatasetConfig] = {},
) -> DataSummary:
    """Fetch or read the data, check every row, and write the tables in `folder`: `train.parquet`,
    `eval.parquet`, and `eval-<name>.parquet` for each of `more`."""
    main = open_source(dataset, "dataset")
    # Each source, and the table that each of its roles fills.
    sources: list[tuple[Source, dict[Role, str]]] = [(main, {"train": "train", "eval": "eval"})]
    if eval_dataset is not None:
        sources = [(main, {"train": "train"}), (open_source(eval_dataset, "eval.dataset"), {"eval": "eval"})]
    for name, cfg in more.items():
        require(re.fullmatch(r"[\w-]+", name), "eval.datasets", name, "a name of letters, digits, - and _")
        sources.append((open_source(cfg, f"eval.datasets.{name}"), {"eval": f"eval-{name}"}))
    folder.mkdir(parents=True, exist_ok=True)
    tallies: dict[str, _Tally] = {}
    notes: list[str] = []
    with open_ledger() as questions:
        for source, tables in sources:
            with select(source, list(tables), folder) as (parts, source_notes):
                notes += source_notes
                tallies |= {
                    name: _write(parts[role], folder, name, questions) for role, name in tables.items()
                }
        train = tallies.pop("train")
        sets = {
            name: SetSummary(
                count=tally.count,
                overlap=questions.count_shared(name.encode(), b"train"),
                kinds=sorted(tally.kinds),
                fields=[each for each in FIELDS if each in tally.fields and each not in TRAINING_FIELDS],
            )
            for name, tally in tallies.items()
        }
    notes.append(f"Training on {train.count:,} tasks: {train.description}.")
    for name, each in sets.items():
        notes += _describe_evaluation(name, each, tallies[name].description)
    shared_fields = train.fields.intersection(*([*each.fields, *TRAINING_FIELDS] for each in sets.values()))
    return DataSummary(
        train=train.count,
        eval=sets["eval"].count,
        overlap=sets["eval"].overlap,
        more={name: sets[f"eval-{name}"] for name in more},
        kinds=sorted(train.kinds.union(*(each.kinds for each in sets.values()))),
        fields=[name for name in FIELDS if name in shared_fields],
        digests={f"{source.key}.path": digest for source, _ in sources if (digest := source.digest())},
        revisions={f"{source.key}.path": source.commit for source, _ in sources if source.commit},
        notes=notes,
    )


def _describe_evaluation(table: str, summary: SetSummary, description: str) -> Iterator[str]:
    name = table.partition("-")[2]
    yield f"Evaluating{name and f' {name}'} on {summary.count:,} tasks: {description}."
    if summary.overlap:
        yield (
            f"Overlap: {summary.overlap:,} of the {summary.count:,} evaluation questions"
            f"{name and f' of {name}'} are also in training, which may inflate accuracy."
        )


@dataclass
class _Tally:
    description: str
    count: int = 0
    kinds: set[str] = field(default_factory=set)
    fields: set[str] = field(default_factory=lambda: set(FIELDS))


def _write(part: Part, folder: Path, name: str, questions: Ledger) -> _Tally:
    path = folder / f"{name}.parquet"
    tally = _Tally(part.description)
    with pq.ParquetWriter(
        path, _SCHEMA, compression="zstd", use_dictionary=False, write_statistics=False
    ) as writer:
        for group in batches(part, _GROUP_BYTES):
            writer.write_table(
                pa.Table.from_arrays([_ascii_array([entry.encoded for entry in group])], schema=_SCHEMA)
            )
            for entry in group:
                questions.add(entry.fingerprint, name.encode())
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
