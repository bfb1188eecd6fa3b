"""How long a resident run's ranks wait for a checkpoint, with checkpoint.background and without.

    python -m benchmarks.checkpoint [--ranks 1] [--rounds 3] [KEY=VALUE ...]

The same ranks walk two runs in alternating epochs, each of which saves weights and optimiser state. The first
checkpoint is left out. A rank's wait is the copy to main memory and whatever of the write outlasts the next
sampling. The runs lie in the temporary folder, so set TMPDIR to try another file system.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from rlx.config.compose import compose
from rlx.launchers.preflight import Preflight, check_settings
from rlx.launchers.start import begin
from rlx.launchers.supervisor import free_port
from rlx.plan import Stage
from rlx.runs.directory import Run
from rlx.runs.launch import Launch
from rlx.runs.manifest import read_manifest
from rlx.stages.background import BackgroundWriter
from rlx.stages.checkpointing import CheckpointPublisher
from rlx.stages.runner import StageRunner
from rlx.stages.walk import walk
from rlx.world import World

from .speed.measure import clock, with_spread

SETTINGS = [
    *("experiment=smoke", "model=smollm", "dataset=toy", "dataset.toy.train_tasks=64", "eval.tasks=0"),
    "model.tiny={hidden_size:512,layers:8,mlp_size:2048,heads:8,kv_heads:8}",
    *("model.prompt.format=raw", "decoding.max_new_tokens=96", "trainer.steps_per_epoch=1"),
    *("rollout.tasks=2", "rollout.group_size=2", "rollout.shards=1", "launcher=local", "epochs=1000"),
]


class Side:
    def __init__(self, runner: StageRunner) -> None:
        self.runner = runner
        # For each epoch: the seconds that this rank waited, and those of all else up to the next training.
        self.waited: list[float] = []
        self.rest: list[float] = []
        self._is_waiting = False

    def next_epoch(self) -> None:
        """Trains an epoch, and samples and grades the next."""
        epoch = len(self.waited) + 1
        self.waited.append(0.0)

        def stop_before_training(stage: Stage) -> None:
            if stage == Stage("train", epoch + 1):
                raise StopIteration

        start = clock()
        with (
            self._timing(CheckpointPublisher, "publish"),
            self._timing(BackgroundWriter, "wait"),
            suppress(StopIteration),
        ):
            walk(self.runner, announce=stop_before_training)
        self.rest.append(clock() - start - self.waited[-1])

    @contextmanager
    def _timing(self, owner: type, name: str) -> Iterator[None]:
        method: Callable[..., None] = getattr(owner, name)

        def timed(*arguments: Any) -> None:
            start, nested, self._is_waiting = clock(), self._is_waiting, True
            method(*arguments)
            self._is_waiting = nested
            self.waited[-1] += 0 if nested else clock() - start

        with mock.patch.object(owner, name, timed):
            yield


def create(folder: Path, overrides: list[str]) -> Launch:
    cfg = compose([*SETTINGS, *overrides])
    check_settings(cfg)
    cfg.runs_dir = str(folder)
    request = Preflight(folder / ".scratch").request(cfg)
    Run.create(request.run.path, request.cfg, request.pins, request.tasks, "bench")
    return begin(request)


def rank_main(rank: int, launches: list[Launch], rounds: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    world = World.join()
    with ExitStack() as stack:
        runners = (StageRunner(each.run, each.cfg, each.graph, world, cpus=1) for each in launches)
        plain, background = sides = [Side(stack.enter_context(runner)) for runner in runners]
        for number in range(rounds + 1):
            for side in sides[:: -1 if number % 2 else 1]:
                side.next_epoch()
    if not world.leads:
        return
    theirs, ours = (
        [read_manifest(part(rounds + 1)) for part in (each.run.weights, each.run.state)] for each in launches
    )
    if [each.checksums for each in theirs] != [each.checksums for each in ours]:
        raise AssertionError("The two sides wrote different checkpoints.")
    size = sum(sum(each.sizes.values()) for each in ours)
    print(f"{world.size} ranks, checkpoints of {size / 1e9:.2f} GB")
    for name, (before, now) in {
        "The wait": (plain.waited[1:], background.waited[1:]),
        "The rest of the epoch": (plain.rest[1:], background.rest[1:]),
    }.items():
        ratios = with_spread([own / other for own, other in zip(now, before, strict=True)])
        print(f"{name}: {ratios}, {statistics.median(now):.2f} s against {statistics.median(before):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    os.environ.update(WORLD_SIZE=str(options.ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        launches = [
            create(Path(folder, choice), [*options.overrides, f"checkpoint.background={choice}"])
            for choice in ("false", "true")
        ]
        arguments = launches, options.rounds
        torch.multiprocessing.start_processes(rank_main, arguments, options.ranks, start_method="fork")


if __name__ == "__main__":
    main()
