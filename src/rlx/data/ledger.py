"""A set of keys that lives on disk, so that memory does not grow with the dataset."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from rlx.errors import RlxError


class Ledger:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        connection.execute("CREATE TABLE entries (key BLOB PRIMARY KEY, note BLOB) WITHOUT ROWID")

    def add(self, key: bytes, note: bytes = b"") -> bytes | None:
        """Record `key`. If it was there already, give the note that it came with."""
        if self._connection.execute("INSERT OR IGNORE INTO entries VALUES (?, ?)", (key, note)).rowcount:
            return None
        return self._connection.execute("SELECT note FROM entries WHERE key = ?", (key,)).fetchone()[0]

    def __contains__(self, key: bytes) -> bool:
        return self._connection.execute("SELECT 1 FROM entries WHERE key = ?", (key,)).fetchone() is not None


@contextmanager
def open_ledger() -> Iterator[Ledger]:
    try:
        # With no name, SQLite keeps a small cache and spills to a private file that it removes itself.
        with closing(sqlite3.connect("", check_same_thread=False)) as connection:
            yield Ledger(connection)
    except sqlite3.OperationalError as error:
        raise RlxError(
            f"Cannot write a temporary file ({error}). Set TMPDIR to a folder with room."
        ) from error
