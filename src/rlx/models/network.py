"""A stock transformers backbone whose attention the caller supplies, under an output head."""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recompute_in_backward

from rlx.errors import require_choice
from rlx.kernels import Attend
from rlx.models.adapter import Adapter
from rlx.models.config import DTYPES
from rlx.models.fused import Fusable
from rlx.models.recompute import is_sparing, recompute_layers

# The most logits that exist at once: 512 MB in float32.
LOGITS_AT_ONCE = 2**27
# Backbones that never wait for the device.
_RECORDABLE = ("llama", "qwen2", "qwen3")


def tempered(logits: Tensor, temperature: float) -> Tensor:
    """The one definition that sampler and trainer share. Temperature 0 is scored as 1."""
    return logits.float() if temperature in (0, 1) else logits.float() / temperature


# Whether to give each row's entropy too. "detached" spares the backward pass where it is only logged.
Entropy = bool | Literal["detached"]


def score_targets(logits: Tensor, targets: Tensor, entropy: Entropy) -> Tensor:
    """Each row's log-probability of its target. With `entropy`, two columns: that, and the row's entropy."""
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, targets[:, None])[:, 0]
    if not entropy:
        return chosen
    logprobs = logprobs.detach() if entropy == "detached" else logprobs
    return torch.stack([chosen, -torch.linalg.vecdot(logprobs.exp(), logprobs)], dim=1)


def _score_tempered(logits: Tensor, targets: Tensor, temperature: float, entropy: Entropy) -> Tensor:
    return score_targets(tempered(logits, temperature), targets, entropy)


class Head(Fusable):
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
        return tempered(self._project(hidden), temperature)

    def forward(
        self, hidden: Tensor, targets: Tensor, temperature: float, entropy: Entropy = False
    ) -> Tensor:
        if len(hidden) <= self.rows_at_once:
            return self._score(hidden, targets, temperature, entropy)
        chunks = zip(hidden.split(self.rows_at_once), targets.split(self.rows_at_once), strict=True)
        return torch.cat(
            [
                recompute_in_backward(self._score, *chunk, temperature, entropy, use_reentrant=False)
                for chunk in chunks
            ]
        )

    def _score(self, hidden: Tensor, targets: Tensor, temperature: float, entropy: Entropy) -> Tensor:
        return self.run(_score_tempered, self._project(hidden), targets, temperature, entropy)

    def _project(self, hidden: Tensor) -> Tensor:
        logits = nn.functional.linear(hidden, self.weight)
        return logits if self._divisor == 1 else logits / self._divisor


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

    def start_training(self, recompute: bool | None) -> None:
        """With None, a GPU recomputes its layers, and a CPU does not."""
        self.train()
        # Dropout would part the model from the sampler.
        self.model.eval()
        if recompute or (recompute is None and next(self.parameters()).is_cuda):
            recompute_layers(self, only_as_needed=recompute is None and is_sparing())

    @property
    def attention_shape(self) -> tuple[int, int, int, int]:
        """Layers, query heads, key and value heads, and the size of a head."""
        config = self.model.config
        heads = config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // heads
        return config.num_hidden_layers, heads, getattr(config, "num_key_value_heads", None) or heads, size

    @property
    def is_recordable(self) -> bool:
        return self.model.config.model_type in _RECORDABLE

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
        entropy: Entropy = False,
    ) -> Tensor:
        """The log-probability of each of `targets`, from the outputs at the indices `read`."""
        return self.lm_head(self.hidden(tokens, positions, attend)[read], targets, temperature, entropy)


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
        entropy: Entropy = False,
    ) -> Tensor:
        """The value at each of the indices `read`. The last three arguments only match Network's."""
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
