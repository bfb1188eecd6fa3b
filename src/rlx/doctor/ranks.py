"""Starts the probe on ranks, as a supervisor would: `python -m rlx.doctor.ranks FOLDER KIND CHECK...`."""

import subprocess
import sys
import time
from pathlib import Path

from rlx.config.convert import build, read_yaml
from rlx.launchers.local import place_here
from rlx.launchers.placement import place_in_job
from rlx.launchers.ranks import rank_command, rank_environment


def main(folder: str, kind: str, *checks: str) -> int:
    cfg, path = build(read_yaml(Path(folder, "config.yaml"))), Path(folder)
    if kind == "local":
        place = place_here(cfg.launcher)
    else:
        place = place_in_job(cfg.resources(kind), path / "address.json")
    command = rank_command(cfg.launcher, "rlx.doctor.probe", folder, *checks)
    ranks = [
        subprocess.Popen(command, env=rank_environment(cfg.launcher, path / "code", place, index))
        for index in range(len(place.ranks))
    ]
    # The others would wait for a rank that has failed.
    while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
        time.sleep(0.2)
    for rank in ranks:
        rank.kill()
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
