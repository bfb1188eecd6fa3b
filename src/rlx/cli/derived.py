"""`rlx eval` and `rlx fork`."""

import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rlx.cli.display import command, print_table
from rlx.cli.finding import find_runs
from rlx.cli.sweep import carry_out, naming
from rlx.config.convert import build
from rlx.config.derived import sweep_of
from rlx.config.secrets import hide_override
from rlx.errors import RlxError
from rlx.launchers.derived import Kind, derive
from rlx.launchers.preflight import Preflight, Request, refuse_shared_directories
from rlx.reporting.comparison import Score
from rlx.runs.directory import Run
from rlx.runs.evaluations import evaluations
from rlx.runs.kept import choose_epochs
from rlx.runs.metrics import accuracies, dropped_note
from rlx.runs.origin import Origin, evaluated_run, origin_of

log = logging.getLogger(__name__)


def evaluate(runs: list[str], overrides: list[str], epoch: str) -> None:
    with _requests("evaluation", [*runs, *overrides], epoch) as requests:
        results = carry_out(requests)
    _print_scores([request.run for request in requests if request.run.exists()])
    _fail_with_any(results)


def fork(runs: list[str], overrides: list[str], epoch: str) -> None:
    with _requests("fork", [*runs, *overrides], epoch) as requests:
        for request in requests:
            origin = origin_of(request.run) if request.run.exists() else Origin(**request.pins.origin or {})
            log.info("%s is %s, and trains to epoch %d.", request.run.name, origin, request.cfg.epochs)
        _fail_with_any(carry_out(requests))


def _fail_with_any(results: Sequence[object]) -> None:
    if failures := [str(result) for result in results if isinstance(result, RlxError)]:
        raise RlxError("\n".join(failures))


@contextmanager
def _requests(kind: Kind, words: Sequence[str], epochs: str) -> Iterator[list[Request]]:
    """One for each run, epoch and point of the sweep. All are checked before any is started."""
    # A run's own name may hold an equals sign.
    paths = [
        word for word in words if not re.match(r"[+~]*[\w.@-]+=|~\w+\.", word) or Run(Path(word)).exists()
    ]
    if not paths:
        raise RlxError("Name a run directory, or a folder of runs, before the settings.")
    parents, sweep = find_runs(paths), sweep_of([word for word in words if word not in paths])
    shared = set(sweep[0]).intersection(*sweep)
    requests, names = [], []
    with tempfile.TemporaryDirectory(prefix="rlx-") as scratch:
        preflight = Preflight(Path(scratch))
        for parent in parents:
            for epoch in choose_epochs(parent, build(parent.settings()), epochs):
                for overrides in sweep:
                    own = " ".join(hide_override(item) for item in overrides if item not in shared)
                    names.append(name := f"{parent.name} @{epoch} {own}".strip())
                    with naming(name if len(parents) * len(sweep) > 1 else ""):
                        request = derive(preflight, kind, parent, epoch, overrides)
                    named = any(item.startswith("name=") for item in overrides)
                    requests.append(replace(request, label=own if len(parents) == 1 and not named else ""))
        refuse_shared_directories(requests, names)
        yield requests


def _print_scores(asked: Sequence[Run]) -> None:
    rows, notes, places = [], [], {run.path for run in asked}
    parents = list(dict.fromkeys(filter(None, map(evaluated_run, asked))))
    for parent in parents:
        for each in evaluations(parent):
            if each.launch.run.path not in places or not each.report:
                continue
            values, epoch = each.report.values, each.origin.epoch
            for label, by_epoch in accuracies([each.report]).items():
                own = {key.removeprefix(f"eval/{label}/"): value for key, value in values.items()}
                score = Score(epoch, by_epoch[epoch], own.get("accuracy_stderr"))
                rate = f"{own['tokens_per_step']:.2f}" if "tokens_per_step" in own else ""
                rows.append((parent.name, epoch, label, f"{own['tasks']:.0f}", score, rate))
                notes += [f"The score of {label} {note}." for note in [dropped_note(values, label)] if note]
    if rows:
        print_table(("run", "epoch", "evaluation", "tasks", "accuracy (%)", "tokens a step"), rows)
        print(*dict.fromkeys(notes), sep="\n", end="\n" * bool(notes))
        shown = parents[0].path if len(parents) == 1 else parents[0].path.parent
        print(f"Curves: {command('report', shown)} --html report.html")
