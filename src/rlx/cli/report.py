"""`rlx report`: runs side by side."""

import json as json_module
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from rlx.cli.display import print_table
from rlx.cli.finding import find_runs
from rlx.errors import RlxError
from rlx.launchers.slurm import SlurmError
from rlx.launchers.status import status
from rlx.reporting.comparison import MOMENTS, Comparison, Summary
from rlx.reporting.settings import short_key, shown
from rlx.runs.directory import Run
from rlx.tree import grouped

log = logging.getLogger(__name__)

_LONGEST_VALUE, _MOST_SETTINGS = 40, 20


def report(runs: list[str], json: bool, csv: bool, html: Path | None) -> None:
    comparison = Comparison([Summary(run, _state(run)) for run in find_runs(runs)])
    if html:
        _write_page(comparison, html)
    if json:
        print(json_module.dumps(comparison.records(), indent=1))
    elif csv:
        comparison.write_csv(sys.stdout)
    else:
        _print_scores(comparison)
        _print_other_settings(comparison)


def _state(run: Run) -> str:
    try:
        return status(run).state
    except SlurmError as error:
        # A copy of a run is worth comparing, too, on a machine without Slurm.
        log.warning("The state of %s is unknown. %s", run.name, error)
        return "unknown"


def _write_page(comparison: Comparison, file: Path) -> None:
    from rlx.reporting.page import page

    text = page(comparison)
    try:
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise RlxError(f"Cannot write {file}: {error.strerror}. Give --html the name of a file.") from error
    log.info("Wrote %s.", file)


def _print_scores(comparison: Comparison) -> None:
    def rows() -> Iterator[list[str]]:
        for number, each in enumerate(comparison.runs, 1):
            own = [str(number), each.run.name, *(_value(each, key) for key in comparison.telling), each.state]
            own += [f"{each.trained}/{each.cfg.epochs}", f"{each.gpu_hours:.2f}"]
            for label, moments in (each.scores or {"none": {}}).items():
                yield [*own, label, *(f"{score} @{score.epoch}" for score in moments.values())]
                own = [""] * len(own)

    settings = map(short_key, comparison.telling)
    print_table(("#", "run", *settings, "state", "epochs", "GPU h", "evaluation", *MOMENTS), list(rows()))
    if any(each.scores for each in comparison.runs):
        print("Scores are accuracy in per cent ± one standard error, @ their epoch.")


def _print_other_settings(comparison: Comparison) -> None:
    others = [key for key in comparison.differing if key not in comparison.telling]
    if others:
        print()
        rows = [(key, _who_has_what(comparison, key)) for key in others[:_MOST_SETTINGS]]
        print_table(("also different", ""), rows)
    if len(others) > _MOST_SETTINGS:
        print(f"... and {len(others) - _MOST_SETTINGS} more, which --json, --csv and --html list.")


def _who_has_what(comparison: Comparison, key: str) -> str:
    runs = dict(enumerate(comparison.runs, 1))
    groups = grouped(runs, lambda number: shown(runs[number].settings.get(key))).values()
    return ", ".join(f"{_value(runs[same[0]], key)} (#{','.join(map(str, same))})" for same in groups)


def _value(summary: Summary, key: str) -> str:
    """A path's end says the most."""
    text = shown(summary.settings.get(key)).replace("\n", "\\n")
    return text if len(text) <= _LONGEST_VALUE else "..." + text[3 - _LONGEST_VALUE :]
