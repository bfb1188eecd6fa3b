"""Samplers as usually written, on stock transformers models: a padded batch, with static decoding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StoppingCriteriaList

from rlx import Decoding

from .workloads import MASK, PAD

Prompts = Sequence[list[int]]


def left_padded(rows: Prompts, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, which of them are real, and their positions."""
    width = max(map(len, rows))
    tokens = torch.tensor([[-1] * (width - len(row)) + row for row in rows], device=device)
    real = tokens >= 0
    return tokens.where(real, PAD), real, (real.cumsum(1) - 1).clamp(min=0)


def commit(block: Tensor, logits: Tensor, count: int, temperature: float) -> None:
    """Fill each row's `count` most confident masks."""
    probabilities = (logits.float() / (temperature or 1)).softmax(-1)
    probabilities[..., MASK] = 0
    if temperature:
        drawn = probabilities.flatten(0, 1).multinomial(1).view_as(block)
    else:
        drawn = probabilities.argmax(-1)
    masked = block == MASK
    confidence = probabilities.gather(2, drawn[..., None])[..., 0].where(masked, -1)
    best = torch.zeros_like(masked).scatter_(1, confidence.topk(count).indices, True)
    block.copy_(drawn.where(best & masked, block))


@torch.inference_mode()
def blocks(model: Any, prompts: Prompts, lengths: Sequence[int], decoding: Decoding) -> list[list[int]]:
    """Block diffusion with an exact cache: a pass for each step, and one more to store the block."""
    size = decoding.block_size
    carried = [len(prompt) % size for prompt in prompts]
    count = max(-(-(carry + length) // size) for carry, length in zip(carried, lengths, strict=True))
    rows = [prompt + [MASK] * (count * size - carry) for prompt, carry in zip(prompts, carried, strict=True)]
    tokens, real, positions = left_padded(rows, model.device)
    start, cache = tokens.shape[1] - count * size, DynamicCache()
    block_of = torch.arange(tokens.shape[1], device=model.device) // size

    def run(first: int, last: int) -> Tensor:
        mask = real[:, None, None, :last] & (block_of[:last] <= block_of[first:last, None])
        return model.model(tokens[:, first:last], mask, positions[:, first:last], cache).last_hidden_state

    run(0, start)
    for first in range(start, tokens.shape[1], size):
        for _ in range(decoding.steps_per_block):
            logits = model.lm_head(run(first, first + size))
            cache.crop(-size)
            commit(
                tokens[:, first : first + size],
                logits,
                size // decoding.steps_per_block,
                decoding.temperature,
            )
        run(first, first + size)
    return [row[start + carry :] for row, carry in zip(tokens.tolist(), carried, strict=True)]


@torch.inference_mode()
def canvases(
    model: Any, prompts: Prompts, lengths: Sequence[int], decoding: Decoding, dream: bool
) -> list[list[int]]:
    """dLLM-RL's cached decoding. LLaDA fills the canvas, and Dream ends with a block of pads."""
    size, steps, horizon = decoding.block_size, decoding.steps_per_block, decoding.horizon or 0
    tokens, real, positions = left_padded(
        [each + [MASK] * decoding.max_new_tokens for each in prompts], model.device
    )
    start, width = tokens.shape[1] - decoding.max_new_tokens, tokens.shape[1]

    def run(first: int, last: int, cache: DynamicCache) -> Tensor:
        mask = real[:, None, None, :last].expand(-1, -1, last - first, -1)
        return model(tokens[:, first:last], mask, positions[:, first:last], cache).logits

    for first in range(start, min(width, start + max(lengths) + size) if dream else width, size):
        block, cache = tokens[:, first : first + size], DynamicCache()
        logits = run(0, width, cache)
        cache.crop(first - width)
        if dream:
            commit(block[:, :1], logits[:, first - 1 : first], 1, decoding.temperature)
        else:
            commit(block, logits[:, first : first + size], size // steps, decoding.temperature)
        left, last = size - 1, min(width, first + size + horizon)
        for step in range(1, steps):
            logits = run(first, last, cache)
            cache.crop(first - last)
            if dream:
                now, then = (1 - 0.999 * index / steps for index in (step, step + 1))
                quota = left if step == steps - 1 else int(left * (1 - then / now))
                commit(block[:, 1:], logits[:, : size - 1], quota, decoding.temperature)
                left -= quota
            else:
                commit(block, logits[:, :size], size // steps, decoding.temperature)
    return tokens[:, start:].tolist()


def autoregressive(
    model: Any, prompts: Prompts, lengths: Sequence[int], decoding: Decoding
) -> list[list[int]]:
    tokens, real, _ = left_padded(prompts, model.device)
    ends = tokens.shape[1] + torch.tensor(lengths, device=model.device)
    drawing = (
        {"do_sample": True, "temperature": decoding.temperature, "top_k": 0} if decoding.temperature else {}
    )
    output = model.generate(
        tokens,
        attention_mask=real.long(),
        max_new_tokens=max(lengths),
        stopping_criteria=StoppingCriteriaList([lambda ids, scores, **_: ids.shape[1] >= ends]),
        eos_token_id=None,
        pad_token_id=PAD,
        **drawing,
    )
    return output[:, tokens.shape[1] :].tolist()
