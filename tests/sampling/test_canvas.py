"""Full-attention decoding: the rules on worked examples, and the engine on tiny models."""

import math
from dataclasses import replace

import pytest
from models.specimens import MASK, PAD, STOPS, lively_model, random_prompts

from rlx import Decoding, load_policy
from rlx.models.families.dream import DreamSequence
from rlx.models.families.full_attention import CanvasSequence
from rlx.sampling import engine
from rlx.sampling.sequence import Candidate, SpecialIds

STATIC = {"strategy": "low_confidence_static"}


def steps_of(scores, kind=CanvasSequence, seed=0, **settings):
    """The step map of one block whose candidates always have these scores. The last is a pad."""
    size = len(scores)
    decoding = Decoding(**{"max_new_tokens": size, "block_size": size, "steps_per_block": size} | settings)
    sequence = kind([MASK], decoding, seed, SpecialIds(MASK, {PAD}))
    while not sequence.done:
        sequence.advance(
            [Candidate(PAD if at == size else 7, 0.0, scores[at - 1], 0.0) for at in sequence.wanted]
        )
    assert sequence.tokens == [MASK, *[7] * (size - 1), PAD]
    return sequence.completion().step_map


@pytest.mark.parametrize(
    ("kind", "settings", "steps"),
    [
        (CanvasSequence, STATIC, [4, 2, 3, 1]),
        (CanvasSequence, STATIC | {"steps_per_block": 3}, [3, 1, 2, 1]),
        (CanvasSequence, STATIC | {"steps_per_block": 9}, [4, 2, 3, 1]),
        (CanvasSequence, STATIC | {"pad_target_penalty": 2}, [4, 1, 2, 3]),
        # A score at the threshold qualifies, and a dynamic step has no quota.
        (CanvasSequence, {"threshold": 0.7, "steps_per_block": 1}, [3, 1, 2, 1]),
        (DreamSequence, STATIC, [1, 4, 4, 3]),
        (DreamSequence, STATIC | {"steps_per_block": 1}, [1, 2, 2, 2]),
        (DreamSequence, {"threshold": 0.7}, [1, 2, 3, 2]),
    ],
)
def test_which_candidates_a_step_commits(kind, settings, steps):
    assert steps_of([0.1, 0.7, 0.5, 0.9], kind, **settings) == steps


def test_the_pad_penalty_also_lowers_a_negative_score():
    assert steps_of([-1.5, -1.0], target="neg_entropy", pad_target_penalty=2, **STATIC) == [1, 2]


@pytest.mark.parametrize(
    ("settings", "share"), [({"target": "random"}, 0.5), ({"alg_temp": 0.8 / math.log(3)}, 0.75)]
)
def test_random_orders(settings, share):
    firsts = [steps_of([0.9, 0.1], seed=seed, **STATIC, **settings) == [1, 2] for seed in range(1000)]
    assert sum(firsts) / 1000 == pytest.approx(share, abs=0.04)


@pytest.fixture(scope="module", params=["Dream", "llada"])
def policy(request, tmp_path_factory):
    return load_policy(lively_model(tmp_path_factory.mktemp("model"), request.param))


def test_a_cached_completion_depends_on_its_seed_and_not_on_its_neighbours(policy, monkeypatch):
    monkeypatch.setattr(engine, "CANVAS_TOKENS", 70)
    decoding = Decoding(max_new_tokens=16, threshold=0.1, stop_ids=STOPS, use_cache=True, horizon=3)
    prompts = [prompt for prompt in random_prompts([9, 1, 20, 6]) for _ in range(2)]
    together = policy.generate(prompts, decoding, seeds=range(8), concurrency=5)
    assert len({len(completion.tokens) for completion in together}) > 2
    for seed, (prompt, completion) in enumerate(zip(prompts, together, strict=True)):
        (alone,) = policy.generate([prompt], decoding, seeds=[seed])
        assert replace(completion, logprobs=[]) == replace(alone, logprobs=[])
        assert completion.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


def test_stopping_early_changes_nothing_up_to_the_end_of_the_stop_tokens_block(policy):
    prompts, decoding = [[50, 1, 2]] * 16, Decoding(max_new_tokens=10, stop_ids=[])
    stopped = policy.generate(prompts, replace(decoding, stop_ids=STOPS))
    assert {completion.stop_reason for completion in stopped} == {"stop", "length"}
    for cut, whole in zip(stopped, policy.generate(prompts, decoding), strict=True):
        assert len(whole.tokens) == 12
        end = next((i + 1 for i, token in enumerate(whole.tokens) if token in STOPS), 12)
        assert (cut.tokens, cut.tail_tokens) == (whole.tokens[:end], whole.tokens[end : end + -end % 4])
