"""LLaDA and MMaDA are Llama under other names. This translates their configs and tensor names."""

import re
from pathlib import Path
from typing import Any

from rlx.errors import RlxError

MODEL_TYPES = ("llada", "mmada")
EMBEDDING = "model.transformer.wte.weight"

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


def require_llama_form(config: dict[str, Any], file: Path) -> None:
    wrong = [key for key, value in _REQUIRED.items() if config.get(key) != value]
    if wrong := wrong + [key for key in _SWITCHED_OFF if config.get(key)]:
        key = wrong[0]
        raise RlxError(
            f"{file} has {key}={config.get(key)!r}, which rlx cannot run. "
            f"Use a model with {key}={_REQUIRED.get(key, False)!r}."
        )
    if missing := [key for key in _SIZES if config.get(key) is None and key != "n_kv_heads"]:
        raise RlxError(f"{file} does not give {missing[0]}. Set it, or fetch the model again.")


def llama_config(config: dict[str, Any], vocabulary: int) -> dict[str, Any]:
    sizes = {stock: config.get(own) for own, stock in _SIZES.items()}
    return {"model_type": config["model_type"], "vocab_size": vocabulary, **sizes}


def llada_config(llama: dict[str, Any]) -> dict[str, Any]:
    kept = ("architectures", "model_type", "vocab_size", "eos_token_id", "pad_token_id", "mask_token_id")
    return {
        **{key: llama[key] for key in kept},
        **{own: llama[stock] for own, stock in _SIZES.items()},
        "embedding_size": llama["vocab_size"],
        **_REQUIRED,
        **dict.fromkeys(_SWITCHED_OFF, False),
        "multi_query_attention": None,
        "clip_qkv": None,
    }


def llama_name(name: str) -> str:
    """A name that is not LLaDA's stays as it is, and is refused when the weights are loaded."""
    if match := _TENSOR.fullmatch(name):
        block, part = match.groups()
        if block is None and part in _TOP_LEVEL:
            return f"{_TOP_LEVEL[part]}.weight"
        if block is not None and part in _IN_A_BLOCK:
            return f"model.layers.{block}.{_IN_A_BLOCK[part]}.weight"
    return name


def llada_layer(layer: str) -> str:
    """LLaDA's name for a layer in one of Llama's blocks."""
    _, _, block, part = layer.split(".", 3)
    own = {stock: own for own, stock in _IN_A_BLOCK.items()}[part]
    return f"model.transformer.blocks.{block}.{own}"


def llada_names(layers: int) -> dict[str, str]:
    """LLaDA's tensor names, by Llama's."""
    parts = [*_TOP_LEVEL, *(f"blocks.{block}.{part}" for block in range(layers) for part in _IN_A_BLOCK)]
    return {llama_name(name): name for name in (f"model.transformer.{part}.weight" for part in parts)}
