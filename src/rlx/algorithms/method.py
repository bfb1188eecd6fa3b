"""The advantage, the masking and the loss that a trainer's settings name, built in or a user's own."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from rlx import plugins
from rlx.algorithms import checks, maskings
from rlx.algorithms.advantages import group_relative
from rlx.algorithms.averaging import group_numbers
from rlx.algorithms.interfaces import (
    Advantage,
    Extra,
    Group,
    LossBatch,
    Response,
    declaration_of,
    loss_function,
    take_extra,
)
from rlx.algorithms.losses import TokenLosses, clipped
from rlx.algorithms.objectives import (
    agrpo,
    cispo,
    diffu_grpo,
    distill,
    ebpo,
    espo,
    gdpo,
    justgrpo,
    spg,
    vrpo,
    wd1,
)
from rlx.algorithms.replay import Prompted
from rlx.errors import RlxError
from rlx.models.family import Family
from rlx.models.views import View, trace_views
from rlx.sampling.decoding import Decoding
from rlx.seeds import derive_seed
from rlx.training.config import BASIC, TrainerConfig
from rlx.training.examples import Example, Viewed
from rlx.training.scorer import Scorer
from rlx.trajectory import Completion, Trajectory, lazy_list


class Method:
    """Built-in functions get their arguments from the settings. What a user's functions return is checked.

    `pad_ids` are the model's end-of-text tokens, of which the first fills a canvas.
    """

    def __init__(self, cfg: TrainerConfig, family: Family, pad_ids: Sequence[int]) -> None:
        cfg.check_family(family)
        self.cfg = cfg = cfg.for_family(family)
        self.family, self._pad_ids = family, pad_ids

        def load(name: str, built_ins: dict[str, Callable[..., Any]], *arguments: str) -> plugins.Plugin:
            value, options = getattr(cfg, name), getattr(cfg, f"{name}_options")
            return plugins.load(f"trainer.{name}", value, built_ins, options, arguments=arguments)

        self.advantage_plugin = load("advantage", _advantages(cfg), "group")
        self.masking_plugin = load("masking", _maskings(cfg), "response", "rng")
        self.loss_plugin = loss = load("loss", _losses(cfg, family), "batch")
        self.needs, self.pools_over = declaration_of(loss.function)
        self.needs_reference = cfg.penalises_returns or "reference_logprobs" in self.needs
        self.needs_teacher = "teacher_logprobs" in self.needs
        if self.needs_teacher and not cfg.has_teacher:
            raise loss.error("needs a teacher. Set trainer.teacher.path to a hub id or a folder.")
        # These two have no ratio, which spares them a pass.
        self.needs_old = cfg.loss not in ("wd1", "spg") or cfg.replays_steps
        # Those that are logged even in an epoch without steps.
        built_in = ["kl", "clip_fraction", *["reference_kl"] * cfg.needs_reference]
        self.statistics = ["capped_fraction", *(built_in if cfg.loss == "clipped" else [])]
        # If not, a group of equal rewards can still teach something.
        self._only_advantages_teach = loss.is_built_in and not (
            cfg.value.enabled or cfg.needs_reference or self.needs_teacher or cfg.entropy_coef
        )

    def advantages(self, groups: Sequence[Group]) -> list[Advantage]:
        """For each response, group after group."""
        plugin, per_token = self.advantage_plugin, not self.cfg.value.enabled
        advantage = plugin if plugin.is_built_in else partial(checks.advantages, plugin, per_token=per_token)
        return [each for group in groups for each in advantage(group)]

    def views(self, responses: Sequence[Trajectory], decoding: Decoding, seed: int) -> Iterator[Viewed]:
        return self.views_of([(each.prompt_ids, each.completion) for each in responses], decoding, seed)

    def views_of(self, responses: Sequence[Prompted], decoding: Decoding, seed: int) -> Iterator[Viewed]:
        """A response's views are drawn only where they are read, and are the same each time."""
        seed = derive_seed(seed, "masks")
        for number, (prompt, completion) in enumerate(responses):
            draw = partial(self._draw_views, prompt, completion, decoding, derive_seed(seed, number))
            yield prompt, completion.tokens, lazy_list(draw)

    def _draw_views(
        self, prompt: list[int], completion: Completion, decoding: Decoding, seed: int
    ) -> list[View]:
        if not self.family.is_diffusion:
            return trace_views(self.family, len(prompt), completion, decoding)
        # Copies, which a masking may change as it likes.
        response = Response(
            prompt_ids=list(prompt),
            tokens=list(completion.tokens),
            step_map=list(completion.step_map),
            logprobs=list(completion.logprobs),
            decoding=copy(decoding),
            tail_tokens=list(completion.tail_tokens),
            tail_step_map=list(completion.tail_step_map),
            pad_ids=frozenset(self._pad_ids),
            full_attention=self.family.has_canvas,
        )
        plugin = self.masking_plugin
        views: list[View] = plugin(response, np.random.default_rng(seed))
        if plugin.value in BASIC:
            return views
        return checks.views(plugin, views, (prompt, completion), decoding, self._pad_ids)

    def draws(self, seed: int) -> list[int]:
        """A seed for the views of each pass. A trace is always the same, so all passes share one."""
        count = 1 if self.cfg.masking == "trace" else self.cfg.passes
        return [seed, *(derive_seed(seed, "pass", number) for number in range(1, count))]

    def canvas(self, decoding: Decoding) -> int:
        return decoding.max_new_tokens if self.family.has_canvas else 0

    def loss(self, batch: LossBatch) -> TokenLosses:
        """Each token's loss, weighted for staleness, and per-token statistics."""
        plugin = self.loss_plugin
        weight = 1.0 if "staleness_weight" in self.needs else take_extra(batch, "staleness_weight")
        result = plugin(batch) if plugin.is_built_in else checks.loss(plugin, batch)
        losses, statistics = result if isinstance(result, tuple) else (result, {})
        return weight * losses, statistics

    def pools_across(self, examples: Sequence[Example]) -> bool:
        """Whether a token's loss may depend on tokens that go through the model in another pass."""
        if self.pools_over == "response":
            return len({example.response for example in examples}) < len(examples)
        return self.pools_over == "step"

    def with_gradient(
        self, examples: Sequence[Example], advantages: Sequence[Advantage]
    ) -> Sequence[Example]:
        """Those that are worth a pass. The others count only in the loss's denominator."""
        if not self._only_advantages_teach:
            return examples
        teaches = [np.any(advantage) for advantage in advantages]
        # Once others have moved the policy, the KL penalty pulls on every response.
        return (
            [each for each in examples if teaches[each.response] or self.cfg.kl_coef] if any(teaches) else []
        )

    def groups_used(self, groups: Sequence[Group], advantages: Sequence[Advantage]) -> float:
        if not self._only_advantages_teach:
            return float(len(groups))
        pairs = zip(group_numbers(groups), advantages, strict=True)
        return float(len({group for group, advantage in pairs if np.any(advantage)}))

    def check_models(
        self,
        decoding: Decoding,
        value: Scorer | None,
        reference: Scorer | None,
        behaviour: Scorer | None,
        teacher: Scorer | None,
        stale: bool,
    ) -> None:
        self.cfg.check_old_logprobs(self.family, decoding, stale)
        if (value is not None, reference is not None) != (self.cfg.value.enabled, self.needs_reference):
            raise ValueError("A value model and a reference are given exactly if the method needs them.")
        if stale and behaviour is None and not self.cfg.replays_exactly(self.family, decoding):
            raise ValueError(
                "These views are not the sampler's: stale responses need the weights that drew them."
            )
        if teacher and teacher.checkpoint.family != self.family:
            raise RlxError(
                f"The teacher is of the {teacher.checkpoint.family} family, and cannot score the views of a "
                f"{self.family} student. Set trainer.teacher.path to a model of the student's family."
            )
        if value and value.checkpoint.family != self.family:
            raise RlxError(
                f"The value model is of the {value.checkpoint.family} family, and the policy of the "
                f"{self.family} family. Set trainer.value.path to a model of the policy's, or to null."
            )


def _advantages(cfg: TrainerConfig) -> dict[str, Callable[..., Any]]:
    return {
        "group_relative": partial(group_relative, baseline=cfg.baseline, scale=cfg.advantage_scale),
        "wd1": wd1.advantage,
        "spg": spg.advantage,
    }


def _maskings(cfg: TrainerConfig) -> dict[str, Callable[..., Any]]:
    rates = cfg.lower_p, cfg.upper_p
    masks = partial(
        maskings.random_masks, rates=rates, count=cfg.mask_times_per_sample, post_num=cfg.post_num
    )
    return {
        "trace": partial(maskings.trace, shrink=cfg.shrink, post_num=cfg.post_num),
        "random": masks,
        "coupled": partial(masks, coupled=True),
        "diffu_grpo": diffu_grpo.masking,
        "spg": spg.masking,
        "espo": espo.masking,
        "gdpo": gdpo.masking,
        "ebpo": ebpo.masking,
        "agrpo": agrpo.masking,
        "justgrpo": justgrpo.masking,
        "vrpo": vrpo.masking,
    }


def _losses(cfg: TrainerConfig, family: Family) -> dict[str, Callable[..., Any]]:
    needs: list[Extra] = ["staleness_weight"]
    reference_kl_coef = None
    if cfg.needs_reference:
        needs.append("reference_logprobs")
        # A penalty in the returns is only measured here.
        reference_kl_coef = 0.0 if cfg.penalises_returns else cfg.reference_kl_coef
    loss = partial(
        clipped,
        clip=cfg.clip,
        clip_high=cfg.clip_high,
        sequence_ratio=cfg.ratio == "sequence",
        kl_coef=cfg.kl_coef,
        sum_kl_over_view=cfg.average_over == "rows" and family.has_canvas,
        reference_kl_coef=reference_kl_coef,
        weigh_reference_kl=cfg.reference_kl_in == "weighted_loss",
    )
    declare = loss_function(needs=needs, pools_over="response" if cfg.ratio == "sequence" else "view")

    def on_elbo(loss: Callable[..., Any]) -> Callable[..., Any]:
        bound = partial(loss, clip=cfg.clip, clip_high=cfg.clip_high, reference_kl_coef=cfg.reference_kl_coef)
        return loss_function(needs=needs[1:], pools_over="response")(bound)

    return {
        "clipped": declare(loss),
        "wd1": wd1.loss,
        "spg": spg.loss,
        "espo": on_elbo(espo.loss),
        "gdpo": on_elbo(gdpo.loss),
        "ebpo": on_elbo(ebpo.loss),
        "cispo": cispo.loss,
        "distill": distill.loss,
    }
