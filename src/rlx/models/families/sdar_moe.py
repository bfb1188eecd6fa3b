"""SDAR-30B-A3B: Qwen3's mixture of experts under block diffusion."""

from typing import Any

from rlx.models.experts import MixtureOfExperts
from rlx.models.families.block_diffusion import BlockDiffusion


class SdarMoe(MixtureOfExperts):
    def generated_config(self, config: dict[str, Any]) -> dict[str, Any]:
        return super().generated_config(config) | {"num_experts": self.generated_experts}


ARCHITECTURES = [
    SdarMoe("sdar_moe", "SDARMoeForCausalLM", BlockDiffusion(), backbone="qwen3_moe", default_mask_id=151669)
]
