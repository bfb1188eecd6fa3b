"""A random decoding trace, with which a diffusion model can score a text that it did not write."""

import random
from bisect import bisect_right

from rlx.models.family import Family

# The most steps in which a full-attention model sees a text revealed. Each costs a whole canvas.
_CANVAS_STEPS = 8


def fill_last_block(family: Family, prompt: list[int], tokens: list[int], block_size: int) -> list[int]:
    """`tokens`, which end in a stop token, with more of it to the end of a diffusion model's block."""
    if not family.is_diffusion:
        return tokens
    before = family.prompt_in_first_block(len(prompt), block_size)
    return tokens + tokens[-1:] * (-(before + len(tokens)) % block_size)


def random_steps(family: Family, length: int, block_size: int, rng: random.Random) -> list[int]:
    """A step map for `length` tokens. Its start is one for a shorter text."""
    if not family.is_diffusion:
        return []
    if not family.has_canvas:
        # Only the order within a block matters. One token a step covers every mask rate at once.
        return rng.sample(range(length), length)
    # Block after block, each in a random order, with steps that begin at random places in that order.
    starts = range(0, length, block_size)
    turns = [start + turn for start in starts for turn in rng.sample(range(block_size), block_size)]
    cuts = sorted(rng.sample(range(1, len(turns)), min(_CANVAS_STEPS, len(turns)) - 1))
    return [bisect_right(cuts, turn) for turn in turns[:length]]
