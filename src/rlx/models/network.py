"""A stock transformers backbone whose attention the caller supplies, under an output head."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recompute_in_backward
from transformers import AutoConfig, AutoModel

from rlx.errors import RlxError, require_choice
from rlx.models.adapter import Adapter
from rlx.models.attention import DELEGATED, Attend
from rlx.models.checkpoint import HEAD, VALUE_HEAD, Checkpoint
from rlx.models.config import ARCHITECTURES, DTYPES
from rlx.models.lora import load_adapter

EMBEDDING = "model.embed_tokens.weight"
# The most logits that exist at once: 512 MB in float32.
LOGITS_AT_ONCE = 2**27


class Head(nn.Module):
    """Scores target tokens, a chunk of positions at a time.

    The loop is inside the module because ZeRO-3 communicates at every module call, and ranks differ in
    their number of chunks.
    """

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight
        self.rows_at_once = max(1, LOGITS_AT_ONCE // len(weight))

    def logits(self, hidden: Tensor, temperature: float) -> Tensor:
        """The one definition that sampler and trainer share. Temperature 0 is scored as 1."""
        logits = nn.functional.linear(hidden, self.weight).float()
        return logits if temperature in (0, 1) else logits / temperature

    def forward(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        if len(hidden) <= self.rows_at_once:
            return self._score(hidden, targets, temperature)
        chunks = zip(hidden.split(self.rows_at_once), targets.split(self.rows_at_once), strict=True)
        return torch.cat(
            [recompute_in_backward(self._score, *chunk, temperature, use_reentrant=False) for chunk in chunks]
        )

    def _score(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return self.logits(hidden, temperature).log_softmax(-1).gather(1, targets[:, None])[:, 0]


class ScalarHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1, width))

    def forward(self, hidden: Tensor) -> Tensor:
        # In float32, since advantages are small differences of these numbers.
        return nn.functional.linear(hidden.float(), self.weight.float())[:, 0]


class Backbone(nn.Module):
    """Its parameters have a stock causal model's names. Inputs are one unpadded run of tokens."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.adapter: Adapter | None = None

    def backbone_modules(self) -> Iterator[tuple[str, nn.Module]]:
        return self.model.named_modules(prefix="model")

    def stock_name(self, name: str) -> str:
        """What a stock causal model calls one of our modules or parameters."""
        return name

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        output = self.model(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend
        )
        return output.last_hidden_state[0]


class Network(Backbone):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        embedding = model.embed_tokens.weight
        self.tied = model.config.tie_word_embeddings
        self.lm_head = Head(embedding if self.tied else nn.Parameter(torch.empty_like(embedding)))

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        read: Tensor,
        targets: Tensor,
        temperature: float,
    ) -> Tensor:
        """The log-probability of each of `targets`, from the outputs at the indices `read`."""
        return self.lm_head(self.hidden(tokens, positions, attend)[read], targets, temperature)


class ScalarNetwork(Backbone):
    """A value or reward model."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.value_head = ScalarHead(model.config.hidden_size)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        read: Tensor,
        targets: Tensor,
        temperature: float,
    ) -> Tensor:
        """The value at each of the indices `read`. The last two arguments are only there to match Network."""
        return self.value_head(self.hidden(tokens, positions, attend)[read])


def choose_device(device: torch.device | str | None = None) -> torch.device:
    if device is not None:
        return torch.device(device)
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def choose_dtype(dtype: str, device: torch.device) -> torch.dtype:
    require_choice("dtype", dtype, DTYPES)
    if dtype == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    return getattr(torch, dtype)


def empty_network(config: dict[str, Any], scalar_head: bool = False) -> Any:
    """The network that a checkpoint's `backbone_config` describes, with shapes but no storage."""
    # A padding id would silently zero the gradient of that token's embedding, and nothing here is padded.
    dropped = ("model_type", "architectures", "auto_map", "dtype", "torch_dtype", "pad_token_id")
    fields = {key: copy.deepcopy(value) for key, value in config.items() if key not in dropped}
    stock = AutoConfig.for_model(ARCHITECTURES[config["model_type"]].backbone, **fields)
    with torch.device("meta"):
        model = AutoModel.from_config(stock, attn_implementation=DELEGATED)
        return ScalarNetwork(model) if scalar_head else Network(model)


def load_network(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, scalar_head: bool = False
) -> Any:
    """A Network, or a ScalarNetwork whose head is zero unless the checkpoint has one."""
    if checkpoint.has_scalar_head and not scalar_head:
        raise RlxError(
            f"{checkpoint.folder} holds a value or reward model, which gives numbers and no tokens. "
            "Give the folder of a policy."
        )
    network = empty_network(checkpoint.backbone_config, scalar_head)
    tied = not scalar_head and network.tied
    shapes = {name: parameter.shape for name, parameter in network.named_parameters()}
    weights = {}
    for file, names in checkpoint.shards.items():
        with safe_open(checkpoint.base / file, "pt") as shard:
            for name in filter(is_weight, names):
                if scalar_head and checkpoint.parameter_name(name) == HEAD:
                    continue
                # A copy, since the file is only mapped and may be pruned while the model lives.
                weights[checkpoint.parameter_name(name)] = shard.get_tensor(name).to(device, dtype, copy=True)
    if scalar_head and VALUE_HEAD not in weights:
        weights[VALUE_HEAD] = torch.zeros(shapes[VALUE_HEAD], dtype=dtype, device=device)
    # Some tied checkpoints store the head as well. One that differs stays, and is refused below.
    if tied and {HEAD, EMBEDDING} <= weights.keys() and torch.equal(weights[HEAD], weights[EMBEDDING]):
        del weights[HEAD]
    found = {name: weight.shape for name, weight in weights.items()}
    if wrong := sorted(name for name in shapes | found if shapes.get(name) != found.get(name)):
        raise RlxError(
            f"The weights in {checkpoint.base} do not fit its config.json: {len(wrong)} tensors are "
            f"missing, unexpected or of another shape, such as {wrong[0]}. "
            "Fetch the model again, or correct the config."
        )
    network.load_state_dict(weights, strict=False, assign=True)
    if tied:
        network.lm_head.weight = network.model.embed_tokens.weight
    # Rotary frequencies are computed, not stored, and stay in float32.
    network.model.rotary_emb = type(network.model.rotary_emb)(network.model.config).to(device)
    if checkpoint.adapter:
        load_adapter(network, checkpoint)
    return network


def is_weight(name: str) -> bool:
    """Old Llama checkpoints also store their rotary frequencies."""
    return not name.endswith("rotary_emb.inv_freq")
