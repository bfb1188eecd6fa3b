"""Tries a user's advantage, masking and loss on made-up responses, before anything is queued."""

import logging
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlx.algorithms.groups import form_groups
from rlx.algorithms.interfaces import Group, LossBatch
from rlx.algorithms.method import Method
from rlx.algorithms.tokens import token_indices
from rlx.models.family import Family
from rlx.sampling.decoding import Decoding
from rlx.training.config import TrainerConfig
from rlx.training.examples import Example, examples_of
from rlx.trajectory import Completion, Grade, Trajectory

log = logging.getLogger(__name__)

_PAD = 0
_LENGTHS = (12, 7, 9, 16)


def try_method(cfg: TrainerConfig, family: Family, decoding: Decoding, group_size: int = 4) -> None:
    """Raises an RlxError with the user's file and line. It needs no model."""
    method = Method(replace(cfg, min_group_accuracy=0, max_group_accuracy=1), family, [_PAD])
    trajectories = _made_up(decoding, group_size)
    groups = form_groups(trajectories, method.cfg)
    method.advantages([replace(each, components=[_AnyComponent() for _ in each.rewards]) for each in groups])

    groups = form_groups(trajectories, replace(method.cfg, drop_constant_groups=False))[:2]
    responses = [member for group in groups for member in group.members]
    examples, again = (examples_of(method.views(responses, decoding, 0), family) for _ in range(2))
    if not examples and not method.masking_plugin.is_built_in:
        raise method.masking_plugin.error("scored no token of any response. Return a view that scores some.")
    if _outline(examples) != _outline(again):
        raise method.masking_plugin.error(
            "returned other views for the same response and seed, so ranks would disagree. "
            "Draw every random number from its argument `rng`."
        )
    if examples and (cfg.loss_options or not method.loss_plugin.is_built_in):
        _try_loss(method, examples, groups, decoding)


class _AnyComponent(dict[str, float]):
    """Which parts the real reward names is not known yet."""

    def __missing__(self, name: str) -> float:
        return self.setdefault(name, random.random())

    def get(self, name: str, default: Any = None) -> Any:
        return self[name]


def _made_up(decoding: Decoding, group_size: int) -> list[Trajectory]:
    """Two groups of mixed rewards, and a constant one."""
    rng, trajectories = random.Random(0), []
    for task, rewards in enumerate([(1.0, 0.0), (0.25, 0.5, 1.0), (1.0,)]):
        for sample in range(group_size):
            length = min(_LENGTHS[(task + sample) % len(_LENGTHS)], decoding.max_new_tokens)
            # The prompt is whole blocks, so that the steps go block after block in every family.
            size, reward = decoding.block_size, rewards[sample % len(rewards)]
            steps = [position // size * size + rng.randrange(size) for position in range(length)]
            completion = Completion(
                tokens=[*rng.choices(range(2, 100), k=length - 1), _PAD],
                logprobs=[-rng.uniform(0.1, 3) for _ in range(length)],
                step_map=steps,
                stop_reason="stop",
            )
            trajectory = Trajectory(
                task=task,
                task_id=str(task),
                sample=sample,
                prompt_ids=[2 + task] * (8 + -8 % size),
                completion=completion,
                text=" ".join(["word"] * length),
                grade=Grade(reward=reward, correct=reward == 1, verdict="passed" if reward == 1 else "wrong"),
            )
            trajectories.append(trajectory)
    return trajectories


def _outline(examples: Sequence[Example]) -> list[object]:
    views = [view for example in examples for view in example.views.values()]
    parts = ((each.hidden, each.scored, each.hidden_prompt, each.weight) for each in views)
    return [np.asarray(part).tolist() for own in parts for part in own]


def _try_loss(
    method: Method, examples: Sequence[Example], groups: Sequence[Group], decoding: Decoding
) -> None:
    rng = np.random.default_rng(0)
    known = token_indices(examples, groups, method.canvas(decoding), like=torch.empty(0))
    responses = known["response"]

    def drawn(low: float, high: float, count: int = len(responses)) -> Tensor:
        return torch.tensor(rng.uniform(low, high, count), dtype=torch.float32)

    logprobs = drawn(-3, -0.1)
    signs = 1 - 2 * (responses % 2)
    known |= {
        "logprobs": logprobs,
        "advantages": signs * drawn(0.5, 1.5, int(responses.max()) + 1)[responses],
    }
    extras = {"entropy": drawn(0.1, 3), "reference_logprobs": logprobs + drawn(-0.05, 0.05)}
    extras["teacher_logprobs"] = drawn(-3, -0.1)
    known |= {name: extras[name] for name in extras if name in method.needs}
    known["staleness_weight"] = torch.ones_like(logprobs)

    # In an epoch's first step the policy has not moved. In a later one it has.
    slopes = []
    for moved in (0, drawn(-0.05, 0.05)):
        known["old_logprobs"] = logprobs + moved
        slopes.append(_losses_and_slopes(method, known)[1:])
    if not torch.cat(slopes).any():
        raise method.loss_plugin.error("has a gradient of 0 for every token, so nothing would be learnt.")

    if (known["view_weight"] != 1).any():
        doubled = known | {"view_weight": 2 * known["view_weight"]}
        if torch.equal(_losses_and_slopes(method, doubled), _losses_and_slopes(method, known)):
            log.warning(
                "%s never applies batch.view_weight, so the masking's weights are lost.", method.cfg.loss
            )

    if method.pools_over != "step":
        # One response, or every other of its views or tokens.
        part = responses == responses[0]
        if method.pools_over != "response":
            part &= (
                known["view"] - known["view"][0] if method.pools_over == "view" else torch.arange(len(part))
            ) % 2 == 0
        alone = _losses_and_slopes(method, {name: values[part] for name, values in known.items()})
        if not torch.allclose(alone, _losses_and_slopes(method, known)[:, part], rtol=1e-3, atol=1e-5):
            raise method.loss_plugin.error(
                f'declares pools_over="{method.pools_over}", but a token\'s loss depends on more, '
                "so micro-batches would change the gradient. Widen pools_over, or leave it out."
            )


def _losses_and_slopes(method: Method, known: dict[str, Tensor]) -> Tensor:
    """A row of losses, and one of slopes for each input that has a gradient."""
    inputs = {name: known[name].clone().requires_grad_() for name in ("logprobs", "entropy") if name in known}
    losses, _ = method.loss(LossBatch(**known | inputs))
    slopes = torch.autograd.grad(losses.sum(), list(inputs.values()), materialize_grads=True)
    return torch.stack([losses.detach().float(), *slopes])
