"""Parses the `rlx` command. Each subcommand imports only what it needs, so all start quickly."""

import argparse
import sys
from importlib import import_module
from pathlib import Path

from rlx.cli.process import reporting_errors, start_logging
from rlx.config.secrets import hide
from rlx.imports import start_quickly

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

    doctor = command("doctor", "check this site before spending hours on it")
    overrides(doctor, "model=trado launcher=allocation")
    doctor.add_argument(
        "--rehearse",
        action="store_true",
        default=argparse.SUPPRESS,
        help="also train the tiny model in one short job with the run's real resources",
    )
    check = command("check", "show what the model will see and how it will be graded, without GPUs")
    overrides(check, "model=trado dataset=custom dataset.path=mine.csv")
    check.add_argument("--show", type=int, default=2, metavar="N", help="prompts to print of each set")
    check.add_argument("--rows", type=int, default=20, metavar="N", help="rows to grade of each set")
    command("launch", "start a run, or with -m a sweep")

    status = command("status", "show where a run stands, or list all runs")
    status.add_argument("runs", nargs="*", metavar="RUN", help=_RUNS)
    status.add_argument("--watch", action="store_true", help="follow until the end, and fail if a run does")
    status.add_argument("--json", action="store_true", help="for scripts")

    command("logs", "print the log of the stage that failed, or else the latest", "control", takes_run=True)
    command("cancel", "stop a run and all its jobs", "control", takes_run=True)
    resume = command("resume", "continue a run, with the code as it is now", "control", takes_run=True)
    overrides(resume, "epochs=100 or launcher=allocation")
    resume.add_argument(
        "--update-reward",
        action="store_true",
        default=argparse.SUPPRESS,
        help="take the reward's and the environment's files as they are now, and any reward.* given here, "
        "from the next epoch on",
    )

    samples = command("samples", "show prompts, completions and rewards, best first", takes_run=True)
    samples.add_argument("--epoch", type=int, metavar="N", help="of this epoch; by default the latest")
    samples.add_argument("--version", type=int, metavar="N", help="drawn by the weights of epoch N")
    samples.add_argument("--task", metavar="ID", help="of this task, in every epoch unless one is named")
    samples.add_argument("--eval", dest="evaluation", action="store_true", help="of evaluation, not training")
    samples.add_argument("--worst", action="store_true", help="lowest reward first")
    samples.add_argument("--limit", type=int, metavar="N", help="how many; by default 5, or with --json all")
    samples.add_argument("--json", action="store_true", help="as JSON lines")

    def epoch(to: argparse.ArgumentParser, several: bool = False) -> None:
        more = ", several with commas, or all that are kept" * several
        to.add_argument(
            "--epoch", default="last", metavar="N", help=f"a number, best or last (default){more}"
        )

    for name, summary, example in (
        (
            "eval",
            "score kept weights on any dataset and decoding",
            "dataset=gsm8k decoding.threshold=0.7,0.9",
        ),
        ("fork", "start a new run from a run's weights, with other settings", "trainer.lr=1e-6 epochs=20"),
    ):
        derived = command(name, summary, "derived")
        derived.add_argument("runs", nargs="+", metavar="RUN", help="a run directory, or a folder of runs")
        overrides(derived, f"{example}; commas make a sweep")
        epoch(derived, several=True)
        derived.add_argument("-m", "--multirun", action="store_true", help="not needed for a sweep")

    generate = command("generate", "have a model answer a text")
    generate.add_argument(
        "path", metavar="RUN_OR_MODEL", help="a run directory, a model's folder or a hub id"
    )
    generate.add_argument("text", metavar="TEXT", help="the question, or - for standard input")
    overrides(generate, "decoding.temperature=0.7 or model.prompt.system='Be brief.'")
    epoch(generate)
    generate.add_argument("--agent", metavar="NAME", help="which of a team answers; by default the last")

    export = command("export", "write a model that stands alone, with a card", takes_run=True)
    export.add_argument("target", type=Path, metavar="DIR", help="a new or empty folder")
    epoch(export)

    clean = command("clean", "give back disk that no resume and no other run needs")
    clean.add_argument("runs", nargs="+", metavar="RUN", help="a run directory, or a folder of runs")
    clean.add_argument(
        "--weights", action="store_true", help="also remove weights, but the last and the best"
    )
    clean.add_argument("--dry-run", action="store_true", help="only say what it would free")

    report = command("report", "compare runs: settings, scores and GPU hours")
    report.add_argument("runs", nargs="*", metavar="RUN", help=_RUNS)
    form = report.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the table as JSON")
    form.add_argument("--csv", action="store_true", help="print the table as CSV")
    form.add_argument("--latex", action="store_true", help="print the table over seeds as LaTeX")
    report.add_argument("--seeds", action="store_true", help="one row for runs that differ only in seed")
    report.add_argument(
        "--baseline",
        action="append",
        metavar="SETTING=VALUE",
        help="with --seeds, give each row's difference from the runs that have this, such as trainer=grpo",
    )
    report.add_argument("--html", type=Path, metavar="FILE", help="also write a page with curves and samples")

    ui = command("ui", "bring MLflow up to date with the runs, and open it")
    ui.add_argument("runs", nargs="*", metavar="RUN", help=_RUNS)
    ui.add_argument("--port", type=int, help="by default 5000, or any free one if that is taken")

    track = command("track", "fill in TensorBoard or W&B from the runs' metrics")
    track.add_argument("runs", nargs="*", metavar="RUN", help=_RUNS)
    track.add_argument("--tensorboard", action="store_true", help="write TensorBoard's event files")
    track.add_argument("--wandb", metavar="PROJECT", help="write a W&B run in this project")
    track.add_argument("--online", action="store_true", help="send it to W&B now, from this machine")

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
    known, rest = (top := parser()).parse_known_args(words)
    arguments = vars(known)
    # argparse leaves over the overrides that follow a flag.
    if "overrides" in arguments and not any(word.startswith("-") for word in rest):
        arguments["overrides"] += rest
    elif rest:
        top.error(f"unrecognized arguments: {hide(' '.join(rest))}")
    name, module = arguments.pop("command"), arguments.pop("module")
    arguments.pop("multirun", None)
    start_logging()
    with reporting_errors():
        getattr(import_module(f"rlx.cli.{module}"), "evaluate" if name == "eval" else name)(**arguments)
