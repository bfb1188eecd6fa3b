"""Checkpoints that are written while the ranks go on."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from harness import MINIMAL
from inprocess import context, results, start, walk_through

from rlx.config.compose import compose
from rlx.errors import RlxError
from rlx.estimates.memory import JobShape, estimate_memory
from rlx.estimates.sizes import model_sizes
from rlx.models import saving
from rlx.runs import publish
from rlx.runs.manifest import is_published, read_manifest
from rlx.stages.background import BackgroundWriter
from rlx.stages.sample import SampleStage
from rlx.stages.walk import walk
from rlx.world import World

pytestmark = pytest.mark.xdist_group("background")

SETTINGS = [*MINIMAL, "launcher=local", "name=run", "epochs=2", "decoding.max_new_tokens=4"]
SETTINGS += ["model.prompt.format=raw", "launcher.filesystem_wait_s=0"]


@pytest.fixture(scope="module")
def cfg():
    return compose([*SETTINGS, "checkpoint.background=true"])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return walk_through(compose(SETTINGS), tmp_path_factory.mktemp("plain"))


def before_each_write(monkeypatch, action):
    write = saving.write_file
    monkeypatch.setattr(saving, "write_file", lambda file, content: (action(file), write(file, content)))


def after_sampling_epoch_2(monkeypatch, action):
    sample = SampleStage._sample

    def then(self, samplers, batch):
        found = sample(self, samplers, batch)
        if batch.unit.stage.epoch == 2:
            action()
        return found

    monkeypatch.setattr(SampleStage, "_sample", then)


def test_the_next_epoch_is_sampled_meanwhile_and_nothing_else_changes(cfg, plain, tmp_path, monkeypatch):
    sampled, seen = threading.Event(), []
    before_each_write(monkeypatch, lambda file: "0001" in file.parts and seen.append(sampled.wait(60)))

    def look():
        seen.append(not list(tmp_path.glob("run/epochs/0001/[wst][etr]*")))
        sampled.set()

    after_sampling_epoch_2(monkeypatch, look)
    launch = walk_through(cfg, tmp_path)
    assert len(seen) > 2 and all(seen)
    assert results(launch) == results(plain)
    assert read_manifest(launch.run.state(2)).checksums == read_manifest(plain.run.state(2)).checksums


def test_training_goes_on_beside_the_write_without_changing_what_is_written(tmp_path, monkeypatch):
    settings = [*SETTINGS, "trainer=sft", "checkpoint.keep.last=2"]
    plain, trained = walk_through(compose(settings), tmp_path / "plain"), threading.Event()
    wait = BackgroundWriter.wait

    def release_and_wait(self):
        if self.is_writing(launch.run.weights(1)):
            trained.set()
        wait(self)

    launch = start(compose([*settings, "checkpoint.background=true"]), tmp_path)
    monkeypatch.setattr(BackgroundWriter, "wait", release_and_wait)
    before_each_write(monkeypatch, lambda file: "0001" in file.parts and trained.wait(60))
    with context(launch) as runner:
        walk(runner)
    first, second = (
        [read_manifest(each.run.weights(epoch)).checksums for each in (plain, launch)] for epoch in (1, 2)
    )
    assert first[0] == first[1] != second[0] == second[1]


@pytest.mark.parametrize("epoch", [1, 2])
def test_a_failed_write_fails_the_run_and_publishes_nothing_after_it(
    cfg, plain, tmp_path, monkeypatch, epoch
):
    launch = start(cfg, tmp_path)

    def refuse(file):
        if file.is_relative_to(launch.run.epoch(epoch)) and file.name == "optimizer.json":
            raise RlxError("No space left on device")

    with monkeypatch.context() as patch, context(launch) as runner:
        before_each_write(patch, refuse)
        with pytest.raises(RlxError, match=f"disk is full.*000{epoch}/state"):
            walk(runner)
    assert launch.pending()[0].path == f"epochs/000{epoch}/train" and not launch.run.state(epoch).exists()
    assert not list(launch.run.epoch(epoch + 1).glob("sample/*"))
    launch.closed.touch()
    assert results(walk_through(cfg, tmp_path)) == results(plain)


def test_a_stage_that_fails_does_not_cost_the_checkpoint_before_it(cfg, tmp_path, monkeypatch):
    launch, failed = start(cfg, tmp_path), threading.Event()
    before_each_write(monkeypatch, lambda file: "0001" in file.parts and failed.wait(60))

    def fail():
        failed.set()
        raise MemoryError

    after_sampling_epoch_2(monkeypatch, fail)
    with pytest.raises(MemoryError), context(launch) as runner:
        walk(runner)
    assert launch.run.trained() == [1] and is_published(launch.run.state(1))


@pytest.mark.parametrize("nodes", [1, 16])
def test_the_copies_enter_the_estimate_of_a_node(nodes):
    def host(kind, *overrides):
        cfg = compose(["model=sdar", "model.path=someone/Model-8B", *overrides])
        return estimate_memory(cfg, model_sizes(cfg, {}), kind, JobShape(nodes, 8, 1, on_gpu=True)).host

    without, copying = host("allocation"), host("allocation", "checkpoint.background=true")
    # Weights in bfloat16, and masters and two moments in float32.
    assert copying.least - without.least == pytest.approx(14 * 8e9 / nodes)
    assert host("train", "checkpoint.background=true") == host("train")


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_on_one_rank_alone_is_raised_on_all(tmp_path, monkeypatch, failing):
    """Here each rank is a thread, whose collectives meet at a barrier."""
    values, meeting, syncing = {}, threading.Barrier(2, timeout=60), threading.local()

    def gather(into, value, group):
        values[group] = value
        meeting.wait()
        into[:] = values[0], values[1]
        meeting.wait()

    def sync(path):
        if syncing.rank == failing:
            raise OSError("Stale file handle")

    def write(world):
        syncing.rank = world.rank
        with publish.publishing(tmp_path / "state", world=world) as draft:
            saving.write_file(draft / str(world.rank), b"")

    def rank(number):
        writer = BackgroundWriter()
        writer.start([], write, World(number, 2, control=number))
        with pytest.raises((RlxError, OSError), match="Stale file handle"):
            writer.wait()

    monkeypatch.setattr(dist, "all_gather_object", gather)
    monkeypatch.setattr(World, "aside", lambda world: world)
    monkeypatch.setattr(publish, "_sync", sync)
    with ThreadPoolExecutor() as ranks:
        list(ranks.map(rank, range(2)))
    assert not list(tmp_path.iterdir())
