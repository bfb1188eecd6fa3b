"""Parses the `rlx` command. Each subcommand imports only what it needs, so all start quickly."""

import argparse
import sys
from importlib import import_module
from pathlib import Path

from rlx.cli.process import reporting_errors, start_logging, start_quickly

_RUNS = "a run directory, or a folder of runs; by default runs_dir"


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="rlx", description="Reinforcement-learning post-training of language models."
    )
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, summary: str, module: str = "", takes_run: bool = False
    ) -> argparse.ArgumentParser:
        """The function `name` in `module`, by default the one of the same name, gets its arguments."""
        description = f"{summary[0].upper()}{summary[1:]}."
        added = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        added.set_defaults(module=module or name)
        if takes_run:
            added.add_argument("path", metavar="RUN", help="a run directory")
        return added

    def overrides(to: argparse.ArgumentParser, example: str) -> None:
        to.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=f"such as {example}")

    overrides(
        command("doctor", "check this site before spending hours on it"), "model=trado launcher=allocation"
    )
    command("launch", "start a run, or with -m a sweep")

    status = command("status", "show where a run stands, or list all runs")
    status.add_argument("runs", nargs="*", metavar="RUN", help=_RUNS)
    status.add_argument("--watch", action="store_true", help="follow until the end, and fail if a run does")
    status.add_argument("--json", action="store_true", help="for scripts")

    command("logs", "print the log of the stage that failed, or else the latest", "control", takes_run=True)
    command("cancel", "stop a run and all its jobs", "control", takes_run=True)
    resume = command("resume", "continue a run, with the code as it is now", "control", takes_run=True)
    overrides(resume, "epochs=100 or launcher=allocation")

    samples = command("samples", "show prompts, completions and rewards, best first", takes_run=True)
    samples.add_argument("--epoch", type=int, metavar="N", help="of this epoch; by default the latest")
    samples.add_argument("--version", type=int, metavar="N", help="drawn by the weights of epoch N")
    samples.add_argument("--task", metavar="ID", help="of this task, in every epoch unless one is named")
    samples.add_argument("--eval", dest="evaluation", action="store_true", help="of evaluation, not training")
    samples.add_argument("--worst", action="store_true", help="lowest reward first")
    samples.add_argument("--limit", type=int, metavar="N", help="how many; by default 5, or with --json all")
    samples.add_argument("--json", action="store_true", help="as JSON lines")

    report = command("report", "compare runs: settings, scores and GPU hours")
    report.add_argument("runs", nargs="*", metavar="RUN", help=_RUNS)
    form = report.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the table as JSON")
    form.add_argument("--csv", action="store_true", help="print the table as CSV")
    report.add_argument("--html", type=Path, metavar="FILE", help="also write a page with curves and samples")

    ui = command("ui", "bring MLflow up to date with the runs, and open it")
    ui.add_argument("runs", nargs="*", metavar="RUN", help=_RUNS)
    ui.add_argument("--port", type=int, help="by default 5000, or any free one if that is taken")

    score = command("score", "grade completions against a dataset")
    score.add_argument("file", type=Path, metavar="FILE", help='JSON lines of {"id", "completion"}')
    overrides(score, "dataset=mbpp")
    return top


def main() -> None:
    start_quickly()
    if sys.argv[1:2] == ["launch"]:
        from rlx.cli import launch

        del sys.argv[1]
        return launch.main()
    run_command(sys.argv[1:])


def run_command(words: list[str]) -> None:
    arguments = vars(parser().parse_args(words))
    name, module = arguments.pop("command"), arguments.pop("module")
    start_logging()
    with reporting_errors():
        getattr(import_module(f"rlx.cli.{module}"), name)(**arguments)
