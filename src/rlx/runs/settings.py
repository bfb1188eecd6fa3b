"""Reads saved settings. The run and its latest launch each have a copy, so one can stand in for the other."""

import logging
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from rlx.config.convert import build, read_yaml
from rlx.errors import RlxError
from rlx.runs.manifest import DamagedFile

log = logging.getLogger(__name__)

SETTINGS = "config.yaml"


def read_settings(folder: Path, twin: Path | None = None) -> dict[str, Any]:
    """Those saved in `folder`, or if they are damaged, the same ones in the folder `twin`."""
    try:
        return whole_settings(folder, twin)
    except DamagedFile as error:
        with suppress(DamagedFile):
            if twin:
                values = whole_settings(twin)
                _warn_once(f"{error}\nIts copy {twin / SETTINGS} is read instead.")
                return values
        raise


@cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)


def whole_settings(folder: Path, twin: Path | None = None) -> dict[str, Any]:
    file = folder / SETTINGS
    try:
        text, values = file.read_bytes(), read_yaml(file)
        build(values)
    except FileNotFoundError as error:
        raise DamagedFile(f"{file} is missing.") from error
    except RlxError as error:
        raise DamagedFile(f"{file} is damaged: {str(error).removeprefix(str(file)).lstrip(', ')}") from error
    # The first half of a YAML file is YAML too, and defaults would take the place of the rest.
    other = (twin / SETTINGS).read_bytes() if twin and (twin / SETTINGS).is_file() else b""
    cut_short = other != text and other.startswith(text) and _parses(twin)
    if cut_short or not isinstance(values.get("model"), dict):
        raise DamagedFile(f"{file} is damaged: it holds only part of the settings.")
    return values


def _parses(folder: Path | None) -> bool:
    with suppress(DamagedFile):
        return bool(folder and whole_settings(folder))
    return False


def saved_place(folder: Path) -> Path | None:
    """Where the run lay when the settings in `folder` were saved, if they can tell."""
    with suppress(DamagedFile):
        if (values := whole_settings(folder)).get("name"):
            return Path(values["runs_dir"], values["name"])
    return None
