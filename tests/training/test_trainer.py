"""A lone process's updates, against the formulas computed slowly on stock transformers models."""

import math
from dataclasses import replace

import pytest
import torch
from models.specimens import lively_model, read_files, read_weights, stock_model
from safetensors.torch import save_file
from training.epochs import DECODING, GRPO, first_gradient, graded, replay, settings, slow_loss, stored, train
from training.ranks import save

from rlx import RlxError, load_policy
from rlx.algorithms.groups import form_groups
from rlx.algorithms.supervised import warm_start
from rlx.training.config import WarmStartConfig
from rlx.training.loop import StepLoop
from rlx.training.trainer import Trainer
from rlx.world import World


@pytest.fixture(scope="module")
def sdar(tmp_path_factory):
    return lively_model(tmp_path_factory.mktemp("sdar"))


@pytest.mark.parametrize(
    ("architecture", "tied", "fields", "memory"),
    [
        ("sdar", False, {}, {}),
        ("sdar", False, {}, {"micro_batch_tokens": 1}),
        ("sdar", False, {}, {"micro_batch_tokens": 90, "gradient_checkpointing": True, "offload": True}),
        ("sdar", False, GRPO, {}),
        ("llama", True, GRPO, {}),
        ("llama", True, GRPO, {"micro_batch_tokens": 20}),
        ("qwen2", False, GRPO | {"average_over": "tokens"}, {"micro_batch_tokens": 20}),
    ],
)
def test_the_gradient_is_the_formulas_whatever_the_memory_settings(
    tmp_path, architecture, tied, fields, memory
):
    folder = lively_model(tmp_path / "model", architecture, tied)
    trajectories, cfg = graded(folder), settings(memory, max_grad_norm=0, **fields)
    trainer, stock = Trainer(folder, cfg, World(), "float32"), stock_model(folder)
    metrics = train(trainer, trajectories)
    loss = slow_loss(stock, folder, trajectories, cfg)
    loss.backward()
    expected = {name: weight.grad for name, weight in stock.named_parameters()}
    torch.testing.assert_close(first_gradient(trainer, tmp_path / "state"), expected, atol=5e-6, rtol=1e-4)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-6)
    assert metrics["grad_norm"] == pytest.approx(
        torch.nn.utils.get_total_norm(expected.values()).item(), rel=1e-4
    )
    assert metrics["logprob_gap"] < 1e-5
    assert (metrics["steps"], metrics["groups_used"]) == (1, 3)


def test_later_steps_are_clipped_and_penalised_against_the_epochs_start(sdar, tmp_path):
    trajectories = graded(sdar, [[1, 0, 0, 1, 3, 0]])
    cfg = settings(
        steps_per_epoch=3, lr=0.02, kl_coef=0.3, weight_decay=0.1, max_grad_norm=0.5, adam_beta2=0.9
    )
    trainer, stock = Trainer(sdar, cfg, World(), "float32"), stock_model(sdar)
    metrics = train(trainer, trajectories)
    assert metrics["clip_fraction"] > 0.1
    assert metrics["logprob_gap"] < 1e-5
    optimizer = torch.optim.AdamW(stock.parameters(), 0.02, (0.9, 0.9), cfg.adam_epsilon, weight_decay=0.1)
    for first in (0, 2, 4):
        (3 * slow_loss(stock, sdar, trajectories, cfg, only=trajectories[first : first + 2])).backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    trainer.save_weights(tmp_path)
    torch.testing.assert_close(read_weights(tmp_path), stock.state_dict(), atol=2e-5, rtol=0)


def test_the_order_of_trajectories_does_not_matter(sdar):
    trajectories, cfg = graded(sdar), settings(steps_per_epoch=2)
    assert form_groups(trajectories[::-1], cfg) == form_groups(trajectories, cfg)


def test_without_a_signal_nothing_changes_and_the_gap_is_still_measured(sdar, tmp_path, caplog):
    trainer = Trainer(sdar, settings(weight_decay=0.1, **GRPO), World(), "float32")
    train(trainer, graded(sdar))
    save(trainer, tmp_path / "before")
    metrics = train(trainer, graded(sdar, [[1, 1], [0, 0]]))
    save(trainer, tmp_path / "after")
    for part in ("weights", "state"):
        assert read_files(tmp_path / "before" / part) == read_files(tmp_path / "after" / part)
    assert [metrics[key] for key in ("steps", "loss", "grad_norm")] == [0, 0, 0]
    assert metrics["logprob_gap"] > 1e-3
    assert "No learning signal" in caplog.text
    assert train(trainer, [])["steps"] == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_resuming_at_any_step_is_bit_identical(sdar, tmp_path, dtype):
    cfg, trajectories = settings(steps_per_epoch=3), graded(sdar)
    trainer, snapshots = Trainer(sdar, cfg, World(), dtype), []

    def keep(loop):
        save(trainer, tmp_path / str(len(snapshots)))
        snapshots.append(stored(loop))

    keep(loop := StepLoop(may_stop=keep))
    expected = train(trainer, trajectories, loop)
    keep(loop)
    # The start, two passes for old log-probabilities, and three steps.
    assert len(snapshots) == 6
    for step, snapshot in enumerate(snapshots):
        resumed = Trainer(tmp_path / f"{step}/weights", cfg, World(), dtype)
        resumed.load_state(tmp_path / f"{step}/state")
        metrics = train(resumed, trajectories, StepLoop(snapshot))
        save(resumed, tmp_path / "resumed")
        assert metrics == pytest.approx(expected, rel=1e-5, abs=1e-6)
        if not torch.cuda.is_available():
            for part in ("weights", "state"):
                assert read_files(tmp_path / "resumed" / part) == read_files(tmp_path / "5" / part)
    with pytest.raises(RlxError, match="other data"):
        train(resumed, trajectories[:4], StepLoop(snapshots[1]))


def test_steps_too_small_for_bfloat16_add_up_in_the_masters(sdar, tmp_path):
    trainer, trajectories = (
        Trainer(sdar, settings(lr=5e-4, adam_epsilon=1e-8), World(), "bfloat16"),
        graded(sdar),
    )
    norms = []
    for _ in range(12):
        train(trainer, trajectories)
        trainer.save_weights(tmp_path)
        norms.append(read_weights(tmp_path)["model.norm.weight"])
    assert (norms[0] == 1).all()
    assert (norms[-1] != 1).any()


@pytest.mark.parametrize("rewards", [[[0, 1]], [[1, 1]]])
def test_damaged_weights_are_an_error(sdar, tmp_path, rewards):
    weights = read_weights(lively_model(tmp_path))
    weights["lm_head.weight"][3, 3] = math.nan
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(RlxError, match="non-finite log-probability"):
        train(Trainer(tmp_path, settings(), World(), "float32"), graded(sdar, rewards))


@pytest.mark.parametrize(
    ("what", "loss"),
    [("loss", lambda x: x.sum().sqrt()), ("gradient", lambda x: (x - x.detach()).sum().sqrt())],
)
def test_a_non_finite_step_is_an_error_and_is_not_applied(sdar, tmp_path, what, loss):
    trainer = Trainer(sdar, settings(), World(), "float32")
    examples = replay(trainer, graded(sdar))
    with pytest.raises(RlxError, match=f"non-finite {what}"):
        trainer.step(examples, DECODING, lambda _, x: (loss(x), {}))
    trainer.save_weights(tmp_path)
    torch.testing.assert_close(read_weights(tmp_path), read_weights(sdar), atol=0, rtol=0)


@pytest.mark.parametrize("architecture", ["sdar", "llama", "Dream", "llada"])
def test_a_warm_start_learns_its_examples_and_stops_there(tmp_path, architecture):
    examples = [([40] * length, [*range(50 + length, 55 + length), 0]) for length in range(1, 5)]
    examples = [([30 + len(prompt), *prompt], solution) for prompt, solution in examples]
    cfg = WarmStartConfig(steps=300, batch_size=4, lr=0.01, target_accuracy=1.0, probe_every=5)
    start = lively_model(tmp_path / "start", architecture)
    trainer = Trainer(start, replace(settings(), lr=cfg.lr), World(), "float32")
    assert warm_start(trainer, examples, cfg, DECODING, StepLoop(), seed=0)["steps"] < 300
    (tmp_path / "out").mkdir()
    trainer.save_weights(tmp_path / "out")
    prompts, solutions = zip(*examples, strict=True)
    completions = load_policy(tmp_path / "out").generate(prompts, replace(DECODING, temperature=0))
    assert tuple(completion.tokens for completion in completions) == solutions
