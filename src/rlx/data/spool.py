"""Checked tasks kept in a temporary file, so that choosing among them never reads the source again."""

import hashlib
import json
import pickle
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from rlx.data.convert import Reading
from rlx.data.task import CodeTests, Task

# Evaluation does not read these.
TRAINING_FIELDS = ("solution", "chosen", "rejected")
FIELDS = ("answer", "tests", *TRAINING_FIELDS)


class Entry(NamedTuple):
    split: str
    # Equal for questions that differ only in letter case and spacing.
    fingerprint: bytes
    kind: str
    # Those of FIELDS that the task has.
    fields: tuple[str, ...]
    encoded: str


def encode_task(task: Task) -> str:
    return json.dumps(vars(task) | {"tests": task.tests and vars(task.tests)})


def decode_task(encoded: str) -> Task:
    fields = json.loads(encoded)
    return Task(**fields | {"tests": fields["tests"] and CodeTests(**fields["tests"])})


class Spool:
    def __init__(self, file: IO[bytes], readings: Iterable[tuple[str, Reading]]) -> None:
        self._file = file
        self.counts: Counter[str] = Counter()
        self._batches = 0
        for batch in batches(self._entries(readings)):
            pickle.dump(list(map(tuple, batch)), file)
            self.counts.update(entry.split for entry in batch)
            self._batches += 1

    @staticmethod
    def _entries(readings: Iterable[tuple[str, Reading]]) -> Iterator[Entry]:
        for split, reading in readings:
            task = reading.task
            fields = tuple(name for name in FIELDS if getattr(task, name) is not None)
            yield Entry(split, _fingerprint(reading.question), task.kind, fields, encode_task(task))

    def count(self, split: str | None) -> int:
        return self.counts.total() if split is None else self.counts[split]

    def entries(self, split: str | None) -> Iterator[Entry]:
        """One split's entries, or with None all of them. Finish one pass before starting the next."""
        self._file.seek(0)
        for _ in range(self._batches):
            yield from (e for e in map(Entry._make, pickle.load(self._file)) if split in (None, e.split))


def batches(entries: Iterable[Entry], characters: int = 1 << 18) -> Iterator[list[Entry]]:
    """Runs of entries that just reach `characters` of encoded tasks."""
    batch: list[Entry] = []
    size = 0
    for entry in entries:
        batch.append(entry)
        size += len(entry.encoded)
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@contextmanager
def open_spool(readings: Iterable[tuple[str, Reading]], folder: Path) -> Iterator[Spool]:
    with tempfile.TemporaryFile(dir=folder) as file:
        yield Spool(file, readings)


def _fingerprint(question: str) -> bytes:
    words = unicodedata.normalize("NFC", question).casefold().split()
    return hashlib.blake2b(" ".join(words).encode(), digest_size=12).digest()
