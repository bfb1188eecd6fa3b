"""Where a dataset's rows come from: a file, a folder, the hub or the generator."""

import hashlib
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from rlx.data.config import DatasetConfig
from rlx.data.files import Rows, read_rows
from rlx.data.layout import UNNAMED, Splits, find_splits
from rlx.data.toy import toy_rows
from rlx.errors import RlxError
from rlx.hub import is_hub_id

# Positions run through the splits in this order, so a test row's position is its place in the test split.
_FIRST_SPLITS = ("test", "validation", "train")


@dataclass(frozen=True)
class Source:
    cfg: DatasetConfig
    # Its place in the settings, such as `eval.dataset`, for messages.
    key: str
    # Each split's files, by names that `fetch` turns into local paths.
    files: Splits = field(default_factory=dict)
    fetch: Callable[[str], Path] = Path
    # Of a hub dataset.
    commit: str | None = None

    @property
    def splits(self) -> list[str]:
        usual = [split for split in _FIRST_SPLITS if split in self.files]
        return usual + sorted(self.files.keys() - usual)

    @property
    def has_splits(self) -> bool:
        return self.splits != [UNNAMED]

    @property
    def label(self) -> str:
        return self.cfg.path or self.cfg.name

    def rows(self, split: str) -> Rows:
        if self.cfg.generated:
            yield from toy_rows(self.cfg.toy, split)
            return
        if not self.files[split]:
            raise RlxError(f"{self.key}.path={self.label} has no data files for its split {split!r}.")
        for name in self.files[split]:
            yield from read_rows(self.fetch(name), self.cfg, self.key)

    def notes(self, splits: Collection[str]) -> list[str]:
        """Which of a folder's or repository's files `splits` came from."""
        names = [name for split in self.splits if split in splits for name in self.files[split]]
        # A lone file needs no listing.
        if not names or self.fetch is Path:
            return []
        more = f" and {len(names) - 4:,} more files" if len(names) > 4 else ""
        return [f"{self.label}: read {', '.join(names[:4])}{more}."]

    def digest(self) -> str | None:
        """A hash of local data that does not depend on where it lies."""
        if self.cfg.generated or self.commit:
            return None
        digest = hashlib.sha256()
        for split in self.splits:
            digest.update(f"[{split}]".encode())
            for name in self.files[split]:
                with self.fetch(name).open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def open_source(cfg: DatasetConfig, key: str) -> Source:
    cfg.check(key)
    if cfg.generated:
        return Source(cfg, key, {"test": [], "train": []})
    assert cfg.path is not None
    path = Path(cfg.path).expanduser()
    try:
        if path.is_file():
            return Source(cfg, key, {UNNAMED: [str(path)]})
        if path.is_dir():
            return _repository(cfg, key, _files_under(path), path.joinpath)
    except OSError as error:
        raise RlxError(f"Cannot read {key}.path={cfg.path}: {error.strerror}.") from error
    if not is_hub_id(cfg.path):
        raise RlxError(
            f"{key}.path={cfg.path} does not exist as a file or folder (looked for {path.absolute()}). "
            "Correct the path, or give a hub id as OWNER/NAME."
        )
    # Deferred, so that local data does not wait for the hub's client.
    from rlx.data.hub import HubRepository

    hub = HubRepository(cfg.path, cfg.revision, key)
    return _repository(cfg, key, hub.names, hub.fetch, hub.commit)


def _files_under(folder: Path) -> list[str]:
    def fail(error: OSError) -> None:
        raise error

    # `rglob` would silently pass over linked and unreadable folders.
    names: list[str] = []
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in files]
    return names


def _repository(
    cfg: DatasetConfig, key: str, names: list[str], fetch: Callable[[str], Path], commit: str | None = None
) -> Source:
    files = find_splits(names, fetch, cfg.subset, key)
    if not any(files.values()):
        raise RlxError(
            f"{key}.path={cfg.path} holds no JSON, CSV, TSV, Parquet or Arrow files. "
            f"Set {key}.path to a data file, or to a folder of them."
        )
    return Source(cfg, key, files, fetch, commit)
