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
from rlx.doctor.rehearsal import STEPS
from rlx.hub import is_hub_id
from rlx.launchers import slurm
from rlx.launchers.local import place_here
from rlx.launchers.ranks import rank_command
from rlx.launchers.sbatch import job_kinds, outside_any_job, sbatch_flags, srun_arguments
from rlx.launchers.setup import checked
from rlx.runs.code import copy_code
from rlx.runs.publish import appears
from rlx.tracking.store import sqlite_file

log = logging.getLogger(__name__)

QUEUE_PATIENCE_S = 300
_JOB_MINUTES = 10
_REHEARSAL_MINUTES = 20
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

    @property
    def rehearses(self) -> bool:
        return not STEPS.keys().isdisjoint(self.checks)

    def script(self, in_job: bool) -> str:
        launcher = self.cfg.launcher
        lines = checked(self.cfg.resources(self.kind).setup or []) if in_job else []
        code = shlex.quote(str(self.folder / "code"))
        lines.append(f'export PYTHONPATH={code}"${{PYTHONPATH:+:$PYTHONPATH}}"')
        srun = ["srun", *srun_arguments(self.cfg.resources(self.kind))] if in_job else []
        one_task = [*srun, "--nodes=1", "--ntasks=1"] if in_job else []
        python, folder = [sys.executable, "-P", "-m"], str(self.folder)
        if outside := [name for name in self.checks if name in _OUTSIDE]:
            lines.append(shlex.join([*one_task, *python, "rlx.doctor.probe", folder, *outside]))
        if inside := [name for name in self.checks if name not in _OUTSIDE]:
            if self.rehearses:
                lines.append(shlex.join([*srun, *python, "rlx.doctor.ranks", folder, self.kind, *inside]))
            else:
                lines.append(
                    shlex.join([*one_task, *rank_command(launcher, "rlx.doctor.probe", folder, *inside)])
                )
        return "\n".join(["#!/bin/bash", *lines, ""])

    def submit(self) -> str:
        asked = self.cfg.resources(self.kind)
        nodes, minutes = (asked.nodes, _REHEARSAL_MINUTES) if self.rehearses else (1, _JOB_MINUTES)
        small = replace(asked, nodes=nodes, timeout_min=min(asked.timeout_min or minutes, minutes))
        (script := self.log.with_suffix(".sh")).write_text(self.script(in_job=True))
        own = [f"--job-name=rlx-doctor-{self.kind}", f"--output={self.log}", "--export=ALL", "--parsable"]
        with outside_any_job():
            return slurm.call("sbatch", *sbatch_flags(small), *own, str(script)).split()[-1].partition(";")[0]

    def findings(self) -> Iterator[Finding]:
        lines = self.log.read_text(errors="replace").splitlines()
        said = [line.removeprefix(MARK).split(" ", 1) for line in lines if line.startswith(MARK)]
        found = [(name, Finding(**json.loads(text))) for name, text in said]
        failed = {name for name, finding in found if finding.level == "failed"}
        yield from (finding for name, finding in found if finding.level != "ok" or name not in failed)
        missing = [name for name in self.checks if name not in dict(found)]
        if missing and failed & STEPS.keys():
            subjects = ", ".join(STEPS[name].subject if name in STEPS else name for name in missing)
            yield Finding("warning", "rehearsal", f"not tried, because of that failure: {subjects}")
        elif missing:
            last = [line for line in lines if line.strip() and not line.startswith(MARK)][-_LAST_LINES:]
            text = "\n".join(
                [f"the {self.kind} check ended before it had tried: {', '.join(missing)}", *last]
            )
            remedy = (
                "Jobs must see this Python environment: install it on a shared file system, or correct "
                "launcher.setup, launcher.python or launcher.container."
            )
            # The ranks' own files and libraries were found.
            if missing[0] in STEPS:
                remedy = STEPS[missing[0]].remedy
            yield Finding("failed", "environment", text, remedy)


def check_nodes(
    cfg: Config, launcher: str, folder: Path, refused: set[str], rehearse: bool = False
) -> Iterator[Finding]:
    """`folder` is empty, and where runs will be. No job is tried whose kind Slurm has `refused`."""
    copy_code(folder / "code")
    (folder / "config.yaml").write_text(to_yaml(cfg), encoding="utf-8")
    (folder / PATHS).write_text(json.dumps(_model_folders(cfg)))
    checks = _checks(cfg, launcher)
    if rehearse:
        largest = "train" if "train" in job_kinds(cfg, launcher) else "sample"
        kind = largest if launcher == "slurm" else launcher
        checks = {kind: [*dict.fromkeys(name for names in checks.values() for name in names), *STEPS]}
    visits = [Visit(cfg, folder, *each) for each in checks.items() if each[0] not in refused]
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
            log.info("Waiting for the short job(s) %s. Ctrl-C cancels.", ", ".join(jobs))
        deadline = monotonic() + QUEUE_PATIENCE_S
        while jobs:
            sleep(2)
            queued = {job.id: job for job in slurm.queue()}
            for job_id in [each for each in jobs if each not in queued]:
                yield from _read_ended(job_id, jobs.pop(job_id))
            for job_id in [each for each in jobs if queued[each].state == "PENDING"]:
                if monotonic() > deadline and not jobs[job_id].rehearses:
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
