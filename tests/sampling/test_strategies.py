"""A user's own unmasking rule."""

from dataclasses import replace

import pytest
import torch
from models.specimens import STOPS, lively_model, random_prompts, slow_logprobs, stock_model

from rlx import Decoding, RlxError, load_policy
from rlx.sampling.strategies import try_strategy

SCATTERED = """
def rule(block, most):
    count = len(block.positions)
    return block.rng.sample(range(count), block.rng.randint(1, min(most, count)))
"""


def with_rule(folder, text, **options):
    (folder / "rule.py").write_text(text)
    strategy = f"{folder}/rule.py:rule"
    return Decoding(max_new_tokens=16, block_size=8, strategy=strategy, strategy_options=options)


@pytest.mark.parametrize("architecture", ["sdar", "Dream", "llada"])
def test_the_training_pass_replays_a_users_order(tmp_path, architecture):
    folder, prompts = lively_model(tmp_path, architecture), random_prompts([3, 8, 13])
    policy, decoding = load_policy(folder), replace(with_rule(tmp_path, SCATTERED, most=3), stop_ids=STOPS)
    try_strategy(decoding)
    completions = policy.generate(prompts, decoding)
    assert any(each.step_map != sorted(each.step_map) for each in completions)
    replayed = policy.logprobs(prompts, completions, decoding)
    for prompt, completion, scored in zip(prompts, completions, replayed, strict=True):
        expected = slow_logprobs(stock_model(folder), prompt, completion, decoding)
        torch.testing.assert_close(scored.cpu(), expected, atol=1e-4, rtol=0)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("architecture", ["sdar", "Dream", "llada"])
def test_a_step_commits_what_the_rule_chose(tmp_path, architecture):
    decoding = replace(with_rule(tmp_path, "def rule(block):\n    return [-1]\n"), stop_ids=[])
    (completion,) = load_policy(lively_model(tmp_path, architecture)).generate([[1] * 8], decoding)
    assert completion.step_map == [*range(8, 0, -1), *range(16, 8, -1)]


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        ("[i for i, c in enumerate(block.confidence) if c > 0.9]", "line 1.*committed nothing"),
        ("block.positions[:1]", "line 1.*not the positions themselves"),
        ("[c > 0 for c in block.confidence]", "line 1.*True and False"),
        ("0", "line 1.*Return a list of indices"),
        ("[0.0]", "line 1.*Return a list of indices"),
        ("[block.scores[0]]", "line 2: AttributeError"),
    ],
)
def test_a_faulty_rule_is_named_with_its_line_before_any_model_runs(tmp_path, answer, problem):
    with pytest.raises(RlxError, match=f"rule.py, {problem}"):
        try_strategy(with_rule(tmp_path, f"def rule(block):\n    return {answer}\n"))


def test_a_missing_option_is_named(tmp_path):
    with pytest.raises(RlxError, match=r"most.*decoding\.strategy_options"):
        try_strategy(with_rule(tmp_path, SCATTERED))
