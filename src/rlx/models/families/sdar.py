"""SDAR, and TraDo, which was trained from it: Qwen3 under block diffusion."""

from rlx.models.architecture import Architecture
from rlx.models.families.block_diffusion import BlockDiffusion

ARCHITECTURES = [
    Architecture("sdar", "SDARForCausalLM", BlockDiffusion(), backbone="qwen3", default_mask_id=151669)
]
