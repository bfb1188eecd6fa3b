"""Drawing candidates, and choosing among them, on worked examples."""

import math
from collections import Counter

import pytest
import torch

from rlx import Decoding, RlxError
from rlx.models.families.dream import Dream
from rlx.models.families.full_attention import FullAttention
from rlx.sampling.draw import draw, draw_for
from rlx.sampling.sequence import SpecialIds
from rlx.sampling.strategies import STRATEGIES, Block

PROBABILITIES = [0.1, 0.4, 0.2, 0.3]


def draw_of(family, mask_id):
    return draw_for(family.sequence_type([1], Decoding(), 0, SpecialIds(mask_id)))


def draws(mask_id=None, **settings):
    """One for each of 1,000 evenly spaced random numbers, including both extremes."""
    uniforms = torch.linspace(0, 1 - 2**-53, 1000, dtype=torch.float64)
    return draw(
        torch.tensor(PROBABILITIES).log().expand(1000, -1) + 3, uniforms, Decoding(**settings), mask_id
    )


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, [0, 1, 2, 3]),
        ({"top_k": 2}, [1, 3]),
        ({"top_k": 99}, [0, 1, 2, 3]),
        ({"top_p": 0.75}, [1, 2, 3]),
        ({"top_p": 0.01}, [1]),
        # Top-p reads what top-k left: 4/9 + 3/9 crosses 0.75.
        ({"top_k": 3, "top_p": 0.75}, [1, 3]),
        ({"mask_id": 0}, [1, 2, 3]),
        ({"mask_id": 3}, [0, 1, 2]),
        ({"mask_id": 1, "top_k": 1}, [3]),
    ],
)
def test_filters_change_draws_and_confidence_but_not_logprobs(settings, kept):
    expected = {token: PROBABILITIES[token] / sum(PROBABILITIES[other] for other in kept) for token in kept}
    candidates = draws(strategy="entropy_bounded", **settings)
    counts = Counter(candidate.token for candidate in candidates)
    assert {token: count / 1000 for token, count in counts.items()} == pytest.approx(expected, abs=0.002)
    entropy = -sum(p * math.log(p) for p in expected.values())
    for token, *numbers in set(candidates):
        assert numbers == pytest.approx([math.log(PROBABILITIES[token]), expected[token], entropy], abs=1e-6)


@pytest.mark.parametrize(("mask_id", "token"), [(None, 1), (1, 3)])
def test_temperature_zero_reports_the_unfiltered_probability(mask_id, token):
    (candidate,) = set(draws(mask_id, temperature=0, top_k=1))
    assert candidate[:3] == pytest.approx((token, math.log(PROBABILITIES[token]), PROBABILITIES[token]))


def test_dream_applies_top_p_before_top_k():
    logits, uniforms = torch.tensor(PROBABILITIES).log().expand(50, -1), torch.linspace(0, 0.99, 50).double()
    # Among all four tokens, 0.4 + 0.3 has not yet crossed 0.75.
    candidates = draw_of(Dream, 0)(
        torch.nn.functional.pad(logits, (1, 0), value=-99), uniforms, Decoding(top_k=3, top_p=0.75)
    )
    found = {candidate.token: candidate.confidence for candidate in candidates}
    assert found == pytest.approx({2: 4 / 9, 4: 3 / 9, 3: 2 / 9})


@pytest.mark.parametrize("family", [Dream, FullAttention])
@pytest.mark.parametrize("target", ["confidence", "margin_confidence", "neg_entropy"])
def test_dream_scores_the_tempered_distribution_and_llada_the_models_own(family, target):
    tempered = [p**2 / 0.3 for p in PROBABILITIES]
    scored = tempered if family is Dream else PROBABILITIES
    expected = {
        "confidence": scored[3],
        "margin_confidence": scored[1] - scored[3],
        "neg_entropy": sum(p * math.log(p) for p in scored),
    }
    logits, decoding = (
        torch.tensor([[*PROBABILITIES, 1e-20]]).log() / 0.5,
        Decoding(temperature=0.5, target=target),
    )
    (candidate,) = draw_of(family, 4)(logits, torch.tensor([0.9]).double(), decoding)
    assert candidate[:3] == pytest.approx((3, math.log(tempered[3]), expected[target]), abs=1e-6)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_non_finite_logits_are_an_error(bad):
    with pytest.raises(RlxError, match="non-finite"):
        draw(torch.tensor([[0.0, bad]]), torch.zeros(1), Decoding(), None)


@pytest.mark.parametrize(
    ("settings", "step", "chosen"),
    [
        ({"strategy": "low_confidence_static"}, 0, [1]),
        ({"strategy": "low_confidence_static", "steps_per_block": 3}, 0, [1, 3]),
        ({"strategy": "low_confidence_static", "steps_per_block": 3}, 1, [1]),
        ({"strategy": "low_confidence_static", "block_size": 8, "steps_per_block": 1}, 0, [0, 1, 2, 3]),
        ({"strategy": "low_confidence_dynamic", "threshold": 0.4}, 0, [0, 1, 3]),
        ({"strategy": "low_confidence_dynamic", "threshold": 0.5}, 0, [1, 3]),
        ({"strategy": "low_confidence_dynamic", "threshold": 0.95}, 0, [1]),
        ({"strategy": "sequential", "steps_per_block": 2}, 0, [0, 1]),
        ({"strategy": "entropy_bounded"}, 0, [0, 2]),
        ({"strategy": "entropy_bounded", "entropy_bound": 0.01}, 0, [2]),
    ],
)
def test_strategies(settings, step, chosen):
    decoding = Decoding(**settings)
    block = Block(
        step=step,
        positions=[0, 1, 2, 3],
        tokens=[7] * 4,
        confidence=[0.5, 0.9, 0.2, 0.9],
        entropy=[0.2, 0.3, 0.1, 2.0],
        quota=decoding.quota(step),
        decoding=decoding,
    )
    assert sorted(STRATEGIES[decoding.strategy](block)) == chosen
