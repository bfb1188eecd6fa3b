"""A TraceRL update of a block model: against dLLM-RL's layout, and in 16 steps against one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rlx import load_policy
from rlx.algorithms.method import Method
from rlx.algorithms.policy_gradient import update_policy
from rlx.training.config import MemoryConfig, TrainerConfig
from rlx.training.loop import Metrics, StepLoop
from rlx.training.trainer import Trainer
from rlx.trajectory import Trajectory
from rlx.world import World

from .measure import Bench, alternate, median, require_close, speed_up, with_spread
from .workloads import (
    BLOCK,
    GROUP,
    MASK,
    PAD,
    STATIC,
    generate,
    graded,
    random_model,
    random_prompts,
    spread,
    stock_model,
)

# As in conf/trainer/tracerl.yaml.
STEPS = 16


def make_trainer(bench: Bench, tokens_at_once: int = MemoryConfig.micro_batch_tokens) -> Trainer:
    memory = MemoryConfig(micro_batch_tokens=tokens_at_once)
    # The rate is too small to move a weight, so that every round does the same work.
    cfg = TrainerConfig(lr=1e-30, max_grad_norm=0, max_logprob_gap=None, memory=memory)
    size = bench.size
    return Trainer(random_model(bench.folder, "sdar", size.trained, size.dtype), cfg, World(), size.dtype)


def update(trainer: Trainer, trajectories: Sequence[Trajectory]) -> Metrics:
    method = Method(trainer.cfg, trainer.checkpoint.family, trainer.checkpoint.own_stop_ids)
    return update_policy(trainer, method, trajectories, STATIC, StepLoop(), epoch=1, seed=0).metrics


def gradient_of(work: Callable[[], object]) -> Tensor:
    """Every 101st number of the gradient that reaches the optimiser."""
    parts = []

    def note(optimizer: torch.optim.Optimizer, *_: object) -> None:
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        # Optimisers may group the norms' weights apart, but keep the order of those of one shape.
        weights.sort(key=lambda each: each.shape)
        parts.extend(each.grad.flatten()[::101].cpu().clone() for each in weights)

    with register_optimizer_step_pre_hook(note):
        work()
    return torch.cat(parts).double()


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())


def tracerl(bench: Bench) -> Iterator[str]:
    size = bench.size
    trainer = make_trainer(bench)
    stock = stock_model(trainer._network).train()
    if torch.cuda.is_available():
        # As rlx does there.
        stock.activation_checkpointing_enable({"use_reentrant": False})

    def ours(rows: int, trajectories: Sequence[Trajectory]) -> None:
        """With as many tokens in a pass as that many of the baseline's rows have."""
        trainer.cfg.memory.micro_batch_tokens = size.tokens_at_once * rows // size.rows_at_once
        update(trainer, trajectories)

    passes = {"full": size.rows_at_once, "quarter": size.rows_at_once // 4}
    theirs = partial(_plain_update, stock, trainer)
    sides = [partial(side, rows) for rows in passes.values() for side in (theirs, ours)]

    # Prompts are whole blocks, where upstream's grid and rlx's agree.
    few = graded(random_prompts([8, 12], GROUP), spread((4, 8), 2 * GROUP, BLOCK))
    expected, *others = (gradient_of(partial(side, few)) for side in sides)
    for found in others:
        require_close("gradient", relative_error(found, expected), 1e-4 if size.dtype == "float32" else 0.1)

    prompts = random_prompts(spread(size.prompts, size.trained_groups, BLOCK), GROUP)
    trajectories = graded(prompts, spread(size.responses, len(prompts), BLOCK))
    costs = alternate(bench.rounds, *(partial(side, trajectories) for side in sides))
    gradient_gb = 4 * sum(each.numel() for each in stock.parameters()) / 1e9
    for name, slow_costs, fast_costs in zip(passes, costs[::2], costs[1::2], strict=True):
        slow, fast = median(slow_costs), median(fast_costs)
        fast_gb, slow_gb = fast.working_gb - gradient_gb, slow.working_gb - gradient_gb
        yield f"{name} passes: {speed_up(slow_costs, fast_costs)}"
        yield f"  peak memory {fast.peak_gb:.2f} GB against {slow.peak_gb:.2f} GB"
        yield f"  without weights, gradient and Adam's state {fast_gb:.2f} GB against {slow_gb:.2f} GB"


def steps(bench: Bench) -> Iterator[str]:
    size, (groups, samples) = bench.size, bench.size.step_groups
    few = _sampled(bench, random_prompts([8, 12], GROUP), spread((8, 32), 2 * GROUP, BLOCK))
    trainer, measured = make_trainer(bench, size.tokens_at_once), {}

    def side(count: int, source: str, trajectories: Sequence[Trajectory]) -> None:
        trainer.cfg.steps_per_epoch, trainer.cfg.old_logprobs = count, source
        measured.update(update(trainer, trajectories))

    expected, found = (gradient_of(partial(side, 2, source, few)) for source in ("trainer", "sampler"))
    error = relative_error(found, expected)
    yield (
        f"with the sampler's log-probabilities, the gradient is within {error:.2g}, the gap is "
        f"{measured['logprob_gap']:.2g}, and {measured['clip_fraction']:.2%} of tokens are clipped"
    )
    require_close("gradient", error, 1e-4 if size.dtype == "float32" else 0.1)

    prompts = random_prompts(spread(size.prompts, STEPS * groups, BLOCK), samples)
    trajectories = graded(prompts, spread(size.responses, len(prompts), BLOCK), samples)
    ways = (1, "trainer"), (STEPS, "sampler"), (STEPS, "trainer")
    one, *others = alternate(bench.rounds, *(partial(side, *way, trajectories) for way in ways))
    yield f"{len(prompts)} responses in one step: {median(one).seconds:.2f} s"
    for (count, source), costs in zip(ways[1:], others, strict=True):
        ratios = [many.seconds / single.seconds for many, single in zip(costs, one, strict=True)]
        yield f"in {count} steps, with old_logprobs={source}: {with_spread(ratios)} as long"


def _sampled(bench: Bench, prompts: Sequence[list[int]], lengths: Sequence[int]) -> list[Trajectory]:
    """As `graded`, with what rlx's sampler writes from the trainer's weights."""
    size = bench.size
    policy = load_policy(random_model(bench.folder, "sdar", size.trained, size.dtype), size.dtype)
    written = zip(graded(prompts, lengths), generate(policy, prompts, lengths, STATIC), strict=True)
    return [replace(each, completion=completion) for each, completion in written]


def _plain_update(
    model: Any, trainer: Trainer, rows_at_once: int, trajectories: Sequence[Trajectory]
) -> None:
    """A padded row for each round: prompt, clean response, noised response. rlx's optimiser steps."""
    cfg, device = trainer.cfg, model.device
    start = max(len(each.prompt_ids) for each in trajectories)
    length = max(len(each.completion.tokens) for each in trajectories)
    rows = [(each, turn) for each in trajectories for turn in range(BLOCK)]
    batches = [rows[first : first + rows_at_once] for first in range(0, len(rows), rows_at_once)]

    def logprobs(batch: Sequence[tuple[Trajectory, int]]) -> tuple[Tensor, Tensor]:
        columns = zip(*(_row(each, turn, start, length) for each, turn in batch), strict=True)
        tokens, positions, scored = (torch.tensor(column, device=device) for column in columns)
        noised = torch.arange(tokens.shape[1], device=device) >= start + length
        query, key = (positions // BLOCK)[:, :, None], (positions // BLOCK)[:, None]
        visible = (key < query) & ~noised & (key >= 0) | (key == query) & (noised[:, None] == noised)
        logits = model(tokens, visible[:, None], positions.clamp(min=0), use_cache=False).logits
        targets = tokens[:, start : start + length, None]
        return logits[:, -length:].float().log_softmax(-1).gather(2, targets)[..., 0], scored

    with torch.no_grad():
        olds = [logprobs(batch)[0] for batch in batches]
    for batch, old in zip(batches, olds, strict=True):
        new, scored = logprobs(batch)
        # Half of each group is right, so these are the normalised advantages.
        advantages = new.new_tensor([[2 * each.grade.reward - 1] for each, _ in batch])
        change = (new - old).clamp(-10, 10)
        ratio = change.exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - cfg.clip, 1 + cfg.clip) * advantages)
        losses = cfg.kl_coef * ((-change).exp() - 1 + change) - gain
        trainer._engine.backward((losses * scored).sum() / length / len(rows), last=batch is batches[-1])
    trainer._engine.step()


def _row(
    trajectory: Trajectory, turn: int, start: int, length: int
) -> tuple[list[int], list[int], list[bool]]:
    """Tokens, their positions (-1 for padding), and which response tokens are scored."""
    prompt, response = trajectory.prompt_ids, trajectory.completion.tokens
    turns = [step % BLOCK for step in trajectory.completion.step_map]
    noised = [token if when < turn else MASK for token, when in zip(response, turns, strict=True)]
    before, after = start - len(prompt), length - len(response)
    places = [*range(len(prompt), len(prompt) + len(response)), *[-1] * after]
    return (
        [PAD] * before + prompt + response + [PAD] * after + noised + [PAD] * after,
        [*[-1] * before, *range(len(prompt)), *places, *places],
        [when == turn for when in turns] + [False] * after,
    )
