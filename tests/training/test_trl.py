"""The shipped trainers' losses and gradients on a fixed batch, against TRL's GRPOTrainer."""

import random
from dataclasses import replace

import pytest
import torch
from models.specimens import later_version, lively_model, read_weights
from training.epochs import DECODING, first_gradient, graded, train
from transformers import AutoModelForCausalLM

from rlx.config.compose import compose
from rlx.models.tokenizer import load_tokenizer
from rlx.training.scorer import Scorer
from rlx.training.trainer import Trainer
from rlx.world import World

GROUP = 3
WEIGHTED_KL = "trainer.reference_kl_coef=0.3 trainer.reference_kl_in=weighted_loss"
SEQUENCE = {"importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4}
# name: (our overrides, TRL's settings)
VARIANTS = {
    "grpo": ("trainer=grpo", {}),
    "dapo": ("trainer=dapo", {"loss_type": "dapo", "epsilon_high": 0.28}),
    "dr_grpo": ("trainer=dr_grpo", {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "gspo": ("trainer=gspo", SEQUENCE),
    "batch std, KL": (
        "trainer=grpo trainer.advantage_scale=batch_std trainer.reference_kl_coef=0.3",
        {"scale_rewards": "batch", "beta": 0.3, "use_bias_correction_kl": False},
    ),
    "gspo, weighted KL": (f"trainer=gspo {WEIGHTED_KL}", SEQUENCE | {"beta": 0.3}),
    "stale, masked": (
        f"trainer=dapo trainer.lag_cap=1.3 {WEIGHTED_KL}",
        {
            "loss_type": "dapo",
            "epsilon_high": 0.28,
            "beta": 0.3,
            "vllm_importance_sampling_mode": "token_mask",
        },
    ),
    "stale, clamped": (
        "trainer=grpo trainer.lag_cap=1.3 trainer.lag_cap_mode=clamp",
        {"vllm_importance_sampling_mode": "token_truncate"},
    ),
}


def trl_steps(start, policy, batch, cfg, fields, stale, folder):
    """TRL's advantages and loss, in one AdamW step for each group. Gives the losses and first moments."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    # TRL loads its reference from where the model came from.
    model = AutoModelForCausalLM.from_pretrained(start, dtype=torch.float32)
    model.load_state_dict(read_weights(policy))
    rollout = {
        "prompt_ids": [each.prompt_ids for each in batch],
        "completion_ids": [each.completion.tokens for each in batch],
        "logprobs": [each.completion.logprobs for each in batch],
    }
    plain = {"use_cpu": True, "bf16": False, "report_to": "none"}
    args = GRPOConfig(
        output_dir=str(folder),
        num_generations=GROUP,
        per_device_train_batch_size=GROUP,
        steps_per_generation=cfg.steps_per_epoch,
        temperature=DECODING.temperature,
        max_completion_length=DECODING.max_new_tokens,
        vllm_importance_sampling_clip_max=cfg.lag_cap,
        **plain | {"loss_type": "grpo"} | fields,
    )
    rows = [{"prompt": "unused"}] * len(batch)
    theirs = GRPOTrainer(
        model,
        reward_funcs=lambda **_: [each.grade.reward for each in batch],
        args=args,
        train_dataset=Dataset.from_list(rows),
        processing_class=load_tokenizer(start),
        rollout_func=lambda *_: rollout,
    )
    model.train()
    inputs = theirs._generate_and_score_completions(rows)
    # TRL corrects for the sampler only if that is vLLM.
    theirs.use_vllm, theirs.current_gradient_accumulation_steps = stale, 1
    optimizer, losses = (
        torch.optim.AdamW(model.parameters(), cfg.lr, eps=cfg.adam_epsilon, weight_decay=0),
        [],
    )
    for first in range(0, len(batch), GROUP):
        part = {key: each[first : first + GROUP] if each.dim() else each for key, each in inputs.items()}
        loss = theirs.compute_loss(model, part)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    moments = {name: optimizer.state[weight]["exp_avg"] for name, weight in model.named_parameters()}
    return losses, moments


@pytest.mark.parametrize("name", VARIANTS)
def test_two_steps_agree_with_trl(tmp_path, monkeypatch, name):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    overrides, fields = VARIANTS[name]
    cfg = compose(["model=smollm", *overrides.split()]).trainer
    cfg = replace(cfg, steps_per_epoch=2, lr=4e-3, adam_epsilon=1e-3, max_grad_norm=0)
    start, stale = lively_model(tmp_path / "start", "llama"), "stale" in name
    policy = later_version(start, tmp_path / "policy")
    batch = graded(start if stale else policy, [[1, 0, 0], [0.2, 0.9, 0.4]], seed=3)
    assert len({len(each.completion.tokens) for each in batch}) > 2
    trainer = Trainer(policy, cfg, World(), "float32")
    reference = Scorer(start, cfg, World(), "float32") if cfg.needs_reference else None
    ours = train(
        trainer, [replace(each, versions=[0]) for each in batch], epoch=1 + stale, reference=reference
    )
    assert 0 < ours["clip_fraction"] < 0.5
    assert (ours["capped_fraction"] > 0) == stale

    groups = [batch[:GROUP], batch[GROUP:]]
    random.Random(1).shuffle(groups)
    losses, moments = trl_steps(start, policy, groups[0] + groups[1], cfg, fields, stale, tmp_path / "trl")
    assert ours["loss"] == pytest.approx(sum(losses) / 2, abs=2e-6)
    # Adam's first moment is a weighted sum of both steps' gradients.
    gradients = {name: moment / (1 - cfg.adam_beta1) for name, moment in moments.items()}
    torch.testing.assert_close(first_gradient(trainer, tmp_path / "state"), gradients, atol=1e-5, rtol=1e-4)
