"""Hands metrics to Weights & Biases, in a child process, since wandb takes over the one that it runs in."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from rlx.config.tracking import WandbConfig
from rlx.errors import RlxError
from rlx.reporting.settings import flat_settings, short_label
from rlx.runs.launch import Launch
from rlx.runs.metrics import Report

# Less than a lease lasts.
_PATIENCE_S = 100


def offline_folders(folder: Path) -> list[Path]:
    return sorted(folder.glob("wandb/offline-run-*"))


def send(
    folder: Path,
    edition: int,
    items: Sequence[Report],
    launch: Launch,
    cfg: WandbConfig,
    renew: Callable[[], None],
) -> None:
    run, outcome = launch.run, launch.outcome()
    start = asdict(cfg) | {
        "id": f"{run.record['id']}-{cfg.mode}-{edition}",
        "name": (not run.copied_from and short_label(run.record.get("label", ""))) or run.name,
        "group": run.record["sweep"],
        "config": flat_settings(launch.cfg),
        "dir": str(folder),
    }
    message = {
        "start": start,
        "rows": [item.values | {"epoch": item.stage.epoch} for item in items],
        "failed": bool(outcome and outcome.state != "completed"),
    }
    # An offline folder is written again whole, and an online one holds only what W&B has or is sent again.
    for earlier in offline_folders(folder) if cfg.mode == "offline" else list(folder.glob("wandb/run-*")):
        shutil.rmtree(earlier)
    renew()
    try:
        child = subprocess.run(
            [sys.executable, "-P", str(Path(__file__).with_name("wandb_child.py"))],
            input=json.dumps(message),
            env={"WANDB_ERROR_REPORTING": "false", **os.environ},
            capture_output=True,
            text=True,
            timeout=_PATIENCE_S,
        )
    except subprocess.TimeoutExpired as error:
        raise RlxError(f"W&B did not answer in {_PATIENCE_S} s.") from error
    if child.returncode:
        raise RlxError(child.stderr.strip().rpartition("\n")[2] or f"wandb ended with {child.returncode}.")
