"""Pairs to train on, and checks that supervised and preference training share."""

import torch
from models.specimens import random_prompts, read_files
from training.epochs import DECODING, first_gradient, settings, stored

from rlx import load_policy
from rlx.algorithms.dpo import update_dpo
from rlx.algorithms.pairs import Choice, Pair
from rlx.algorithms.reward_model import fit
from rlx.algorithms.supervised import update_sft
from rlx.models.tokenizer import load_tokenizer
from rlx.training.loop import StepLoop
from rlx.training.scorer import Scorer
from rlx.training.trainer import Trainer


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
            (folder / f"{place}/{part}").mkdir(parents=True, exist_ok=True)
            write(folder / f"{place}/{part}")
    return [read_files(part) for part in sorted(folder.glob("*/*"))]


def assert_resumes_anywhere(folder, starts, new_trainer, run):
    """`run(trainers, loop)` ends with the same bits and metrics from wherever it can stop. Returns those."""
    trainers, stops = [new_trainer(start) for start in starts], []

    def keep(loop):
        save_all(trainers, folder / f"stop{len(stops)}")
        stops.append(stored(loop))

    metrics = run(trainers, StepLoop(may_stop=keep))
    expected = save_all(trainers, folder / "end")
    assert len(stops) >= metrics["steps"] - 1 > 1
    for number, snapshot in enumerate(stops):
        resumed = [new_trainer(folder / f"stop{number}/{place}/weights") for place in range(len(starts))]
        for place, trainer in enumerate(resumed):
            trainer.load_state(folder / f"stop{number}/{place}/state")
        assert run(resumed, StepLoop(snapshot)) == metrics
        assert save_all(resumed, folder / f"end{number}") == expected
    return stops


def learn_from_pairs(root, name, world):
    """For test_zero.py: three ZeRO-3 models live at once, and some steps have fewer responses than ranks."""
    starts = [root / "untied", root / "llada"]
    pairs = sampled_pairs(starts, 3)
    cfg = settings({"zero_stage": 3, "micro_batch_tokens": 60}, steps_per_epoch=2, max_grad_norm=0.5)
    team = [Trainer(start, cfg, world, "float32") for start in starts]
    references = [Scorer(start, cfg, world, "float32") for start in starts]
    judge = Trainer(starts[0], cfg, world, "float32", scalar_head=True)
    metrics = [
        update_sft(
            team[0], [([1, 2, first], [first, 0]) for first in range(30, 35)], DECODING, StepLoop(), seed=0
        ),
        update_dpo(team, pairs, [DECODING] * 2, StepLoop(), seed=0, references=references),
        fit(judge, load_tokenizer(starts[0]), ["aux", "main"], pairs, cfg.preferences, StepLoop(), seed=0),
    ]
    save_all([*team, judge], root / name)
    return metrics
