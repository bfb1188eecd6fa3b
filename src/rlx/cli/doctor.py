"""`rlx doctor`: would a launch with these settings work here?"""

import tempfile
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from rich.console import Console
from rich.text import Text

from rlx.config.compose import compose
from rlx.config.schema import Config
from rlx.config.secrets import hide
from rlx.config.site import restore_secrets
from rlx.doctor import site
from rlx.doctor.finding import Finding
from rlx.doctor.visit import check_nodes
from rlx.errors import RlxError
from rlx.launchers import slurm
from rlx.launchers.capacity import nearest_existing
from rlx.launchers.preflight import check_path, check_settings, choose_launcher
from rlx.launchers.sbatch import adopt_sbatch_variables
from rlx.launchers.start import launch_environment
from rlx.reporting.text import visible
from rlx.tracking.store import choose_uri

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red"}
_INDENT = " " * 24


def doctor(overrides: list[str], rehearse: bool = False) -> None:
    cfg = compose(overrides)
    restore_secrets(cfg)
    check_settings(cfg)
    adopt_sbatch_variables(cfg.launcher)
    cfg.tracking.uri = choose_uri(cfg.tracking.uri)
    cfg.runs_dir = str(Path(cfg.runs_dir).expanduser().resolve())

    console = Console(highlight=False, soft_wrap=True)
    seen: list[Finding] = []
    with (
        launch_environment(cfg),
        slurm.using(cfg.launcher.cluster),
        closing(_findings(cfg, rehearse)) as findings,
    ):
        for found in findings:
            if found not in seen:
                seen.append(found)
                console.print(_shown(found))
    levels = Counter(found.level for found in seen)
    if levels["failed"]:
        raise RlxError(f"{levels['failed']} check(s) failed. Each has its remedy after an arrow.")
    print("Ready" + (f", with {levels['warning']} warning(s)." if levels["warning"] else "."))


def _findings(cfg: Config, rehearse: bool) -> Generator[Finding, None, None]:
    launcher = choose_launcher(cfg)
    check_path(Path(cfg.runs_dir), launcher)
    why = ", since there is no sbatch here" if launcher == "local" and not slurm.available() else ""
    chosen = f"model={cfg.model.name} dataset={cfg.dataset.name} trainer={cfg.trainer.name}"
    yield Finding("ok", "settings", f"{chosen} launcher={launcher}{why}")
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".rlx-doctor-", dir=nearest_existing(Path(cfg.runs_dir)))
    except OSError as error:
        text = f"{cfg.runs_dir} cannot be written: {error.strerror}"
        yield Finding("failed", "disk", text, "Choose another runs_dir.")
        return
    with scratch:
        yield site.check_tracker(cfg)
        failed = set()
        for found in site.check_slurm(cfg, launcher) if launcher != "local" else ():
            yield found
            if found.level == "failed":
                failed.add(found.subject.removesuffix(" job"))
        if "Slurm" not in failed:
            yield from site.check_room(cfg, launcher)
        if failed.isdisjoint(("Slurm", "limits")):
            yield from check_nodes(cfg, launcher, Path(scratch.name), failed, rehearse)


def _shown(found: Finding) -> Text:
    text = found.text + (f"\n-> {found.remedy}" if found.remedy else "")
    return Text.assemble(
        (f"{found.level:<9}", _STYLES[found.level]),
        f"{found.subject:<15}",
        visible(hide(text)).replace("\n", f"\n{_INDENT}"),
    )
