"""What differs between model families: how a sequence is decoded, and how it is laid out for training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from rlx.models.checkpoint import Checkpoint
from rlx.models.layout import Layout, autoregressive_layout, trace_layout
from rlx.sampling.decoding import Decoding
from rlx.sampling.drafts import AutoregressiveDraft, BlockDraft, Draft
from rlx.trajectory import Completion


class ModelFamily(Protocol):
    def draft(self, prompt: Sequence[int], decoding: Decoding, seed: int) -> Draft: ...

    def layout(self, prompt: Sequence[int], completion: Completion, decoding: Decoding) -> Layout: ...


@dataclass(frozen=True)
class Autoregressive:
    def draft(self, prompt: Sequence[int], decoding: Decoding, seed: int) -> Draft:
        return AutoregressiveDraft(prompt, decoding, seed)

    def layout(self, prompt: Sequence[int], completion: Completion, decoding: Decoding) -> Layout:
        return autoregressive_layout(prompt, completion)


@dataclass(frozen=True)
class BlockDiffusion:
    mask_id: int

    def draft(self, prompt: Sequence[int], decoding: Decoding, seed: int) -> Draft:
        return BlockDraft(prompt, decoding, seed, self.mask_id)

    def layout(self, prompt: Sequence[int], completion: Completion, decoding: Decoding) -> Layout:
        return trace_layout(prompt, completion, decoding.block_size, self.mask_id)


def family_for(checkpoint: Checkpoint) -> ModelFamily:
    return Autoregressive() if checkpoint.mask_id is None else BlockDiffusion(checkpoint.mask_id)
