"""`rlx clean`: gives disk back."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from rlx.cli.display import print_table
from rlx.cli.finding import find_runs
from rlx.errors import RlxError
from rlx.launchers.ending import is_active
from rlx.reporting.text import size, visible
from rlx.runs.cleaning import freed_bytes, leftovers, spare_weights, used_by
from rlx.runs.directory import Run
from rlx.runs.launch import Launch
from rlx.runs.origin import EVALUATIONS
from rlx.runs.publish import discard


def clean(runs: list[str], weights: bool, dry_run: bool) -> None:
    launches = list(filter(None, map(Launch.latest, find_runs(runs))))
    for launch in filter(is_active, launches):
        raise RlxError(f"{launch.run.path} is active. Wait for it, or stop it with `rlx cancel`.")
    homes = {home for each in launches for home in (each.run.path.parent, each.run.path / EVALUATIONS)}
    used = used_by(Run.open(file.parent) for home in homes for file in home.glob("[!.]*/run.json"))
    removed: dict[Path, Run] = {}
    spared, states = [], []
    for launch in launches:
        run = launch.run
        waste = _unused(leftovers(run, launch.graph), used)
        spare = _unused(spare_weights(run, launch.cfg, launch.graph), used)
        removed |= dict.fromkeys(waste + spare * weights, run)
        spared += spare * (not weights)
        states += [run.state(epoch) for epoch in run.epochs() if run.state(epoch) not in removed]

    rows = [
        (run.name, each.relative_to(run.path), size(freed_bytes([each]))) for each, run in removed.items()
    ]
    if rows:
        print_table(("run", "folder", "frees"), rows)
    freed = size(freed_bytes(removed))
    for folder in () if dry_run else removed:
        discard(folder)
    print(f"{'Would free' if dry_run else 'Freed'} {freed}." if removed else "There is nothing to remove.")
    if spared:
        print(f"--weights would free {size(freed_bytes(spared))} more, in {len(spared)} older checkpoint(s).")
    if state := freed_bytes(states):
        print(f"{size(state)} of optimiser state stays, since a resume needs it.")


def _unused(folders: Iterable[Path], used: Mapping[Path, Run]) -> list[Path]:
    found = []
    for folder in folders:
        if user := next((run for place, run in used.items() if place.is_relative_to(folder)), None):
            print(visible(f"{folder} stays, since {user.name} reads it."))
        else:
            found.append(folder)
    return found
