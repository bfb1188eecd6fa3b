"""What an MLflow run holds beside its metrics: parameters, tags, status and artifacts."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rlx.reporting.settings import flat_settings
from rlx.runs.launch import Launch, Outcome
from rlx.runs.metrics import Report
from rlx.runs.origin import origin_of

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as TrackedRun

BATCH = 100
_STATUS = {"completed": "FINISHED", "failed": "FAILED", "cancelled": "KILLED"}
# Characters that every store takes in a tag or a parameter.
_LONGEST = 4000
_TABLE, _TABLE_TASKS = "samples.json", 16
_COLUMNS = ("epoch", "prompt", "completion", "reward", "verdict", "purpose", "task_id", "turn", "agent")
# What the artifacts show. MLflow's pages hide tags that begin as its own do.
_ATTACHED = "mlflow.rlx.attached"


def describe(client: "MlflowClient", tracked: "TrackedRun", launch: Launch, outcome: Outcome | None) -> None:
    from mlflow.entities import Param, RunTag

    run_id, had = tracked.info.run_id, tracked.data.tags
    tags = _tags(launch, outcome)
    if had.get("rlx.launch") != tags["rlx.launch"]:
        settings = {key: str(value)[:_LONGEST] for key, value in flat_settings(launch.cfg).items()}
        new = [Param(key, value) for key, value in settings.items() if key not in tracked.data.params]
        for start in range(0, len(new), BATCH):
            client.log_batch(run_id, params=new[start : start + BATCH])
        # A parameter cannot change, so what a resume has changed becomes a tag.
        tags |= {
            f"now.{key}": settings[key]
            for key, first in tracked.data.params.items()
            if key in settings and (settings[key] != first or f"now.{key}" in had)
        }
    for gone in {"rlx.cause", "rlx.uncommitted_changes"} & (had.keys() - tags.keys()):
        client.delete_tag(run_id, gone)
    if changed := [RunTag(key, value) for key, value in tags.items() if had.get(key) != value]:
        client.log_batch(run_id, tags=changed)

    if outcome is None:
        if tracked.info.status != "RUNNING":
            client.update_run(run_id, status="RUNNING")
    else:
        # Its true end, though the store may be caught up days later.
        client.set_terminated(run_id, _STATUS[outcome.state], int(1000 * launch.ended))


def _tags(launch: Launch, outcome: Outcome | None) -> dict[str, str]:
    run, code = launch.run, launch.record["code"]
    jobs = [
        job
        for each in Launch.all(run)
        if not each.inherited
        for job in (*each.job_ids().values(), each.record["inside_job"])
        if job
    ]
    tags = {
        "rlx.sweep": run.record["sweep"],
        "rlx.directory": str(run.path),
        "rlx.copied_from": run.copied_from and run.copied_from["path"],
        "rlx.origin": str(origin_of(run) or ""),
        "rlx.reward": run.reward_note,
        "rlx.launch": str(launch.number),
        "rlx.slurm_jobs": job_ranges(jobs),
        "rlx.cause": outcome and outcome.cause and str(outcome)[:_LONGEST],
        "mlflow.source.git.commit": code["commit"],
        "rlx.commit": code["commit"],
        "rlx.uncommitted_changes": code["uncommitted_changes"] and "true",
    }
    return {key: value for key, value in tags.items() if value}


def job_ranges(job_ids: Sequence[str]) -> str:
    """Such as 12-19,23. An array counts as one job, and of too many the latest stay."""
    numbers = sorted({int(job.partition("_")[0]) for job in job_ids})
    runs = [[job for _, job in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return text if len(text) <= _LONGEST else "...," + text[4 - _LONGEST :].partition(",")[2]


def is_final(tracked: "TrackedRun", launch: Launch) -> bool:
    """Whether the store already has all of a launch that completed. A failed one may have stragglers."""
    tags = tracked.data.tags
    return tags.get(_ATTACHED) == f"{launch.number} completed" and tags["rlx.directory"] == str(
        launch.run.path
    )


def attach(
    client: "MlflowClient",
    tracked: "TrackedRun",
    launch: Launch,
    outcome: Outcome | None,
    found: list[Report],
) -> None:
    """The settings and a table of samples, renewed with each launch and evaluation, and at the end."""
    from mlflow.entities import RunTag

    evaluated = max((item.stage.epoch for item in found if item.stage.evaluates), default=None)
    moment = f"{launch.number} {outcome.state if outcome else evaluated}"
    if tracked.data.tags.get(_ATTACHED) == moment:
        return
    run_id, tags = tracked.info.run_id, [RunTag(_ATTACHED, moment)]
    client.log_artifact(run_id, str(launch.path / "config.yaml"))
    if rows := _sample_rows(launch):
        # What log_table writes, but that appends, and imports pandas.
        client.log_dict(run_id, {"columns": _COLUMNS, "data": rows}, _TABLE)
        tags.append(RunTag("mlflow.loggedArtifacts", json.dumps([{"path": _TABLE, "type": "table"}])))
    client.log_batch(run_id, tags=tags)


def _sample_rows(launch: Launch) -> list[list[Any]]:
    # Only now, since it imports Arrow, and most jobs never come here.
    from rlx.reporting.samples import highlights, records

    agents = [agent.name for agent in launch.cfg.agents()]
    return [
        [record[column] for column in _COLUMNS]
        for samples in highlights(launch.run, _TABLE_TASKS).values()
        for sample in samples
        for record in records(sample, agents)
    ]
