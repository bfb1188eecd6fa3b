"""Where a dataset's rows come from: a file, a folder, the hub or the generator."""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from rlx import plugins
from rlx.data.config import DatasetConfig
from rlx.data.files import Rows, is_data_file, read_rows
from rlx.data.gym import gym_rows
from rlx.data.puzzles import puzzle_rows
from rlx.data.splits import UNNAMED, Splits
from rlx.data.task import GYM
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
    # Whether the hub did not answer, so that the commit may not be its latest.
    is_cached: bool = False
    # Not where an environment may write the prompt.
    needs_question: bool = True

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
        if self.cfg.kind == GYM:
            yield from gym_rows(self.cfg, self.key, split)
            return
        if self.cfg.generated:
            cfg = self.cfg
            yield from toy_rows(cfg.toy, split) if cfg.name == "toy" else puzzle_rows(cfg, split)
            return
        if not self.files[split]:
            raise RlxError(f"{self.key}.path={self.label} has no data files for its split {split!r}.")
        for name in self.files[split]:
            yield from read_rows(self.fetch(name), self.cfg, self.key, self.needs_question)

    def notes(self, splits: Collection[str]) -> list[str]:
        """Which of a folder's or repository's files `splits` came from."""
        names = [name for split in self.splits if split in splits for name in self.files[split]]
        # A lone file needs no listing.
        if not names or self.fetch is Path:
            return []
        more = f" and {len(names) - 4:,} more files" if len(names) > 4 else ""
        cached = f" The hub did not answer, so this is the cached commit {self.commit}." * self.is_cached
        return [f"{self.label}: read {', '.join(names[:4])}{more}.{cached}"]

    def digests(self) -> dict[str, str]:
        """Hashes of local files that do not depend on where they lie, by the setting that names each."""
        found = {} if self.cfg.generated or self.commit else {f"{self.key}.path": self._data_digest()}
        if (prompt := self.cfg.prompt) and plugins.is_file(prompt):
            key = f"{self.key}.prompt"
            found[key] = plugins.digest(prompt, plugins.read(key, prompt))
        return found

    def _data_digest(self) -> str:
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
            # Deferred, so that a lone file does not wait for `datasets`.
            from rlx.data.repository import folder_splits

            return _with_data(Source(cfg, key, folder_splits(path, cfg, key), path.joinpath))
    except OSError as error:
        raise RlxError(f"Cannot read {key}.path={cfg.path}: {error.strerror}.") from error
    if not is_hub_id(cfg.path):
        raise RlxError(
            f"{key}.path={cfg.path} does not exist as a file or folder (looked for {path.absolute()}). "
            "Correct the path, or give a hub id as OWNER/NAME."
        )
    from rlx.data.hub import HubDataset

    hub = HubDataset(cfg, key)
    return _with_data(Source(cfg, key, hub.files, hub.fetch, hub.commit, hub.is_cached))


def _with_data(source: Source) -> Source:
    if not any(is_data_file(name) for names in source.files.values() for name in names):
        key = source.key
        raise RlxError(
            f"{key}.path={source.label} holds no JSON, CSV, TSV, Parquet or Arrow files. "
            f"Set {key}.path to a data file, or to a folder of them."
        )
    return source
