"""Makes a request from a run directory alone. It needs neither the source data nor a network."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from rlx.config.compose import explain_hydra
from rlx.config.convert import from_values, read_yaml
from rlx.config.identity import identity
from rlx.config.secrets import hide
from rlx.config.site import restore_secrets
from rlx.errors import RlxError
from rlx.launchers.fit import check_ranks
from rlx.launchers.preflight import Request, check_against_directory, check_settings, choose_launcher
from rlx.runs.directory import Run
from rlx.tracking.store import choose_uri

log = logging.getLogger(__name__)

_PINNED = ("model", "dataset", "reward", "trainer", "experiment", "name", "runs_dir")
# The run keeps its own copy of what these name.
_COPIED = ("reward.function", "reward.plus", "trainer.preferences.comparator_paths")


def resume_request(run: Run, overrides: Sequence[str]) -> Request:
    here = {"name": run.name, "runs_dir": str(run.path.parent), "launcher": {"wait": False}}
    cfg = from_values(read_yaml(run.path / "config.yaml"), here, *map(_parse, overrides))
    restore_secrets(cfg)
    if cfg.tracking.uri:
        cfg.tracking.uri = choose_uri(cfg.tracking.uri)
    check_settings(cfg)
    check_ranks(cfg, choose_launcher(cfg))

    pins = run.pins
    # A digest stands for a path only as long as the path is the one that was read.
    digests = {
        key: digest
        for key, digest in pins.digests.items()
        if not any(item.lstrip("+").startswith(f"{key}=") for item in overrides)
    }
    for path, text in pins.reward_sources.items():
        if Path(path).is_file() and Path(path).read_text(errors="replace").lstrip("\ufeff") != text:
            log.warning(
                "%s has changed. This run keeps the text that it started with; a launch starts a new run.",
                path,
            )
    return check_against_directory(
        Request(cfg, run, choose_launcher(cfg), replace(pins, identity=identity(cfg, digests)))
    )


def _parse(text: str) -> dict[str, Any]:
    try:
        override = OverridesParser.create().parse_override(text)
    except HydraException as error:
        raise RlxError(explain_hydra(error)) from error
    key = "launcher.kind" if override.key_or_group == "launcher" else override.key_or_group
    if key in (*_PINNED, *_COPIED) or override.is_sweep_override() or override.is_delete():
        raise RlxError(f"A resume cannot take {hide(text)}. To change that, launch a new run.")
    value: Any = override.value()
    for part in reversed(key.split(".")):
        value = {part: value}
    return dict(value)
