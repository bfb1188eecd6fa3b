"""What a launch says of a faulty advantage, masking or loss, before anything is queued."""

import pytest

from rlx import Decoding, RlxError
from rlx.algorithms.trial import try_method
from rlx.models.families.autoregressive import Autoregressive
from rlx.models.families.block_diffusion import BlockDiffusion
from rlx.models.families.full_attention import FullAttention
from rlx.training.config import TrainerConfig

ARGUMENTS = {"advantage": "group", "masking": "response, rng", "loss": "batch"}
GAIN = "batch.advantages * batch.logprobs"


def attempt(folder, kind, result, above="", family=None, **fields):
    """The function is defined on line 3, and returns on line 4."""
    text = f"import random, numpy, rlx, torch\n{above}\ndef mine({ARGUMENTS[kind]}):\n    return {result}\n"
    (folder / "mine.py").write_text(text)
    cfg = TrainerConfig(average_over="tokens", **{kind: f"{folder}/mine.py:mine"}, **fields)
    try_method(cfg, family or BlockDiffusion(), Decoding(max_new_tokens=14, block_size=4))


@pytest.mark.parametrize(
    ("kind", "result", "problem"),
    [
        ("advantage", "None", "Return a list"),
        ("advantage", "group.rewards[1:]", "3 advantages for a group of 4"),
        ("advantage", "[[1.0, 2.0] for _ in group.rewards]", "one for each token"),
        ("advantage", "[float('nan')] * 4", "NaN"),
        ("advantage", "['high'] * 4", "Return numbers"),
        ("advantage", "group.reward", "line 4: AttributeError"),
        ("advantage", "(1 / each for each in group.rewards)", "line 4: ZeroDivisionError"),
        ("masking", "rlx.View([0], [0])", "a list of rlx.View"),
        ("masking", "[([0], [0])]", "a list of rlx.View"),
        ("masking", "[]", "scored no token"),
        ("masking", "[rlx.View([0], [1])]", "scores position 1 without hiding it"),
        ("masking", "[rlx.View([0], [0, 0])]", "twice"),
        ("masking", "[rlx.View([14], [14])]", "holds 14"),
        ("masking", "[rlx.View([-1], [-1])]", "holds -1"),
        ("masking", "[rlx.View([True, False], [0])]", "booleans"),
        ("masking", "[rlx.View([0], [0], hidden_prompt=[99])]", "`hidden_prompt` holds 99"),
        ("masking", "[rlx.View([0], [0], weight=float('inf'))]", "finite"),
        ("masking", "[rlx.View([0], [0], weight=random.random())]", "its argument `rng`"),
        ("loss", f"({GAIN}).mean()", "one for each token"),
        ("loss", f"({GAIN}).tolist()", "Return a tensor"),
        ("loss", "batch.advantages * batch.old_logprobs", "no gradient"),
        ("loss", "torch.ones(len(batch.logprobs), requires_grad=True)", "gradient of 0"),
        ("loss", f"0 * {GAIN}", "gradient of 0"),
        ("loss", "batch.logprobs.log()", "NaN"),
        ("loss", "(batch.logprobs - batch.old_logprobs).abs().sqrt()", "gradient that is NaN"),
        ("loss", f"{GAIN}, {{'size': 3}}", "statistic size"),
        ("loss", f"{GAIN}, {{'reward': batch.advantages}}", "names that rlx logs"),
        ("loss", f"batch.staleness_weight * {GAIN}", "line 4: AttributeError: Put @rlx.loss_function"),
        ("loss", "batch.entropy", 'line 4: AttributeError: Put @rlx.loss_function(needs=["entropy"])'),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, kind, result, problem):
    with pytest.raises(RlxError) as error:
        attempt(tmp_path, kind, result)
    assert problem in str(error.value)
    assert f"{tmp_path}/mine.py, line {4 if 'line 4' in problem else 3}" in str(error.value)


@pytest.mark.parametrize(("declared", "pooled"), [("token", "view"), ("view", "response")])
def test_a_loss_that_pools_more_than_it_declares_is_refused(tmp_path, declared, pooled):
    result = f"batch.advantages * batch.mean(batch.logprobs, over='{pooled}').exp()"
    attempt(tmp_path, "loss", result, f"@rlx.loss_function(pools_over='{pooled}')")
    with pytest.raises(RlxError, match="micro-batches would change the gradient"):
        attempt(tmp_path, "loss", result, f"@rlx.loss_function(pools_over='{declared}')")


def test_an_advantage_meets_a_constant_group_only_if_the_run_would_give_it_one(tmp_path):
    result = "[each / (max(group.rewards) - min(group.rewards)) for each in group.rewards]"
    attempt(tmp_path, "advantage", result)
    with pytest.raises(RlxError, match="ZeroDivisionError"):
        attempt(tmp_path, "advantage", result, drop_constant_groups=False)


@pytest.mark.parametrize("family", [Autoregressive(), BlockDiffusion(), FullAttention()], ids=str)
def test_sound_functions_pass_in_every_family(tmp_path, family):
    attempt(tmp_path, "advantage", "numpy.array([each['style'] for each in group.components])", family=family)
    attempt(tmp_path, "masking", "[rlx.View(range(14), torch.arange(14))]", family=family)
    declared = "@rlx.loss_function(needs=['entropy', 'reference_logprobs'], pools_over='token')"
    attempt(tmp_path, "loss", "batch.reference_logprobs - batch.entropy", declared, family)
