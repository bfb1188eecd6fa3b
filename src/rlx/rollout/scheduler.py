"""Plays many episodes at once. Each goes on as soon as its own reply or step is there."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from rlx.environments.pool import EnvironmentFailure, EnvironmentPool
from rlx.errors import RlxError
from rlx.rewards.grader import too_many_errors
from rlx.rewards.total import detail_of
from rlx.rollout.episodes import EnvironmentCall, EpisodeRules, EpisodesRequest, ReplyRequest, RunningEpisode
from rlx.rollout.generation import WeightUpdates
from rlx.serving.sampler import Sampler, TurnStream
from rlx.trajectory import Trajectory

# How soon new weights and deadlines are noticed while only the environments are at work.
_POLL_S = 0.05


def play_groups(
    requests: Sequence[EpisodesRequest],
    rules: EpisodeRules,
    environments: EnvironmentPool,
    sampler: Sampler,
    *,
    weights: WeightUpdates,
    concurrency: int,
    max_error_share: float = 1.0,
) -> list[list[Trajectory]]:
    """For each request, the turns of its episodes, episode after episode.

    New weights take effect between turns. It raises as soon as too many episodes have failed.
    """
    episodes = [rules.play(request, number) for request in requests for number in range(len(request.seeds))]
    scheduler = _Scheduler(episodes, rules, environments, sampler, weights, concurrency, max_error_share)
    in_order = iter(scheduler.run())
    return [
        [item for turns in islice(in_order, len(request.seeds)) for item in turns] for request in requests
    ]


class _Scheduler:
    """An episode is known by its place in `episodes`."""

    def __init__(
        self,
        episodes: Sequence[RunningEpisode],
        rules: EpisodeRules,
        environments: EnvironmentPool,
        sampler: Sampler,
        weights: WeightUpdates,
        concurrency: int,
        max_error_share: float,
    ) -> None:
        self._episodes, self._rules, self._environments = episodes, rules, environments
        self._sampler, self._weights = sampler, weights
        self._concurrency, self._max_error_share = min(concurrency, len(episodes)), max_error_share
        self._unstarted = deque(range(len(episodes)))
        # What has come for those that waited. None starts an episode.
        self._answers: dict[int, Any] = {}
        # Those whose next reply the sampler has yet to be asked for, and how many it is working on.
        self._asking: dict[int, ReplyRequest] = {}
        self._decoding = 0
        self._stream: TurnStream | None = None
        self._finished: dict[int, list[Trajectory]] = {}
        self._errors: list[Trajectory] = []

    def run(self) -> list[list[Trajectory]]:
        for _ in range(self._concurrency):
            self._answers[self._unstarted.popleft()] = None
        while len(self._finished) < len(self._episodes):
            # In lockstep, nothing depends on which answer came first.
            if not (self._rules.cfg.lockstep and (self._decoding or self._environments.busy)):
                answers, self._answers = self._answers, {}
                for episode in sorted(answers):
                    self._resume(episode, answers[episode])
            self._decode()
            idle = (
                self._environments.busy
                and not self._decoding
                and (self._rules.cfg.lockstep or not self._answers)
            )
            self._answers |= self._environments.results(_POLL_S if idle else 0)
        return [self._finished[episode] for episode in range(len(self._episodes))]

    def _resume(self, episode: int, answer: Any) -> None:
        running = self._episodes[episode]
        try:
            wanted = running.throw(answer) if isinstance(answer, EnvironmentFailure) else running.send(answer)
        except StopIteration as end:
            self._finish(episode, end.value)
        else:
            if isinstance(wanted, EnvironmentCall):
                self._environments.call(episode, wanted.method, *wanted.arguments)
            else:
                self._asking[episode] = wanted

    def _decode(self) -> None:
        updating = self._weights.update_is_waiting()
        if updating and not self._decoding:
            # The kept keys are those of the old weights.
            self._stream, updating = None, False
            self._weights.apply_update()
        if self._asking and not updating:
            self._stream = self._stream or self._open_stream()
            for episode, request in self._asking.items():
                self._stream.add(episode, *request)
            self._decoding += len(self._asking)
            self._asking.clear()
        if self._stream and self._decoding:
            for episode, completion in self._stream.step().items():
                self._answers[episode] = completion, self._weights.version
                self._decoding -= 1

    def _open_stream(self) -> TurnStream:
        rules = self._rules
        # Otherwise a diffusion model would go on to write the environment's part.
        decoding = replace(rules.decoding, stop_at_end_of_turn=True)
        return self._sampler.stream(
            decoding, rules.tokenizer, concurrency=self._concurrency, longest=rules.cfg.max_tokens
        )

    def _finish(self, episode: int, turns: list[Trajectory]) -> None:
        self._finished[episode] = turns
        if self._stream:
            self._stream.forget(episode)
        if self._unstarted:
            self._answers[self._unstarted.popleft()] = None
        if turns[-1].ending == "error":
            self._errors.append(turns[-1])
            check_episode_errors(self._errors, len(self._episodes), self._max_error_share)


def check_episode_errors(errors: Sequence[Trajectory], episodes: int, max_share: float) -> None:
    """`errors` has the last turn of each episode that failed."""
    if too_many_errors(len(errors), episodes, max_share):
        first = errors[0]
        assert first.grade and first.grade.detail
        raise RlxError(
            f"The environment failed in {len(errors)} of {episodes} episodes, more than "
            f"reward.max_error_share={max_share} allows. The first error, on task {first.task_id}: "
            f"{detail_of(first.grade)['error']}"
        )
