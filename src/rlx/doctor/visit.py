"""Runs the probe as stages are run: in short jobs, after the setup lines, in the container."""

import json
import logging
import shlex
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic, sleep

from rlx.config.convert import to_yaml
from rlx.config.schema import Config
from rlx.config.sources import sources
from rlx.doctor.finding import Finding
from rlx.doctor.probe import MARK, PATHS
from rlx.hub import is_hub_id
from rlx.launchers import slurm
from rlx.launchers.local import place_here
from rlx.launchers.sbatch import outside_any_job, sbatch_flags
from rlx.runs.code import copy_code
from rlx.runs.publish import appears
from rlx.tracking.store import sqlite_file

log = logging.getLogger(__name__)

QUEUE_PATIENCE_S = 300
_JOB_MINUTES = 10
# A job's supervisor does these, outside any container.
_OUTSIDE = ("submitting", "tracker")
_LAST_LINES = 4


@dataclass(frozen=True)
class Visit:
    cfg: Config
    folder: Path
    # Whose resources it asks for.
    kind: str
    checks: list[str]

    @property
    def log(self) -> Path:
        return self.folder / f"{self.kind}.log"

    def script(self, in_job: bool) -> str:
        launcher = self.cfg.launcher
        lines = [*(self.cfg.resources(self.kind).setup or [])] if in_job else []
        code = shlex.quote(str(self.folder / "code"))
        lines.append(f'export PYTHONPATH={code}"${{PYTHONPATH:+:$PYTHONPATH}}"')
        step = ["srun", "--ntasks=1", "--export=ALL"] if in_job else []
        inside = [name for name in self.checks if name not in _OUTSIDE]
        for python, names in (
            ([*launcher.container, launcher.python or sys.executable], inside),
            ([sys.executable], [name for name in self.checks if name in _OUTSIDE]),
        ):
            if names:
                lines.append(
                    shlex.join([*step, *python, "-P", "-m", "rlx.doctor.probe", str(self.folder), *names])
                )
        return "\n".join(["#!/bin/bash", *lines, ""])

    def submit(self) -> str:
        asked = self.cfg.resources(self.kind)
        small = replace(asked, nodes=1, timeout_min=min(asked.timeout_min or _JOB_MINUTES, _JOB_MINUTES))
        (script := self.log.with_suffix(".sh")).write_text(self.script(in_job=True))
        own = [f"--job-name=rlx-doctor-{self.kind}", f"--output={self.log}", "--export=ALL", "--parsable"]
        with outside_any_job():
            return slurm.call("sbatch", *sbatch_flags(small), *own, str(script)).split()[-1].partition(";")[0]

    def findings(self) -> Iterator[Finding]:
        lines = self.log.read_text(errors="replace").splitlines()
        said = dict(line.removeprefix(MARK).split(" ", 1) for line in lines if line.startswith(MARK))
        yield from (Finding(**json.loads(text)) for text in said.values())
        if missing := [name for name in self.checks if name not in said]:
            last = [line for line in lines if line.strip() and not line.startswith(MARK)][-_LAST_LINES:]
            text = "\n".join(
                [f"the {self.kind} check ended before it had tried: {', '.join(missing)}", *last]
            )
            remedy = (
                "Jobs must see this Python environment: install it on a shared file system, or correct "
                "launcher.setup, launcher.python or launcher.container."
            )
            yield Finding("failed", "environment", text, remedy)


def check_nodes(cfg: Config, launcher: str, folder: Path, refused: set[str]) -> Iterator[Finding]:
    """`folder` is empty, and where runs will be. No job is tried whose kind Slurm has `refused`."""
    copy_code(folder / "code")
    (folder / "config.yaml").write_text(to_yaml(cfg), encoding="utf-8")
    (folder / PATHS).write_text(json.dumps(_model_folders(cfg)))
    visits = [Visit(cfg, folder, *each) for each in _checks(cfg, launcher).items() if each[0] not in refused]
    if launcher != "local":
        yield from _in_jobs(visits)
        return
    (visit,) = visits
    with visit.log.open("wb") as output:
        command = ["bash", "-c", visit.script(in_job=False)]
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    yield from visit.findings()
    if "gpus" not in visit.checks and any(cfg.resources(kind).gpus for kind in ("sample", "train")):
        remedy = "A large model needs a machine with GPUs, or launcher=slurm."
        yield Finding("warning", "GPUs", "there is none here, so models run on the CPU", remedy)


def _checks(cfg: Config, launcher: str) -> dict[str, list[str]]:
    """By the kind of job that needs them to pass."""
    if launcher == "local":
        return {"local": ["files", "libraries", *["gpus"] * place_here(cfg.launcher).gpus, "sandbox"]}
    server = ["tracker"] if cfg.tracking.uri and not sqlite_file(cfg.tracking.uri) else []
    kind = "allocation" if launcher == "allocation" else "sample"
    model = ["files", "libraries", *["gpus"] * bool(cfg.resources(kind).gpus)]
    if launcher == "allocation":
        return {kind: [*model, "sandbox", *server]}
    return {kind: model, "grade": ["files", "sandbox"], "monitor": ["submitting", *server]}


def _model_folders(cfg: Config) -> list[str]:
    from huggingface_hub.constants import HF_HUB_CACHE

    paths = [source.model.path for source in sources(cfg).values() if source.model.path]
    folders = [Path(HF_HUB_CACHE if is_hub_id(path) else path).expanduser().absolute() for path in paths]
    return [str(folder) for folder in folders if folder.exists()]


def _in_jobs(visits: list[Visit]) -> Iterator[Finding]:
    jobs: dict[str, Visit] = {}
    try:
        for visit in visits:
            jobs[visit.submit()] = visit
        if jobs:
            log.info("Waiting for the short jobs %s. Ctrl-C cancels them.", ", ".join(jobs))
        deadline = monotonic() + QUEUE_PATIENCE_S
        while jobs:
            sleep(2)
            queued = {job.id: job for job in slurm.queue()}
            for job_id in [each for each in jobs if each not in queued]:
                yield from _read_ended(job_id, jobs.pop(job_id))
            for job_id in [each for each in jobs if queued[each].state == "PENDING"]:
                if monotonic() > deadline:
                    slurm.cancel([job_id])
                    visit = jobs.pop(job_id)
                    text = f"it did not start ({queued[job_id].reason}). Not tried: {', '.join(visit.checks)}"
                    remedy = f"Try later, or with a debugging partition as launcher.{visit.kind}.partition."
                    yield Finding("warning", f"{visit.kind} job", text, remedy)
    finally:
        slurm.cancel(jobs)


def _read_ended(job_id: str, visit: Visit) -> Iterator[Finding]:
    if appears(visit.log, visit.cfg.launcher.filesystem_wait_s):
        yield from visit.findings()
    else:
        text = f"job {job_id} ended ({slurm.ending(job_id)}) without writing to {visit.folder.parent}"
        yield Finding("failed", "node", text, "Set runs_dir to a file system that all nodes share.")
