"""Advantages compare a whole epoch, so the train stage works them out and stores them, beside the shards."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rlx.algorithms.advantages import group_relative
from rlx.algorithms.groups import form_groups
from rlx.algorithms.interfaces import Advantage
from rlx.config.schema import Config
from rlx.errors import RlxError
from rlx.plan import Stage, Unit
from rlx.runs.directory import Run
from rlx.runs.manifest import is_published, read_manifest
from rlx.runs.shards import read_shard
from rlx.trajectory import Completion, Trajectory

Key = tuple[int | None, ...]

_FILE = "advantages.parquet"
# These name a completion, in the shards too. Crossed joint actions repeat one, and share its advantage.
_KEY = {
    "task": pa.int64(),
    "agent": pa.int32(),
    "turn": pa.int32(),
    "parent": pa.int64(),
    "sample": pa.int32(),
}
_SCHEMA = pa.schema(_KEY | {"advantage": pa.float64(), "token_advantages": pa.list_(pa.float64())})


def write_advantages(folder: Path, trajectories: Iterable[Trajectory]) -> None:
    """Of those that have one, into a train stage's output."""
    rows = [
        {name: getattr(item, name) for name in _KEY}
        | {"token_advantages" if isinstance(item.advantage, list) else "advantage": item.advantage}
        for item in trajectories
        if item.advantage is not None
    ]
    table = pa.Table.from_pylist(rows, _SCHEMA)
    pq.write_table(table, folder / _FILE, compression="zstd", write_page_checksum=True)


def advantage_key(item: Trajectory) -> Key:
    return tuple(getattr(item, name) for name in _KEY)


def read_advantages(run: Run, cfg: Config, stage: Stage) -> dict[Key, Advantage]:
    """Those that a train stage used, by `advantage_key`. There are none until it has finished."""
    folder = run.output(Unit(stage))
    if not (path := folder / _FILE).exists():
        # Early releases stored neither these nor checksums.
        early = is_published(folder) and not read_manifest(folder).checksums
        return _worked_out_again(run, cfg, stage) if early else {}
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            rows = file.read(use_threads=False).to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise RlxError(f"{path} cannot be read: {error}. Restore it, or delete it to do without.") from error
    return {tuple(row[name] for name in _KEY): row["token_advantages"] or row["advantage"] for row in rows}


def _worked_out_again(run: Run, cfg: Config, stage: Stage) -> dict[Key, Advantage]:
    """From the rewards, unless a model that is gone had a part in them."""
    trainer = cfg.trainer
    units = [unit for need in stage.needs if need.shards for unit in need.units]
    from_rewards = trainer.method == "rl" and not (trainer.value.enabled or trainer.penalises_returns)
    if not (from_rewards and all(map(run.published, units))):
        return {}
    # Only whether it has tokens matters, and a whole epoch's may not fit in a login node's memory.
    trajectories = [
        replace(item, prompt_ids=[], versions=[], completion=Completion(tokens=item.completion.tokens[:1]))
        for unit in units
        for item in read_shard(run.output(unit))
    ]
    advantages = partial(group_relative, baseline=trainer.baseline, scale=trainer.advantage_scale)
    return {
        advantage_key(member): advantage
        for agent in range(len(cfg.agents()))
        for group in form_groups(trajectories, trainer, agent)
        for member, advantage in zip(group.members, advantages(group), strict=True)
    }
