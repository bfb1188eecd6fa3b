"""One episode, from `reset` to its last turn. `scheduler.py` plays many of these at once."""

import json
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlx.data.task import Task
from rlx.environments.config import EnvironmentConfig
from rlx.environments.pool import EnvironmentFailure, EnvironmentLost, EnvironmentMethod
from rlx.environments.step import Outcome, Step, ToolOffer
from rlx.environments.trial import require_prompt
from rlx.models.config import ModelConfig
from rlx.models.tokenizer import Tokenizer, decode
from rlx.rewards.total import detail_of
from rlx.rollout.conversation import ConversationFormat
from rlx.rollout.generation import GroupRequest
from rlx.sampling.decoding import Decoding
from rlx.seeds import derive_seed
from rlx.trajectory import Completion, EpisodeEnding, Grade, Trajectory


@dataclass(frozen=True, kw_only=True)
class EpisodesRequest(GroupRequest):
    """Asks for an episode for each seed. `prompt_ids` are the task's own, in case `reset` gives none."""

    task: Task
    environment_seed: int


def with_episodes(request: GroupRequest, task: Task, seed: int) -> EpisodesRequest:
    # Within the range that every library takes as a seed.
    own = derive_seed(seed, "environment", request.node.dataset or "", request.node.task) % 2**31
    return EpisodesRequest(**vars(request), task=task, environment_seed=own)


class EnvironmentCall(NamedTuple):
    """Is answered by what the method returned, or raises an EnvironmentFailure."""

    method: EnvironmentMethod
    arguments: tuple[Any, ...] = ()


class ReplyRequest(NamedTuple):
    """Is answered by a completion, and the version of the weights that drew it."""

    prompt_ids: list[int]
    seed: int
    budget: int


# Yields what it waits for, and returns its turns.
RunningEpisode = Generator[EnvironmentCall | ReplyRequest, Any, list[Trajectory]]


class EpisodeRules:
    def __init__(
        self,
        cfg: EnvironmentConfig,
        model: ModelConfig,
        decoding: Decoding,
        tokenizer: Tokenizer,
        correct_at: float,
    ) -> None:
        self.cfg, self.decoding, self.tokenizer = cfg, decoding, tokenizer
        self._model, self._correct_at = model, correct_at
        self._format = ConversationFormat(tokenizer, model.prompt)

    def play(self, request: EpisodesRequest, number: int) -> RunningEpisode:
        turns: list[Trajectory] = []
        ending: EpisodeEnding = "error"
        failures, outcome = [], None
        try:
            ending = yield from self._take_turns(request, number, turns)
        except EnvironmentFailure as failure:
            failures.append(failure)
        try:
            if not (failures and isinstance(failures[0], EnvironmentLost)):
                outcome = yield EnvironmentCall("close")
        except EnvironmentFailure as failure:
            failures.append(failure)
        if failures:
            # One that failed to start is still recorded, as a turn without tokens.
            turns = turns or [
                self._turn(request, number, 0, [], Completion(tokens=[], stop_reason="stop"), 0)
            ]
            ending, turns[-1].grade = "error", _grade(0.0, {"error": str(failures[0])})
        elif outcome:
            _add_outcome(turns[-1], outcome)
        _conclude(turns, ending, self._correct_at)
        return turns

    def _take_turns(
        self, request: EpisodesRequest, number: int, turns: list[Trajectory]
    ) -> Generator[EnvironmentCall | ReplyRequest, Any, EpisodeEnding]:
        opening = yield EnvironmentCall("reset", (request.task.row, request.environment_seed))
        # The task's own prompt may have begun the first reply.
        prompt, prefix = request.prompt_ids, request.task.prefix
        require_prompt(opening, request.task)
        if has_tools := isinstance(opening, ToolOffer):
            prompt = self._format.opening_with_tools(request.task, opening)
        elif opening is not None:
            prompt, prefix = self._format.opening(opening), ""
        # Tasks were chosen to fit without the tools.
        self._check_opening(prompt, counted=request.prompt_ids if has_tools else prompt)
        for turn in range(self.cfg.max_turns):
            if not (budget := self._budget(prompt)):
                return "max_tokens"
            completion, version = yield ReplyRequest(prompt, derive_seed(request.seeds[number], turn), budget)
            turns.append(item := self._turn(request, number, turn, prompt, completion, version))

            step, was_cut = yield EnvironmentCall("step", (item.text if turn else prefix + item.text,))
            notes = {"components": step.metrics, "correct": step.correct, "observation_cut": was_cut or None}
            item.grade, item.feedback = _grade(step.reward, notes), _as_text(step)
            if step.done:
                return "done"
            step = self._format.tool_results(step) if has_tools else step
            prompt = [*prompt, *completion.tokens, *self._format.after_reply(completion.tokens, step)]
        return "max_turns"

    def _budget(self, prompt: list[int]) -> int:
        """The most tokens of the next reply, or 0 if there is no room for one."""
        family, whole, room = (
            self._model.family,
            self.decoding.max_new_tokens,
            self.cfg.max_tokens - len(prompt),
        )
        if family.is_diffusion:
            # It runs on to the end of a block.
            size = self.decoding.block_size
            room -= (family.prompt_in_first_block(len(prompt), size) + room) % size
        # The training pass replays a canvas at its full length.
        return 0 if family.has_canvas and room < whole else max(0, min(whole, room))

    def _check_opening(self, prompt: list[int], counted: list[int]) -> None:
        if not prompt:
            raise EnvironmentFailure("its first prompt is empty")
        for key, fits in {
            f"model.max_prompt_tokens={self._model.max_prompt_tokens}": len(counted)
            <= self._model.max_prompt_tokens,
            f"environment.max_tokens={self.cfg.max_tokens}": self._budget(prompt),
        }.items():
            if not fits:
                raise EnvironmentFailure(f"its first prompt has {len(prompt)} tokens, too many for {key}")

    def _turn(
        self,
        request: EpisodesRequest,
        number: int,
        turn: int,
        prompt: list[int],
        reply: Completion,
        version: int,
    ) -> Trajectory:
        node = request.node
        return Trajectory(
            task=node.task,
            task_id=request.task_id,
            dataset=node.dataset,
            variant=node.variant,
            turn=turn,
            parent=number if turn else None,
            sample=number,
            prompt_ids=prompt,
            completion=reply,
            versions=[version] * len(reply.tokens),
            prompt=self.tokenizer.decode(prompt),
            text=decode(self.tokenizer, reply),
        )


def _add_outcome(last: Trajectory, outcome: Outcome) -> None:
    assert last.grade
    notes = detail_of(last.grade) | {"environment": outcome.state}
    last.grade = _grade(last.grade.reward + outcome.reward, notes)


def _conclude(turns: list[Trajectory], ending: EpisodeEnding, correct_at: float) -> None:
    """Give every turn the episode's ending and verdict."""
    grades = [item.grade for item in turns if item.grade]
    stated = [each["correct"] for each in map(detail_of, grades) if "correct" in each]
    # Ten rewards of 0.1 make 1.
    correct = stated[-1] if stated else sum(grade.reward for grade in grades) >= correct_at - 1e-9
    for item, grade in zip(turns, grades, strict=True):
        item.ending, grade.correct = ending, correct and ending != "error"
        grade.verdict = "grader_error" if ending == "error" else "passed" if correct else "wrong"


def _grade(reward: float, notes: dict[str, Any]) -> Grade:
    """Its verdict is the episode's, and so comes later."""
    detail = {name: value for name, value in notes.items() if value not in (None, {})}
    return Grade(reward=reward, correct=False, verdict="wrong", detail=json.dumps(detail) if detail else None)


def _as_text(step: Step) -> str | None:
    if step.observation is None or isinstance(step.observation, str):
        return step.observation
    return "\n\n".join(message["content"] for message in step.observation)
