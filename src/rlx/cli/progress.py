"""Live progress on standard error: a line for each result, and on a terminal a bar for each run."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, takewhile

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from rlx.runs.launch import Launch
from rlx.runs.metrics import Report, accuracies, dropped_note, report


@contextmanager
def progress_bars() -> Iterator[Progress]:
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    bars = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    if console.is_terminal:
        with bars:
            yield bars
    else:
        yield bars


class RunProgress:
    def __init__(self, launch: Launch, bars: Progress, named: bool) -> None:
        self.run, self.bars = launch.run, bars
        self.epochs, self.total = launch.cfg.epochs, len(launch.graph.stages)
        self.prefix = f"{launch.run.name}: " if named else ""
        self.left = list(dict.fromkeys(unit.stage for unit in launch.pending()))
        self.bar = bars.add_task("", total=self.total)

    def show(self) -> None:
        # Only stages whose inputs are there can have finished.
        waiting = set(self.left)
        for stage in list(self.left):
            if waiting.isdisjoint(stage.needs) and all(map(self.run.published, stage.units)):
                waiting.remove(stage)
                self.left.remove(stage)
                if found := report(self.run, stage):
                    self.bars.console.print(self.prefix + describe(found, self.epochs))
        doing = str(self.left[0]) if self.left else "finishing"
        self.bars.update(self.bar, completed=self.total - len(self.left), description=self.prefix + doing)


def describe(found: Report, epochs: int) -> str:
    values, epoch = found.values, f"epoch {found.stage.epoch}/{epochs}"
    if found.stage.name == "prepare":
        dropped = sum(value for key, value in values.items() if key.endswith("_dropped"))
        return "prepared" + (f"; {dropped} tasks were dropped for over-long prompts" if dropped else "")
    if found.stage.evaluates:
        scores = [_score(values, label) for label in accuracies([found])]
        return f"{epoch}  evaluation: {', '.join(scores)}"
    if found.stage.kind == "reward_model":
        pairs, right = values["reward_model/pairs"], values.get("reward_model/preference_accuracy")
        return f"{epoch}  reward model: " + (
            f"{right:.1%} of {pairs:.0f} pairs ranked right" if pairs else "no pairs"
        )
    if found.stage.epoch == 0:
        return f"warm start: {values['warm_start/steps']:.0f} steps, loss {values['warm_start/loss']:.3f}"
    parts = [epoch]
    if "train/reward" in values:
        parts += [f"reward {values['train/reward']:.3f}", f"accuracy {values['train/accuracy']:.1%}"]
    if verdicts := values.get("train/judge/verdicts"):
        parts.append(f"{values['train/judge/unreadable']:.0f} of {verdicts:.0f} verdicts unreadable")
    if values["train/steps"]:
        parts += [f"loss {values['train/loss']:.3g}", f"gradient norm {values['train/grad_norm']:.3g}"]
    else:
        cause = "no pairs" if values.get("train/pairs") == 0 else "no learning signal"
        parts.append(f"{cause}, so the weights are unchanged")
    return "  ".join(parts)


def _score(values: dict[str, float], label: str) -> str:
    """With each turn's accuracy, where there are several."""
    turns = (values.get(f"eval/{label}/turn_{turn}/accuracy") for turn in count(1))
    shown = list(takewhile(lambda value: value is not None, turns)) or [values[f"eval/{label}/accuracy"]]
    note = dropped_note(values, label)
    return f"{label} " + " then ".join(f"{value:.1%}" for value in shown) + (note and f" ({note})")
