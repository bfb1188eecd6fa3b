"""How much disk a run will take, in bytes and in inodes."""

from dataclasses import dataclass

from rlx.config.schema import Config
from rlx.config.team import Agent
from rlx.estimates.sizes import ModelSize, Sizes, weight_bytes
from rlx.plan import plan, weights_in_reach

# An id, a log-probability and a step, and the token's text, once compressed.
_BYTES_PER_TOKEN = 8
# The manifest, the times and Parquet's own headers, in whole blocks.
_BYTES_PER_UNIT = 24_000
# The launch's copy of rlx's code, and its bytecode.
_BYTES_PER_RUN = 7e6
# A shard's folder and its files. As a job it also leaves a log.
_INODES_PER_UNIT = 4
_INODES_PER_JOB = 1
# Mostly that copy.
_INODES_PER_RUN = 900
# The optimiser's state has a file for each tensor.
_TENSORS_PER_LAYER = 12


@dataclass(frozen=True)
class DiskNeed:
    # In bytes, while the next checkpoint is being written beside the last.
    checkpoints: float
    # In bytes, of those checkpoints, what stays at the end.
    kept: float
    # In bytes, if every completion reaches its limit.
    samples: float
    inodes: float


def estimate_disk(cfg: Config, sizes: Sizes, launcher: str, on_gpu: bool) -> DiskNeed:
    agents, stages = cfg.agents(), plan(cfg).stages
    kept, checkpoints = (
        sum(_checkpoints(cfg, agent, sizes[agent.name], on_gpu, being_written) for agent in agents)
        for being_written in (0, 1)
    )
    units = sum(len(stage.units) for stage in stages)
    inodes = _INODES_PER_RUN + len(stages) + cfg.epochs + units * _INODES_PER_UNIT
    if launcher == "slurm":
        inodes += units * _INODES_PER_JOB
    layers = sum(sizes[agent.name].layers for agent in agents) * (1 + cfg.trainer.value.enabled)
    inodes += min(2, cfg.epochs) * layers * _TENSORS_PER_LAYER
    samples = _BYTES_PER_RUN + units * _BYTES_PER_UNIT + _sampled_tokens(cfg) * _BYTES_PER_TOKEN
    return DiskNeed(checkpoints, kept, samples, inodes)


def _checkpoints(cfg: Config, agent: Agent, size: ModelSize, on_gpu: bool, being_written: int) -> float:
    keep, trainer, weight = cfg.checkpoint.keep, cfg.trainer, weight_bytes(agent.model, on_gpu)
    # Adam's two moments, and beside bfloat16 weights their float32 masters.
    state = 12 if weight == 2 else 8
    kept = max(keep.last, len(weights_in_reach(cfg, cfg.epochs))) + keep.best * bool(cfg.variants())
    kept += cfg.epochs // keep.every if keep.every else 0
    copies = min(kept + being_written, cfg.epochs + bool(cfg.warm_start.steps))
    states = min(1 + being_written, cfg.epochs)
    trained = size.trained(trainer.lora.rank)
    total = trained * (copies * weight + states * state)
    if trainer.lora.rank:
        # Adapters are merged in float32.
        total += 4 * size.parameters
    if trainer.value.enabled:
        total += states * trained * (weight + state)
    generated = agent.model.path is None or agent.model.adapts
    return total + size.parameters * weight * (generated + (trainer.method == "rlhf"))


def _sampled_tokens(cfg: Config) -> float:
    """An evaluation set of unknown size counts as 500 tasks."""
    sequences = 0
    for stage in plan(cfg).stages:
        if stage.evaluates:
            sets = len(cfg.variants()) * (1 + len(cfg.eval.datasets))
            sequences += sets * (cfg.eval.tasks or 500) * cfg.eval.samples
        elif stage.shards:
            sequences += cfg.rollout.tasks * cfg.joints**stage.turn * cfg.group_size(stage.purpose)
    return sequences * sum(agent.decoding.max_new_tokens for agent in cfg.agents())
