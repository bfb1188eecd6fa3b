"""Which of a source's tasks are for training, and which for evaluation."""

import heapq
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from rlx.data.config import DatasetConfig, SplitChoice
from rlx.data.loading import Dropped, Reader
from rlx.data.source import Source
from rlx.data.splits import usual_split
from rlx.data.spool import Entry, Spool, open_spool
from rlx.errors import RlxError

Role = Literal["train", "eval"]

_USUAL_SPLITS = {"train": ("train",), "eval": ("validation", "test")}


@dataclass(frozen=True)
class Part:
    """Some of a split's tasks."""

    spool: Spool
    # None is the whole of a source without splits.
    split: str | None
    rows: range
    # How a note names it.
    description: str
    keeps: Callable[[int, Entry], bool] = lambda index, entry: True

    def __iter__(self) -> Iterator[Entry]:
        for index, entry in enumerate(self.spool.entries(self.split)):
            if index in self.rows and self.keeps(index, entry):
                yield entry


@dataclass(frozen=True)
class Selection:
    parts: dict[Role, Part]
    # Whether both roles have the same rows, since none were held out.
    evaluated_whole: bool
    # On how the source was read.
    notes: list[str]
    dropped: list[Dropped]
    dropped_count: int


@contextmanager
def select(
    source: Source, name: str | None, roles: list[Role], folder: Path, trains: bool
) -> Iterator[Selection]:
    """Read and check the source, and give its part for each role."""
    reader = Reader(source, name)
    choices = {
        role: SplitChoice.parse(getattr(source.cfg, f"{role}_split"), f"{source.key}.{role}_split")
        for role in roles
    }
    if source.has_splits:
        named = _choose_splits(source, choices, source.splits)
        read = set(named.values())
        readings = reader.read(read)
    else:
        named = {}
        read = set(source.splits)
        readings = ((reading.split or "other", reading) for _, reading in reader.read(read))
    with open_spool(readings, folder) as spool:
        notes = source.notes(read) + reader.notes()
        if not source.has_splits and _divides_itself(spool.counts, choices):
            named = _choose_splits(source, choices, list(spool.counts))
            sizes = ", ".join(f"{split} {count:,}" for split, count in spool.counts.items())
            notes.append(f"{source.label}: its rows fall into the splits {sizes}.")
        parts = {role: _part(source, spool, role, named.get(role), choices[role]) for role in roles}
        shared = len(roles) == 2 and parts["train"].split == parts["eval"].split
        whole = shared and not (trains or _asks_to_divide(source.cfg, choices))
        if shared and not whole:
            parts = _share(source, parts["train"], parts["eval"], choices)
        yield Selection(parts, whole, notes, reader.dropped, reader.dropped_count)


def _asks_to_divide(cfg: DatasetConfig, choices: dict[Role, SplitChoice]) -> bool:
    sized = (cfg.held_out, cfg.max_held_out) != (DatasetConfig.held_out, DatasetConfig.max_held_out)
    return cfg.always_hold_out or sized or any(choice.sliced for choice in choices.values())


def _divides_itself(splits: Collection[str], choices: dict[Role, SplitChoice]) -> bool:
    """Whether the splits that a lone file's rows claim can serve. An excerpt's often cannot."""
    has_eval = any(split in splits for split in _USUAL_SPLITS["eval"])
    return has_eval and ("train" in splits or "train" not in choices)


def _choose_splits(source: Source, choices: dict[Role, SplitChoice], available: list[str]) -> dict[Role, str]:
    chosen: dict[Role, str] = {}
    for role, choice in choices.items():
        # With no split of its own, evaluation shares training's, and a source's only split serves anything.
        fallbacks = [*chosen.values(), *(available if len(available) == 1 else [])]
        candidates = [choice.name] if choice.name else [*_USUAL_SPLITS[role], *fallbacks]
        # `val` is `validation`, and `eval` is `test`, where there is none of the very name.
        alike = (
            each
            for name in candidates
            for each in sorted(available, key=lambda each: each != name)
            if (usual_split(each) or each) == (usual_split(name) or name)
        )
        split = next(alike, None)
        if split is None:
            raise RlxError(
                f"{source.label} has no split {candidates[0]!r}. "
                f"Set {source.key}.{role}_split to one of {', '.join(available)}."
            )
        chosen[role] = split
    return chosen


def _part(source: Source, spool: Spool, role: Role, split: str | None, choice: SplitChoice) -> Part:
    count = spool.count(split)
    rows = choice.rows(count)
    description = source.label if split is None else f"split {split} of {source.label}"
    if not rows:
        raise RlxError(
            f"{source.key}.{role}_split={getattr(source.cfg, f'{role}_split')} selects no rows: "
            f"{description} has {count:,}. Choose another split or slice."
        )
    if choice.sliced:
        description = f"rows [{rows.start}:{rows.stop}] of {description}"
    return Part(spool, split, rows, description)


def _share(
    source: Source, train: Part, evaluation: Part, choices: dict[Role, SplitChoice]
) -> dict[Role, Part]:
    """Divide one split between the two roles, unless the user's slices already have."""
    if not choices["eval"].sliced:
        last = _last_held_out(source, evaluation)
        return {
            "train": replace(
                train,
                keeps=lambda _, entry: entry.fingerprint > last,
                description=f"{train.description}, less the held-out part",
            ),
            "eval": replace(
                evaluation,
                keeps=lambda _, entry: entry.fingerprint <= last,
                description=f"a fixed held-out part of {evaluation.description}",
            ),
        }
    if not choices["train"].sliced:
        train = replace(
            train,
            keeps=lambda index, _: index not in evaluation.rows,
            description=f"the rest of {train.description}",
        )
    return {"train": train, "eval": evaluation}


def _last_held_out(source: Source, whole: Part) -> bytes:
    """The held-out questions are those with the smallest fingerprints, whatever the order of the rows."""
    cfg = source.cfg
    # With more questions than this, `max_held_out` decides, so there is no need to count further.
    enough = math.ceil(cfg.max_held_out / cfg.held_out) + 1
    smallest: set[bytes] = set()
    for entry in whole:
        smallest.add(entry.fingerprint)
        if len(smallest) > 2 * enough:
            smallest = set(heapq.nsmallest(enough, smallest))
    if len(smallest) < 2:
        raise RlxError(
            f"{whole.description} has only one distinct question, so none can be held out for evaluation. "
            "Add questions, or choose a separate evaluation set."
        )
    count = min(max(1, round(cfg.held_out * len(smallest))), cfg.max_held_out, len(smallest) - 1)
    return sorted(smallest)[count - 1]
