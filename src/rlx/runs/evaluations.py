"""The evaluations that `rlx eval` adds to a run. Training and pruning never read them."""

import hashlib
import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlx.errors import RlxError
from rlx.plan import Stage
from rlx.runs.directory import Run
from rlx.runs.launch import Launch
from rlx.runs.metrics import Report, report, score_records
from rlx.runs.origin import EVALUATIONS, Origin, evaluated_run, origin_of
from rlx.runs.publish import write_json

log = logging.getLogger(__name__)

_LONGEST_LABEL = 120


@dataclass(frozen=True)
class Evaluation:
    launch: Launch
    origin: Origin

    @property
    def label(self) -> str:
        """The same for every run and epoch that is evaluated alike."""
        text = " ".join(sorted(self.origin.changes)) or "unchanged"
        if len(text) <= _LONGEST_LABEL:
            return text
        return f"{text[: _LONGEST_LABEL - 9]} {hashlib.sha256(text.encode()).hexdigest()[:8]}"

    @property
    def stage(self) -> Stage:
        """The one that holds its scores."""
        return self.launch.graph.evaluations[0]

    @cached_property
    def report(self) -> Report | None:
        """As a report of the evaluated run, whose metrics are eval/LABEL/VARIANT/NAME."""
        if not (own := report(self.launch.run, self.stage)):
            return None
        values = {key.replace("eval/", f"eval/{self.label}/", 1): value for key, value in own.values.items()}
        return Report(Stage(self.stage.name, self.origin.epoch), own.time, values)

    def records(self) -> list[dict[str, Any]]:
        launch = self.launch
        place = {"epoch": self.origin.epoch, "evaluation": self.label}
        place["path"] = f"{EVALUATIONS}/{launch.run.name}"
        return [record | place for record in score_records(launch.run, launch.cfg, launch.graph)]


def evaluations(run: Run) -> list[Evaluation]:
    """Those that have their scores, by epoch. One replaces an earlier one of its label and epoch."""
    found = []
    for file in (run.path / EVALUATIONS).glob("[!.]*/run.json"):
        try:
            launch = Launch.latest(Run.open(file.parent))
            if launch and (origin := origin_of(launch.run)) and (each := Evaluation(launch, origin)).report:
                found.append(each)
        except (RlxError, OSError) as error:
            log.warning("An evaluation of %s is left out: %s", run.name, error)
    found.sort(key=lambda each: (each.origin.epoch, each.launch.run.record["created"]))
    return list({(each.label, each.origin.epoch): each for each in found}.values())


def later_reports(run: Run) -> list[Report]:
    return [each.report for each in evaluations(run) if each.report]


def owning_launch(launch: Launch) -> Launch:
    """The launch under which results are shown: for a later evaluation, the evaluated run's."""
    parent = evaluated_run(launch.run)
    return (parent and Launch.latest(parent)) or launch


def write_scores(launch: Launch) -> None:
    """scores.json of the run, and of the run that it evaluates."""
    for each in {launch, owning_launch(launch)}:
        written = None
        # Again if another evaluation ended meanwhile, whose own writing this may have replaced.
        while written != (later := [record for one in evaluations(each.run) for record in one.records()]):
            write_json(each.run.path / "scores.json", score_records(each.run, each.cfg, each.graph) + later)
            written = later
