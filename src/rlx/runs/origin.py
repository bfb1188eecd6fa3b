"""Where a fork, or an evaluation that was asked for later, took its weights from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rlx.runs.directory import Run

# In a run: its later evaluations, each a run of no epochs.
EVALUATIONS = "evaluations"
# In an identity: tells a fork from a run that merely starts with the same weights.
ORIGIN = "origin"


@dataclass(frozen=True, kw_only=True)
class Origin:
    kind: Literal["fork", "evaluation"]
    # The parent's id, where it lay, and the epoch of its weights.
    id: str
    path: str
    epoch: int
    # With those of the parent's own ancestors. Tasks and random numbers go on from here.
    epochs_before: int
    # What was typed that affects results.
    changes: list[str]
    # The folders of the parent's optimiser state that a fork goes on from.
    state: list[str]
    # The parent's value of each setting that was changed only to name its weights.
    replaced: dict[str, Any]
    # Equal for parents that differ only in their seed.
    line: str

    def __str__(self) -> str:
        optimiser = "its optimiser's state" if self.state else "a new optimiser"
        return f"forked from {Path(self.path).name} at epoch {self.epoch}, with {optimiser}"


def origin_of(run: Run) -> Origin | None:
    return Origin(**found) if (found := run.pins.origin) else None


def evaluated_run(run: Run) -> Run | None:
    """The run that `run` is a later evaluation of, if it is one."""
    origin = origin_of(run)
    return Run(run.path.parents[1]) if origin and origin.kind == "evaluation" else None


def epochs_before(run: Run) -> int:
    return origin.epochs_before if (origin := origin_of(run)) else 0


def inherited_state(run: Run) -> Path:
    """A fork's own links to its parent's optimiser state, until it has saved one."""
    return run.kept_model("optimizer")


def seedless(run: Run) -> dict[str, Any]:
    """The run's identity, but equal for runs that differ only in their seed, or in their parents'."""
    origin = origin_of(run)
    aside = {"seed", *(origin.replaced if origin else ())}
    return {key: value for key, value in run.pins.identity.items() if key not in aside}
