"""What an advantage, a masking and a loss are given. Each can be built by hand, for a unit test."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args

from rlx.errors import require_choice
from rlx.models.families.block_diffusion import BlockDiffusion
from rlx.models.families.full_attention import FullAttention
from rlx.models.family import Family
from rlx.sampling.decoding import Decoding
from rlx.trajectory import Completion, Trajectory

if TYPE_CHECKING:
    from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])
# For a whole completion, or for each of its tokens.
Advantage = float | list[float]
Extra = Literal["entropy", "reference_logprobs", "teacher_logprobs", "staleness_weight"]
Over = Literal["view", "position", "response"]
Pooling = Literal["token", "view", "response", "step"]
_DECLARATION = "_rlx_declaration"


@dataclass(frozen=True, kw_only=True)
class Group:
    """One agent's completions of one prompt. The first five lists have an entry for each."""

    # Over several turns, or crossed joint actions, these are returns.
    rewards: list[float]
    correct: list[bool] = field(default_factory=list)
    # The named parts of each reward.
    components: list[dict[str, float]] = field(default_factory=list)
    completions: list[Completion] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    # The rewards of all the epoch's groups in one list, and of those groups that are trained on.
    epoch_rewards: list[float] = field(default_factory=list, repr=False)
    trained_rewards: list[float] = field(default_factory=list, repr=False)
    # Internal: the records that the lists were read from.
    members: list[Trajectory] = field(default_factory=list, repr=False)


@dataclass(frozen=True, kw_only=True)
class Response:
    """A prompt and its completion. Position i is `tokens[i]`."""

    prompt_ids: list[int]
    # They end with the stop token, if one was drawn.
    tokens: list[int]
    # The decoding step that committed each token. Only order and ties matter.
    step_map: list[int] = field(default_factory=list)
    # Each token's, as the sampler drew it.
    logprobs: list[float] = field(default_factory=list)
    decoding: Decoding = field(default_factory=Decoding)
    # What the sampler committed in the rest of the last block, and when.
    tail_tokens: list[int] = field(default_factory=list)
    tail_step_map: list[int] = field(default_factory=list)
    # The model's end-of-text tokens.
    pad_ids: Collection[int] = ()
    # Whether every token sees the whole canvas, as in LLaDA and Dream. If not, it is block diffusion.
    full_attention: bool = False

    @property
    def family(self) -> Family:
        return FullAttention() if self.full_attention else BlockDiffusion()

    @property
    def canvas(self) -> int:
        """The positions that a view can hide. A response's last block may reach past `max_new_tokens`."""
        return max(self.decoding.max_new_tokens, len(self.tokens))

    @property
    def length(self) -> int:
        """The positions that its likelihood covers: the whole canvas, or in block diffusion its tokens."""
        return self.canvas if self.full_attention else len(self.tokens)

    def block(self, position: Any) -> Any:
        """The decoding block, counted from 0, of a position or of an array of them."""
        size = self.decoding.block_size
        return (self.family.prompt_in_first_block(len(self.prompt_ids), size) + position) // size


class LossBatch:
    """Tensors with an entry for each scored token. A token that several views score has one for each.

    What is left out describes one response with one view, in an epoch's first step.
    """

    def __init__(
        self,
        *,
        logprobs: Tensor,
        advantages: Tensor,
        old_logprobs: Tensor | None = None,
        view_weight: Tensor | None = None,
        group: Tensor | None = None,
        response: Tensor | None = None,
        view: Tensor | None = None,
        position: Tensor | None = None,
        length: Tensor | None = None,
        **extras: Tensor,
    ) -> None:
        for name in extras:
            require_choice("LossBatch's argument", name, get_args(Extra))
        zeros = logprobs.new_zeros(len(logprobs)).long()
        # Under the policy that is being trained, with gradient; and as it was at the epoch's start.
        self.logprobs = logprobs
        self.old_logprobs = logprobs.detach() if old_logprobs is None else old_logprobs
        self.advantages = advantages
        self.view_weight = logprobs.new_ones(len(logprobs)) if view_weight is None else view_weight
        # Numbered from 0 within the batch.
        self.group = zeros if group is None else group
        self.response = zeros if response is None else response
        # Numbered from 0 within the response.
        self.view = zeros if view is None else view
        self.position = (zeros + 1).cumsum(0) - 1 if position is None else position
        # The `Response.length` of the token's response.
        self.length = zeros + len(logprobs) if length is None else length
        self._extras = extras

    @property
    def entropy(self) -> Tensor:
        """Of the policy's whole distribution at the token, with gradient."""
        return self._extra("entropy")

    @property
    def reference_logprobs(self) -> Tensor:
        """Under the frozen weights of epoch 0."""
        return self._extra("reference_logprobs")

    @property
    def teacher_logprobs(self) -> Tensor:
        """Under the model at `trainer.teacher.path`, in the same view."""
        return self._extra("teacher_logprobs")

    @property
    def staleness_weight(self) -> Tensor:
        """The importance weight of a token that older weights drew. A loss that asks for it applies it."""
        return self._extra("staleness_weight")

    def sum(self, values: Tensor, over: Over) -> Tensor:
        """For each token, the sum of `values` over its view, its position in all views, or its response."""
        keys = self._keys(over)
        return values.new_zeros(int(keys.max()) + 1).index_add(0, keys, values)[keys]

    def mean(self, values: Tensor, over: Over) -> Tensor:
        return self.sum(values, over) / self.sum(values.new_ones(len(values)), over)

    def logsumexp(self, values: Tensor, over: Over) -> Tensor:
        keys = self._keys(over)
        room = values.new_zeros(int(keys.max()) + 1)
        largest = room.scatter_reduce(0, keys, values.detach(), "amax", include_self=False)[keys]
        return largest + self.sum((values - largest).exp(), over).log()

    def _keys(self, over: Over) -> Tensor:
        require_choice("over", over, get_args(Over))
        if over == "response":
            return self.response
        within: Tensor = getattr(self, over)
        return self.response * (within.max() + 1) + within

    def _extra(self, name: str) -> Tensor:
        if name not in self._extras:
            raise AttributeError(f'Put @rlx.loss_function(needs=["{name}"]) above a loss that reads {name}.')
        return self._extras[name]


def take_extra(batch: LossBatch, name: Extra) -> Tensor:
    """Removes it from the batch, so that a loss that has not asked for it cannot apply it a second time."""
    return batch._extras.pop(name)


def loss_function(*, needs: Sequence[Extra] = (), pools_over: Pooling = "step") -> Callable[[F], F]:
    """Declares what else a loss reads from its batch, and how far one token's loss depends on others.

    A batch is a whole optimiser step, which costs one more forward pass, unless `pools_over` promises less.
    """
    names = (needs,) if isinstance(needs, str) else tuple(needs)
    for name in names:
        require_choice("needs", name, get_args(Extra))
    require_choice("pools_over", pools_over, get_args(Pooling))

    def declare(function: F) -> F:
        vars(function)[_DECLARATION] = names, pools_over
        return function

    return declare


def declaration_of(loss: Callable[..., Any]) -> tuple[Sequence[Extra], Pooling]:
    """What `loss_function` was told of it."""
    if isinstance(loss, partial) and not hasattr(loss, _DECLARATION):
        return declaration_of(loss.func)
    return getattr(loss, _DECLARATION, ((), "step"))
