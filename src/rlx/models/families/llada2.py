"""LLaDA2: GLM-4's mixture of experts under block diffusion, with one matrix for q, k and v."""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from rlx.models.architecture import Part, require_settings
from rlx.models.experts import MixtureOfExperts
from rlx.models.families.block_diffusion import BlockDiffusion

# Pieces of tensors' names, and the backbone's for them.
_NAMES = {
    ".word_embeddings.": ".embed_tokens.",
    ".attention.dense.": ".self_attn.o_proj.",
    ".attention.query_layernorm.": ".self_attn.q_norm.",
    ".attention.key_layernorm.": ".self_attn.k_norm.",
    ".gate.expert_bias": ".gate.e_score_correction_bias",
}
_FUSED = re.compile(r"(.+)\.attention\.query_key_value\.(weight|bias)")
_RENAMED = {"num_experts": "n_routed_experts", "num_shared_experts": "n_shared_experts"}
_SHARED = (
    *("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps"),
    *("max_position_embeddings", "rope_theta", "partial_rotary_factor", "tie_word_embeddings"),
    *("first_k_dense_replace", "num_experts_per_tok", "n_group", "topk_group", "routed_scaling_factor"),
)
# With any other value, the model is not the backbone.
_REQUIRED = {"score_function": "sigmoid", "norm_topk_prob": True, "moe_router_enable_expert_bias": True}
_SWITCHED_OFF = ("use_bias", "norm_head", "norm_softmax", "rope_scaling")


class Llada2(MixtureOfExperts):
    default_block_size = 32

    def check_config(self, config: dict[str, Any], file: Path) -> None:
        require_settings(config, file, _REQUIRED, _SWITCHED_OFF, given=[*_SHARED, *_RENAMED, "pad_token_id"])

    def backbone_config(
        self, config: dict[str, Any], shapes: Mapping[str, Sequence[int]], folder: Path
    ) -> dict[str, Any]:
        return {
            **{key: config[key] for key in ("model_type", *_SHARED)},
            **{stock: config[own] for own, stock in _RENAMED.items()},
            "attention_bias": config.get("use_qkv_bias", False),
            # Published configs have neither of these.
            "use_qk_norm": config.get("use_qk_norm", True),
            "eos_token_id": config.get("eos_token_id") or config["pad_token_id"],
            # The authors' router leaves a lone expert's weight as it is.
            "norm_topk_prob": config["num_experts_per_tok"] > 1,
        }

    def parameter_name(self, tensor: str) -> str:
        for own, stock in _NAMES.items():
            tensor = tensor.replace(own, stock)
        return tensor

    def parts(self, tensor: str, config: Mapping[str, Any]) -> list[Part]:
        if not (match := _FUSED.fullmatch(tensor)):
            return super().parts(tensor, config)
        heads = [config["num_attention_heads"], *[config["num_key_value_heads"]] * 2]
        edges = [count * config["head_dim"] for count in accumulate(heads, initial=0)]
        return [
            Part(f"{match[1]}.self_attn.{kind}_proj.{match[2]}", rows=slice(*bounds))
            for kind, bounds in zip("qkv", pairwise([*edges[:-1], None]), strict=True)
        ]

    def layer_name(self, layer: str) -> str:
        """The authors' code has no layers for q, k and v. Under these names peft refuses the adapters
        whole, where it would otherwise load a part of them."""
        return f"{self.backbone}.{layer}"

    def generated_config(self, config: dict[str, Any]) -> dict[str, Any]:
        return super().generated_config(config) | {
            "n_routed_experts": self.generated_experts,
            "n_shared_experts": 1,
            "n_group": 2,
            "topk_group": 1,
            "routed_scaling_factor": 2.5,
            "first_k_dense_replace": min(1, config["num_hidden_layers"] - 1),
            "partial_rotary_factor": 0.5,
            "use_qk_norm": True,
        }

    def as_published(
        self, config: dict[str, Any], weights: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        import torch

        _, weights = super().as_published(config, weights)
        for layer in range(config["num_hidden_layers"]):
            name = f"model.layers.{layer}.attention.query_key_value.weight"
            weights[name] = torch.cat([weights.pop(part.parameter) for part in self.parts(name, config)])
        for own, stock in _NAMES.items():
            weights = {name.replace(stock, own): weight for name, weight in weights.items()}
        kept = ("architectures", "model_type", "mask_token_id", "torch_dtype", *_SHARED)
        published = {key: config[key] for key in kept} | {own: config[key] for own, key in _RENAMED.items()}
        return published | _REQUIRED | {"pad_token_id": config["eos_token_id"]}, weights


ARCHITECTURES = [
    Llada2("llada2_moe", "LLaDA2MoeModelLM", BlockDiffusion(), backbone="glm4_moe", default_mask_id=156895)
]
