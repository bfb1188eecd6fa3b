"""The public controller. docs/controller.md is its manual."""

import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self, TypeVar

from rlx.controller.batch import Batch
from rlx.controller.episodes import EpisodeGrader, RowReader, Rows
from rlx.controller.pool import RolloutWorkers, Sampled
from rlx.controller.settings import read_settings
from rlx.controller.staleness import RowGroup, StalenessManager
from rlx.controller.worker import WorkerSettings
from rlx.environments.config import read_sources
from rlx.errors import RlxError, require
from rlx.models.checkpoint import read_checkpoint
from rlx.models.source import pin_model
from rlx.models.tokenizer import load_tokenizer
from rlx.rollout.episodes import EpisodeRules
from rlx.sampling.decoding import Decoding
from rlx.serving.sampler import check_engine
from rlx.tree import split_evenly

log = logging.getLogger(__name__)

T = TypeVar("T")


class RolloutController:
    """Samples and grades rows in the background. Call it from one thread, and use it in a `with` block.

    `settings` are a launch command's, such as ["model=qwen", "rollout.staleness=1"]. Counts are of groups:
    the `rollout.group_size` episodes of one row. `keep` may turn a finished group down.
    """

    def __init__(
        self,
        settings: Sequence[str],
        *,
        num_workers: int = 1,
        gpus: Sequence[int] | None = None,
        max_concurrent_rollouts: int | None = None,
        interrupt: bool = True,
        keep: Callable[[Batch], bool] | None = None,
        version: int = 0,
    ) -> None:
        cfg = read_settings(settings)
        most_running = cfg.rollout.tasks if max_concurrent_rollouts is None else max_concurrent_rollouts
        require(num_workers >= 1, "num_workers", num_workers, "at least 1")
        require(most_running >= 1, "max_concurrent_rollouts", most_running, "at least 1")
        require(version >= 0, "version", version, "0 or more")
        check_engine(cfg.engine, cfg.model.family)
        self._gpus = _share_gpus(gpus, num_workers, cfg.engine.tensor_parallel)
        if (model := pin_model(cfg.model)) is None:
            raise RlxError("The controller has no model. Set model.path to a folder or a hub id.")
        self._weights = Path(model.folder)
        tokenizer = load_tokenizer(self._weights)
        environment, reply = cfg.environment, cfg.decoding.max_new_tokens
        rules = EpisodeRules(environment, cfg.model, cfg.decoding, tokenizer, cfg.reward.correct_at)
        self._settings = WorkerSettings(
            tokenizer=tokenizer,
            engine=cfg.engine,
            dtype=cfg.model.dtype,
            longest=environment.max_tokens if environment.enabled else reply + cfg.model.max_prompt_tokens,
            decoding=cfg.decoding,
            concurrency=cfg.rollout.concurrency,
            interrupt=interrupt,
            episodes=rules if environment.enabled else None,
            sources=read_sources(environment),
            sandbox=cfg.reward.sandbox,
        )
        self._rows, self._grader = RowReader(cfg, tokenizer, version), EpisodeGrader(cfg)
        self._queue = StalenessManager(cfg.rollout.tasks, cfg.rollout.staleness, most_running, version)
        self._keep = keep
        # Each worker's share of a `generate_batch`, which goes before the stream.
        self._urgent: deque[list[RowGroup]] = deque()
        self._changed = threading.Condition()
        self._workers: RolloutWorkers | None = None
        self._looping = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop_generate_loop()

    @property
    def version(self) -> int:
        return self._queue.version

    @property
    def decoding(self) -> Decoding:
        return self._settings.decoding

    def generate_batch(self, rows: Rows) -> Batch:
        """Sample and grade these rows now, outside the capacity rule and `keep`."""
        groups = self._rows.groups(rows, streamed=False)
        self._start()
        with self._changed:
            self._urgent += [list(share) for share in split_evenly(groups, len(self._gpus)) if share]
            self._wait(lambda: all(group.episodes is not None for group in groups))
        return _batch(groups)

    def start_generate_loop(self) -> None:
        """Returns when every worker holds the weights."""
        self._start()
        with self._changed:
            self._looping = True
            self._dispatch()

    def submit(self, rows: Rows) -> None:
        """Queue rows. If one is bad, none is queued."""
        self._require_loop()
        groups = self._rows.groups(rows, streamed=True)
        with self._changed:
            self._queue.waiting += groups
            self._wait(lambda: True)

    def prepare_batch(self, size: int | None = None) -> Batch:
        """Wait for the `size` groups that started first: by default `rollout.tasks`."""
        count = self._queue.batch_size if size is None else size
        require(count >= 1, "size", count, "at least 1")
        self._require_loop()
        with self._changed:
            return _batch(self._wait(lambda: self._take(count)))

    def update_weights(self, folder: str | Path) -> None:
        """Make these weights the next version. Returns when every worker holds them."""
        weights, version = read_checkpoint(Path(folder).expanduser()).folder, self.version + 1
        with self._changed:
            if workers := self._workers:
                self._wait(lambda: True)
                for handle in workers.handles:
                    handle.child.send(weights=weights, version=version)
                try:
                    self._wait(lambda: workers.holds(version))
                except KeyboardInterrupt:
                    workers.fail(RlxError("An update was cut short. Stop the loop, and start it again."))
                    raise
            self._weights, self._queue.version = weights, version
            self._dispatch()

    def stop_generate_loop(self) -> None:
        """End every process and thread. No row is lost: the next start takes up the unfinished ones."""
        if workers := self._workers:
            workers.stop()
            self._grading.shutdown(cancel_futures=True)
            self._grader.close()
            self._workers, self._looping = None, False
            self._queue.restart_running()
            self._urgent.clear()

    def _start(self) -> None:
        if self._workers:
            with self._changed:
                self._wait(lambda: True)
            return
        self._grading = ThreadPoolExecutor(1, "rlx-grading")
        self._workers = workers = RolloutWorkers(self._changed, self._on_sampled)
        try:
            workers.start(self._settings, self._weights, self.version, self._gpus)
            with self._changed:
                self._wait(lambda: workers.holds(self.version))
        except BaseException:
            self.stop_generate_loop()
            raise

    def _wait(self, result: Callable[[], T | None]) -> T:
        """Keep the workers fed until there is a result, or raise what has gone wrong in the background."""
        assert self._workers
        while not self._workers.failure:
            self._dispatch()
            if found := result():
                return found
            self._changed.wait()
        raise self._workers.failure

    def _dispatch(self) -> None:
        workers, queue = self._workers, self._queue
        if not workers or workers.failure or workers.exiting.is_set():
            return
        idle = [handle for handle in workers.handles if not handle.groups]
        # More would leave nothing for a worker that is still busy, or hold one batch up for the next.
        largest_share = min(queue.most_running, queue.batch_size) / len(workers.handles)
        for place, handle in enumerate(idle):
            if self._urgent:
                handle.sample(self._urgent.popleft())
            elif self._looping and queue.startable:
                share = min(queue.startable / (len(idle) - place), largest_share)
                handle.sample(queue.start(math.ceil(share)))

    def _on_sampled(self, groups: list[RowGroup], sampled: Sampled) -> None:
        self._grading.submit(self._grade, groups, sampled)
        self._dispatch()

    def _grade(self, groups: list[RowGroup], sampled: Sampled) -> None:
        assert self._workers
        try:
            graded = self._grader.grade(groups, sampled)
            kept = [
                not group.streamed or self._accepts(Batch(episodes))
                for group, episodes in zip(groups, graded, strict=True)
            ]
            with self._changed:
                for group, episodes, accepted in zip(groups, graded, kept, strict=True):
                    group.episodes = episodes
                    if group.streamed:
                        self._queue.finish(group, accepted)
                self._dispatch()
                self._changed.notify_all()
        except BaseException as error:
            self._workers.fail(error)

    def _accepts(self, group: Batch) -> bool:
        if any(episode.verdict == "grader_error" for episode in group):
            log.warning(
                "Dropped the group of row %s, since its reward or environment failed.", group[0].task_id
            )
            return False
        return self._keep is None or bool(self._keep(group))

    def _require_loop(self) -> None:
        if not self._looping:
            raise RlxError("The loop is not running. Call start_generate_loop() first.")

    def _take(self, count: int) -> list[RowGroup] | None:
        """Raises if no wait could bring them."""
        queue = self._queue
        missing = count - len(queue.started)
        if missing > len(queue.waiting):
            left = len(queue.started) + len(queue.waiting)
            raise RlxError(f"A batch of {count} groups was asked for, but {left} are left. Submit more rows.")
        if missing > queue.allowance:
            raise RlxError(
                f"A batch of {count} groups was asked for, but rollout.staleness={queue.staleness} allows "
                f"only {len(queue.started) + queue.allowance} more at version {queue.version}. Call "
                "update_weights() after each rollout.tasks groups."
            )
        return queue.take(count)


def _batch(groups: list[RowGroup]) -> Batch:
    return Batch(episode for group in groups for episode in group.episodes or [])


def _share_gpus(gpus: Sequence[int] | None, workers: int, each: int) -> list[list[int]]:
    """In turn, so that workers share GPUs if there are too few."""
    import torch

    visible = range(torch.cuda.device_count())
    gpus = visible if gpus is None else gpus
    require(set(gpus) <= set(visible), "gpus", gpus, f"among the {len(visible)} that this process sees")
    require(
        not visible or len(gpus) >= each, "gpus", list(gpus), f"at least {each}, by engine.tensor_parallel"
    )
    return [
        [gpus[(worker * each + index) % len(gpus)] for index in range(each)] if gpus else []
        for worker in range(workers)
    ]
