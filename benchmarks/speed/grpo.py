"""A whole GRPO epoch on GSM8K prompts, against TRL's GRPOTrainer."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback

from rlx import Completion, load_policy
from rlx.models.network import Head
from rlx.training.trainer import Trainer
from rlx.trajectory import Grade, Trajectory
from rlx.world import World

from .against_trl import RATE, TakeTurns, trl_settings
from .measure import Bench, alternate, median, require_close, speed_up
from .runs import ResidentRun, overhead, resident_run
from .update import gradient_of, relative_error, update
from .workloads import GROUP


def reward(prompt, completion, prompt_ids, completion_ids, **_):
    """Differs within every group, so that rlx has no work of zero advantage to skip."""
    return sum(completion_ids) % 101 / 101


def grpo(bench: Bench) -> Iterator[str]:
    size, source = bench.size, bench.folder / "reward.py"
    source.write_text(inspect.getsource(reward))
    overrides = [
        *["model=smollm", "dataset=gsm8k", "reward=python", f"reward.function={source}:reward"],
        f"rollout.tasks={size.epoch_tasks}",
        f"rollout.concurrency={size.epoch_tasks * GROUP}",
        f"decoding.max_new_tokens={size.epoch_tokens}",
        # Every epoch has the same prompts.
        f"dataset.train_split='train[:{size.epoch_tasks}]'",
        "dataset.eval_split='train[-1:]'",
        f"trainer.lr={RATE}",
        *bench.grpo_overrides,
    ]
    with resident_run(bench.folder, overrides) as run:
        # It loads the models.
        run.next_epoch()
        groups = run.trajectories(1)[::GROUP]
        _check(bench, run, groups[0])
        timed = TakeTurns(run)
        longest = run.runner._cfg.decoding.max_new_tokens
        written = _run_trl(bench, run, groups, longest, bench.rounds, [timed])
        ours, theirs = timed.ours, timed.theirs
        yield speed_up(theirs, ours)
        own = [len(each.completion.tokens) for n in range(bench.rounds) for each in run.trajectories(n + 2)]
        yield f"mean response {fmean(own):.0f} tokens against {fmean(map(len, written)):.0f}"
        yield f"rlx: {overhead([cost.seconds for cost in ours], run.inside[1:])}"
        if not torch.cuda.is_available():
            # A step serves the responses that have not ended.
            stock, packed = _step_products(run, round(sum(own) / bench.rounds / longest))
            epoch, rival = median(ours).seconds, median(theirs).seconds
            yield (
                f"decoding's products take {longest * stock:.1f} s, and {longest * packed:.1f} s with packed "
                f"weights, which would give {rival / (epoch - longest * (stock - packed)):.2f}x; "
                f"if they took no time, {rival / (epoch - longest * stock):.2f}x"
            )


@torch.inference_mode()
def _step_products(run: ResidentRun, batch: int) -> list[float]:
    """Seconds for one decoding step's products: as they are, and with oneDNN's own copy of the weights."""
    network, onednn = load_policy(_model_folder(run), "float32").network, torch.ops.mkldnn
    weights = [each.weight for each in network.modules() if isinstance(each, torch.nn.Linear | Head)]
    work = [(torch.ones(batch, w.shape[1]), w, onednn._reorder_linear_weight(w, batch)) for w in weights]
    costs = alternate(
        9,
        lambda: [torch.nn.functional.linear(rows, weight).shape for rows, weight, _ in work],
        lambda: [
            onednn._linear_pointwise(rows, packed, None, "none", [], "").shape for rows, _, packed in work
        ],
    )
    return [median(each).seconds for each in costs]


def _run_trl(
    bench: Bench,
    run: ResidentRun,
    groups: Sequence[Trajectory],
    length: int,
    steps: int,
    callbacks: Sequence[TrainerCallback] = (),
) -> list[list[int]]:
    """Each step samples and trains on all of the groups' prompts. Returns what was sampled."""
    from datasets import Dataset
    from trl import GRPOTrainer

    written: list[list[int]] = []

    def rewards(completion_ids: list[list[int]], **_: Any) -> list[float]:
        written.extend(completion_ids)
        return [reward("", "", [], tokens) for tokens in completion_ids]

    folder = _model_folder(run)
    args = trl_settings(bench, len(groups), max_steps=steps, max_completion_length=length)
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, bench.size.dtype), use_kernels=False
    )
    # SmolLM2 pads with its end-of-turn token, whose embedding transformers would give no gradient.
    model.get_input_embeddings().padding_idx = None
    trainer = GRPOTrainer(
        model,
        reward_funcs=rewards,
        args=args,
        train_dataset=Dataset.from_list([{"prompt": each.prompt} for each in groups]),
        processing_class=AutoTokenizer.from_pretrained(folder, padding_side="left"),
        callbacks=list(callbacks),
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return written


def _check(bench: Bench, run: ResidentRun, first: Trajectory) -> None:
    """On a group that TRL sampled, rlx's trainer finds TRL's gradient."""
    written: list[list[int]] = []
    expected = gradient_of(lambda: written.extend(_run_trl(bench, run, [first], 4, 1)))
    group = [
        replace(
            first,
            sample=sample,
            joint=sample,
            completion=Completion(tokens=tokens, logprobs=[0.0] * len(tokens)),
            versions=[],
            grade=Grade(reward=reward("", "", [], tokens), correct=False, verdict="wrong"),
        )
        for sample, tokens in enumerate(written)
    ]
    cfg = replace(run.runner._cfg.trainer, max_logprob_gap=None)
    found = gradient_of(partial(update, Trainer(_model_folder(run), cfg, World(), bench.size.dtype), group))
    require_close("gradient", relative_error(found, expected), 1e-3 if bench.size.dtype == "float32" else 0.1)


def _model_folder(run: ResidentRun) -> Path:
    return run.runner._models.source(run.runner._cfg.agents()[0].name)
