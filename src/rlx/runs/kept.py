"""The epochs whose weights a run still has, and choosing among them."""

import logging
from pathlib import Path

from rlx.config.schema import Config
from rlx.config.sources import sources
from rlx.config.team import Agent
from rlx.errors import RlxError
from rlx.plan import plan
from rlx.runs.directory import Run
from rlx.runs.manifest import damage, is_published
from rlx.runs.metrics import scores

log = logging.getLogger(__name__)


def kept_epochs(run: Run, cfg: Config) -> list[int]:
    trained = [epoch for epoch in run.trained() if is_published(run.weights(epoch))]
    has_start = not cfg.warm_start.steps and all(run.source(cfg, each.name).is_dir() for each in cfg.agents())
    return [0, *trained] if has_start else trained


def choose_epochs(run: Run, cfg: Config, asked: str) -> list[int]:
    """`asked` is `all`, or numbers, `best` and `last` with commas between."""
    if not (kept := kept_epochs(run, cfg)):
        raise RlxError(f"{run.path} has no weights yet. See where it stands with `rlx status`.")
    if asked == "all":
        return kept
    return list(dict.fromkeys(_choose(run, cfg, kept, word.strip()) for word in asked.split(",")))


def choose_epoch(run: Run, cfg: Config, asked: str) -> int:
    if asked == "all" or "," in asked:
        raise RlxError(f"--epoch {asked} is not possible here. Give one epoch: a number, best or last.")
    return choose_epochs(run, cfg, asked)[0]


def _choose(run: Run, cfg: Config, kept: list[int], word: str) -> int:
    if word == "last":
        return kept[-1]
    if word == "best":
        return _best(run, cfg, kept)
    if not word.isdecimal():
        raise RlxError(f"--epoch {word!r} is not an epoch. Give a number, best or last.")
    if int(word) not in kept:
        pruned = " checkpoint.keep says which survive." if int(word) in run.trained() else ""
        raise RlxError(
            f"{run.path} has no weights of epoch {word}. It has those of {', '.join(map(str, kept))}.{pruned}"
        )
    return int(word)


def _best(run: Run, cfg: Config, kept: list[int]) -> int:
    score = scores(run, plan(cfg), cfg)
    ranked = sorted(score, key=lambda epoch: (score[epoch], epoch), reverse=True)
    if (best := next((epoch for epoch in ranked if epoch in kept), None)) is None:
        raise RlxError(
            f"No kept epoch of {run.path} was evaluated in training, so none is best. Give a number."
        )
    if best != ranked[0]:
        log.warning("The best epoch, %d, was pruned. Taking the best that is kept, %d.", ranked[0], best)
    return best


def weights_of(run: Run, cfg: Config, epoch: int, agent: Agent) -> Path:
    """The folder of a kept epoch, once it is seen to be whole."""
    if epoch or cfg.warm_start.steps:
        if problem := damage(run.weights(epoch)):
            raise RlxError(f"{problem}. Restore it, or choose another epoch.")
        return run.weights(epoch) / agent.folder
    source = sources(cfg)[agent.name]
    return run.source(cfg, agent.name) if source.is_made else run.checked_model(source.key)
