"""Whether the data and the models that were fetched suit what a run is to do with them."""

from collections.abc import Mapping
from pathlib import Path

from rlx.config.schema import Config
from rlx.config.sources import JUDGE, VALUE, rival_role, sources
from rlx.data.table import DataSummary, TaskTable
from rlx.errors import RlxError
from rlx.models.checkpoint import read_checkpoint
from rlx.models.source import PinnedModel
from rlx.models.tokenizer import require_same_vocabulary
from rlx.serving.judge import check_judge
from rlx.serving.sampler import check_engine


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
            prompt = agent.model.max_prompt_tokens
            read_checkpoint(own).require_room(prompt, cfg.longest_sequence(agent) - prompt)
        if rival := folders.get(rival_role(agent)):
            agent.decoding.check_family(
                read_checkpoint(rival).family, f"the comparator's {agent.key}decoding"
            )
        if VALUE in folders and not found[agent.name].is_made and agent.name in folders:
            require_same_vocabulary(folders[agent.name], folders[VALUE])
    if cfg.uses_judge:
        check_judge(cfg.judge, folders.get(JUDGE))
