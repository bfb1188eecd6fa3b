"""From the paths on a command line to runs."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from rlx.config.schema import Config
from rlx.config.site import site_settings
from rlx.errors import RlxError
from rlx.runs.directory import Run
from rlx.runs.manifest import DamagedFile
from rlx.tracking.store import ARTIFACTS, STORE

log = logging.getLogger(__name__)
T = TypeVar("T")


def find_runs(paths: Sequence[str]) -> list[Run]:
    """Each path is a run, or a folder of runs, which come oldest first. By default it is `runs_dir`."""
    found: list[Run] = []
    for given in paths or [str(site_settings().get("runs_dir", Config.runs_dir))]:
        path = Path(given).expanduser()
        if Run(path).exists():
            try:
                found.append(Run.open(given))
            except DamagedFile as error:
                if len(paths) == 1:
                    raise
                log.warning("Left out: %s", error)
        elif inside := list(_runs_in(path)):
            found += sorted(inside, key=lambda run: run.record["created"])
        elif not paths:
            raise RlxError(f"There are no runs in {path.absolute()}. Name a run, or the folder of your runs.")
        # The shell's runs/* names MLflow's files too.
        elif len(paths) == 1 or not path.name.startswith((STORE, ARTIFACTS)):
            raise RlxError(f"{given} is not a run directory: it has no run.json, and holds no runs.")
    if not found:
        raise RlxError("None of these paths is a run directory.")
    return list(dict.fromkeys(found))


def _runs_in(folder: Path) -> Iterator[Run]:
    for file in folder.glob("[!.]*/run.json"):
        try:
            yield Run.open(file.parent)
        except (RlxError, OSError) as error:
            log.warning("Left out: %s", error)


def each_readable(runs: Sequence[Run], read: Callable[[Run], T]) -> dict[Run, T]:
    """One damaged run is no reason to hide the others."""
    found = {}
    for run in runs:
        try:
            found[run] = read(run)
        except (RlxError, OSError) as error:
            if not found and run == runs[-1]:
                raise
            log.warning("%s is left out: %s", run.name, error)
    return found
