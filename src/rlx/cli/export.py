"""`rlx export`: a kept epoch as a model that needs nothing of its run."""

import logging
import shutil
from pathlib import Path

from rlx.cli.display import program, quoted
from rlx.config.convert import build
from rlx.errors import RlxError
from rlx.models.adapter import is_adapter
from rlx.models.merging import merge
from rlx.reporting.card import card
from rlx.reporting.comparison import Summary
from rlx.runs.directory import Run
from rlx.runs.kept import choose_epoch, weights_of
from rlx.runs.publish import hidden_beside, write_json
from rlx.runs.usage import USAGE, exported, usage_in

log = logging.getLogger(__name__)


def export(path: str, target: Path, epoch: str) -> None:
    cfg = build((run := Run.open(path)).settings())
    target = target.expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise RlxError(f"{target} exists and is not an empty folder. Name a new one.")
    number, summary = choose_epoch(run, cfg, epoch), Summary(run, cfg, "")
    draft = hidden_beside(target)
    try:
        for agent in cfg.agents():
            source, folder = weights_of(run, cfg, number, agent), draft / agent.folder
            run.verify(source)
            folder.mkdir(parents=True)
            _write_model(source, folder, target / agent.folder)
            write_json(folder / USAGE, exported(usage_in(run, cfg, agent)))
            (folder / "README.md").write_text(card(summary, number, agent, epoch == "best"), encoding="utf-8")
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if epoch == "best":
        log.info("%s", summary.choice_of_best)
    print(f"Exported epoch {number} of {run.name} to {quoted(target)}.")
    print(f'Try it: {program("rlx")} generate {quoted(target / cfg.agents()[-1].folder)} "TEXT"')


def _write_model(source: Path, folder: Path, destination: Path) -> None:
    if is_adapter(source):
        merge(source, folder, destination)
        return
    # Not links, since the files are the user's to change. A checkpoint's subfolders are other models.
    for file in source.iterdir():
        if file.is_file() and not file.name.startswith(("_", ".")):
            shutil.copyfile(file, folder / file.name)
