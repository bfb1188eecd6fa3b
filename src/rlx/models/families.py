"""What differs between model families: how a sequence is decoded, and how it is laid out for training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from rlx.models.checkpoint import Checkpoint
from rlx.models.layout import Layout, autoregressive_layout, canvas_layout, trace_layout
from rlx.models.shifted import ShiftedBlockDraft, shift_reads
from rlx.models.traces import Replay, Trace, block_traces, canvas_traces, whole_trace
from rlx.sampling.canvas import CanvasDraft, DreamDraft, canvas_length
from rlx.sampling.decoding import Decoding
from rlx.sampling.drafts import AutoregressiveDraft, BlockDraft, Draft
from rlx.sampling.draw import draw
from rlx.sampling.strategies import Candidate
from rlx.trajectory import Completion


class ModelFamily(Protocol):
    def draft(self, prompt: Sequence[int], decoding: Decoding, seed: int) -> Draft: ...

    def draw(self, logits: Tensor, uniforms: Tensor, decoding: Decoding) -> list[Candidate]: ...

    def traces(
        self, prompt: Sequence[int], completion: Completion, decoding: Decoding, replay: Replay
    ) -> list[Trace]:
        """What to score of a response, in parts that may go to different passes."""

    def layout(self, trace: Trace, decoding: Decoding) -> Layout: ...


@dataclass(frozen=True)
class Autoregressive:
    def draft(self, prompt: Sequence[int], decoding: Decoding, seed: int) -> Draft:
        return AutoregressiveDraft(prompt, decoding, seed)

    def draw(self, logits: Tensor, uniforms: Tensor, decoding: Decoding) -> list[Candidate]:
        return draw(logits, uniforms, decoding, None)

    def traces(
        self, prompt: Sequence[int], completion: Completion, decoding: Decoding, replay: Replay
    ) -> list[Trace]:
        return [whole_trace(prompt, completion)]

    def layout(self, trace: Trace, decoding: Decoding) -> Layout:
        return autoregressive_layout(trace.prompt, trace.completion)


@dataclass(frozen=True)
class BlockDiffusion:
    mask_id: int
    pad_ids: frozenset[int]

    def draft(self, prompt: Sequence[int], decoding: Decoding, seed: int) -> Draft:
        return BlockDraft(prompt, decoding, seed, self.mask_id)

    def draw(self, logits: Tensor, uniforms: Tensor, decoding: Decoding) -> list[Candidate]:
        return draw(logits, uniforms, decoding, self.mask_id)

    def traces(
        self, prompt: Sequence[int], completion: Completion, decoding: Decoding, replay: Replay
    ) -> list[Trace]:
        return block_traces(prompt, completion, decoding.block_size, self.pad_ids, replay)

    def layout(self, trace: Trace, decoding: Decoding) -> Layout:
        return trace_layout(trace, decoding.block_size, self.mask_id)


class ShiftedBlockDiffusion(BlockDiffusion):
    """A converted autoregressive model."""

    def draft(self, prompt: Sequence[int], decoding: Decoding, seed: int) -> Draft:
        return ShiftedBlockDraft(prompt, decoding, seed, self.mask_id)

    def layout(self, trace: Trace, decoding: Decoding) -> Layout:
        return shift_reads(super().layout(trace, decoding))


@dataclass(frozen=True)
class FullAttention:
    """LLaDA and MMaDA."""

    mask_id: int
    pad_ids: frozenset[int]
    draft_type = CanvasDraft

    def draft(self, prompt: Sequence[int], decoding: Decoding, seed: int) -> Draft:
        return self.draft_type(prompt, decoding, seed, self.mask_id, self.pad_ids)

    def draw(self, logits: Tensor, uniforms: Tensor, decoding: Decoding) -> list[Candidate]:
        return draw(logits, uniforms, decoding, self.mask_id, untempered_confidence=True)

    def traces(
        self, prompt: Sequence[int], completion: Completion, decoding: Decoding, replay: Replay
    ) -> list[Trace]:
        return canvas_traces(prompt, completion, self.pad_ids, replay)

    def layout(self, trace: Trace, decoding: Decoding) -> Layout:
        # A warm start's solution may be longer than anything that the sampler would write.
        written = len(trace.completion.tokens) + len(trace.completion.tail_tokens)
        length = canvas_length(max(decoding.max_new_tokens, written), decoding.block_size)
        return canvas_layout(trace, length, self.mask_id, self.draft_type.shift)


class Dream(FullAttention):
    draft_type = DreamDraft

    def draw(self, logits: Tensor, uniforms: Tensor, decoding: Decoding) -> list[Candidate]:
        return draw(logits, uniforms, decoding, self.mask_id, top_p_first=True)


def family_for(checkpoint: Checkpoint) -> ModelFamily:
    if checkpoint.mask_id is None:
        return Autoregressive()
    # Every diffusion model pads with its end-of-text token.
    tokens = checkpoint.mask_id, frozenset(checkpoint.own_stop_ids)
    if checkpoint.is_converted:
        return ShiftedBlockDiffusion(*tokens)
    if checkpoint.family == "block_diffusion":
        return BlockDiffusion(*tokens)
    return Dream(*tokens) if checkpoint.model_type == "Dream" else FullAttention(*tokens)
