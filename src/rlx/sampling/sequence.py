"""A sequence while it is being decoded. It holds no tensors. Each family says how its own advance."""

import random
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from rlx.sampling.decoding import Decoding
from rlx.sampling.stops import StopTexts
from rlx.sampling.strategies import STRATEGIES, Block, Strategy, load_strategy
from rlx.trajectory import Completion, StopReason


class Candidate(NamedTuple):
    token: int
    # After temperature, before any filter.
    logprob: float
    # The score that `Decoding.target` names.
    confidence: float
    # It is computed only for a strategy that may read it.
    entropy: float


@dataclass(frozen=True)
class SpecialIds:
    # None for an autoregressive model.
    mask_id: int | None = None
    pads: frozenset[int] = frozenset()

    @property
    def mask(self) -> int:
        assert self.mask_id is not None
        return self.mask_id


class SequenceState(ABC):
    """A step runs `window()`, and draws a candidate for each position in `wanted`."""

    wanted: list[int]
    # The candidate for position i comes from output i - shift.
    shift = 0
    # Whether a token sees its whole window, and not only up to the end of its block.
    full_attention = False
    # Where its authors' sampler departs from the usual: see `draw`.
    top_p_first = False
    untempered_confidence = False
    stop_texts: StopTexts | None = None

    def __init__(
        self,
        prompt: Sequence[int],
        decoding: Decoding,
        seed: int,
        special: SpecialIds,
        block_size: int = 1,
        cached: int = 0,
    ) -> None:
        """A family's own takes only the first four."""
        self.special = special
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
        # The length at which a stop text was complete.
        self._text_end: int | None = None
        # The log-probability and step of each generated position.
        self._history: dict[int, tuple[float, int]] = {}

    def window(self) -> list[int]:
        """The next step's input, from position `cached`."""
        return self.tokens[self.cached :]

    @abstractmethod
    def advance(self, candidates: Sequence[Candidate]) -> None:
        """Take one step, given a candidate for each of `wanted`."""

    def completion(self) -> Completion:
        """Of an unfinished sequence, its whole blocks."""
        tokens = self.tokens[self._prompt_length :]
        if len(self._history) < len(tokens):
            tokens = tokens[: -self.block_size]
        history = [self._history[self._prompt_length + index] for index in range(len(tokens))]
        logprobs, steps = [logprob for logprob, _ in history], [step for _, step in history]
        stop = next((index for index, token in enumerate(tokens) if token in self._stop_ids), None)
        end = len(tokens) if stop is None else stop + 1
        reason: StopReason = "length" if stop is None else "stop"
        if self._text_end and (stop is None or self._text_end - self._prompt_length < end):
            end, reason = self._text_end - self._prompt_length, "stop_text"
        return Completion(
            tokens=tokens[:end],
            logprobs=logprobs[:end],
            step_map=steps[:end],
            stop_reason=reason,
            tail_tokens=tokens[end:],
            tail_step_map=steps[end:],
        )

    def _ends_here(self) -> bool:
        last_block = self.tokens[max(self._prompt_length, len(self.tokens) - self.block_size) :]
        if self.stop_texts:
            self._text_end = self.stop_texts.end(self.tokens, self._prompt_length, len(last_block))
        stopped = bool(self._text_end) or not self._stop_ids.isdisjoint(last_block)
        return stopped or len(self.tokens) >= self.limit


class DiffusionSequence(SequenceState):
    """`tokens` ends with the open block, whose masks the decoding's strategy replaces step by step."""

    # The built-in rules, by name.
    strategies: ClassVar[Mapping[str, Strategy]] = STRATEGIES

    def __init__(
        self, prompt: Sequence[int], decoding: Decoding, seed: int, special: SpecialIds, cached: int = 0
    ) -> None:
        super().__init__(prompt, decoding, seed, special, decoding.block_size, cached)
        self._strategy = load_strategy(decoding, self.strategies)

    def advance(self, candidates: Sequence[Candidate]) -> None:
        tokens, logprobs, confidence, entropy = zip(*candidates, strict=True)
        wanted, start, history = self.wanted, self._prompt_length, self._history
        block = Block(
            step=self._step - self._steps_before_block,
            positions=[position - start for position in wanted],
            tokens=list(tokens),
            confidence=list(confidence),
            entropy=list(entropy),
            quota=self._quota() or 1,
            decoding=self._decoding,
            rng=self.random,
        )
        self._step += 1
        for index in self._strategy(block):
            self.tokens[wanted[index]] = tokens[index]
            history[wanted[index]] = (logprobs[index], self._step)
        self.wanted = [position for position in self._block if position not in history]
        if not self.wanted:
            self.done = self._ends_here()
            if not self.done:
                self._open_block()

    def _open_block(self) -> None:
        self._block = range(len(self.tokens), len(self.tokens) + self._next_block_size())
        self.wanted = list(self._block)
        self.tokens += [self.special.mask] * len(self._block)
        self._steps_before_block = self._step

    def _next_block_size(self) -> int:
        return self.block_size

    def _quota(self) -> int:
        """How many tokens the schedule gives the next step."""
        return self._decoding.quota(self._step - self._steps_before_block)
