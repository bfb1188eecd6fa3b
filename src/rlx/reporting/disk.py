"""How much disk a run will take, from its settings and without a download."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from rlx.config.schema import Config
from rlx.config.team import Agent
from rlx.hub import is_hub_id
from rlx.models.config import ModelConfig
from rlx.models.files import tensor_shapes
from rlx.plan import plan, weights_in_reach

# An id, a log-probability and a step, and the token's text, once compressed.
_BYTES_PER_TOKEN = 8
# The manifest, the times and Parquet's own headers, in whole blocks.
_BYTES_PER_UNIT = 24_000
# Of a model's parameters, for each rank of its adapters on every linear layer. Smaller models have more.
_ADAPTER_SHARE = 0.0005
_BYTE_VOCABULARY = 264


@dataclass(frozen=True)
class DiskNeed:
    """In bytes."""

    # While the next checkpoint is being written beside the last.
    checkpoints: float
    # If every completion reaches its limit.
    samples: float

    @property
    def peak(self) -> float:
        return self.checkpoints + self.samples


def estimate_disk(cfg: Config) -> DiskNeed | None:
    """None if a model's size is unknown."""
    counts = [parameter_count(agent.model) for agent in cfg.agents()]
    if not all(counts):
        return None
    pairs = zip(cfg.agents(), counts, strict=True)
    return DiskNeed(sum(_checkpoints(cfg, agent, count or 0) for agent, count in pairs), _samples(cfg))


def parameter_count(model: ModelConfig) -> float | None:
    """Counted in a local folder. A hub model's is read from its name, such as SDAR-4B-Chat."""
    if model.path is None:
        tiny = model.tiny
        attention = 2 * tiny.hidden_size * (1 + tiny.kv_heads / tiny.heads)
        return tiny.hidden_size * (tiny.layers * (attention + 3 * tiny.mlp_size) + 2 * _BYTE_VOCABULARY)
    if is_hub_id(model.path):
        named = re.search(r"[-_/](\d+(?:\.\d+)?)([BM])\b", model.path, re.IGNORECASE)
        return float(named[1]) * (1e9 if named[2].upper() == "B" else 1e6) if named else None
    files = Path(model.path).expanduser().glob("model*.safetensors")
    return sum(math.prod(shape) for file in files for shape in tensor_shapes(file).values()) or None


def _checkpoints(cfg: Config, agent: Agent, parameters: float) -> float:
    dtype, keep, trainer = agent.model.dtype, cfg.checkpoint.keep, cfg.trainer
    halved = dtype == "bfloat16" or (dtype == "auto" and cfg.resources("train").gpus > 0)
    # Adam's two moments, and beside bfloat16 weights their float32 masters.
    whole, state = (2 * parameters, 12 * parameters) if halved else (4 * parameters, 8 * parameters)
    kept = max(keep.last, len(weights_in_reach(cfg, cfg.epochs))) + keep.best * bool(cfg.variants())
    kept += cfg.epochs // keep.every if keep.every else 0
    copies = min(kept + 1, cfg.epochs + bool(cfg.warm_start.steps))
    states = min(2, cfg.epochs)
    total = copies * whole + states * state
    if trainer.lora.rank:
        total = whole + total * min(1.0, trainer.lora.rank * _ADAPTER_SHARE)
    generated = agent.model.path is None or agent.model.adapts
    value_model = states * (whole + state) * trainer.value.enabled
    return total + value_model + whole * (generated + (trainer.method == "rlhf"))


def _samples(cfg: Config) -> float:
    """An evaluation set of unknown size counts as 500 tasks."""
    agents, total = cfg.agents(), 0.0
    tokens = sum(agent.decoding.max_new_tokens for agent in agents)
    for stage in plan(cfg).stages:
        total += len(stage.units) * _BYTES_PER_UNIT
        if stage.evaluates:
            sets = len(cfg.variants()) * (1 + len(cfg.eval.datasets))
            total += sets * (cfg.eval.tasks or 500) * cfg.eval.samples * tokens * _BYTES_PER_TOKEN
        elif stage.shards:
            group = cfg.group_size(stage.purpose)
            total += cfg.rollout.tasks * cfg.joints**stage.turn * group * tokens * _BYTES_PER_TOKEN
    return total
