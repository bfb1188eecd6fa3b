"""A stock transformers backbone whose attention the caller supplies, under an output head."""

import copy
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recompute_in_backward
from transformers import AutoConfig, AutoModel
from transformers.modeling_layers import GradientCheckpointingLayer

from rlx.errors import RlxError, require_choice
from rlx.models.adapter import Adapter
from rlx.models.attention import DELEGATED, Attend
from rlx.models.checkpoint import HEAD, VALUE_HEAD, Checkpoint
from rlx.models.config import ARCHITECTURES, DTYPES
from rlx.models.norms import fuse_norms

EMBEDDING = "model.embed_tokens.weight"
# The most logits that exist at once: 512 MB in float32.
LOGITS_AT_ONCE = 2**27


def tempered(logits: Tensor, temperature: float) -> Tensor:
    """The one definition that sampler and trainer share. Temperature 0 is scored as 1."""
    return logits.float() if temperature in (0, 1) else logits.float() / temperature


class Head(nn.Module):
    """Scores target tokens, a chunk of positions at a time.

    The loop is inside the module because ZeRO-3 communicates at every module call, and ranks differ in
    their number of chunks.
    """

    def __init__(self, weight: nn.Parameter, divisor: float = 1) -> None:
        super().__init__()
        self._divisor = divisor
        self.weight = weight
        self.rows_at_once = max(1, LOGITS_AT_ONCE // len(weight))

    def logits(self, hidden: Tensor, temperature: float) -> Tensor:
        logits = nn.functional.linear(hidden, self.weight)
        return tempered(logits if self._divisor == 1 else logits / self._divisor, temperature)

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
    """A transformers model under one of our heads. Inputs are one unpadded run of tokens."""

    # The causal model that transformers loaded, if it was not rlx that did. It shares our parameters.
    stock: Any = None

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.adapter: Adapter | None = None
        self._stock_names: dict[str, str] = {}

    def belongs_to(self, stock: Any, names: dict[str, str]) -> None:
        """`names` says what `stock` calls our children."""
        # Not as a child, or its parameters would have two names.
        vars(self)["stock"] = stock
        self._stock_names = names
        self.unfreeze()

    def stock_name(self, name: str) -> str:
        """What a stock causal model calls one of our modules or parameters."""
        child, _, rest = name.partition(".")
        return f"{self._stock_names.get(child, child)}.{rest}".lstrip(".")

    def backbone_modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Without the output head, or the parts that read images or sound, which text never reaches."""
        reads_more = hasattr(self.model.config, "text_config")
        used = set((self.stock.get_decoder() if reads_more else self.model.base_model).modules())
        used.discard(self.stock and self.stock.get_output_embeddings())
        return ((name, module) for name, module in self.named_modules() if module in used)

    def unfreeze(self) -> None:
        """Make everything trainable that can have a gradient."""
        self.requires_grad_(True)
        if hasattr(self.model.config, "text_config"):
            self.model.requires_grad_(False)
            self.stock.get_decoder().requires_grad_(True)
            self.stock.get_output_embeddings().requires_grad_(True)

    def start_training(self, recompute: bool) -> None:
        """The model itself stays in evaluation mode, since dropout would part it from the sampler."""
        self.train()
        self.model.eval()
        for layer in self.model.modules() if recompute else ():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(recompute_in_backward, layer.forward, use_reentrant=False)

    @property
    def attention_shape(self) -> tuple[int, int, int, int]:
        """Layers, query heads, key and value heads, and the size of a head."""
        config = self.model.config
        heads = config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // heads
        return config.num_hidden_layers, heads, getattr(config, "num_key_value_heads", None) or heads, size

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        output = self.model(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend
        )
        return output.last_hidden_state[0]


class Network(Backbone):
    def __init__(self, model: Any, head: Head) -> None:
        super().__init__(model)
        self.lm_head = head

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

    def __init__(self, model: Any, width: int) -> None:
        super().__init__(model)
        self.value_head = ScalarHead(width)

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
        if scalar_head:
            return ScalarNetwork(model, stock.hidden_size)
        embedding = model.embed_tokens.weight
        tied = stock.tie_word_embeddings
        return Network(model, Head(embedding if tied else nn.Parameter(torch.empty_like(embedding))))


def load_builtin(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, scalar_head: bool = False
) -> Any:
    """One of ARCHITECTURES, read straight onto the device."""
    network = empty_network(checkpoint.backbone_config, scalar_head)
    tied = not scalar_head and network.model.config.tie_word_embeddings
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
    require_fit(checkpoint, [name for name in shapes | found if shapes.get(name) != found.get(name)])
    network.load_state_dict(weights, strict=False, assign=True)
    if tied:
        network.lm_head.weight = network.model.embed_tokens.weight
    # Rotary frequencies are computed, not stored, and stay in float32.
    network.model.rotary_emb = type(network.model.rotary_emb)(network.model.config).to(device)
    if device.type == "cuda":
        fuse_norms(network)
    return network


def require_fit(checkpoint: Checkpoint, wrong: Collection[str]) -> None:
    if wrong:
        raise RlxError(
            f"The weights in {checkpoint.base} do not fit its config.json: {len(wrong)} tensors are "
            f"missing, unexpected or of another shape, such as {min(wrong)}. "
            "Fetch the model again, or correct the config."
        )


def is_weight(name: str) -> bool:
    """Old Llama checkpoints also store their rotary frequencies."""
    return not name.endswith("rotary_emb.inv_freq")
