"""What a config says about how its model can be run exactly."""

from pathlib import Path
from typing import Any

from rlx.errors import RlxError
from rlx.models.families import architectures

# Other types that mix tokens only by plain softmax attention, which rlx can then supply.
# Each is tested against transformers' own forward pass.
PACKED_TYPES = (
    *("gemma", "gpt2", "gpt_neox", "granite", "mistral", "mixtral"),
    *("olmo2", "opt", "phi3", "qwen2_moe", "qwen3_moe"),
)
# These change with the longest sequence in a batch, once that passes the length that the model began with.
_CHANGING_ROPES = ("dynamic", "longrope")


def with_defaults(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The config of a causal model outside the listed architectures, as transformers completes it."""
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    kind = config.get("model_type", "unknown")
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or config.get("is_encoder_decoder"):
        raise RlxError(
            f"Models of type {kind!r} are not supported, and rlx never runs a model's own code. "
            f"Use a causal model that transformers knows, or one of: {', '.join(architectures())}."
        )
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict()
    except Exception as error:
        raise RlxError(f"transformers refuses the config in {folder}: {error}. Correct it.") from error


def text_part(config: dict[str, Any]) -> dict[str, Any]:
    """A model that also reads images keeps its language model's settings apart."""
    return config.get("text_config") or config


def obstacle(config: dict[str, Any]) -> str | None:
    """Why rlx cannot supply this model's attention, if it cannot."""
    kind = config["model_type"]
    if kind not in (*architectures(), *PACKED_TYPES) or config.get("use_bidirectional_attention"):
        return f"the layers of {kind}"
    # Qwen configs state a window even when they do not use one.
    is_qwen = kind.startswith("qwen") or (
        kind in architectures() and architectures()[kind].backbone != "llama"
    )
    slides = config.get("use_sliding_window", not is_qwen) and config.get("sliding_window")
    if slides or set(config.get("layer_types") or []) - {"full_attention"}:
        return "sliding-window attention"
    if _rope_type(config) not in ("default", "linear", "llama3", "yarn"):
        return f"{_rope_type(config)} rotary scaling"
    return None


def longest_sequence(config: dict[str, Any]) -> int | None:
    """Beyond this a model has no position embedding, or a token's odds would depend on what follows it."""
    config = text_part(config)
    stated = config.get("max_position_embeddings") or config.get("n_positions")
    if _rope_type(config) == "longrope":
        key = "original_max_position_embeddings"
        return config.get(key) or _rope(config).get(key) or stated
    is_rotary = _rope(config) or config["model_type"] in architectures()
    return stated if _rope_type(config) in _CHANGING_ROPES or not is_rotary else None


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("rope_parameters") or config.get("rope_scaling") or {}


def _rope_type(config: dict[str, Any]) -> str:
    return _rope(config).get("rope_type", _rope(config).get("type", "default"))
