"""Signs in a run's metrics that its training is going badly. Each names the setting to look at."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rlx.config.schema import Config
from rlx.plan import Stage
from rlx.runs.launch import Launch
from rlx.runs.metrics import report

# One epoch is noisy, so this many are averaged at each end of the run.
_EPOCHS = 3

Epochs = Sequence[dict[str, float]]


@dataclass(frozen=True)
class Remark:
    # A few words for a table.
    sign: str
    explanation: str


def remarks(launch: Launch) -> list[Remark]:
    def read(epochs: list[int]) -> Epochs:
        return [found.values for epoch in epochs if (found := report(launch.run, Stage("train", epoch)))]

    trained = [epoch for epoch in launch.run.trained() if epoch]
    first, latest = read(trained[:-_EPOCHS][:_EPOCHS]), read(trained[-_EPOCHS:])
    signs = (_constant_groups, _cut_off, _collapsed_entropy, _growing_gap)
    return [remark for sign in signs if (remark := sign(launch.cfg, first, latest))]


def _mean(epochs: Epochs, name: str) -> float | None:
    values = [each[f"train/{name}"] for each in epochs if f"train/{name}" in each]
    return fmean(values) if values else None


def _stepped(epochs: Epochs) -> Epochs:
    """An epoch without a step has no tokens to measure."""
    return [each for each in epochs if each.get("train/steps")]


def _constant_groups(cfg: Config, first: Epochs, latest: Epochs) -> Remark | None:
    used, samples = _mean(latest, "groups_used"), _mean(latest, "samples")
    if used is None or not samples or (idle := 1 - used * cfg.joints / samples) < 0.75:
        return None
    accuracy = _mean(latest, "accuracy") or 0
    filters = cfg.trainer.min_group_accuracy > 0 or cfg.trainer.max_group_accuracy < 1
    if accuracy >= 0.8:
        advice = f"The model solves {accuracy:.0%} of these tasks, so it needs a harder `dataset`."
    elif accuracy <= 0.2:
        advice = (
            f"The model solves {accuracy:.0%} of these tasks. Read its answers with `rlx samples`. Then try "
            f"warm_start.steps, an easier `dataset`, or a rollout.group_size above {cfg.rollout.group_size}."
        )
    else:
        advice = (
            f"Raise decoding.temperature from {cfg.decoding.temperature:g}, or rollout.group_size from "
            f"{cfg.rollout.group_size}."
        )
    outside = " or lie outside trainer.min_group_accuracy and max_group_accuracy" * filters
    return Remark(
        "constant groups",
        f"{idle:.0%} of the groups have equal rewards{outside}, and teach nothing. {advice}",
    )


def _cut_off(cfg: Config, first: Epochs, latest: Epochs) -> Remark | None:
    share = _mean(latest, "truncated") or 0
    # A short task may be answered right up to the limit.
    if share <= 0.5 or (_mean(latest, "accuracy") or 0) >= 0.5:
        return None
    return Remark(
        "cut off",
        f"{share:.0%} of the responses are cut off. Raise decoding.max_new_tokens from "
        f"{cfg.decoding.max_new_tokens}. If the model never stops, look at decoding.stop_ids and "
        "model.prompt.format.",
    )


def _collapsed_entropy(cfg: Config, first: Epochs, latest: Epochs) -> Remark | None:
    before, now = _mean(_stepped(first), "entropy"), _mean(_stepped(latest), "entropy")
    if before is None or now is None or now >= before / 5:
        return None
    return Remark(
        "entropy collapsed",
        f"Entropy has fallen from {before:.2g} to {now:.2g} nats a token, so the model hardly explores. "
        f"Lower trainer.lr from {cfg.trainer.lr:g}, or raise trainer.entropy_coef.",
    )


def _growing_gap(cfg: Config, first: Epochs, latest: Epochs) -> Remark | None:
    before, now = _mean(first, "logprob_gap"), _mean(latest, "logprob_gap")
    # Rounding to bfloat16 gives a few hundredths.
    if before is None or now is None or now <= max(3 * before, 0.05):
        return None
    if cfg.rollout.staleness:
        advice = f"Lower rollout.staleness from {cfg.rollout.staleness}, or trainer.lr."
    elif cfg.decoding.use_cache:
        advice = "decoding.use_cache is approximate: turn it off, or lower trainer.lr."
    else:
        advice = "Both hold the same weights, so look at model.dtype and engine.name."
    return Remark(
        "growing gap",
        f"The gap between the sampler's and the trainer's log-probabilities has grown from {before:.2g} to "
        f"{now:.2g} nats a token. {advice}",
    )
