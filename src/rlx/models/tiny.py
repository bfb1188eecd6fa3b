"""Random weights and a byte-level tokenizer, in the layout of a published checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rlx.models import llada
from rlx.models.config import ARCHITECTURES, ModelConfig, family_of
from rlx.models.files import CONFIG, WEIGHTS, json_bytes
from rlx.models.network import empty_network
from rlx.models.saving import write_file

_END, _TURN_START, _TURN_END, _MASK = _SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|MASK|>")
# The end of text and the mask have the same ids in both.
_LLADA_SPECIAL = (
    _END,
    "<|startoftext|>",
    "<|eot_id|>",
    "<|mdm_mask|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
)
_IDS = {token: 256 + index for index, token in enumerate(_SPECIAL)}
_CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_WEIGHT_STD = 0.02


def make_tiny_model(cfg: ModelConfig, folder: Path, seed: int) -> None:
    is_llada = cfg.architecture in llada.MODEL_TYPES
    special = _LLADA_SPECIAL if is_llada else _SPECIAL
    stop = _TURN_END if family_of(cfg.architecture) == "autoregressive" else _END
    config = _config(cfg, 256 + len(special), _IDS[stop])
    weights = _random_weights(config, seed)
    if is_llada:
        names = llada.llada_names(cfg.tiny.layers)
        config, weights = llada.llada_config(config), {names[name]: value for name, value in weights.items()}
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": stop,
        "pad_token": _END,
        "chat_template": _CHAT_TEMPLATE,
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_file(folder / CONFIG, json_bytes(config))
    write_file(folder / "generation_config.json", json_bytes({"eos_token_id": [_IDS[_TURN_END], _IDS[_END]]}))
    write_file(folder / "tokenizer_config.json", json_bytes(tokenizer_config))
    write_file(folder / "tokenizer.json", _byte_tokenizer(special).to_str().encode())
    write_file(folder / WEIGHTS, weights)


def _config(cfg: ModelConfig, vocabulary: int, stop_id: int) -> dict[str, Any]:
    config = {
        "architectures": [ARCHITECTURES[cfg.architecture].class_name],
        "model_type": cfg.architecture,
        "vocab_size": vocabulary,
        "hidden_size": cfg.tiny.hidden_size,
        "intermediate_size": cfg.tiny.mlp_size,
        "num_hidden_layers": cfg.tiny.layers,
        "num_attention_heads": cfg.tiny.heads,
        "num_key_value_heads": cfg.tiny.kv_heads,
        "head_dim": cfg.tiny.hidden_size // cfg.tiny.heads,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "bos_token_id": _IDS[_END],
        "eos_token_id": stop_id,
        "torch_dtype": "float32",
    }
    if family_of(cfg.architecture) != "autoregressive":
        config["mask_token_id"] = _IDS[_MASK]
    if family_of(cfg.architecture) == "full_attention":
        config["pad_token_id"] = _IDS[_END]
    return config


def _random_weights(config: dict[str, Any], seed: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed % 2**63)
    weights = {}
    for name, parameter in empty_network(config).named_parameters():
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
