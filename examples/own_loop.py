"""A training loop of your own on rlx's rollouts: decoupled PPO, while sampling runs one version ahead.

    python examples/own_loop.py [MODEL_FOLDER]

SmolLM2-135M learns to name the last digit of a number, on a CPU.
"""

import random
import re
import sys
import tempfile

import torch

import rlx

TASKS, GROUP = 2, 8


def names_the_digit(prompt, completion, prompt_ids, completion_ids, **row):
    number = re.search(r"\d+", completion)
    return float(number is not None and number[0] == row["answer"])


def loss_of(batch, policy, decoding):
    rewards = batch.tensors()["rewards"].view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    completions = [episode.completion for episode in batch]
    scored = policy.logprobs([episode.prompt_ids for episode in batch], completions, decoding)
    total = 0
    for logprobs, completion, advantage in zip(scored, completions, advantages.flatten(), strict=True):
        # Older weights drew these tokens. With one step a batch, this weight is all that is left of PPO.
        weight = (logprobs.detach() - logprobs.new_tensor(completion.logprobs)).exp()
        total -= (weight * (weight <= 5) * advantage * logprobs).sum()
    return total / sum(map(len, scored))


def train(model="HuggingFaceTB/SmolLM2-135M-Instruct", steps=25, more_settings=()):
    numbers = random.Random(0).sample(range(100, 1000), steps * TASKS)
    rows = [{"question": f"The last digit of {number} is", "answer": str(number % 10)} for number in numbers]
    settings = [
        *("model=smollm", f"model.path='{model}'", "model.prompt.format=raw", "dataset.kind=text"),
        *("reward=python", f"reward.function='{__file__}:names_the_digit'", "reward.workers=1"),
        *(f"rollout.tasks={TASKS}", f"rollout.group_size={GROUP}", "rollout.staleness=1"),
        "decoding.max_new_tokens=3",
        *more_settings,
    ]
    policy = rlx.load_policy(model)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=2e-5, weight_decay=0)
    with tempfile.TemporaryDirectory() as folder, rlx.RolloutController(settings) as controller:
        controller.start_generate_loop()
        controller.submit(rows)
        for step in range(steps):
            batch = controller.prepare_batch()
            optimizer.zero_grad()
            loss_of(batch, policy, controller.decoding).backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()
            policy.save(folder)
            controller.update_weights(folder)

            tensors = batch.tensors()
            lag = step - tensors["versions"][tensors["loss_mask"] == 1].min()
            print(f"step {step}: reward {tensors['rewards'].mean():.2f}, lag {lag}", flush=True)
    return policy


if __name__ == "__main__":
    train(*sys.argv[1:2])
