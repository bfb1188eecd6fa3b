"""Random weights and a byte-level tokenizer, in the layout of a published checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rlx.models.architecture import Architecture
from rlx.models.builtin import empty_network, stored_buffers
from rlx.models.config import ModelConfig, TinyConfig
from rlx.models.families import architectures
from rlx.models.files import CONFIG, WEIGHTS, json_bytes
from rlx.models.saving import write_file

_BYTES = 256
# The ids of an architecture's first, third and fourth special token.
_END, _TURN_END, _MASK = _BYTES, _BYTES + 2, _BYTES + 3
_CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_WEIGHT_STD = 0.02


def make_tiny_model(cfg: ModelConfig, folder: Path, seed: int) -> None:
    architecture = architectures()[cfg.architecture]
    special = architecture.special_tokens
    stop = _END if architecture.family.is_diffusion else _TURN_END
    config = architecture.generated_config(_config(architecture, cfg.tiny, stop))
    config, weights = architecture.as_published(config, _random_weights(config, seed))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": special[stop - _BYTES],
        "pad_token": special[0],
        "chat_template": _CHAT_TEMPLATE,
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_file(folder / CONFIG, json_bytes(config))
    write_file(folder / "generation_config.json", json_bytes({"eos_token_id": [_TURN_END, _END]}))
    write_file(folder / "tokenizer_config.json", json_bytes(tokenizer_config))
    write_file(folder / "tokenizer.json", _byte_tokenizer(special).to_str().encode())
    write_file(folder / WEIGHTS, weights)


def _config(architecture: Architecture, sizes: TinyConfig, stop_id: int) -> dict[str, Any]:
    config = {
        "architectures": [architecture.class_name],
        "model_type": architecture.model_type,
        "vocab_size": _BYTES + len(architecture.special_tokens),
        "hidden_size": sizes.hidden_size,
        "intermediate_size": sizes.mlp_size,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.hidden_size // sizes.heads,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "bos_token_id": _END,
        "eos_token_id": stop_id,
        "torch_dtype": "float32",
    }
    if architecture.family.is_diffusion:
        config["mask_token_id"] = _MASK
    if architecture.family.has_canvas:
        config["pad_token_id"] = _END
    return config


def _random_weights(config: dict[str, Any], seed: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed % 2**63)
    network, weights = empty_network(config), {}
    for name, parameter in [*network.named_parameters(), *stored_buffers(network).items()]:
        if name.endswith("norm.weight"):
            weights[name] = torch.ones(parameter.shape)
        else:
            weights[name] = torch.randn(parameter.shape, generator=generator) * _WEIGHT_STD
    return weights


def _byte_tokenizer(special: Sequence[str]) -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    return tokenizer
