"""Where a run's weights and tokenizers are, by role: an agent's name, or one of `config/sources.py`."""

from functools import cache
from pathlib import Path

from rlx.config.schema import Config
from rlx.config.sources import sources
from rlx.config.team import Agent
from rlx.models.tokenizer import Tokenizer, load_tokenizer
from rlx.stages.files import RunFiles


class ModelStore:
    def __init__(self, cfg: Config, files: RunFiles) -> None:
        self._cfg, self._files, self._run = cfg, files, files.run
        self.sources = sources(cfg)
        self.tokenizer = cache(self._load_tokenizer)
        self.pinned = cache(self._run.checked_model)
        # The published folder that each will lie in.
        self._promised: dict[Path, Path] = {}

    def source(self, role: str) -> Path:
        """The weights that a role starts from."""
        if not self.sources[role].is_made:
            return self.pinned(self.sources[role].key)
        self._files.require(self._run.path / "prepare")
        return self._run.source(self._cfg, role)

    def weights(self, epoch: int, agent: Agent) -> Path:
        """An agent's, as they were after `epoch`."""
        if epoch or self._cfg.warm_start.steps:
            return self._files.require(self._run.weights(epoch)) / agent.folder
        return self.source(agent.name)

    def weights_or_promise(self, epoch: int, agent: Agent) -> Path:
        """The same, but a folder that these ranks are still writing is named at once. See `written`."""
        folder = self._run.weights(epoch) / agent.folder
        if not self._files.background.is_writing(folder):
            return self.weights(epoch, agent)
        self._promised[folder] = self._run.weights(epoch)
        return folder

    def written(self, weights: Path) -> Path:
        """A folder that may have been only promised, once it can be read."""
        if weights in self._promised:
            self._files.require(self._promised.pop(weights))
        return weights

    def _load_tokenizer(self, role: str) -> Tokenizer:
        with self._files.clock.loading():
            return load_tokenizer(self._run.path / "prepare" / "tokenizers" / role)
