"""`rlx track`: fills in TensorBoard and W&B from the run directories."""

from dataclasses import replace

from rlx.cli.display import command, program, quoted
from rlx.cli.finding import each_readable, find_runs
from rlx.config.site import restore_secrets
from rlx.config.tracking import TrackingConfig
from rlx.errors import RlxError
from rlx.launchers.start import launch_environment
from rlx.runs.launch import Launch
from rlx.tracking.views import read_sent, update_views
from rlx.tracking.wandb_view import offline_folders


def track(runs: list[str], tensorboard: bool, wandb: str | None, online: bool) -> None:
    launches = list(filter(None, each_readable(find_runs(runs), Launch.latest).values()))
    wanted = {launch: _with_flags(launch.cfg.tracking, tensorboard, wandb, online) for launch in launches}
    if not any(cfg.views for cfg in wanted.values()):
        raise RlxError("None of these runs has a view to fill in. Add --tensorboard or --wandb PROJECT.")
    behind = []
    for launch, cfg in wanted.items():
        restore_secrets(launch.cfg)
        with launch_environment(launch.cfg):
            problems = update_views(launch, cfg, now=True)
        behind += [f"{launch.run.name}: {problem}" for problem in problems.values()]
    for line in dict.fromkeys(line for launch, cfg in wanted.items() for line in view_lines(launch, cfg)):
        print(line)
    if behind:
        raise RlxError("Not every view could be updated.\n" + "\n".join(behind))


def _with_flags(own: TrackingConfig, tensorboard: bool, project: str | None, online: bool) -> TrackingConfig:
    wandb = replace(own.wandb, project=own.wandb.project if project is None else project)
    if online:
        wandb.mode = "online"
        if wandb.project is None:
            raise RlxError("--online sends to W&B, so it needs --wandb PROJECT.")
    cfg = replace(own, tensorboard=own.tensorboard or tensorboard, wandb=wandb)
    cfg.check()
    return cfg


def view_lines(launch: Launch, cfg: TrackingConfig) -> list[str]:
    """How to open each view, or why it is behind."""
    run, lines = launch.run, []
    for view in cfg.views:
        if problem := read_sent(run, view, cfg).problem:
            lines.append(f"{view} is behind ({problem}). Catch it up with: {command('track', run.path)}")
        elif view == "tensorboard":
            lines.append(f"TensorBoard: {program(view)} --logdir {quoted(run.path.parent)}")
        elif cfg.wandb.mode == "online":
            lines.append(f"W&B: the project {cfg.wandb.project}")
        else:
            lines += [
                f"W&B: {program(view)} sync {quoted(each)}" for each in offline_folders(run.path / view)
            ]
    return lines
