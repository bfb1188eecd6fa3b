"""Ranks that read an epoch from its shards, each drawing the views of its own share alone."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from threading import Barrier, get_ident

import pyarrow.parquet as pq
import pytest
import torch
from models.specimens import lively_model
from training.epochs import first_gradient, graded, settings, train

from rlx.algorithms.method import Method
from rlx.runs import shards
from rlx.training.trainer import Trainer
from rlx.world import World

RANKS = 4


@dataclass(frozen=True)
class Threads(World):
    def gather(self, value):
        barrier, values = self.control
        values[self.rank] = value
        barrier.wait(60)
        found = list(values)
        barrier.wait(60)
        return found


@pytest.fixture(params=["sdar", "llada"])
def epoch(request, tmp_path, monkeypatch):
    """A model, and its trajectories, which are also in a shard of several row groups."""
    monkeypatch.setattr(shards, "_ROW_GROUP_TOKENS", 40)
    folder = lively_model(tmp_path / "model", request.param, layers=1)
    found = [replace(each, text="reply", versions=[0]) for each in graded(folder, [[1, 0, 0, 2]] * 4)]
    shards.write_shard(tmp_path, found, graded=True)
    assert pq.read_metadata(tmp_path / "trajectories.parquet").num_row_groups > 3
    return folder, shards.read_shard(tmp_path)


def test_ranks_draw_only_their_shares_and_their_gradients_add_up(epoch, tmp_path, monkeypatch):
    folder, whole = epoch
    assert shards.open_shard(tmp_path, texts=True) == whole
    cfg = settings(max_grad_norm=0)
    alone = Trainer(folder, cfg, World(), "float32")
    train(alone, whole)

    # Their engines do not meet, so each is left with its own part of the gradient.
    trainers = [Trainer(folder, cfg, World(), "float32") for _ in range(RANKS)]
    control, drawn, draw = (Barrier(RANKS), [None] * RANKS), [], Method._draw_views
    monkeypatch.setattr(Method, "_draw_views", lambda *given: drawn.append(get_ident()) or draw(*given))

    def run(rank):
        trainers[rank].world = Threads(rank, RANKS, control=control)
        train(trainers[rank], shards.open_shard(tmp_path, texts=False))
        trainers[rank].world = World()

    with ThreadPoolExecutor(RANKS) as pool:
        list(pool.map(run, range(RANKS)))
    # Once to measure a response and once to run it, except where it straddles two ranks.
    assert 2 * len(whole) <= len(drawn) < 2 * len(whole) + RANKS
    assert max(map(drawn.count, drawn)) < len(whole)
    parts = [first_gradient(trainer, tmp_path / str(rank)) for rank, trainer in enumerate(trainers)]
    expected = first_gradient(alone, tmp_path / "alone")
    torch.testing.assert_close({name: sum(part[name] for part in parts) for name in expected}, expected)
