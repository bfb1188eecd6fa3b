import json

import pytest
import torch
from models.specimens import as_published, lively_model, read_files, read_weights, slow_logprobs, stock_model
from safetensors.torch import load_file, save_file
from training.epochs import DECODING, first_gradient, graded, settings
from training.ranks import save

from rlx import RlxError, load_policy
from rlx.algorithms.replay import replayed
from rlx.models.checkpoint import read_checkpoint
from rlx.training.scorer import Scorer
from rlx.training.trainer import Trainer
from rlx.world import World


def measured(model, folder):
    pairs = [(each.prompt_ids, each.completion) for each in graded(folder, [[0, 1], [0]])]
    return pairs, replayed(model, pairs, DECODING)


def towards_one(batch, values):
    return (values - 1).square().sum(), {}


def in_token_order(examples, found):
    places = [(each.response, token) for each in examples for token in each.positions]
    values = torch.cat([torch.from_numpy(found[each.index]) for each in examples])
    return values[sorted(range(len(places)), key=places.__getitem__)]


def slow_values(model, head, pairs, monkeypatch):
    """The slow log-probabilities, with an output head whose every row is the scalar head, and no softmax."""
    model.lm_head.forward = lambda hidden: (hidden @ head.T).expand(-1, -1, model.config.vocab_size)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "log_softmax", lambda logits, _: logits * DECODING.temperature)
        return torch.cat([slow_logprobs(model, *pair, DECODING) for pair in pairs])


@pytest.mark.parametrize("architecture", ["sdar", "Dream", "llada", "llama"])
def test_values_and_gradients_match_a_stock_backbone(tmp_path, architecture, monkeypatch):
    policy = lively_model(tmp_path / "policy", architecture)
    save(Trainer(policy, settings(), World(), "float32", scalar_head=True), tmp_path)
    file = tmp_path / "weights/model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    assert torch.equal(weights["value_head.weight"], torch.zeros(1, 32))
    assert "lm_head.weight" not in map(read_checkpoint(policy).architecture.parameter_name, weights)
    head = torch.randn(1, 32, generator=torch.Generator().manual_seed(0))
    save_file(weights | {"value_head.weight": head}, file)

    trainer = Trainer(file.parent, settings(max_grad_norm=0), World(), "float32", scalar_head=True)
    pairs, examples = measured(trainer, policy)
    model = stock_model(policy)
    expected = slow_values(model, head.requires_grad_(), pairs, monkeypatch)
    values = in_token_order(examples, trainer.score(examples, DECODING))
    torch.testing.assert_close(values, expected, atol=1e-4, rtol=1e-4)
    trainer.step(examples, DECODING, towards_one)
    towards_one(None, expected)[0].backward()
    wanted = {name: each.grad for name, each in model.named_parameters() if name != "lm_head.weight"}
    wanted["value_head.weight"] = head.grad
    for name, gradient in first_gradient(trainer, tmp_path / "gradient").items():
        assert (gradient - wanted[name]).norm() <= 1e-4 * wanted.pop(name).norm(), name
    assert not wanted


@pytest.mark.parametrize(("tied", "frozen"), [(True, False), (False, True)])
def test_a_sharded_value_model_resumes_bit_for_bit_and_is_no_policy(tmp_path, tied, frozen):
    source = as_published(lively_model(tmp_path / "source", tied=tied))
    options = {"scalar_head": True, "freeze_backbone": frozen}
    first = Trainer(source, settings(), World(), "bfloat16", **options)
    _, examples = measured(first, source)
    first.step(examples, DECODING, towards_one)
    save(first, tmp_path / "half")
    second = Trainer(tmp_path / "half/weights", settings(), World(), "bfloat16", **options)
    second.load_state(tmp_path / "half/state")
    for name, trainer in (("first", first), ("second", second)):
        trainer.step(examples, DECODING, towards_one)
        save(trainer, tmp_path / name)
    for part in ("weights", "state"):
        assert read_files(tmp_path / "first" / part) == read_files(tmp_path / "second" / part)
    assert first.score(examples, DECODING)[0].dtype == "float32"

    out = tmp_path / "first/weights"
    before, after = read_weights(source), read_weights(out)
    assert after["value_head.weight"].any()
    assert all(torch.equal(before[name], after[name]) for name in before.keys() & after.keys()) == frozen
    assert json.loads((out / "model.safetensors.index.json").read_text())["weight_map"].keys() == after.keys()
    with pytest.raises(RlxError, match="value or reward model"):
        load_policy(out)


@pytest.mark.parametrize("scalar_head", [False, True])
def test_a_scorer_gives_what_the_trainer_that_saved_it_gave(tmp_path, scalar_head):
    source, cfg = lively_model(tmp_path / "source"), settings({"micro_batch_tokens": 40})
    trainer = Trainer(source, cfg, World(), "float32", scalar_head=scalar_head)
    pairs, examples = measured(trainer, source)
    trainer.step(examples, DECODING, towards_one)
    save(trainer, tmp_path)
    scorer = Scorer(tmp_path / "weights", cfg, World(), "float32", scalar_head=scalar_head)
    torch.testing.assert_close(
        scorer.score(replayed(scorer, pairs, DECODING), DECODING),
        trainer.score(examples, DECODING),
        atol=0,
        rtol=0,
    )
