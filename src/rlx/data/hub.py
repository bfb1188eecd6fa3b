"""A dataset on the Hugging Face hub, pinned to one commit, or its cached copy if there is no network."""

import json
import os
from pathlib import Path
from urllib.parse import quote

from datasets.exceptions import DatasetNotFoundError
from datasets.packaged_modules.cache.cache import Cache
from huggingface_hub import cached_assets_path, errors, hf_hub_download

from rlx.data.config import DatasetConfig
from rlx.data.repository import builder_for, card_configs, checked, saved_files, unreadable
from rlx.data.splits import Splits
from rlx.errors import RlxError


class HubDataset:
    commit: str
    files: Splits

    def __init__(self, cfg: DatasetConfig, key: str) -> None:
        assert cfg.path is not None
        self._cfg, self._key, self._id = cfg, key, cfg.path
        self.is_cached = False
        # `datasets` caches only what it has converted whole, which would make 7 of a CSV file's 007. So we
        # fetch the files of the splits in use, and note its answer for a launch without the hub.
        name = quote(f"{cfg.path}@{cfg.revision}:{cfg.subset}", safe="")
        self._note = cached_assets_path("rlx", "datasets") / f"{name}.json"
        try:
            self._resolve()
        except RlxError:
            raise
        except DatasetNotFoundError as error:
            raise RlxError(
                f"{key}.path={cfg.path} is not a local path, and the hub refuses it: {error} Check it and "
                f"{key}.revision, and run `hf auth login` if it is private or gated. To read a local copy, "
                f"set {key}.path=FILE."
            ) from error
        # It lets through the errors of its HTTP client, YAML and Arrow, besides its own.
        except Exception as error:
            if not self._recall():
                raise unreadable(error, cfg, key) from error

    def fetch(self, name: str) -> Path:
        """The file's copy in the cache, downloaded if need be."""
        if Path(name).is_absolute():
            return Path(name)
        try:
            return self._download(name)
        except (errors.HTTPError, OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise RlxError(
                f"{name} of {self._key}.path={self._id} could not be fetched from the hub ({cause}). "
                f"To read a local copy, set {self._key}.path=FILE."
            ) from error

    def _download(self, name: str) -> Path:
        return Path(hf_hub_download(self._id, name, repo_type="dataset", revision=self.commit))

    def _resolve(self) -> None:
        revision = self._cfg.revision
        builder = builder_for(self._id, self._cfg, revision=revision)
        self.commit = builder.hash
        if not isinstance(builder, Cache):
            files = {
                str(split): [url.partition(f"@{self.commit}/")[2] for url in urls]
                for split, urls in builder.config.data_files.items()
            }
            try:
                configs = card_configs(self._download("README.md"))
            except errors.RemoteEntryNotFoundError:
                configs = []
            self.files = checked(files, configs, self._key)
            partial = self._note.with_suffix(f".{os.getpid()}")
            partial.write_text(json.dumps([self.commit, self.files]))
            partial.replace(self._note)
        elif not self._recall():
            # It takes the latest copy, whatever revision was asked for.
            if revision not in (None, "main") and not self.commit.startswith(str(revision)):
                raise RlxError(
                    f"The hub gave no {self._key}.revision={revision} of {self._id}, and the cache has "
                    f"commit {self.commit}. Correct the revision, or set it to that."
                )
            self.files, self.is_cached = saved_files(builder.as_dataset()), True

    def _recall(self) -> bool:
        if self._note.exists():
            (self.commit, self.files), self.is_cached = json.loads(self._note.read_text()), True
        return self.is_cached
