"""LLaDA and MMaDA: Llama under full attention, with other names for its config keys and tensors."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlx.errors import RlxError
from rlx.models.architecture import Architecture, require_settings
from rlx.models.families.full_attention import FullAttention

_EMBEDDING = "model.transformer.wte.weight"

_TOP_LEVEL = {"wte": "model.embed_tokens", "ln_f": "model.norm", "ff_out": "lm_head"}
_IN_A_BLOCK = {
    "attn_norm": "input_layernorm",
    "ff_norm": "post_attention_layernorm",
    "q_proj": "self_attn.q_proj",
    "k_proj": "self_attn.k_proj",
    "v_proj": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "ff_proj": "mlp.gate_proj",
    "up_proj": "mlp.up_proj",
    "ff_out": "mlp.down_proj",
}
_TENSOR = re.compile(r"model\.transformer\.(?:blocks\.(\d+)\.)?(\w+)\.weight")
_SIZES = {
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "mlp_hidden_size": "intermediate_size",
    "max_sequence_length": "max_position_embeddings",
    "weight_tying": "tie_word_embeddings",
    "rope_theta": "rope_theta",
    "rms_norm_eps": "rms_norm_eps",
}
# With any other value, the model is not Llama.
_REQUIRED = {
    "block_type": "llama",
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "rope": True,
    "block_group_size": 1,
}
_SWITCHED_OFF = (
    *("alibi", "include_bias", "include_qkv_bias", "attention_layer_norm", "input_emb_norm"),
    *("scale_logits", "bias_for_layer_norm", "multi_query_attention", "clip_qkv"),
)


class Llada(Architecture):
    special_tokens = (
        *("<|endoftext|>", "<|startoftext|>", "<|eot_id|>", "<|mdm_mask|>"),
        *("<|start_header_id|>", "<|end_header_id|>"),
    )
    states_dtype = False

    def check_config(self, config: dict[str, Any], file: Path) -> None:
        given = [key for key in _SIZES if key != "n_kv_heads"]
        require_settings(config, file, _REQUIRED, _SWITCHED_OFF, given)

    def backbone_config(
        self, config: dict[str, Any], shapes: Mapping[str, Sequence[int]], folder: Path
    ) -> dict[str, Any]:
        if not shapes.get(_EMBEDDING):
            raise RlxError(f"The weights in {folder} have no {_EMBEDDING}. Fetch the model again.")
        sizes = {stock: config.get(own) for own, stock in _SIZES.items()}
        # MMaDA's config may not count the image codes that follow its text vocabulary.
        return {"model_type": self.model_type, "vocab_size": shapes[_EMBEDDING][0], **sizes}

    def parameter_name(self, tensor: str) -> str:
        """A name that is not LLaDA's stays as it is, and is refused when the weights are loaded."""
        if match := _TENSOR.fullmatch(tensor):
            block, part = match.groups()
            if block is None and part in _TOP_LEVEL:
                return f"{_TOP_LEVEL[part]}.weight"
            if block is not None and part in _IN_A_BLOCK:
                return f"model.layers.{block}.{_IN_A_BLOCK[part]}.weight"
        return tensor

    def layer_name(self, layer: str) -> str:
        _, _, block, part = layer.split(".", 3)
        own = {stock: own for own, stock in _IN_A_BLOCK.items()}[part]
        return f"model.transformer.blocks.{block}.{own}"

    def as_published(
        self, config: dict[str, Any], weights: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        kept = ("architectures", "model_type", "vocab_size", "eos_token_id", "pad_token_id", "mask_token_id")
        published = {
            **{key: config[key] for key in kept},
            **{own: config[stock] for own, stock in _SIZES.items()},
            "embedding_size": config["vocab_size"],
            **_REQUIRED,
            **dict.fromkeys(_SWITCHED_OFF, False),
            "multi_query_attention": None,
            "clip_qkv": None,
        }
        blocks = range(config["num_hidden_layers"])
        parts = [*_TOP_LEVEL, *(f"blocks.{block}.{part}" for block in blocks for part in _IN_A_BLOCK)]
        names = {self.parameter_name(name): name for name in map("model.transformer.{}.weight".format, parts)}
        return published, {names[name]: weight for name, weight in weights.items()}


ARCHITECTURES = [
    Llada("llada", "LLaDAModelLM", FullAttention(), backbone="llama"),
    Llada("mmada", "MMadaModelLM", FullAttention(), backbone="llama"),
]
