"""A list of keys that lives on disk, so that comparing rows takes no more memory as a dataset grows."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from rlx.errors import RlxError


class SeenKeys:
    """Keys are only appended, and sorted once when asked about. An index would seek for every row."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute
        self._execute("CREATE TABLE entries (key BLOB, note BLOB)")

    def add(self, key: bytes, note: bytes) -> None:
        self._execute("INSERT INTO entries VALUES (?, ?)", (key, note))

    def first_repeat(self) -> list[bytes] | None:
        """The first two notes of the earliest key that was added again."""
        repeats = "SELECT key FROM entries GROUP BY key HAVING count(*) > 1 ORDER BY min(rowid) LIMIT 1"
        repeat = self._execute(repeats).fetchone()
        if repeat is None:
            return None
        notes = self._execute("SELECT note FROM entries WHERE key = ? ORDER BY rowid LIMIT 2", repeat)
        return [note for (note,) in notes]

    def count_shared(self, note: bytes, other: bytes) -> int:
        """How many entries with `note` have a key that was also added with `other`."""
        shared = "SELECT sum(note = ?) AS n FROM entries GROUP BY key HAVING max(note = ?)"
        return self._execute(f"SELECT coalesce(sum(n), 0) FROM ({shared})", (note, other)).fetchone()[0]


@contextmanager
def seen_keys() -> Iterator[SeenKeys]:
    try:
        # With no name, SQLite keeps a small cache and spills to a private file that it removes itself.
        with closing(sqlite3.connect("", check_same_thread=False)) as connection:
            yield SeenKeys(connection)
    except sqlite3.OperationalError as error:
        raise RlxError(
            f"Cannot write a temporary file ({error}). Set TMPDIR to a folder with room."
        ) from error
