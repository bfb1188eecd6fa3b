"""What the sampler needs of a model."""

from typing import Protocol

from torch import Tensor

from rlx.kernels import Attend


class OutputHead(Protocol):
    # The most rows of logits that may exist at once.
    rows_at_once: int

    @property
    def weight(self) -> Tensor: ...

    def logits(self, hidden: Tensor, temperature: float) -> Tensor: ...


class Decoder(Protocol):
    @property
    def lm_head(self) -> OutputHead: ...

    @property
    def attention_shape(self) -> tuple[int, int, int, int]:
        """Layers, query heads, key and value heads, and the size of a head."""

    @property
    def is_recordable(self) -> bool:
        """Whether a pass never waits for the device, so that a CUDA graph can record it."""

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The last hidden state of each token."""
