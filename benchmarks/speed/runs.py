"""Whole epochs of a resident run, in this process."""

import operator
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from rlx.config.compose import compose
from rlx.launchers.preflight import Preflight, check_settings
from rlx.launchers.start import begin
from rlx.models.network import Head, Network
from rlx.runs.directory import Run
from rlx.runs.shards import read_shard
from rlx.sampling.cache import Cache
from rlx.serving.native import OFFLOAD
from rlx.stages.runner import StageRunner
from rlx.stages.walk import walk
from rlx.training.engine import PlainEngine
from rlx.trajectory import Trajectory

from .measure import Bench, alternate, clock, cost_of, require_close, speed_up, with_spread
from .workloads import GROUP, random_model

# Drawing tokens from the logits is not among them.
_PASSES = [
    (Cache, "run"),
    (Head, "logits"),
    (Network, "forward"),
    (PlainEngine, "backward"),
    (PlainEngine, "step"),
]
# The optimiser's state is saved only at the run's end, which is never reached.
_SETTINGS = (
    "launcher=local eval.tasks=0 epochs=100 checkpoint.every=100 rollout.shards=1 trainer.steps_per_epoch=1"
)


class ResidentRun:
    def __init__(self, runner: StageRunner) -> None:
        self.runner = runner
        self.epoch = 0
        # For each epoch, the seconds spent inside model passes and the optimiser.
        self.inside: list[float] = []
        self._depth = 0
        self._walk()

    def next_epoch(self) -> None:
        self.epoch += 1
        self.inside.append(0.0)
        with ExitStack() as patches:
            for owner, name in _PASSES:
                patches.enter_context(mock.patch.object(owner, name, self._timed(getattr(owner, name))))
            self._walk()

    def trajectories(self, epoch: int) -> list[Trajectory]:
        shards = sorted(self.runner.run.epoch(epoch).glob("grade/*"))
        return [each for shard in shards for each in read_shard(shard)]

    def _walk(self) -> None:
        def stop_after_this_epoch(stage: Any) -> None:
            if stage.epoch > self.epoch:
                raise StopIteration

        try:
            walk(self.runner, announce=stop_after_this_epoch)
        except StopIteration:
            return

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **options: Any) -> Any:
            start, self._depth = clock(), self._depth + 1
            result = function(*args, **options)
            self._depth -= 1
            self.inside[-1] += 0 if self._depth else clock() - start
            return result

        return timed


@contextmanager
def resident_run(folder: Path, overrides: Sequence[str]) -> Iterator[ResidentRun]:
    """What `launch.py` starts, without its supervisor, which tells MLflow from another process."""
    cfg = compose([*_SETTINGS.split(), f"rollout.group_size={GROUP}", *overrides])
    check_settings(cfg)
    cfg.runs_dir = str(folder / "runs")
    request = Preflight(folder / "runs/.scratch").request(cfg)
    Run.create(request.run.path, request.cfg, request.pins, request.tasks, "bench")
    launch = begin(request)
    with StageRunner(
        launch.run, launch.cfg, launch.graph, state_every=cfg.checkpoint.every, cpus=1
    ) as runner:
        yield ResidentRun(runner)
    shutil.rmtree(cfg.runs_dir)


def overhead(seconds: Sequence[float], inside: Sequence[float]) -> str:
    ratios = [whole / part for whole, part in zip(seconds, inside, strict=True)]
    return f"{with_spread(ratios)} the time in passes; epochs of {with_spread(seconds, ' s')}"


def resident(bench: Bench) -> Iterator[str]:
    size = bench.size
    overrides = [
        *["model=sdar", "dataset=toy", "reward.jitter=0.01", "trainer.min_group_accuracy=0"],
        f"model.path={random_model(bench.folder, 'sdar', size.trained, size.dtype)}",
        f"rollout.tasks={size.epoch_tasks}",
        f"decoding.max_new_tokens={size.epoch_tokens}",
    ]
    with resident_run(bench.folder, overrides) as run:
        # It loads the models.
        run.next_epoch()
        seconds = [cost_of(run.next_epoch).seconds for _ in range(bench.rounds)]
        yield overhead(seconds, run.inside[1:])
        if torch.cuda.is_available():
            with mock.patch.dict(os.environ, {OFFLOAD: "as_needed"}):
                seconds = [cost_of(run.next_epoch).seconds for _ in range(bench.rounds)]
            where = "stays" if run.runner._engines._has_room() else "has no room to stay"
            yield f"{OFFLOAD}=as_needed, and it {where}: {overhead(seconds, run.inside[-bench.rounds :])}"
        yield f"saving the optimiser's state adds {cost_of(run.runner.trainers.save_state).seconds:.2f} s"


def shards(bench: Bench) -> Iterator[str]:
    """The sample stage of one rank, whose shards have one prompt each."""
    size = bench.size
    overrides = [
        *["model=sdar", "dataset=toy", "rollout.group_size=2"],
        f"model.path={random_model(bench.folder, 'sdar', size.trained, size.dtype)}",
        *(f"rollout.{name}={4 * size.epoch_tasks}" for name in ("tasks", "shards")),
        f"decoding.max_new_tokens={size.epoch_tokens // 4}",
    ]
    with resident_run(bench.folder, overrides) as run:
        runner, written = run.runner, {}
        (stage,) = (each for each in runner.graph.named("sample") if each.epoch == 1)

        def sample(merge: bool) -> None:
            runner._cfg.rollout.merge_shards = merge
            runner.stage("sample").run(stage.units)
            folders = [runner.run.output(unit) for unit in stage.units]
            written[merge] = [each.completion.tokens for folder in folders for each in read_shard(folder)]
            shutil.rmtree(folders[0].parent)

        # It loads the model.
        sample(True)
        costs = alternate(bench.rounds, partial(sample, False), partial(sample, True))
    if size.dtype == "float32":
        require_close("responses", sum(map(operator.ne, written[False], written[True])), 0)
    yield f"{len(stage.units)} shards of 2 sequences as one batch: {speed_up(*costs)}"
