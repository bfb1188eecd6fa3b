"""Whether the data, the models and the ranks suit what a run is to do with them."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from rlx.config.schema import Config
from rlx.config.sources import JUDGE, REWARD_MODEL, TEACHER, VALUE, comparator_role, sources
from rlx.data.table import DataSummary, TaskTable
from rlx.errors import RlxError, require
from rlx.estimates.sizes import model_sizes
from rlx.launchers.local import place_here
from rlx.models.checkpoint import read_checkpoint
from rlx.models.source import PinnedModel
from rlx.models.tokenizer import require_same_vocabulary
from rlx.serving.config import stated_context
from rlx.serving.judge import check_judge
from rlx.serving.sampler import check_engine
from rlx.training.config import sampler_logprobs_need

# Tokens that name an agent, its prompt and its response to the reward model.
_LABELS = 16


def check_data(cfg: Config, data: DataSummary, tasks: Path) -> None:
    trainer = cfg.trainer
    if trainer.method == "dpo" and not cfg.collects_pairs and not {"chosen", "rejected"} <= set(data.fields):
        raise RlxError(
            "trainer.preferences.source=dataset needs a chosen and a rejected reply for every training task. "
            "Name their columns with dataset.columns.chosen and dataset.columns.rejected."
        )
    asked = [agent.model.prompt.instructions.stdio for agent in cfg.agents()]
    if "stdio" in data.kinds and len(set(asked)) < len(asked) and cfg.reward.name != "python":
        raise RlxError(
            "A team's code runs as one program, so agents that each solve a whole stdin/stdout task would "
            "fail together. Give them different parts with +team.agents.NAME.role, or use function tasks."
        )
    if not (cfg.warm_start.steps or trainer.method == "sft"):
        return
    for agent in cfg.agents():
        if agent.solution and any(
            task.row.get(agent.solution) is None for task in TaskTable(tasks / "train.parquet")
        ):
            raise RlxError(f"{agent.key}solution: not every training task has a column {agent.solution!r}.")
        if not agent.solution and "solution" not in data.fields:
            what, remedy = (
                ("A warm start", "set warm_start.steps=0")
                if cfg.warm_start.steps
                else ("trainer=sft", "use another trainer")
            )
            raise RlxError(
                f"{what} needs a solution for every training task. Name its column with "
                f"dataset.columns.solution, or {remedy}."
            )


def check_models(cfg: Config, pinned: Mapping[str, PinnedModel]) -> None:
    """Generated weights, and those that a dry run does not fetch, are not among the pinned."""
    found = sources(cfg)
    folders = {role: Path(pinned[each.key].folder) for role, each in found.items() if each.key in pinned}
    for agent in cfg.agents():
        check_engine(
            cfg.engine, agent.model.family, container=cfg.launcher.container, python=cfg.launcher.python
        )
        if own := folders.get(agent.name):
            checkpoint, prompt = read_checkpoint(own), agent.model.max_prompt_tokens
            if cfg.environment.enabled and (context := stated_context(checkpoint.config)):
                most, expected = cfg.environment.max_tokens, f"at most {context}, the model's context"
                require(most <= context, "environment.max_tokens", most, expected)
            checkpoint.require_room(prompt, cfg.longest_sequence(agent) - prompt)
            if checkpoint.adapter and (rank := cfg.trainer.lora.rank):
                expected = f"{checkpoint.adapter.rank}, the rank of the adapters in {own}, or null"
                require(rank == checkpoint.adapter.rank, "trainer.lora.rank", rank, expected)
        if comparator := folders.get(comparator_role(agent)):
            read_checkpoint(comparator).family.check_decoding(
                agent.decoding, f"the comparator's {agent.key}decoding"
            )
        if VALUE in folders and not found[agent.name].is_made and agent.name in folders:
            require_same_vocabulary(folders[agent.name], folders[VALUE])
        if TEACHER in folders and not found[agent.name].is_made and agent.name in folders:
            require_same_vocabulary(folders[agent.name], folders[TEACHER], "teacher")
    if cfg.trainer.reuses_sampler_logprobs:
        _check_dense(cfg, pinned)
    if cfg.uses_judge:
        check_judge(cfg.judge, folders.get(JUDGE))
    if cfg.trainer.method == "rlhf" and (
        reader := folders.get(REWARD_MODEL, folders.get(cfg.agents()[-1].name))
    ):
        _check_reward_model(cfg, reader)


def _check_dense(cfg: Config, pinned: Mapping[str, PinnedModel]) -> None:
    sizes = model_sizes(cfg, {key: asdict(model) for key, model in pinned.items()})
    if sizes and any(sizes[agent.name].has_experts for agent in cfg.agents()):
        raise sampler_logprobs_need(
            "a dense model, since rounding can route a token to other experts in the sampler and the trainer"
        )


def _check_reward_model(cfg: Config, folder: Path) -> None:
    context = read_checkpoint(folder).backbone_config.get("max_position_embeddings")
    if (
        context
        and (longest := sum(cfg.longest_sequence(agent) + _LABELS for agent in cfg.agents())) > context
    ):
        raise RlxError(
            f"The reward model reads every agent's prompt and response together, up to {longest} tokens, and "
            f"its context has {context}. Lower model.max_prompt_tokens or decoding.max_new_tokens, or set "
            "trainer.preferences.reward_model.path."
        )


def _sampling_shape(cfg: Config, launcher: str) -> tuple[int, int]:
    """The nodes of a job that samples, and the ranks on each."""
    if launcher == "local":
        return 1, place_here(cfg.launcher).world_size
    resources = cfg.resources("allocation" if launcher == "allocation" else "sample")
    return resources.nodes or 1, resources.tasks_per_node or 1


def sampling_lane(cfg: Config, launcher: str) -> int:
    """The resident ranks that sample while the others train."""
    return 0 if launcher == "slurm" else cfg.sampler_ranks(math.prod(_sampling_shape(cfg, launcher)))


def check_ranks(cfg: Config, launcher: str) -> None:
    """The ranks must divide into lanes, and each node's sampling ranks into vLLM's groups."""
    (_, per_node), samplers = _sampling_shape(cfg, launcher), sampling_lane(cfg, launcher)
    # The sampling lane is the last ranks: some whole nodes, and part of another.
    counts = {per_node} if not samplers else {min(samplers, per_node), samplers % per_node}
    size = cfg.engine.tensor_parallel
    if any(agent.model.family.runs_on_vllm for agent in cfg.agents()):
        expected = f"a divisor of the sampling ranks on each node ({' and '.join(map(str, counts - {0}))})"
        require(not any(count % size for count in counts), "engine.tensor_parallel", size, expected)
