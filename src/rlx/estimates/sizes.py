"""The sizes of a run's models, found without torch and without a download."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlx.config.schema import Config
from rlx.config.sources import sources
from rlx.hub import is_hub_id
from rlx.models.checkpoint import read_checkpoint
from rlx.models.config import ModelConfig, TinyConfig
from rlx.models.families import architectures
from rlx.models.files import tensor_shapes

_BYTE_VOCABULARY = 264


@dataclass(frozen=True)
class ModelSize:
    parameters: float
    layers: int
    width: int
    vocabulary: int
    # Numbers that a token leaves in one layer's cache: its keys and values.
    cached: int
    # Parameters in the largest weights file.
    largest_file: float
    # Those of `parameters` that are in routed experts, and the share of them that a token uses.
    experts: float = 0
    experts_used: float = 0
    # Whether rlx reads it a parameter at a time. transformers reads a model whole.
    read_in_turn: bool = True

    @property
    def has_experts(self) -> bool:
        """Where their tensors have other names, the config still says that a token uses only some."""
        return self.experts > 0 or 0 < self.experts_used < 1

    @property
    def largest_tensor(self) -> float:
        """The embedding, or the stack of a layer's gate and up matrices."""
        return max(self.vocabulary * self.width, 2 / 3 * self.experts / self.layers)

    @property
    def layer_outputs(self) -> float:
        """Numbers that one layer's matrices give or take for a token, besides the residual stream."""
        return self._dense_outputs + self.experts * self.experts_used / self.layers / self.width

    @property
    def _dense_outputs(self) -> float:
        dense = self.parameters - self.experts
        return max(dense - 2 * self.vocabulary * self.width, dense / 2) / self.layers / self.width

    def trained(self, lora_rank: int | None) -> float:
        """The parameters that learn. Each of a layer's seven matrices gets an adapter, and no expert does."""
        if not lora_rank:
            return self.parameters
        return lora_rank * self.layers * (self._dense_outputs + 7 * self.width)


# By role, as in `config.sources`.
Sizes = Mapping[str, ModelSize]

# Mixtures of experts, by a pattern in their hub ids. They do not have the proportions of dense models.
_PUBLISHED = {
    r"LLaDA2\.\d-mini": ModelSize(16.26e9, 20, 2048, 157_184, 1024, 2.5e9, 15.3e9, 8 / 256),
    r"LLaDA2\.\d-flash": ModelSize(102.9e9, 32, 4096, 157_184, 1024, 2.5e9, 99.86e9, 8 / 256),
    r"-30B-A3B": ModelSize(30.53e9, 48, 2048, 151_936, 1024, 2.5e9, 28.99e9, 8 / 128),
}


def model_sizes(cfg: Config, pinned: Mapping[str, Mapping[str, Any]]) -> Sizes | None:
    """None if a model has not been fetched, and its name does not give its size."""
    sizes = {}
    for role, source in sources(cfg).items():
        size = _size(source.model, pinned.get(source.key, {}).get("folder"))
        if size is None:
            return None
        sizes[role] = size
    return sizes


def _size(model: ModelConfig, fetched: str | None) -> ModelSize | None:
    if model.path is None:
        return _generated(model.tiny, architectures()[model.architecture].generated_experts)
    if fetched or not is_hub_id(model.path):
        return _stored(Path(fetched or model.path).expanduser())
    if published := [size for pattern, size in _PUBLISHED.items() if re.search(pattern, model.path)]:
        return published[0]
    named = re.search(r"[-_/](\d+(?:\.\d+)?)([BM])\b", model.path, re.IGNORECASE)
    return _typical(float(named[1]) * (1e9 if named[2].upper() == "B" else 1e6)) if named else None


def _generated(tiny: TinyConfig, expert_count: int) -> ModelSize:
    cached = 2 * tiny.hidden_size * tiny.kv_heads // tiny.heads
    layer = tiny.hidden_size * (2 * tiny.hidden_size + cached + 3 * tiny.mlp_size)
    experts = tiny.layers * expert_count * 3 * tiny.hidden_size * tiny.mlp_size
    parameters = tiny.layers * layer + 2 * _BYTE_VOCABULARY * tiny.hidden_size + experts
    used = 2 / max(2, expert_count)
    return ModelSize(
        parameters, tiny.layers, tiny.hidden_size, _BYTE_VOCABULARY, cached, parameters, experts, used
    )


def _typical(parameters: float) -> ModelSize:
    """The proportions of published models, whose layers have about 12 x width² parameters each."""
    width = round((6 * parameters) ** (1 / 3))
    layers, largest_file = max(1, width // 80), min(parameters, 2.5e9)
    return ModelSize(parameters, layers, width, 152_000, width * 2 // 3, largest_file)


def _stored(folder: Path) -> ModelSize:
    checkpoint = read_checkpoint(folder)
    shapes = [tensor_shapes(checkpoint.base / name) for name in checkpoint.shards]
    files = [sum(map(math.prod, each.values())) for each in shapes]
    experts = sum(math.prod(shape) for each in shapes for name, shape in each.items() if ".experts." in name)
    config = checkpoint.backbone_config.get("text_config") or checkpoint.backbone_config
    # Some architectures have other names for these.
    typical = _typical(sum(files))
    width, heads = config.get("hidden_size", typical.width), config.get("num_attention_heads", 1)
    cached = 2 * (config.get("num_key_value_heads") or heads) * (config.get("head_dim") or width // heads)
    layers = config.get("num_hidden_layers", typical.layers)
    count = config.get("n_routed_experts") or config.get("num_experts") or config.get("num_local_experts")
    used = (config.get("num_experts_per_tok") or count) / count if count else 1
    vocabulary = checkpoint.vocabulary or typical.vocabulary
    return ModelSize(
        sum(files), layers, width, vocabulary, cached, max(files), experts, used, checkpoint.is_builtin
    )


def weight_bytes(model: ModelConfig, on_gpu: bool) -> int:
    return 2 if model.dtype == "bfloat16" or (model.dtype == "auto" and on_gpu) else 4
