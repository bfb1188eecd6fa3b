"""Tiny-A2D: small Qwen models after diffusion training, which read token i from output i.

MDLM has full attention. BD3LM has blocks, and a response starts with a whole one.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlx.errors import RlxError
from rlx.models.architecture import Architecture
from rlx.models.families.block_diffusion import BlockDiffusion, BlockSequence
from rlx.models.families.full_attention import FullAttention, canvas_length
from rlx.models.files import CONFIG, read_json
from rlx.sampling.decoding import Decoding
from rlx.sampling.sequence import DiffusionSequence, SpecialIds

# The key that rlx adds to config.json, since the published ones are the same for both variants.
VARIANT = "a2d_variant"
_MASK = "<|mask|>"


class AlignedSequence(BlockSequence):
    def __init__(self, prompt: Sequence[int], decoding: Decoding, seed: int, special: SpecialIds) -> None:
        DiffusionSequence.__init__(self, prompt, decoding, seed, special, cached=len(prompt))
        self.limit = len(prompt) + canvas_length(decoding.max_new_tokens, decoding.block_size)
        self._open_block()

    def _next_block_size(self) -> int:
        return self.block_size


class AlignedBlockDiffusion(BlockDiffusion):
    """Blocks count both ways from the response's first token, so the prompt's first may be short."""

    name, example = "aligned_block_diffusion", "tiny-a2d"
    sequence_type = AlignedSequence

    def prompt_in_first_block(self, prompt_length: int, block_size: int) -> int:
        return 0


_FAMILIES = {"mdlm": FullAttention(), "bd3lm": AlignedBlockDiffusion()}


@dataclass(frozen=True)
class TinyA2D(Architecture):
    special_tokens = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", _MASK)
    default_block_size = 32

    def completed(self, config: dict[str, Any], folder: Path) -> dict[str, Any]:
        variant = config.get(VARIANT) or _variant_in_name(folder)
        if variant not in list(_FAMILIES):
            raise RlxError(
                f"Neither the name nor the config of {folder} says which kind of Tiny-A2D model it is. "
                f'Put "{VARIANT}": "mdlm" or "{VARIANT}": "bd3lm" into its {CONFIG}.'
            )
        mask_id = config.get("mask_token_id")
        return config | {VARIANT: variant, "mask_token_id": _mask_id(folder) if mask_id is None else mask_id}

    def variant(self, config: Mapping[str, Any]) -> Architecture:
        return _architecture(self.backbone, config[VARIANT])

    def generated_config(self, config: dict[str, Any]) -> dict[str, Any]:
        variant = next(name for name, family in _FAMILIES.items() if family is self.family)
        return config | {"model_type": f"a2d-{self.backbone}", VARIANT: variant, "tie_word_embeddings": True}


def _variant_in_name(folder: Path) -> str | None:
    # The hub's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT.
    name = (folder.parent.parent if folder.parent.name == "snapshots" else folder).name
    found = set(re.split(r"[^a-z0-9]", name.lower())) & _FAMILIES.keys()
    return found.pop() if len(found) == 1 else None


def _mask_id(folder: Path) -> int | None:
    if (file := folder / "added_tokens.json").exists():
        return read_json(file).get(_MASK)
    added = read_json(file).get("added_tokens", []) if (file := folder / "tokenizer.json").exists() else []
    return next((token["id"] for token in added if token["content"] == _MASK), None)


def _architecture(backbone: str, variant: str) -> TinyA2D:
    """Both have the same model_type in their files, and `model.architecture` tells them apart."""
    name = f"a2d-{backbone}" if variant == "mdlm" else f"a2d-{backbone}-{variant}"
    return TinyA2D(name, f"A2D{backbone.title()}LMHeadModel", _FAMILIES[variant], backbone)


ARCHITECTURES = [_architecture(backbone, variant) for backbone in ("qwen2", "qwen3") for variant in _FAMILIES]
