import json
import shutil

import peft
import pytest
import torch
from models.specimens import as_published, lively_model, read_files, read_weights, slow_logprobs, stock_model
from safetensors.torch import load_file
from training.epochs import DECODING, GRPO, first_gradient, graded, replay, settings, train

from rlx import RlxError, load_policy
from rlx.models.adapter import is_adapter
from rlx.models.config import LoraConfig
from rlx.models.merging import merge
from rlx.models.tokenizer import load_tokenizer
from rlx.training.scorer import Scorer
from rlx.training.trainer import Trainer
from rlx.world import World


def new_trainer(folder, dtype="float32", lora=None, **options):
    cfg = settings(**GRPO, lr=0.03, max_grad_norm=0.0, lora=LoraConfig(**lora or {"rank": 2, "alpha": 6.0}))
    return Trainer(folder, cfg, World(), dtype, **options)


def saved(trainer, folder):
    folder.mkdir(parents=True)
    trainer.save_weights(folder)
    return folder


def logprobs(policy, samples):
    pairs = [each.prompt_ids for each in samples], [each.completion for each in samples]
    return torch.cat(policy.logprobs(*pairs, DECODING)).cpu()


def slow(model, samples):
    return torch.cat([slow_logprobs(model, each.prompt_ids, each.completion, DECODING) for each in samples])


def trained(root, architecture="sdar", dtype="float32", **options):
    base = lively_model(root / "base", architecture, layers=1, **options)
    trainer, samples = new_trainer(base, dtype), graded(base, [[1, 0, 0]])
    train(trainer, samples)
    return base, trainer, samples, saved(trainer, root / "epoch/weights")


@pytest.mark.parametrize(("architecture", "tied"), [("sdar", False), ("Dream", False), ("llama", True)])
def test_peft_loads_the_adapters_and_agrees_on_values_and_gradients(tmp_path, architecture, tied):
    base, _, samples, folder = trained(tmp_path, architecture, tied=tied)
    assert is_adapter(folder) and not is_adapter(base)
    theirs = peft.PeftModel.from_pretrained(stock_model(base), folder, is_trainable=True)
    expected = slow(theirs, samples)
    torch.testing.assert_close(logprobs(load_policy(folder), samples), expected, atol=1e-4, rtol=0)
    assert (expected - slow(stock_model(base), samples)).abs().max() > 0.1

    expected.sum().backward()
    trainer = new_trainer(folder)
    examples = replay(trainer, samples)
    trainer.step(examples, DECODING, lambda _, scores: (scores.sum(), {}))
    wanted = {name: p.grad for name, p in theirs.base_model.model.named_parameters() if p.requires_grad}
    assert len(wanted) == 14
    torch.testing.assert_close(first_gradient(trainer, tmp_path / "state"), wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("architecture", ["qwen2", "llada"])
def test_merging_gives_the_same_model_in_the_layout_it_came_in(tmp_path, architecture):
    base = as_published(lively_model(tmp_path / "base", architecture, layers=1))
    trainer, samples = new_trainer(base), graded(base, [[1, 0, 0]])
    train(trainer, samples)
    folder = saved(trainer, tmp_path / "weights")
    merge(folder, tmp_path / "final")
    assert {each.name for each in (tmp_path / "final").iterdir()} == {*read_files(base), "adapter"}
    before, after = read_weights(base), read_weights(tmp_path / "final")
    changed = {name for name in before if not torch.equal(before[name].float(), after[name])}
    layers = json.loads((folder / "adapter_config.json").read_text())["target_modules"]
    assert changed == {f"{layer}.weight" for layer in layers} and len(layers) == 7
    expected = logprobs(load_policy(folder), samples)
    torch.testing.assert_close(slow(stock_model(tmp_path / "final"), samples), expected, atol=1e-4, rtol=0)

    whole, sampler = new_trainer(folder, lora={"rank": None}), load_policy(folder)
    # A trainer merges on its own device, and a GPU rounds otherwise than the CPU that made final/.
    rounding = 1e-6 if torch.cuda.is_available() else 0
    torch.testing.assert_close(read_weights(saved(whole, tmp_path / "whole")), after, atol=rounding, rtol=0)
    whole.copy_weights_to(sampler)
    assert torch.equal(logprobs(sampler, samples), logprobs(load_policy(tmp_path / "whole"), samples))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_copying_loading_and_resuming_give_the_same_bits(tmp_path, dtype):
    base, trainer, samples, folder = trained(tmp_path, dtype=dtype)
    resident, loaded = load_policy(base, dtype), load_policy(folder, dtype)
    prompts = [each.prompt_ids for each in samples]
    untrained = resident.generate(prompts, DECODING)
    trainer.copy_weights_to(resident)
    drawn = resident.generate(prompts, DECODING)
    assert drawn == loaded.generate(prompts, DECODING) != untrained
    if dtype == "float32":
        scored = torch.cat(loaded.logprobs(prompts, drawn, DECODING)).tolist()
        assert scored == pytest.approx([value for each in drawn for value in each.logprobs], abs=1e-4)

    first_gradient(trainer, tmp_path / "state")
    resumed = new_trainer(folder, dtype, seed=5)
    resumed.load_state(tmp_path / "state")
    assert train(resumed, samples) == train(trainer, samples)
    assert read_files(saved(resumed, tmp_path / "a")) == read_files(saved(trainer, tmp_path / "b"))


def test_the_seed_alone_draws_the_adapters_of_the_chosen_layers(tmp_path):
    base, lora = lively_model(tmp_path / "base", layers=1), {"rank": 2, "targets": ["v_proj"]}
    first, again, other = (
        saved(new_trainer(base, lora=lora, seed=seed), tmp_path / name) / "adapter_model.safetensors"
        for name, seed in (("first", 1), ("again", 1), ("other", 2))
    )
    assert first.read_bytes() == again.read_bytes() != other.read_bytes()
    assert {name.split(".")[-3] for name in load_file(first)} == {"v_proj"}
    with pytest.raises(RlxError, match=r"targets.*q_proj"):
        new_trainer(base, lora={"rank": 2, "targets": ["v_proj", "query"]})
    with pytest.raises(RlxError, match="have rank 2"):
        new_trainer(first.parent, lora={"rank": 3})


def test_adapters_find_their_base_after_a_move_and_refuse_another(tmp_path):
    *_, samples, folder = trained(tmp_path / "run")
    expected = logprobs(load_policy(folder), samples)
    alone = shutil.copytree(folder, tmp_path / "other/epoch/weights")
    # Its relative path now leads to a different model.
    lively_model(tmp_path / "other/base", layers=2)
    assert torch.equal(logprobs(load_policy(alone), samples), expected)
    moved = (tmp_path / "run").rename(tmp_path / "moved") / "epoch/weights"
    assert torch.equal(logprobs(load_policy(moved), samples), expected)
    assert len(load_tokenizer(moved)) == 260
    with pytest.raises(RlxError, match="need the model in"):
        load_policy(alone)
    with pytest.raises(ValueError, match="base model"):
        new_trainer(moved).copy_weights_to(load_policy(tmp_path / "other/base"))
    config = moved / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_rslora": True}))
    with pytest.raises(RlxError, match="not as rlx wrote it"):
        load_policy(moved)
    (alone / "base_model.json").unlink()
    with pytest.raises(RlxError, match="Merge them with peft"):
        load_policy(alone)


@pytest.mark.parametrize("freeze_backbone", [False, True])
def test_a_scalar_head_travels_with_the_adapters(tmp_path, freeze_backbone):
    *_, samples, start = trained(tmp_path)
    trainer = new_trainer(start, scalar_head=True, freeze_backbone=freeze_backbone)
    examples = replay(trainer, samples)
    for _ in range(2):
        trainer.step(examples, DECODING, lambda _, values: ((values - 1).square().sum(), {}))
    expected = trainer.score(examples, DECODING)
    assert abs(expected[0]).min() > 0
    folder = saved(trainer, tmp_path / "value")
    merge(folder, tmp_path / "merged")
    for each in (folder, tmp_path / "merged"):
        scorer = Scorer(each, trainer.cfg, World(), "float32", scalar_head=True)
        torch.testing.assert_close(scorer.score(examples, DECODING), expected, atol=1e-5, rtol=0)
    before, after = (load_file(each / "adapter_model.safetensors") for each in (start, folder))
    assert all(torch.equal(before[name], after[name]) for name in before) == freeze_backbone
