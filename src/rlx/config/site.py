"""The user's one file of site settings."""

import os
from pathlib import Path
from typing import Any

from rlx.config.convert import from_values, read_yaml
from rlx.errors import RlxError

_SITE_KEYS = ("launcher", "tracking", "checkpoint", "runs_dir")


def site_settings() -> dict[str, Any]:
    """The settings in $RLX_SITE, or else in ~/.config/rlx/site.yaml if there is one."""
    named = os.environ.get("RLX_SITE")
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config")
    path = Path(named or folder / "rlx/site.yaml").expanduser()
    if not path.exists():
        if named:
            raise RlxError(f"RLX_SITE names {path}, which does not exist.")
        return {}
    settings = read_yaml(path)
    if strangers := [key for key in settings if key not in _SITE_KEYS]:
        raise RlxError(f"{path} sets {strangers[0]}, but a site file holds only {', '.join(_SITE_KEYS)}.")
    try:
        from_values(settings)
    except RlxError as error:
        raise RlxError(f"In {path}: {error}") from error
    return settings
