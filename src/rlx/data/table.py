"""Task tables: written once from any source, then read by jobs that need neither it nor a network."""

import re
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from rlx.data.config import DatasetConfig
from rlx.data.duplicates import SeenKeys, seen_keys
from rlx.data.loading import Dropped
from rlx.data.selection import Part, Role, Selection, select
from rlx.data.source import Source, open_source
from rlx.data.splits import table_name
from rlx.data.spool import FIELDS, TRAINING_FIELDS, batches, decode_task
from rlx.data.task import Task
from rlx.errors import RlxError, require

# One JSON text a task, because the source's own columns may change type from row to row.
_SCHEMA = pa.schema([("task", pa.large_string())])
# A take decodes whole row groups, so they are small. The footer lists them all, so not smaller.
_GROUP_BYTES = 1 << 18


@dataclass(frozen=True, kw_only=True)
class SetSummary:
    """One set's tasks for evaluation, or for training."""

    count: int
    # Its evaluation tasks whose question is also in training.
    overlap: int
    kinds: list[str]
    # `answer` and `tests` if all its tasks have them; in training also `solution`, `chosen` and `rejected`.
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
    # A setting such as `dataset.path` or `dataset.prompt` -> the hash of its local files.
    digests: dict[str, str]
    # Likewise -> the commit of its hub dataset.
    revisions: dict[str, str]
    # Lines for the user.
    notes: list[str]
    # Where there are several training sets, each in the order of the table. The main one is named "".
    mix: dict[str, SetSummary] = field(default_factory=dict)
    # The training sets, such as `dataset`, of which nothing was held out because the run does not train.
    evaluated_whole: list[str] = field(default_factory=list)
    # The first few rows of each set that made no task, and how many there were in all.
    dropped: list[Dropped] = field(default_factory=list)
    dropped_count: int = 0


class _Use(NamedTuple):
    source: Source
    # Among `datasets` or `eval.datasets`. It is "" for the main sets.
    name: str
    roles: list[Role]


@dataclass
class _Tally:
    description: str
    count: int = 0
    kinds: set[str] = field(default_factory=set)
    fields: set[str] = field(default_factory=lambda: set(FIELDS))

    def summary(self, overlap: int = 0, without: Sequence[str] = ()) -> SetSummary:
        fields = [name for name in FIELDS if name in self.fields and name not in without]
        return SetSummary(count=self.count, overlap=overlap, kinds=sorted(self.kinds), fields=fields)


def export_tasks(
    dataset: DatasetConfig,
    eval_dataset: DatasetConfig | None,
    folder: Path,
    more: Mapping[str, DatasetConfig] = {},
    mix: Mapping[str, DatasetConfig] = {},
    trains: bool = True,
    needs_question: bool = True,
) -> DataSummary:
    """Fetch or read the data, check every row, and write the tables in `folder`.

    `train.parquet` has the tasks of `dataset` and then of each of `mix`. `eval.parquet` is the main
    evaluation set, and each of `mix` and `more` has an `eval-<name>.parquet`. Unless the run `trains`, a set
    with one split has no part held out, and is evaluated whole.
    """
    uses = list(_uses(dataset, eval_dataset, more, mix))
    folder.mkdir(parents=True, exist_ok=True)
    tallies: dict[Role, dict[str, _Tally]] = {"train": {}, "eval": {}}
    selections: dict[str, Selection] = {}
    with seen_keys() as questions, ExitStack() as files:
        writers: dict[str, pq.ParquetWriter] = {}
        for source, name, roles in uses:
            source = replace(source, needs_question=needs_question)
            with select(source, name or None, roles, folder, trains) as selection:
                selections[source.key] = selection
                for role, part in selection.parts.items():
                    table = table_name(role == "eval", name)
                    if table not in writers:
                        writers[table] = files.enter_context(_writer(folder / f"{table}.parquet"))
                    tallies[role][name] = _write(part, writers[table], table, questions)
        whole = [key for key, selection in selections.items() if selection.evaluated_whole]
        sets = {
            name: tally.summary(
                0 if whole else questions.count_shared(table_name(True, name).encode(), b"train"),
                without=TRAINING_FIELDS,
            )
            for name, tally in tallies["eval"].items()
        }
    training = {name: tally.summary() for name, tally in tallies["train"].items()}
    notes = [note for selection in selections.values() for note in selection.notes]
    if whole:
        notes.append("This run trains nothing, so no part is held out. It cannot be extended into training.")
    else:
        notes += _describe_training({"": dataset, **mix}, tallies["train"])
    for name, each in sets.items():
        notes += _describe_evaluation(name, each, tallies["eval"][name].description)
    fields = [each.fields for each in training.values()]
    fields += [[*each.fields, *TRAINING_FIELDS] for each in sets.values()]
    sources = [use.source for use in uses]
    return DataSummary(
        train=sum(each.count for each in training.values()),
        eval=sets[""].count,
        overlap=sets[""].overlap,
        more={name: sets[name] for name in {**mix, **more}},
        kinds=sorted({kind for each in (*training.values(), *sets.values()) for kind in each.kinds}),
        fields=[name for name in FIELDS if all(name in each for each in fields)],
        digests={key: digest for source in sources for key, digest in source.digests().items()},
        revisions={f"{source.key}.path": source.commit for source in sources if source.commit},
        notes=notes,
        mix=training if mix else {},
        evaluated_whole=whole,
        dropped=[row for selection in selections.values() for row in selection.dropped],
        dropped_count=sum(selection.dropped_count for selection in selections.values()),
    )


def refuse_training_on_evaluated(stored: Mapping[str, Any], run: Path) -> None:
    """For a run that is now to train. `stored` is the summary of the data that it was made with."""
    for key in stored.get("evaluated_whole", ()):
        other = "dataset@eval.dataset" if key == "dataset" else f"+dataset@eval.{key}"
        raise RlxError(
            f"{run} was evaluated on every row of `{key}`, so training on them would inflate its score. "
            f"Start another run: add name=NAME to train with a part held out, or train on another set and "
            f"evaluate on this one with {other}=NAME."
        )


def _uses(
    dataset: DatasetConfig,
    eval_dataset: DatasetConfig | None,
    more: Mapping[str, DatasetConfig],
    mix: Mapping[str, DatasetConfig],
) -> Iterator[_Use]:
    for key, names in (("datasets", mix), ("eval.datasets", more)):
        for name in names:
            require(re.fullmatch(r"[\w-]+", name), key, name, "a name of letters, digits, - and _")
    for name, cfg in {"": dataset, **mix}.items():
        evaluated_apart = name in more if name else eval_dataset is not None
        source = open_source(cfg, f"datasets.{name}" if name else "dataset")
        yield _Use(source, name, ["train"] if evaluated_apart else ["train", "eval"])
    if eval_dataset is not None:
        yield _Use(open_source(eval_dataset, "eval.dataset"), "", ["eval"])
    for name, cfg in more.items():
        yield _Use(open_source(cfg, f"eval.datasets.{name}"), name, ["eval"])


def _describe_training(sets: Mapping[str, DatasetConfig], tallies: Mapping[str, _Tally]) -> Iterator[str]:
    total = sum(cfg.weight for cfg in sets.values())
    for name, tally in tallies.items():
        cfg = sets[name]
        share = f" of {name or cfg.name}, for {100 * cfg.weight / total:.3g}% of each epoch"
        yield f"Training on {tally.count:,} tasks{share if len(sets) > 1 else ''}: {tally.description}."


def _describe_evaluation(name: str, summary: SetSummary, description: str) -> Iterator[str]:
    yield f"Evaluating{name and f' {name}'} on {summary.count:,} tasks: {description}."
    if summary.overlap:
        yield (
            f"Overlap: {summary.overlap:,} of the {summary.count:,} evaluation questions"
            f"{name and f' of {name}'} are also in training, which may inflate accuracy."
        )


def _writer(path: Path) -> pq.ParquetWriter:
    return pq.ParquetWriter(path, _SCHEMA, compression="zstd", use_dictionary=False, write_statistics=False)


def _write(part: Part, writer: pq.ParquetWriter, table: str, questions: SeenKeys) -> _Tally:
    tally = _Tally(part.description)
    for group in batches(part, _GROUP_BYTES):
        writer.write_table(
            pa.Table.from_arrays([_ascii_array([entry.encoded for entry in group])], schema=_SCHEMA)
        )
        for entry in group:
            questions.add(entry.fingerprint, table.encode())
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
