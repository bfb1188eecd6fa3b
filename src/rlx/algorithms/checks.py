"""What a user's advantage, masking and loss may return. Anything else is refused, with its file and line."""

import re
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlx.algorithms.interfaces import Advantage, Group, LossBatch
from rlx.algorithms.replay import Prompted
from rlx.errors import RlxError
from rlx.models.views import View
from rlx.plugins import Plugin
from rlx.sampling.decoding import Decoding
from rlx.trajectory import Completion

# What rlx itself logs under train/.
_TAKEN = (
    *("loss", "grad_norm", "steps", "tokens", "logprob_gap", "staleness", "groups_used", "capped_fraction"),
    *("reward", "accuracy", "samples", "length", "truncated", "tokens_per_step", "model_reward", "turns"),
    "lr",
)


def advantages(plugin: Plugin, group: Group, per_token: bool) -> list[Advantage]:
    lengths = [len(completion.tokens) for completion in group.completions]
    # Copies, which the function may change as it likes.
    completions = [
        Completion(**{name: copy(x) for name, x in vars(each).items()}) for each in group.completions
    ]
    rewards, epoch_rewards = list(group.rewards), list(group.epoch_rewards)
    result = plugin(replace(group, rewards=rewards, epoch_rewards=epoch_rewards, completions=completions))
    entries = _listed(plugin, result, "a list with an entry for each completion")
    if len(entries) != len(lengths):
        raise plugin.error(f"returned {len(entries)} advantages for a group of {len(lengths)} completions.")
    found: list[Advantage] = []
    for entry, length in zip(entries, lengths, strict=True):
        try:
            numbers = torch.as_tensor(entry, dtype=torch.float64)
        except (TypeError, ValueError, RuntimeError):
            raise plugin.error(f"returned {entry!r:.60} as an advantage. Return numbers.") from None
        if numbers.shape not in ((), (length,)):
            raise plugin.error(
                f"returned advantages of shape {list(numbers.shape)} for a completion of {length} tokens. "
                "Return one number, or one for each token."
            )
        if numbers.dim() and not per_token:
            raise plugin.error(
                "returned an advantage for each token, which is the value model's task. Return one number "
                "for each completion, or set trainer.value.enabled=false."
            )
        if not numbers.isfinite().all():
            raise plugin.error(
                f"returned NaN or infinity for the rewards {group.rewards}. Guard its divisions."
            )
        found.append(numbers.tolist())
    return found


def views(
    plugin: Plugin, result: Any, response: Prompted, decoding: Decoding, pad_ids: Sequence[int]
) -> list[View]:
    """With their positions as arrays, and their tails spelt out."""
    prompt_ids, length = response[0], len(response[1].tokens)
    if not pad_ids:
        raise plugin.error("needs the model's end-of-text token, to fill the canvas. Set its eos_token_id.")
    canvas = [pad_ids[0]] * (decoding.max_new_tokens - length)
    found = []
    for view in _listed(plugin, result, "a list of rlx.View"):
        if not isinstance(view, View):
            raise plugin.error(f"returned {view!r:.60} in its list. Return a list of rlx.View.")
        tail = canvas if view.tail is None else list(view.tail)
        end = length + len(tail)
        # The canvas goes on to the end of a block, where it is always masked.
        hidden = _positions(
            plugin, view.hidden, "hidden", max(end, length + len(canvas)), decoding.block_size - 1
        )
        scored = _positions(plugin, view.scored, "scored", end)
        prompt = _positions(plugin, view.hidden_prompt, "hidden_prompt", len(prompt_ids))
        if len(distinct := set(scored.tolist())) < len(scored):
            raise plugin.error(
                "returned a view that scores a position twice. Raise the view's weight instead."
            )
        if shown := distinct.difference(hidden.tolist()):
            raise plugin.error(
                f"returned a view that scores position {min(shown)} without hiding it, so the model would "
                "see the token. Put every scored position in `hidden` too."
            )
        weight = _weight(plugin, view.weight, len(scored))
        found.append(View(np.unique(hidden[hidden < end]), scored, weight, np.unique(prompt), tail))
    return found


def loss(plugin: Plugin, batch: LossBatch) -> tuple[Tensor, dict[str, Tensor]]:
    shape, result = batch.logprobs.shape, plugin(batch)
    losses, statistics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(losses, Tensor) or not isinstance(statistics, Mapping):
        raise plugin.error(
            f"returned {result!r:.60}. Return a tensor with a loss for each token, alone or with a dict of "
            "statistics."
        )
    if losses.shape != shape:
        raise plugin.error(
            f"returned a loss of shape {list(losses.shape)} for {shape[0]} tokens. Return one for each "
            "token: rlx averages them, by trainer.average_over."
        )
    if not losses.requires_grad:
        raise plugin.error(
            "returned a loss with no gradient. Compute it from batch.logprobs, without detach()."
        )
    if not losses.isfinite().all():
        raise plugin.error(
            "returned a loss that is NaN or infinite. Guard its divisions, logarithms and exp()."
        )
    for name, values in statistics.items():
        if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name, re.ASCII) or name in _TAKEN:
            raise plugin.error(
                f"returned a statistic named {name!r}. Use letters, digits, - and _, and none of the names "
                f"that rlx logs: {', '.join(_TAKEN)}."
            )
        if not isinstance(values, Tensor) or values.shape != shape:
            raise plugin.error(
                f"returned the statistic {name} in another shape than a tensor of {shape[0]} tokens."
            )
        if not values.isfinite().all():
            raise plugin.error(f"returned NaN or infinity in the statistic {name}.")

    def check_gradient(gradient: Tensor) -> None:
        if not gradient.isfinite().all():
            raise plugin.error(
                "has a gradient that is NaN or infinite. Guard its roots, logarithms and divisions."
            )

    batch.logprobs.register_hook(check_gradient)
    return losses, dict(statistics)


def _listed(plugin: Plugin, result: Any, expected: str) -> list[Any]:
    is_scalar = getattr(result, "ndim", None) == 0
    if is_scalar or isinstance(result, str | Mapping) or not isinstance(result, Iterable):
        raise plugin.error(f"returned {result!r:.60}. Return {expected}.")
    # A generator runs only now, and its errors need their line too.
    return list(replace(plugin, function=lambda **_: list(result))())


def _positions(plugin: Plugin, given: Any, name: str, end: int, slack: int = 0) -> np.ndarray:
    def refuse(problem: str) -> RlxError:
        return plugin.error(f"returned a view whose `{name}` {problem}. Give positions from 0 to {end - 1}.")

    if not isinstance(given, Iterable):
        raise refuse(f"is {given!r:.60}, not a list")
    positions = np.array(given.tolist() if isinstance(given, Tensor) else list(given))
    if positions.size and (positions.ndim != 1 or positions.dtype.kind not in "iu"):
        raise refuse("holds something other than integers, such as a mask of booleans")
    if len(outside := positions[(positions < 0) | (positions >= end + slack)]):
        raise refuse(f"holds {outside[0]}")
    return positions.astype(np.int64).ravel()


def _weight(plugin: Plugin, given: Any, scored: int) -> float | np.ndarray:
    try:
        weight = np.asarray(given, dtype=float)
    except (TypeError, ValueError):
        weight = np.array(np.nan)
    if weight.shape not in ((), (scored,)) or not np.isfinite(weight).all():
        raise plugin.error(
            f"returned a view of weight {given!r:.60}. Give it a finite number, or one for each scored token."
        )
    return weight if weight.ndim else float(weight)
