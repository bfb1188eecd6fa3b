"""A dataset repository on the Hugging Face hub, pinned to one commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, errors, hf_hub_download

from rlx.errors import RlxError

_TIMEOUT_S = 10


class HubRepository:
    def __init__(self, repo_id: str, revision: str | None, key: str) -> None:
        self._repo_id = repo_id
        self._revision = revision
        self._key = key
        with self._explained():
            info = HfApi().dataset_info(repo_id, revision=revision, timeout=_TIMEOUT_S)
        assert info.sha is not None, "the hub always names the commit"
        self.commit = info.sha
        self.names = [sibling.rfilename for sibling in info.siblings or []]

    def fetch(self, name: str) -> Path:
        """The file's copy in the hub's cache, downloaded if need be."""
        with self._explained():
            return Path(hf_hub_download(self._repo_id, name, repo_type="dataset", revision=self.commit))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        key = self._key
        subject = f"{key}.path={self._repo_id}"
        local = f"To read a local copy, set {key}.path=FILE."
        try:
            yield
        except errors.RevisionNotFoundError as error:
            raise RlxError(f"{subject} has no {key}.revision={self._revision} on the hub.") from error
        except errors.GatedRepoError as error:
            raise RlxError(
                f"{subject} is gated: accept its terms on the hub and run `hf auth login`. {local}"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise RlxError(
                f"{subject} is neither a local path nor a dataset on the hub. Check the spelling, and run "
                f"`hf auth login` if it is private. {local}"
            ) from error
        # The base of the client's errors, taken from here because its package differs between releases.
        except (errors.HTTPError, OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise RlxError(
                f"{subject} is not a local path, and could not be fetched from the hub ({cause}). {local}"
            ) from error
