"""`rlx logs`, `rlx cancel` and `rlx resume`."""

import logging
import shutil
import sys
from pathlib import Path

from rlx.errors import RlxError
from rlx.launchers import ending
from rlx.launchers.status import status
from rlx.runs.directory import Run
from rlx.runs.launch import Launch

log = logging.getLogger(__name__)


def logs(path: str) -> None:
    run = Run.open(path)
    now = status(run)
    files: list[Path] = []
    if now.launch and now.outcome and now.outcome.log:
        files = [file for file in [now.launch.path / now.outcome.log] if file.exists()]
    elif now.launch:
        written = sorted(run.path.glob("launches/*/logs/*_log.out"), key=lambda file: file.stat().st_mtime)
        # The monitor always writes last, and has the least to say.
        working = {
            f"{job}_0_log.out" for launch in Launch.all(run) for job in (*launch.job_ids().values(), "local")
        }
        files = [file for file in written if file.name in working][-1:]
    for file in files:
        log.info("==> %s", file)
        with file.open("rb") as text:
            shutil.copyfileobj(text, sys.stdout.buffer)
    if now.outcome and now.outcome.cause:
        print(f"The run {now.outcome}")
    elif not files:
        log.info("No stage has started yet.")


def cancel(path: str) -> None:
    run = Run.open(path)
    launch = Launch.latest(run)
    if launch is None:
        raise RlxError(f"{run.path} has not been launched, so there is nothing to cancel.")
    if launch.closed.exists():
        log.info("%s has already %s", run.name, launch.outcome() or "ended")
        return
    ending.cancel(launch)
    log.info("%s: %s", run.name, launch.outcome())


def resume(path: str, overrides: list[str], update_reward: bool = False) -> None:
    from rlx.cli.sweep import carry_out
    from rlx.launchers.resume import resume_request

    (result,) = carry_out([resume_request(Run.open(path), overrides, update_reward)])
    if isinstance(result, RlxError):
        raise result
