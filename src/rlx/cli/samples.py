"""`rlx samples`: what the model was asked, what it wrote, and what that earned."""

import heapq
import json as json_module
import logging
from collections.abc import Iterable, Iterator
from functools import partial

from rich.console import Console
from rich.text import Text

from rlx.config.schema import Config
from rlx.errors import RlxError, require
from rlx.reporting import samples as stored
from rlx.reporting.samples import Sample
from rlx.reporting.text import visible
from rlx.runs.directory import Run
from rlx.runs.launch import Launch
from rlx.trajectory import Trajectory

log = logging.getLogger(__name__)

_SHOWN = 5


def samples(
    path: str,
    epoch: int | None,
    version: int | None,
    task: str | None,
    evaluation: bool,
    worst: bool,
    limit: int | None,
    json: bool,
) -> None:
    require(limit is None or limit >= 1, "--limit", limit, "at least 1")
    launch = Launch.latest(Run.open(path))
    if launch is None:
        raise RlxError(f"{path} has not been launched, so it has no samples.")
    # Supervised training has only its evaluations to show.
    evaluation |= all(stage.evaluates for stage in launch.graph.stages if stage.kind == "sample")
    kind = "evaluation" if evaluation else "training"
    epochs = _choose_epochs(launch, evaluation, epoch, version, every=task is not None)

    count, tasks = 0, None if task is None else [task]

    def matching() -> Iterator[Sample]:
        nonlocal count
        for each in epochs:
            found = stored.read_samples(stored.shards(launch.run, each, evaluation), tasks)
            for sample in found if evaluation else stored.with_advantages(launch, each, found):
                if version is None or version in sample.versions:
                    count += 1
                    yield sample

    key, limit = partial(stored.rank, worst_first=worst), limit or (None if json else _SHOWN)
    chosen = heapq.nsmallest(limit, matching(), key) if limit else sorted(matching(), key=key)
    if not chosen:
        of_task = "" if task is None else f" of task {task!r}"
        raise RlxError(f"There is no {kind} sample{of_task} in {_listed(epochs)}. Leave out a filter.")
    if json:
        agents = [agent.name for agent in launch.cfg.agents()]
        for record in (record for sample in chosen for record in stored.records(sample, agents)):
            print(json_module.dumps(record))
        return
    console = Console(highlight=False, soft_wrap=True)
    for sample in chosen:
        console.print(*_lines(sample, launch.cfg), "", sep="\n")
    more = "; --limit N shows more" if count > len(chosen) else ""
    order = "worst" if worst else "best"
    log.info("%d of %d %s samples of %s, %s first%s.", len(chosen), count, kind, _listed(epochs), order, more)


def _choose_epochs(
    launch: Launch, evaluation: bool, epoch: int | None, version: int | None, every: bool
) -> list[int]:
    """Without a filter, the latest epoch that has samples."""
    kind = "evaluation" if evaluation else "training"
    available = stored.sampled_epochs(launch.run, evaluation)
    if not available:
        planned = any(each.kind == "sample" and each.evaluates == evaluation for each in launch.graph.stages)
        why = "`rlx status` shows how far it is" if planned else "Its settings draw none"
        other = " Try --eval." if not evaluation and stored.sampled_epochs(launch.run, True) else ""
        raise RlxError(f"{launch.run.name} holds no {kind} samples. {why}.{other}")
    epochs = [each for each in available if epoch in (None, each)]
    if version is not None:
        epochs = sorted(stored.epochs_drawn_by(launch, version, evaluation).intersection(epochs))
    if not epochs:
        asked = [f"{name} {at}" for name, at in (("epoch", epoch), ("weights", version)) if at is not None]
        raise RlxError(f"There are no {kind} samples of {' and '.join(asked)}, only of {_listed(available)}.")
    return epochs if every or version is not None else epochs[-1:]


def _listed(epochs: list[int]) -> str:
    if len(epochs) > 2 and epochs[-1] - epochs[0] == len(epochs) - 1:
        return f"epochs {epochs[0]} to {epochs[-1]}"
    return f"epoch{'s' * (len(epochs) > 1)} {', '.join(map(str, epochs))}"


def _lines(sample: Sample, cfg: Config) -> Iterator[Text]:
    grade, agents = sample.grade, cfg.agents()
    earned = "return" if sample.turns else "reward"
    result = f"{earned} {grade.reward:.4g}, {grade.verdict}" if grade else "not graded"
    if len(agents) == 1 and isinstance(sample.first.advantage, float):
        result += f", advantage {sample.first.advantage:+.3g}"
    style = "bold" if not grade else "bold green" if grade.correct else "bold red"
    yield Text.assemble((result, style), "  ", visible(stored.caption(sample, cfg.rollout.turns)))
    if sample.turns:
        yield from _conversation(sample.turns)
    for item in [] if sample.turns else sample.action:
        if len(agents) > 1:
            yield Text(f"  agent {agents[item.agent].name}", "bold")
        yield from _quoted("prompt", item.prompt, "dim")
        yield from _reply("completion", item)
        if item.feedback:
            yield from _quoted("feedback", item.feedback, "dim")
        if item.chunk_scores:
            yield from _quoted("judge", "\n".join(_verdicts(item, sample.detail["judge"])), "dim")
    # A program is in the completion already.
    if grade and grade.answer and "\n" not in grade.answer and grade.answer != sample.action[-1].text.strip():
        yield from _quoted("answer", grade.answer)
    if notes := list(_grader_notes(sample)):
        yield from _quoted("grader", "\n".join(notes), "dim")


def _conversation(turns: list[Trajectory]) -> Iterator[Text]:
    yield from _quoted("prompt", turns[0].prompt, "dim")
    for item in turns:
        assert item.grade
        yield from _reply(f"reply {item.turn + 1}", item)
        yield Text(f"  {'reward':<13}{item.grade.reward:.4g}", "cyan")
        if item.feedback:
            yield from _quoted("observed", item.feedback, "dim")


def _reply(label: str, item: Trajectory) -> Iterator[Text]:
    yield from _quoted(label, item.text)
    if item.completion.stop_reason == "length":
        yield Text(f"{'':15}(cut off at {len(item.completion.tokens)} tokens)", "dim")


def _quoted(label: str, text: str, style: str = "") -> Iterator[Text]:
    """Behind a rule, so that no text can pass for one of this command's own lines."""
    for number, line in enumerate(visible(text).split("\n")):
        yield Text.assemble((f"  {'' if number else label:<10} | ", "cyan"), (line, style))


def _verdicts(item: Trajectory, replies: list[list[str | None]]) -> Iterable[str]:
    """Each chunk's score, with the end of each of the judge's replies."""
    for chunk, (score, said) in enumerate(zip(item.chunk_scores, replies, strict=True), 1):
        endings = ["no reply" if reply is None else repr(reply[-40:]) for reply in said]
        yield f"chunk {chunk}: {score:+.2g}  " + ", ".join(endings)


def _grader_notes(sample: Sample) -> Iterator[str]:
    detail = sample.detail
    if "passed" in detail and "total" in detail:
        yield f"{detail['passed']} of {detail['total']} tests passed"
    errors = [each["error"] for each in (detail, *detail.get("tests", [])) if each.get("error")]
    yield from map(str, errors[:1])
    if components := detail.get("components"):
        yield ", ".join(f"{name} {value:.3g}" for name, value in components.items())
