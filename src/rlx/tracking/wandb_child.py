"""The script that `wandb_view` runs. It reads its work from standard input."""

import json
import sys

import wandb


def main() -> None:
    message = json.load(sys.stdin)
    # This machine, its packages and its output are not the run's.
    settings = wandb.Settings(
        console="off",
        silent=True,
        symlink=False,
        disable_git=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_save_requirements=False,
        init_timeout=20,
    )
    run = wandb.init(**message["start"], resume="allow", allow_val_change=True, settings=settings)
    # W&B drops a row whose own step is behind, and an evaluation may finish late.
    run.define_metric("*", step_metric="epoch")
    for row in message["rows"]:
        run.log(row)
    run.finish(exit_code=int(message["failed"]))


if __name__ == "__main__":
    main()
