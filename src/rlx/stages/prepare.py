"""Makes generated and adapted weights, and finds the tasks whose prompts fit the models."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from rlx.config.schema import Config
from rlx.config.sources import TEACHER, VALUE, Source
from rlx.config.team import Agent
from rlx.data.splits import table_name
from rlx.data.task import Task
from rlx.errors import RlxError
from rlx.models.adapter import base_of
from rlx.models.prompts import encode_prompt
from rlx.models.tokenizer import Tokenizer, load_tokenizer, require_same_vocabulary
from rlx.plan import Unit
from rlx.runs.metrics import DROPPED, METRICS
from rlx.runs.publish import write_json
from rlx.seeds import derive_seed
from rlx.stages.files import RunFiles
from rlx.stages.model_store import ModelStore
from rlx.stages.tasks import TaskStore, as_seen_by
from rlx.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PrepareStage:
    cfg: Config
    world: World
    files: RunFiles
    models: ModelStore
    tasks: TaskStore

    def run(self, units: Sequence[Unit]) -> None:
        (unit,) = units
        if self.world.leads:
            with self.files.publishing(unit) as output:
                self._drop_long_prompts(output, self._prepare_models(output))

    def _prepare_models(self, output: Path) -> dict[str, Tokenizer]:
        """Returns each agent's tokenizer."""
        agents, tokenizers = self.cfg.agents(), output / "tokenizers"
        for role, source in self.models.sources.items():
            if source.is_made:
                # With the student's own weights, a generated teacher would have nothing to teach.
                seed = derive_seed(self.cfg.seed, TEACHER if role == TEACHER else "model")
                folder = self._make(source, output / "models" / role, seed)
            else:
                folder = self.models.pinned(source.key)
            _copy_tokenizer(folder, tokenizers / role)
        if VALUE in self.models.sources:
            require_same_vocabulary(tokenizers / agents[0].name, tokenizers / VALUE)
        if TEACHER in self.models.sources:
            require_same_vocabulary(tokenizers / agents[0].name, tokenizers / TEACHER, "teacher")
        return {agent.name: load_tokenizer(tokenizers / agent.name) for agent in agents}

    def _make(self, source: Source, folder: Path, seed: int) -> Path:
        from rlx.models.adapt import adapt_model
        from rlx.models.tiny import make_tiny_model

        model = source.model
        folder.mkdir(parents=True)
        with TemporaryDirectory() as scratch:
            if model.path:
                original = self.models.pinned(source.key)
            else:
                original = Path(scratch) if model.adapts else folder
                make_tiny_model(model, original, seed)
            if model.adapts:
                adapt_model(original, folder, model, seed, block_size=source.block_size)
        return folder

    def _drop_long_prompts(self, output: Path, tokenizers: Mapping[str, Tokenizer]) -> None:
        cfg, agents = self.cfg, self.cfg.agents()
        evaluated = [table_name(True, name) for name in (None, *cfg.eval_sets()) if cfg.variants()]
        dropped: dict[str, list[int]] = {}
        metrics: dict[str, int] = {}
        for name in ("train", *evaluated):
            table = self.tasks.table(name)
            too_long = [place for place, task in enumerate(table) if not _fits(task, agents, tokenizers)]
            kept, dropped[name] = len(table) - len(too_long), too_long
            log.info("%d %s tasks; %d more were dropped for over-long prompts.", kept, name, len(too_long))
            metrics |= {f"data/{name}_tasks": kept, f"data/{name}_dropped": len(too_long)}
        for dataset, rows in self.tasks.training_sets().items() if cfg.trains else ():
            self._require_some(rows, dropped["train"], f"datasets.{dataset}" if dataset else "train")
        for name in evaluated:
            self._require_some(range(len(self.tasks.table(name))), dropped[name], name)
        write_json(output / DROPPED, dropped)
        write_json(output / METRICS, metrics)

    def _require_some(self, rows: range, dropped: list[int], name: str) -> None:
        if set(dropped).issuperset(rows):
            raise RlxError(
                f"All {len(rows)} {name} prompts are longer than model.max_prompt_tokens="
                f"{self.cfg.model.max_prompt_tokens}. Raise it."
            )


def _copy_tokenizer(source: Path, folder: Path) -> None:
    """The run's own copy, so that it can continue after the starting model is gone."""
    folder.mkdir(parents=True)
    for file in base_of(source).iterdir():
        if file.suffix in (".json", ".txt", ".jinja", ".model") and not file.name.startswith("_"):
            shutil.copyfile(file, folder / file.name)


def _fits(task: Task, agents: Sequence[Agent], tokenizers: Mapping[str, Tokenizer]) -> bool:
    return all(
        len(encode_prompt(tokenizers[agent.name], agent.model.prompt, as_seen_by(agent, agents, task)))
        <= agent.model.max_prompt_tokens
        for agent in agents
    )
