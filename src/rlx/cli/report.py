"""`rlx report`: runs side by side."""

import json as json_module
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from rlx.cli.display import print_table, table_lines
from rlx.cli.finding import each_readable, find_runs
from rlx.config.convert import build
from rlx.errors import RlxError
from rlx.launchers.status import status
from rlx.reporting.comparison import MOMENTS, Comparison, Summary
from rlx.reporting.latex import latex as as_latex
from rlx.reporting.seeds import Study
from rlx.reporting.settings import short_key, shown
from rlx.reporting.text import visible
from rlx.runs.directory import Run
from rlx.tree import grouped

log = logging.getLogger(__name__)

_LONGEST_VALUE, _MOST_SETTINGS = 40, 20


def report(
    runs: list[str],
    json: bool,
    csv: bool,
    html: Path | None,
    latex: bool = False,
    seeds: bool = False,
    baseline: list[str] | None = None,
) -> None:
    comparison = Comparison(list(each_readable(find_runs(runs), _summary).values()))
    study = Study(comparison.runs, baseline or ()) if seeds or baseline or latex else None
    if html:
        _write_page(comparison, study, html)
    if json:
        print(json_module.dumps((study or comparison).records(), indent=1))
    elif csv:
        (study or comparison).write_csv(sys.stdout)
    elif study:
        print(as_latex(study) if latex else "\n".join(_study_lines(study)))
    else:
        _print_scores(comparison)
        _print_other_settings(comparison)


def _summary(run: Run) -> Summary:
    return Summary(run, build(run.settings()), _state(run))


def _state(run: Run) -> str:
    try:
        return status(run).state
    except (RlxError, OSError) as error:
        # Its scores are still worth comparing, on a machine without Slurm or with a launch's files damaged.
        log.warning("The state of %s is unknown. %s", run.name, error)
        return "unknown"


def _write_page(comparison: Comparison, study: Study | None, file: Path) -> None:
    from rlx.reporting.page import page

    text = page(comparison, study)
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
                marked = f"{label}*" if each.dropped.get(label) else label
                yield [*own, marked, *(f"{score} @{score.epoch}" for score in moments.values())]
                own = [""] * len(own)

    settings = map(short_key, comparison.telling)
    print_table(("#", "run", *settings, "state", "epochs", "GPU h", "evaluation", *MOMENTS), list(rows()))
    if any(each.scores for each in comparison.runs):
        print("Scores are accuracy in per cent ± one standard error, @ their epoch.")
        print(*map(visible, comparison.choices_of_best), sep="\n")
    for number, each in enumerate(comparison.runs, 1):
        for note in each.notes:
            print(visible(f"#{number}: {note}."))


def _study_lines(study: Study) -> Iterator[str]:
    rows = []
    for number, row in enumerate(study.rows, 1):
        own = [str(number), *(_clipped(study.value(row, key)) for key in study.telling)]
        for label, cell in row.cells.items():
            rows.append([*own, label, len(cell.runs), cell.when, cell, study.against(row, label)])
            own = [""] * len(own)
        if not row.cells:
            rows.append([*own, "none"])
    headings = ["#", *map(short_key, study.telling), "evaluation", "seeds", "epoch", "accuracy"]
    yield from table_lines(headings + ["difference"] * bool(study.baseline), rows)
    yield from study.legend
    for number, row in enumerate(study.rows, 1):
        yield from (visible(f"#{number}: {note}.") for note in study.notes(row))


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
    return _clipped(shown(summary.settings.get(key)))


def _clipped(text: str) -> str:
    """A path's end says the most."""
    text = text.replace("\n", "\\n")
    return text if len(text) <= _LONGEST_VALUE else "..." + text[3 - _LONGEST_VALUE :]
