"""Whole epochs of a resident run, in this process."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from rlx.config.compose import compose
from rlx.launchers.preflight import Preflight, check_settings
from rlx.launchers.start import begin
from rlx.models.network import Head, Network
from rlx.runs.directory import Run
from rlx.runs.shards import read_shard
from rlx.sampling.cache import Cache
from rlx.stages.context import Context
from rlx.stages.walk import walk
from rlx.training.engine import PlainEngine
from rlx.trajectory import Trajectory

from .measure import Bench, clock, cost_of, with_spread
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
    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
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
        shards = sorted(self.ctx.run.epoch(epoch).glob("grade/*"))
        return [each for shard in shards for each in read_shard(shard)]

    def _walk(self) -> None:
        def stop_after_this_epoch(stage: Any) -> None:
            if stage.epoch > self.epoch:
                raise StopIteration

        try:
            walk(self.ctx, announce=stop_after_this_epoch)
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
    with Context(launch.run, launch.cfg, launch.graph, state_every=cfg.checkpoint.every, cpus=1) as ctx:
        yield ResidentRun(ctx)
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
        yield f"saving the optimiser's state adds {cost_of(run.ctx.residents.save_state).seconds:.2f} s"
