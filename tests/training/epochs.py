"""Graded epochs to train on, and the loss that they should give, written out from the formulas."""

import json
from pathlib import Path

import numpy as np
import torch
from models.specimens import STOPS, random_prompts, slow_logprobs, stock_model
from safetensors.torch import load_file

from rlx import Decoding, load_policy
from rlx.algorithms.method import Method
from rlx.algorithms.policy_gradient import update_policy
from rlx.algorithms.replay import replayed
from rlx.training.config import MemoryConfig, TrainerConfig
from rlx.training.loop import StepLoop
from rlx.trajectory import Grade, Trajectory

DECODING = Decoding(max_new_tokens=10, temperature=0.8, threshold=0.08, stop_ids=STOPS)
# The third group is constant, and the last has a response of no advantage.
REWARDS = [[1, 0, 0, 1], [0.2, 0.9, 0.4], [1, 1], [0, 1, 2]]
GRPO = {
    "name": "grpo",
    "advantage_scale": "sample_std",
    "drop_constant_groups": False,
    "kl_coef": 0.0,
    "average_over": "sequences",
}
_OWN = Path(__file__).with_name("own_method.py")
OWN_METHOD = {
    "advantage": f"{_OWN}:fading",
    "masking": f"{_OWN}:fixed_views",
    "loss": f"{_OWN}:pooled",
    "loss_options": {"beta": 0.3},
}


def settings(memory=None, **fields):
    # Adam's usual epsilon would blow rounding error in a near-zero gradient up to a whole step.
    # Tests edit responses and reuse them after training, which is what the gap's limit is there to catch.
    usual = {"lr": 1e-3, "adam_epsilon": 1e-3, "max_logprob_gap": None}
    return TrainerConfig(**usual | fields, memory=MemoryConfig(**memory or {}))


def graded(folder, rewards=REWARDS, seed=0):
    prompts = random_prompts([6, 3, 8, 13][: len(rewards)], seed)
    keys = [(task, sample) for task, group in enumerate(rewards) for sample in range(len(group))]
    completions = load_policy(folder, device="cpu").generate([prompts[task] for task, _ in keys], DECODING)
    return [
        Trajectory(
            task=task,
            task_id=str(task),
            sample=sample,
            prompt_ids=prompts[task],
            completion=completion,
            grade=Grade(reward=rewards[task][sample], correct=rewards[task][sample] >= 1, verdict="wrong"),
        )
        for (task, sample), completion in zip(keys, completions, strict=True)
    ]


def method_of(trainer):
    return Method(trainer.cfg, trainer.checkpoint.family, trainer.checkpoint.own_stop_ids)


def update(trainer, trajectories, loop=None, epoch=1, decoding=DECODING, **more):
    loop = loop or StepLoop()
    return update_policy(
        trainer, method_of(trainer), trajectories, decoding, loop, epoch=epoch, seed=1, **more
    )


def train(trainer, trajectories, loop=None, **more):
    return update(trainer, trajectories, loop, **more).metrics


def stored(loop):
    """Its snapshot, as it comes back from a file."""
    return json.loads(json.dumps(loop.snapshot()))


def replay(model, trajectories):
    return replayed(model, [(each.prompt_ids, each.completion) for each in trajectories], DECODING)


def read_state(folder):
    files = folder.glob("*.safetensors")
    return {(file.stem, key): value.clone() for file in files for key, value in load_file(file).items()}


def first_gradient(trainer, folder):
    """The clipped gradient of a trainer's only step, read back from Adam's first moment."""
    folder.mkdir()
    trainer.save_state(folder)
    state = read_state(folder)
    return {
        name: value / (1 - trainer.cfg.adam_beta1) for (name, key), value in state.items() if key == "exp_avg"
    }


def slow_rows(trajectory):
    """TraceRL's rows: round r scores every block's r-th step."""
    completion, rows = trajectory.completion, {}
    steps = completion.step_map + completion.tail_step_map
    blocks = [(len(trajectory.prompt_ids) + i) // DECODING.block_size for i in range(len(steps))]
    for i in range(len(completion.tokens)):
        in_block = sorted({step for step, block in zip(steps, blocks, strict=True) if block == blocks[i]})
        rows.setdefault(in_block.index(steps[i]), []).append(i)
    return list(rows.values())


def slow_loss(model, start, trajectories, cfg, only=None):
    """The epoch's loss under `model`, with `start` as the old policy. `only` keeps some responses' terms."""
    old_model, terms = stock_model(start), []
    for each in trajectories:
        rewards = np.array([other.grade.reward for other in trajectories if other.task == each.task])
        if rewards.std() == 0 and cfg.name == "tracerl":
            continue
        spread = rewards.std() if cfg.name == "tracerl" else rewards.std(ddof=1) + 1e-4
        advantage = (each.grade.reward - rewards.mean()) / spread
        old = slow_logprobs(old_model, each.prompt_ids, each.completion, DECODING).detach()
        d = slow_logprobs(model, each.prompt_ids, each.completion, DECODING) - old
        gain = torch.minimum(d.exp() * advantage, d.exp().clamp(1 - cfg.clip, 1 + cfg.clip) * advantage)
        counts = only is None or each in only
        terms.append((each, counts * (-gain + cfg.kl_coef * ((-d).exp() - 1 + d))))
    if cfg.average_over == "rows":
        longest = max(len(loss) for _, loss in terms)
        return torch.stack(
            [loss[row].sum() / longest for each, loss in terms for row in slow_rows(each)]
        ).mean()
    if cfg.average_over == "sequences":
        return torch.stack([loss.mean() for _, loss in terms]).mean()
    return torch.cat([loss for _, loss in terms]).mean()
