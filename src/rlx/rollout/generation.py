"""From prompts to trajectories, with each token stamped by the version of the weights that drew it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

from rlx.models.tokenizer import Tokenizer, decode
from rlx.sampling.decoding import Decoding
from rlx.seeds import derive_seed
from rlx.serving.sampler import Sampler
from rlx.trajectory import Completion, Trajectory
from rlx.tree import Node


@dataclass(frozen=True, kw_only=True)
class GroupRequest:
    """Asks for one agent's completions at one node: one for each seed."""

    node: Node
    task_id: str
    prompt_ids: list[int]
    seeds: list[int]
    agent: int = 0


class WeightUpdates(Protocol):
    """The weights that a sampler holds, and any newer ones that arrive while it generates."""

    @property
    def version(self) -> int: ...

    def update_is_waiting(self) -> bool: ...

    def apply_update(self) -> None: ...


@dataclass(frozen=True)
class FixedWeights:
    version: int

    def update_is_waiting(self) -> bool:
        return False

    def apply_update(self) -> None:
        raise AssertionError("Fixed weights have no update.")


def sample_groups(
    requests: Sequence[GroupRequest],
    sampler: Sampler,
    tokenizer: Tokenizer,
    decoding: Decoding,
    *,
    weights: WeightUpdates,
    concurrency: int,
) -> list[list[Trajectory]]:
    """A group for each request. New weights interrupt the completions, which then go on under them."""
    generations = [_Generation(request.prompt_ids, seed) for request in requests for seed in request.seeds]
    unfinished, limit = generations, decoding.max_new_tokens
    while unfinished:
        pieces = sampler.generate(
            [each.prompt_ids + each.completion.tokens for each in unfinished],
            decoding,
            seeds=[each.next_seed() for each in unfinished],
            concurrency=concurrency,
            budgets=[limit - len(each.versions) for each in unfinished],
            # A stop text that began before an interruption would be missed after it.
            interrupted=(lambda: False) if decoding.stop else weights.update_is_waiting,
            tokenizer=tokenizer,
        )
        for generation, piece in zip(unfinished, pieces, strict=True):
            generation.extend(piece, weights.version)
        unfinished = [
            each
            for each in unfinished
            if each.completion.stop_reason == "length" and len(each.versions) < limit
        ]
        if not (unfinished and weights.update_is_waiting()):
            break
        weights.apply_update()
    in_order = iter(generations)
    return [_group(request, list(islice(in_order, len(request.seeds))), tokenizer) for request in requests]


@dataclass
class _Generation:
    """A completion that may be drawn in several pieces."""

    prompt_ids: list[int]
    seed: int
    completion: Completion = field(default_factory=lambda: Completion(tokens=[]))
    versions: list[int] = field(default_factory=list)

    def extend(self, more: Completion, version: int) -> None:
        old, steps = self.completion, max(self.completion.step_map, default=0)
        self.completion = Completion(
            tokens=old.tokens + more.tokens,
            logprobs=old.logprobs + more.logprobs,
            step_map=old.step_map + [steps + step for step in more.step_map],
            stop_reason=more.stop_reason,
            tail_tokens=more.tail_tokens,
            tail_step_map=[steps + step for step in more.tail_step_map],
        )
        self.versions += [version] * len(more.tokens)

    def next_seed(self) -> int:
        """A continuation must not use its beginning's random numbers again."""
        return derive_seed(self.seed, len(self.versions)) if self.versions else self.seed


def _group(request: GroupRequest, generations: list[_Generation], tokenizer: Tokenizer) -> list[Trajectory]:
    node, prompt = request.node, tokenizer.decode(request.prompt_ids)
    return [
        Trajectory(
            task=node.task,
            task_id=request.task_id,
            dataset=node.dataset,
            variant=node.variant,
            agent=request.agent,
            turn=node.turn,
            parent=node.parent,
            sample=number,
            prompt_ids=request.prompt_ids,
            completion=generation.completion,
            versions=generation.versions,
            prompt=prompt,
            text=decode(tokenizer, generation.completion),
        )
        for number, generation in enumerate(generations)
    ]
