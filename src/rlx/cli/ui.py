"""`rlx ui`: catches MLflow up with the run directories, and serves it."""

import getpass
import logging
import secrets
import socket
from collections.abc import Sequence
from contextlib import nullcontext, suppress

from rlx.cli.display import quoted
from rlx.cli.finding import each_readable, find_runs
from rlx.config.secrets import hide
from rlx.config.site import restore_secrets
from rlx.errors import RlxError
from rlx.launchers.slurm import SlurmError
from rlx.launchers.start import launch_environment
from rlx.launchers.status import ENDED, status
from rlx.runs.directory import Run
from rlx.runs.launch import Launch
from rlx.tracking.server import HOST, guarded, listen, mlflow_app, serve
from rlx.tracking.store import ARTIFACTS, client_class, sqlite_file, store_uri
from rlx.tracking.tracker import Tracker
from rlx.tree import grouped

log = logging.getLogger(__name__)


def ui(runs: list[str], port: int | None) -> None:
    launches = list(filter(None, each_readable(find_runs(runs), _latest_launch).values()))
    if not launches:
        raise RlxError("No run has been launched, so there is nothing to show.")
    stores = grouped(launches, lambda launch: store_uri(launch.cfg.tracking.uri, launch.run.path.parent))
    files = [uri for uri in stores if sqlite_file(uri)]
    if len(files) > 1:
        raise RlxError(
            f"These runs are tracked in different stores ({', '.join(files)}). Name the runs of one, "
            "or compare them all with `rlx report`."
        )
    with listen(port) if files else nullcontext() as listener:
        for uri, tracked in stores.items():
            log.info("Bringing %s up to date with %d run(s).", hide(uri), len(tracked))
            _catch_up(uri, tracked)
            if uri not in files:
                print(f"Up to date: {hide(uri)}")
        if listener:
            _serve(files[0], listener, stores[files[0]][-1])


def _latest_launch(run: Run) -> Launch | None:
    if launch := Launch.latest(run):
        _record_silent_end(launch)
        restore_secrets(launch.cfg)
    return launch


def _catch_up(uri: str, launches: Sequence[Launch]) -> None:
    problems = []
    for launch in launches:
        with launch_environment(launch.cfg):
            problems.append(Tracker(launch).flush())
    file = sqlite_file(uri)
    # One damaged run is no reason to hide the others.
    if all(problems) or (any(problems) and not file):
        remedy = f"If {quoted(file)} is damaged, delete it: this command rebuilds it." if file else ""
        raise RlxError(f"MLflow could not be updated: {next(filter(None, problems))}\n{remedy}".strip())


def _record_silent_end(launch: Launch) -> None:
    """A run that was killed outright has had no one to record that."""
    try:
        now = status(launch.run)
    except SlurmError as error:
        log.warning("The state of %s is unknown. %s", launch.run.name, error)
        return
    if now.launch == launch and now.outcome and now.state in ENDED and not launch.outcome():
        launch.decide(now.outcome)


def _serve(uri: str, listener: socket.socket, latest: Launch) -> None:
    experiment = client_class()(uri).get_experiment_by_name(latest.cfg.tracking.experiment)
    page = (
        f"#/experiments/{experiment.experiment_id}/runs?workflowType=machine_learning" if experiment else ""
    )
    host = socket.gethostname()
    host = full if (full := socket.getfqdn()).startswith(host) else host
    port, token, file = listener.getsockname()[1], secrets.token_urlsafe(24), sqlite_file(uri)
    assert file
    log.info("Starting MLflow.")
    with suppress(KeyboardInterrupt):
        app = guarded(mlflow_app(uri, file.parent / ARTIFACTS), token, port)
        print(f"Open http://{HOST}:{port}/?token={token}{page}")
        print("From another machine, first run this there:")
        print(f"  ssh -N -L {port}:{HOST}:{port} {getpass.getuser()}@{host}")
        print("Ctrl-C stops it.", flush=True)
        serve(app, listener)
