"""Early stopping. Once its evaluations have stalled, a run's last epoch is that of the last of them."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rlx.config.schema import Config
from rlx.plan import Graph, Unit
from rlx.runs.directory import Run
from rlx.runs.manifest import read_object
from rlx.runs.metrics import accuracies, report
from rlx.runs.publish import write_json

log = logging.getLogger(__name__)

STOPPED = "stopped_early.json"


def stalled_at(scores: Mapping[int, float], patience: int, min_delta: float) -> int | None:
    """The epoch of the `patience`-th evaluation in a row that has not beaten the best by over `min_delta`."""
    best, waited = -math.inf, 0
    for epoch, score in scores.items():
        best, waited = (score, 0) if score > best + min_delta else (best, waited + 1)
        if waited == patience:
            return epoch
    return None


def shortened(run: Run, cfg: Config) -> Config:
    """With the epochs that the run really has."""
    if not (cfg.eval.patience and (run.path / STOPPED).exists()):
        return cfg
    return replace(cfg, epochs=min(cfg.epochs, read_object(run.path / STOPPED, ["epoch"])["epoch"]))


def stop_if_stalled(run: Run, cfg: Config, graph: Graph) -> bool:
    """Whether the run ends before `graph` does. That follows from the scores alone, whoever asks and when."""
    if not cfg.eval.patience:
        return False
    if not (run.path / STOPPED).exists():
        found = []
        # Not the extra evaluation that ends a run, or extending one would change where it stops.
        for stage in (each for each in graph.evaluations if each.epoch % cfg.eval.every == 0):
            if not (scored := report(run, stage)):
                break
            found.append(scored)
        scores = next(iter(accuracies(found).values()), {})
        if (epoch := stalled_at(scores, cfg.eval.patience, cfg.eval.min_delta)) is None:
            return False
        log.info(
            "The score has not risen in %d evaluations, so epoch %d is the last.", cfg.eval.patience, epoch
        )
        write_json(run.path / STOPPED, {"epoch": epoch})
    return shortened(run, cfg).epochs < graph.evaluations[-1].epoch


def certain(pending: Sequence[Unit], cfg: Config) -> Sequence[Unit]:
    """The units that do not wait to hear from an evaluation whether the run goes on."""
    if not cfg.eval.patience:
        return pending
    first = cfg.eval.patience * cfg.eval.every
    deciding = (unit.stage.epoch for unit in pending if unit.stage.scores and unit.stage.epoch >= first)
    last = min(deciding, default=cfg.epochs)
    return [unit for unit in pending if unit.stage.epoch <= last]
