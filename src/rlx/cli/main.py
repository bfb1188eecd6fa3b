"""Parses the `rlx` command. Each subcommand imports only what it needs, so all start quickly."""

import argparse
import sys
from pathlib import Path

from rlx.cli.reporting import reporting_errors, start_logging, start_quickly


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="rlx", description="Reinforcement-learning post-training of language models."
    )
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, takes_run: bool = True) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        if takes_run:
            added.add_argument("run", metavar="RUN", help="a run directory")
        return added

    command("launch", "start a run, or with -m a sweep", takes_run=False)
    command("status", "show where a run stands").add_argument(
        "--json", action="store_true", help="for scripts"
    )
    command("logs", "print the log of the stage that failed, or else the latest")
    command("cancel", "stop a run and all its jobs")
    resume = command("resume", "continue a run, with the code as it is now")
    resume.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="such as epochs=100 or launcher=allocation"
    )
    command("sync", "catch MLflow up with a run, or rebuild its copy")
    score = command("score", "grade completions against a dataset", takes_run=False)
    score.add_argument("file", type=Path, metavar="FILE", help='JSON lines of {"id", "completion"}')
    score.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as dataset=mbpp")
    return top


def main() -> None:
    start_quickly()
    if sys.argv[1:2] == ["launch"]:
        from rlx.cli import launch

        del sys.argv[1]
        return launch.main()
    arguments = vars(parser().parse_args())
    name = arguments.pop("command")
    start_logging()
    with reporting_errors():
        if name == "score":
            from rlx.cli.score import score

            return score(**arguments)
        from rlx.cli import commands
        from rlx.runs.directory import Run

        getattr(commands, name)(Run.open(arguments.pop("run")), **arguments)
