"""Time and memory at ten times the response length, the tasks and the shards, and under a small cache."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

from rlx import load_policy

from .measure import Bench, Cost, alternate, median, require_close, with_spread
from .runs import resident_run
from .update import make_trainer, update
from .workloads import GROUP, STATIC, generate, graded, random_model, random_prompts, spread


def length(bench: Bench) -> Iterator[str]:
    size = bench.size
    lengths = size.growth_tokens, 10 * size.growth_tokens
    prompts, what = random_prompts([size.prompts[0]], GROUP), "{} to {} tokens".format(*lengths)
    policy = load_policy(random_model(bench.folder, "sdar", size.sampled, size.dtype), size.dtype)
    sides = [partial(generate, policy, prompts, [each] * GROUP, STATIC) for each in lengths]
    sides[0]()
    yield f"sampling, {what}: {_grown(*alternate(bench.rounds, *sides))}"
    del policy, sides
    trainer = make_trainer(bench, size.tokens_at_once)
    sides = [partial(update, trainer, graded(prompts, [each] * GROUP)) for each in lengths]
    sides[0]()
    yield f"training, {what}: {_grown(*alternate(bench.rounds, *sides))}"


def cache(bench: Bench) -> Iterator[str]:
    size = bench.size
    policy = load_policy(random_model(bench.folder, "sdar", size.sampled, size.dtype), size.dtype)
    prompts = random_prompts(spread(size.prompts, 2), GROUP)
    lengths = spread((4, size.growth_tokens), len(prompts))

    def work(slots: int) -> None:
        completions = generate(policy, prompts, lengths, STATIC, slots)
        unfinished = sum(len(each.tokens) < n for each, n in zip(completions, lengths, strict=True))
        require_close("unfinished requests", unfinished, 0)

    costs = alternate(bench.rounds, partial(work, len(prompts)), partial(work, 2))
    yield f"all {len(prompts)} requests finish in 2 slots: {_grown(*costs)}"


def stages(bench: Bench) -> Iterator[str]:
    """A miniature model, so that the stages' own work shows."""
    common = ["experiment=smoke", "model=sdar", "dataset=toy", "trainer.min_group_accuracy=0"]
    with ExitStack() as stack:
        runs = []
        for tasks, shards in ((4, 2), (40, 2), (40, 20)):
            overrides = [*common, f"rollout.tasks={tasks}", f"rollout.shards={shards}"]
            runs.append(stack.enter_context(resident_run(bench.folder / f"{tasks}-{shards}", overrides)))
            runs[-1].next_epoch()
        base, more_tasks, more_shards = alternate(bench.rounds, *(run.next_epoch for run in runs))
    yield f"4 to 40 tasks: {_grown(base, more_tasks)}"
    yield f"2 to 20 shards: {_grown(more_tasks, more_shards)}"


def _grown(before: Sequence[Cost], after: Sequence[Cost]) -> str:
    ratios = [new.seconds / old.seconds for old, new in zip(before, after, strict=True)]
    old, new = median(before), median(after)
    return (
        f"{with_spread(ratios)} the time, {old.seconds:.2f} s to {new.seconds:.2f} s; "
        f"working memory {old.working_gb:.3f} to {new.working_gb:.3f} GB"
    )
