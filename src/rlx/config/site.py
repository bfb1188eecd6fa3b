"""The user's own folder of configs, and the file of site settings in it."""

import os
from pathlib import Path
from typing import Any

from rlx.config.convert import from_values
from rlx.config.handwritten import read_site
from rlx.config.schema import Config
from rlx.config.secrets import HIDDEN, hide
from rlx.errors import RlxError

_SITE_KEYS = ("launcher", "tracking", "checkpoint", "runs_dir", "reward.sandbox.readable")


def user_folder() -> Path:
    """Holds site.yaml, and choices such as model/mine.yaml."""
    if not (named := os.environ.get("RLX_CONFIG_DIR")):
        return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "rlx").expanduser()
    if not (folder := Path(named).expanduser().absolute()).is_dir():
        raise RlxError(f"The config folder {folder} does not exist. Check --config-dir or RLX_CONFIG_DIR.")
    return folder


def site_settings(checked: bool = True) -> dict[str, Any]:
    """The settings in $RLX_SITE, or else in the user's site.yaml if there is one."""
    named = os.environ.get("RLX_SITE")
    path = Path(named or user_folder() / "site.yaml").expanduser()
    if not path.exists():
        if named:
            raise RlxError(f"RLX_SITE names {path}, which does not exist.")
        return {}
    settings = read_site(path, _SITE_KEYS)
    try:
        if checked and settings:
            from_values(settings)
    except RlxError as error:
        raise RlxError(f"In {path}: {error}") from error
    return settings


def restore_secrets(cfg: Config) -> None:
    """Put back the site file's secrets where `cfg` has them hidden. Others must be in the environment."""
    site = site_settings(checked=False)
    for name, value in ((site.get("launcher") or {}).get("env") or {}).items():
        if HIDDEN in cfg.launcher.env.get(name, ""):
            cfg.launcher.env[name] = str(value)
    if (uri := (site.get("tracking") or {}).get("uri")) and hide(uri) == cfg.tracking.uri:
        cfg.tracking.uri = uri
