"""Refuses sizes that no cluster could run, before anything is planned or allocated for them."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any

from rlx.errors import RlxError

if TYPE_CHECKING:
    from rlx.config.schema import Config

# The most that a whole-number setting may be, by the last part of its key.
_MOST = {
    name: most
    for most, names in {
        1_000: "turns staleness digits layers heads kv_heads gpus_per_node gpus_per_task default_train_gpus "
        "tensor_parallel verdicts",
        10_000: "shards tasks_per_node cpus_per_task cpus_per_gpu workers",
        100_000: "epochs nodes group_size samples candidates mask_times_per_sample rank passes hidden_size "
        "block_size steps_per_block",
        1_000_000: "mlp_size mem_gb steps_per_epoch batch_size probe_size",
        10_000_000: "max_tokens max_new_tokens max_prompt_tokens tasks train_tasks eval_tasks timeout_min",
        100_000_000: "steps",
    }.items()
    for name in names.split()
}
# Shards of all epochs and turns. Every one is planned, and leaves files.
_MOST_SHARDS = 1_000_000
MOST_RUNS = 10_000


def check_sizes(section: Any, prefix: str = "") -> None:
    for key, value in _whole_numbers(section, prefix):
        # A large eval.tasks is a way of saying all of them.
        if key != "eval.tasks" and value > _MOST.get(key.rpartition(".")[2], value):
            raise RlxError(
                f"{key}={value} is more than rlx can run: the limit is {_MOST[key.rpartition('.')[2]]:,}."
            )


def check_graph_size(cfg: "Config") -> None:
    rollout = cfg.rollout
    if (shards := cfg.epochs * rollout.turns * rollout.shards) > _MOST_SHARDS:
        raise RlxError(
            f"epochs={cfg.epochs}, rollout.turns={rollout.turns} and rollout.shards={rollout.shards} make "
            f"{shards:,} shards, and the limit is {_MOST_SHARDS:,}. Lower one; epochs can be raised later."
        )


def _whole_numbers(section: Any, prefix: str) -> Iterator[tuple[str, int]]:
    values = (
        section
        if isinstance(section, dict)
        else {each.name: getattr(section, each.name) for each in fields(section)}
    )
    for name, value in values.items():
        if isinstance(value, int):
            yield f"{prefix}{name}", value
        # A plug-in's options and sbatch's mean what their readers say.
        elif (is_dataclass(value) or isinstance(value, dict)) and not str(name).endswith(
            ("options", "parameters")
        ):
            yield from _whole_numbers(value, f"{prefix}{name}.")
