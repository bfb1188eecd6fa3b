"""A diffusion response's rows: which tokens a training pass hides, and which of those it scores."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from rlx.errors import RlxError
from rlx.seeds import derive_seed
from rlx.trajectory import Completion


@dataclass(frozen=True, kw_only=True)
class RandomMasks:
    # The range that masking rates are drawn from.
    rates: tuple[float, float]
    # Masks of one response under full attention.
    count: int
    # Whether each mask is followed by its complement.
    coupled: bool
    seed: int


@dataclass(frozen=True, kw_only=True)
class Replay:
    """The defaults score a response's `tokens` at exactly the steps that committed them."""

    # Consecutive decoding steps that are replayed as one.
    shrink: int = 1
    # The most pad tokens to score; None scores all.
    post_num: int | None = None
    # Whether a full-attention model's pads after the stop token are among them.
    tail_pads: bool = False
    # Hide tokens at random, whatever their steps.
    masks: RandomMasks | None = None

    def of_response(self, number: int) -> "Replay":
        """Each response has masks of its own."""
        if self.masks is None:
            return self
        return replace(self, masks=replace(self.masks, seed=derive_seed(self.masks.seed, number)))


@dataclass(frozen=True)
class Trace:
    """Tokens of one response that are scored in the same pass."""

    prompt: Sequence[int]
    # With its steps merged.
    completion: Completion
    # Ascending indices into the tokens, continued by the tail.
    scored: Sequence[int]


def whole_trace(prompt: Sequence[int], completion: Completion) -> Trace:
    return Trace(prompt, completion, range(len(completion.tokens)))


def decoded(completion: Completion) -> tuple[list[int], list[int]]:
    """Every token that a diffusion model committed, and its step."""
    tokens = [*completion.tokens, *completion.tail_tokens]
    steps = [*completion.step_map, *completion.tail_step_map]
    if len(completion.step_map) != len(completion.tokens) or len(steps) != len(tokens):
        raise RlxError("A diffusion model's completion needs one step_map entry for each token.")
    return tokens, steps


def block_traces(
    prompt: Sequence[int], completion: Completion, block_size: int, pad_ids: Collection[int], replay: Replay
) -> list[Trace]:
    """One for all rounds, which share the clean text, or one for each mask. Steps merge within a block."""
    if replay.masks is None and replay.shrink == 1 and replay.post_num is None:
        return [whole_trace(prompt, completion)]
    tokens, steps = decoded(completion)
    traces = []
    if replay.masks is not None:
        # A rate drawn for each token hides it with the probability of the mean rate.
        rng, rate = random.Random(replay.masks.seed), sum(replay.masks.rates) / 2
        for hidden in _draw_masks(len(tokens), rate, replay.masks.coupled, rng):
            rows = {index: 0 for index in range(len(completion.tokens)) if hidden[index]}
            scored = _limit_pads(rows, tokens, pad_ids, replay.post_num)
            traces.append(Trace(prompt, _with_steps(completion, hidden), scored))
    else:
        rounds: list[int] = []
        for start in range(-(len(prompt) % block_size), len(steps), block_size):
            rounds += _merge(steps[max(start, 0) : start + block_size], replay.shrink)
        scored = _limit_pads(
            dict(enumerate(rounds[: len(completion.tokens)])), tokens, pad_ids, replay.post_num
        )
        merged = [
            (len(prompt) + index) // block_size * block_size + step for index, step in enumerate(rounds)
        ]
        traces.append(Trace(prompt, _with_steps(completion, merged), scored))
    return [trace for trace in traces if trace.scored]


def canvas_traces(
    prompt: Sequence[int], completion: Completion, pad_ids: Collection[int], replay: Replay
) -> list[Trace]:
    """One for each merged step or mask. They share no computation, and may not all fit in one pass."""
    tokens, steps = decoded(completion)
    reach = len(tokens) if replay.tail_pads else len(completion.tokens)
    pads = [index for index in range(reach) if tokens[index] in pad_ids]
    text = [index for index, token in enumerate(completion.tokens) if token not in pad_ids]
    trainable = sorted(text + pads[: replay.post_num])
    if replay.masks is not None:
        return list(_masked_canvases(prompt, completion, trainable, replay.masks))
    steps = _merge(steps, replay.shrink)
    rows = defaultdict(list)
    for index in trainable:
        rows[steps[index]].append(index)
    merged = _with_steps(completion, steps)
    return [Trace(prompt, merged, rows[step]) for step in sorted(rows)]


def _masked_canvases(
    prompt: Sequence[int], completion: Completion, trainable: Sequence[int], masks: RandomMasks
) -> Iterator[Trace]:
    """Whatever is never scored stays hidden."""
    rng = random.Random(masks.seed)
    for _ in range(masks.count):
        for drawn in _draw_masks(len(trainable), rng.uniform(*masks.rates), masks.coupled, rng):
            hidden = [1] * (len(completion.tokens) + len(completion.tail_tokens))
            for index, flag in zip(trainable, drawn, strict=True):
                hidden[index] = flag
            if scored := [index for index in trainable if hidden[index]]:
                yield Trace(prompt, _with_steps(completion, hidden), scored)


def _draw_masks(length: int, rate: float, coupled: bool, rng: random.Random) -> list[list[int]]:
    """As step maps: what is shown came at step 0, and what is hidden comes at step 1."""
    hidden = [int(rng.random() < rate) for _ in range(length)]
    return [hidden, [1 - flag for flag in hidden]] if coupled else [hidden]


def _limit_pads(
    rows: dict[int, int], tokens: Sequence[int], pad_ids: Collection[int], post_num: int | None
) -> list[int]:
    """The indices in `rows`, which gives the row of each, without a row's pads after its first `post_num`."""
    scored = []
    pads: Counter[int] = Counter()
    for index, row in rows.items():
        if tokens[index] in pad_ids:
            pads[row] += 1
            if post_num is not None and pads[row] > post_num:
                continue
        scored.append(index)
    return scored


def _merge(steps: Sequence[int], shrink: int) -> list[int]:
    merged = {step: rank // shrink for rank, step in enumerate(sorted(set(steps)))}
    return [merged[step] for step in steps]


def _with_steps(completion: Completion, steps: list[int]) -> Completion:
    end = len(completion.tokens)
    return replace(completion, step_map=steps[:end], tail_step_map=steps[end:])
