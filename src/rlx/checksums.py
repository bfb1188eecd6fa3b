"""Checksums of files, taken by the process that writes them."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import xxhash

# A crash of a node or a file server typically leaves a file of the right size that ends in zeros.
TAIL_BYTES = 1 << 16


@dataclass(frozen=True)
class Checksum:
    size: int
    whole: str
    tail: str


# Of the files that this process has written and not yet published, with the time of their last change.
_remembered: dict[Path, tuple[int, Checksum]] = {}


def hash_whole(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_64).hexdigest()


def hash_tail(file: Path) -> str:
    with file.open("rb") as stream:
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - TAIL_BYTES))
        return xxhash.xxh3_64_hexdigest(stream.read())


def checksum(file: Path) -> Checksum:
    return Checksum(file.stat().st_size, hash_whole(file), hash_tail(file))


def remember(file: Path, known: Checksum | None = None) -> None:
    """Call just after writing a large file. It is then still in this node's memory, so no disk is read."""
    _remembered[file] = file.stat().st_mtime_ns, known or checksum(file)


def recall(folder: Path) -> dict[Path, Checksum]:
    """Hands over, and forgets, the checksums of the files in `folder` that have not changed since."""
    entries = {file: _remembered.pop(file) for file in list(_remembered) if file.is_relative_to(folder)}
    return {
        file: known
        for file, (changed, known) in entries.items()
        if file.exists() and ((now := file.stat()).st_mtime_ns, now.st_size) == (changed, known.size)
    }
