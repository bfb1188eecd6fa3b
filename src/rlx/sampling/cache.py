"""Keys and values of the sequences in flight, one slot each, written in place.

A prompt with several samples may be stored once, apart. Their slots then hold only what follows it.
"""

import os
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlx.errors import require_choice
from rlx.kernels import has_fast_kernels
from rlx.sampling import varlen
from rlx.sampling.groups import CacheSize, Groups
from rlx.sampling.network import Decoder
from rlx.sampling.padded import SharedPrompts, run_padded

# An environment variable, as RLX_ATTENTION is.
SHARE_PROMPTS = "RLX_SHARE_PROMPTS"
# Of a GPU's free memory. The rest is for activations and logits.
_MEMORY_SHARE = 0.7


class Window(NamedTuple):
    """Tokens to run in a slot, from position `start`."""

    slot: int
    start: int
    tokens: Sequence[int]


class Cache:
    def __init__(
        self,
        network: Decoder,
        slots: int,
        length: int,
        block_size: int | None,
        copies: int = 1,
        groups: Groups | None = None,
    ) -> None:
        """Makes fewer than `slots` if a GPU has no room for that many `copies` of them.

        A token sees its slot up to the end of its own block or, with no `block_size`, of its window.
        Blocks count back from a window's end. `groups` describes all the sequences to come.
        """
        self._network = network
        self._block_size = block_size
        weight = network.lm_head.weight
        layers, _, heads, head_size = network.attention_shape
        fast = has_fast_kernels(weight) and head_size in varlen.HEAD_SIZES
        room = float("inf")
        if weight.is_cuda:
            torch.cuda.empty_cache()
            row_bytes = layers * 2 * heads * head_size * weight.element_size()
            room = _MEMORY_SHARE * torch.cuda.mem_get_info(weight.device)[0] / (copies * row_bytes)
        worthwhile = _worthwhile_share(weight.device, fast)
        for count in range(slots, 0, -1):
            size = (
                groups.smaller(CacheSize(count, length), worthwhile) if groups else CacheSize(count, length)
            )
            if size.rows <= room:
                break
        self.size, self.slots, self.length = size, size.slots, length
        # Zeros, because a masked key still reaches the softmax, and NaN would survive the mask.
        # The last row takes what padding writes.
        rows = weight.new_zeros(layers, 2, heads, size.rows + 1, head_size)
        self._prompts_start = start = size.slots * size.slot_length
        self._states = rows[:, :, :, :start].unflatten(3, size[:2]).transpose(2, 3)
        self._prompt_states = rows[:, :, :, start:-1].unflatten(3, size[2:]).transpose(2, 3)
        # For each slot, the number and the length of the prompt that it follows.
        self._prompt, self._shared = np.zeros((2, size.slots), dtype=np.int64)
        self._varlen = varlen.VarlenPasses(network, rows, length, block_size) if fast else None

    def reserve_prompt(self, slot: int, length: int, kept: Iterable[int]) -> bool:
        """Whether there is room for a new prompt in `slot`, beside those of the slots `kept`."""
        if not self.size.prompts:
            return True
        free = set(range(self.size.prompts)).difference(self._prompt[list(kept)].tolist())
        if free:
            self._prompt[slot], self._shared[slot] = min(free), length
        return bool(free)

    def copy(self, source: int, target: int, length: int) -> None:
        if source != target:
            self._prompt[target], self._shared[target] = self._prompt[source], self._shared[source]
            own = length - int(self._shared[source])
            self._states[:, :, target, :, :own] = self._states[:, :, source, :, :own]

    def read(self, slot: int, length: int) -> Tensor:
        """A copy of a slot's start, as [layers, keys and values, heads, length, head size]."""
        return self._states[:, :, slot, :, :length].clone()

    def write(self, slot: int, states: Tensor) -> None:
        self._states[:, :, slot, :, : states.shape[3]] = states

    def run(self, windows: Sequence[Window]) -> Tensor:
        """Store the windows' keys and values, and return their hidden states, valid until the next call.

        Slots must ascend. Prompts that are stored apart take a call of their own.
        """
        slots, starts, lengths = np.array([(slot, start, len(ids)) for slot, start, ids in windows]).T
        ids = np.fromiter(chain.from_iterable(window.tokens for window in windows), np.int64)
        prompts, shared, size = self._prompt[slots], self._shared[slots], self.size
        fills_prompts, follows_prompts = starts[0] < shared[0], 0 < shared[0] <= starts[0]
        if self._varlen:
            own_rows, prompt_rows = (
                slots * size.slot_length,
                self._prompts_start + prompts * size.prompt_length,
            )
            if follows_prompts:
                return self._varlen.after_prompts(ids, own_rows, starts, lengths, prompt_rows, shared)
            return self._varlen(ids, prompt_rows if fills_prompts else own_rows, starts, lengths)
        states, slots = (self._prompt_states, prompts) if fills_prompts else (self._states, slots)
        apart = SharedPrompts(self._prompt_states, prompts, shared) if follows_prompts else None
        return run_padded(self._network, states, self._block_size, ids, slots, starts, lengths, apart)


def _worthwhile_share(device: torch.device, fast: bool) -> float:
    """Prompts are stored apart if the cache then shrinks to this. It costs a second attention a layer."""
    on_cpu = device.type == "cpu"
    choice = os.environ.get(SHARE_PROMPTS, "1" if on_cpu else "0")
    require_choice(SHARE_PROMPTS, choice, ("0", "1"))
    # A GPU's dense kernel does not return the log-sum-exp of its scores.
    if choice == "0" or not (on_cpu or fast):
        return 0
    # A CPU loses time on shorter prompts, and is seldom short of memory.
    return 0.6 if on_cpu else 0.75
