"""A merged model keeps an update that is far smaller than the steps between bfloat16 numbers."""

import shutil

import pytest
import torch
from models.specimens import as_published, lively_model, read_weights

from rlx import load_policy
from rlx.models.adapt import adapt_model
from rlx.models.checkpoint import read_checkpoint
from rlx.models.config import LoraConfig, ModelConfig
from rlx.models.lora import add_adapter, choose_adapter
from rlx.models.merging import merge
from rlx.serving.vllm import _whole_model


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("merging")
    policy = load_policy(as_published(lively_model(root / "base", "llama", hidden_size=256)), device="cpu")
    adapter = choose_adapter(policy.network, policy.checkpoint, LoraConfig(rank=4))
    add_adapter(policy.network, policy.checkpoint, adapter)
    generator = torch.Generator().manual_seed(0)
    for parameter in policy.parameters():
        parameter.data = 0.003 * torch.randn(parameter.shape, generator=generator)
    policy.save(root / "epoch")
    merge(root / "epoch", root / "final")
    return root


def kept(root, weights):
    """How far the weights have gone along the update."""
    base, exact, found = (
        torch.cat([each[name].float().flatten() for name in sorted(each) if "proj" in name])
        for each in (read_weights(root / "base"), read_weights(root / "final"), weights)
    )
    return float((found - base) @ (exact - base) / (exact - base).square().sum())


def in_bfloat16(folder):
    return load_policy(folder, "bfloat16", "cpu").network.state_dict()


def test_loading_in_bfloat16_keeps_what_the_nearest_numbers_lose(root):
    assert kept(root, {name: each.bfloat16() for name, each in read_weights(root / "final").items()}) < 0.2
    assert kept(root, in_bfloat16(root / "final")) == pytest.approx(1, abs=0.05)


def test_new_tokens_do_not_lose_it(root, tmp_path):
    adapt_model(root / "final", tmp_path, ModelConfig(special_tokens=["<tool>"]), seed=0)
    assert kept(root, in_bfloat16(tmp_path)) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("folder", ["epoch", "final"])
def test_vllm_is_given_weights_that_it_need_not_round(root, folder):
    with _whole_model(read_checkpoint(root / folder), "bfloat16") as given:
        weights = read_weights(root / given)
    assert {each.dtype for each in weights.values()} == {torch.bfloat16}
    assert kept(root, weights) == pytest.approx(1, abs=0.05)


def test_shipped_adapters_find_their_base_after_the_run_has_moved(root, tmp_path):
    run = shutil.copytree(root, tmp_path / "run", ignore=shutil.ignore_patterns("final"))
    merge(run / "epoch", run / "stages/merge", destination=run / "final")
    (run / "stages/merge").rename(run / "final")
    moved = run.rename(tmp_path / "moved")
    assert read_checkpoint(moved / "final/adapter").base == moved / "base"
