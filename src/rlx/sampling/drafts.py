"""A sequence while it is being decoded. Drafts hold no tensors."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence

from rlx.sampling.decoding import Decoding
from rlx.sampling.strategies import Candidate, choose
from rlx.trajectory import Completion


class Draft(ABC):
    """A step runs `window()`, and draws a candidate for each position in `wanted`."""

    wanted: list[int]
    # The candidate for position i comes from output i - shift.
    shift = 0
    # Whether a token sees its whole window, and not only up to the end of its block.
    full_attention = False

    def __init__(
        self, prompt: Sequence[int], decoding: Decoding, seed: int, block_size: int, cached: int
    ) -> None:
        self.tokens = list(prompt)
        self.block_size = block_size
        # How many leading tokens have their keys and values in the cache.
        self.cached = cached
        self.prefix = tuple(prompt[:cached])
        # The length at which decoding ends: a whole number of blocks.
        self.limit = len(prompt) + decoding.max_new_tokens
        self.limit += -self.limit % block_size
        self.random = random.Random(seed)
        self.done = False
        self._decoding = decoding
        self._stop_ids = frozenset(decoding.stop_ids or [])
        self._prompt_length = len(prompt)
        self._step = 0
        # The log-probability and step of each generated position.
        self._history: dict[int, tuple[float, int]] = {}

    def window(self) -> list[int]:
        """The next step's input, from position `cached`."""
        return self.tokens[self.cached :]

    @abstractmethod
    def advance(self, candidates: Sequence[Candidate]) -> None:
        """Take one step, given a candidate for each of `wanted`."""

    def completion(self) -> Completion:
        """Of an unfinished draft, its whole blocks."""
        tokens = self.tokens[self._prompt_length :]
        if len(self._history) < len(tokens):
            tokens = tokens[: -self.block_size]
        history = [self._history[self._prompt_length + index] for index in range(len(tokens))]
        logprobs, steps = [logprob for logprob, _ in history], [step for _, step in history]
        stop = next((index for index, token in enumerate(tokens) if token in self._stop_ids), None)
        end = len(tokens) if stop is None else stop + 1
        return Completion(
            tokens=tokens[:end],
            logprobs=logprobs[:end],
            step_map=steps[:end],
            stop_reason="length" if stop is None else "stop",
            tail_tokens=tokens[end:],
            tail_step_map=steps[end:],
        )

    def _commit(self, candidates: Sequence[Candidate], chosen: Sequence[int]) -> None:
        self._step += 1
        for index in chosen:
            self.tokens[self.wanted[index]] = candidates[index].token
            self._history[self.wanted[index]] = (candidates[index].logprob, self._step)

    def _ends_here(self) -> bool:
        last_block = self.tokens[max(self._prompt_length, len(self.tokens) - self.block_size) :]
        return len(self.tokens) >= self.limit or not self._stop_ids.isdisjoint(last_block)


class AutoregressiveDraft(Draft):
    def __init__(self, prompt: Sequence[int], decoding: Decoding, seed: int) -> None:
        super().__init__(prompt, decoding, seed, block_size=1, cached=len(prompt) - 1)
        self.wanted = [self.cached]

    def advance(self, candidates: Sequence[Candidate]) -> None:
        (candidate,) = candidates
        self._step += 1
        self.cached = len(self.tokens)
        self.wanted = [self.cached]
        self._history[self.cached] = (candidate.logprob, self._step)
        self.tokens.append(candidate.token)
        self.done = self._ends_here()


class BlockDraft(Draft):
    def __init__(self, prompt: Sequence[int], decoding: Decoding, seed: int, mask_id: int) -> None:
        size = decoding.block_size
        super().__init__(prompt, decoding, seed, size, cached=len(prompt) // size * size)
        self._mask_id = mask_id
        self._open_block()

    def advance(self, candidates: Sequence[Candidate]) -> None:
        # A finished block is stored by the next block's first pass, which has now run.
        self.cached = len(self.tokens) - self.block_size
        self._commit(candidates, choose(candidates, self._step - self._steps_before_block, self._decoding))
        self.wanted = [position for position in self.wanted if position not in self._history]
        if not self.wanted:
            self.done = self._ends_here()
            if not self.done:
                self._open_block()

    def _open_block(self) -> None:
        masks = self.block_size - len(self.tokens) % self.block_size
        self.wanted = list(range(len(self.tokens), len(self.tokens) + masks))
        self.tokens += [self._mask_id] * masks
        self._steps_before_block = self._step
