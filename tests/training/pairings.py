"""Pairs to train on, and checks that supervised and preference training share."""

import json

import torch
from models.specimens import random_prompts, read_files
from training.epochs import DECODING, first_gradient

from rlx import load_policy
from rlx.training.preferences.pairs import Choice, Pair


def sampled_pairs(folders, count):
    """Two of each model's own completions for every prompt. The first is called the winner."""
    choices = []
    for agent, folder in enumerate(folders):
        prompts = random_prompts([3 + 2 * number for number in range(count)], seed=agent)
        done = load_policy(folder, device="cpu").generate([p for p in prompts for _ in range(2)], DECODING)
        choices.append(
            [
                Choice(
                    prompt_ids=prompt,
                    winner=done[2 * number],
                    loser=done[2 * number + 1],
                    prompt=f"task {number} of {agent}",
                    winner_text=f"good {agent}" + "!" * number,
                    loser_text=f"bad {agent * number}",
                )
                for number, prompt in enumerate(prompts)
            ]
        )
    return [Pair(each) for each in zip(*choices, strict=True)]


def assert_gradient(trainer, model, folder, **more):
    """The gradient of `trainer`'s only step is the one that autograd left in the stock `model`."""
    wanted = {name: each.grad for name, each in model.named_parameters() if each.grad is not None} | more
    found = first_gradient(trainer, folder)
    assert found.keys() == wanted.keys()
    size = torch.cat([each.flatten() for each in wanted.values()]).norm()
    assert size > 1e-3
    for name, gradient in found.items():
        assert (gradient - wanted[name]).norm() <= 2e-4 * wanted[name].norm() + 1e-6 * size, name


def save_all(trainers, folder):
    for place, trainer in enumerate(trainers):
        for part, write in (("weights", trainer.save_weights), ("state", trainer.save_state)):
            (folder / f"{place}/{part}").mkdir(parents=True)
            write(folder / f"{place}/{part}")
    return [read_files(part) for part in sorted(folder.glob("*/*"))]


def assert_resumes_anywhere(folder, starts, new_trainer, run):
    """`run(trainers, resume)` ends with the same bits and metrics from every snapshot that it yields."""
    trainers, stops = [new_trainer(start) for start in starts], []
    for number, last in enumerate(run(trainers, None)):
        expected = save_all(trainers, folder / f"stop{number}")
        stops.append(json.dumps(last.snapshot()))
    assert len(stops) == last.step == last.steps > 2
    for number, snapshot in enumerate(stops):
        trainers = [new_trainer(folder / f"stop{number}/{place}/weights") for place in range(len(starts))]
        for place, trainer in enumerate(trainers):
            trainer.load_state(folder / f"stop{number}/{place}/state")
        *_, resumed = run(trainers, json.loads(snapshot))
        assert resumed.metrics == last.metrics
        assert save_all(trainers, folder / f"end{number}") == expected
