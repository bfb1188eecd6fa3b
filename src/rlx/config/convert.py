"""Between `Config`, Hydra's tree, flat keys and YAML."""

import re
from dataclasses import asdict
from difflib import get_close_matches
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from rlx.config.schema import Config
from rlx.config.secrets import hide_secrets
from rlx.errors import RlxError


def from_hydra(tree: DictConfig) -> Config:
    try:
        values = OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise RlxError(explain(error)) from error
    # Checked against the schema again, because `+key=value` lets any key into Hydra's tree.
    return from_values(cast(dict[str, Any], values))


def from_values(*layers: dict[str, Any]) -> Config:
    try:
        merged = OmegaConf.merge(OmegaConf.structured(Config), *map(as_text, layers))
        return cast(Config, OmegaConf.to_object(merged))
    except OmegaConfBaseException as error:
        raise RlxError(explain(error)) from error


def as_text(value: Any) -> Any:
    """`value` with every `${` escaped, so that OmegaConf takes none for an interpolation."""
    if isinstance(value, dict):
        return {key: as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_text(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def explain(error: OmegaConfBaseException) -> str:
    key = str(error.full_key)
    if isinstance(error, ConfigKeyError | ConfigAttributeError):
        return unknown_setting(key)
    return f"Bad setting {key}: {str(error).splitlines()[0]}."


def unknown_setting(key: str) -> str:
    known = list(flatten(asdict(Config())))
    close = get_close_matches(key.removeprefix("hydra."), known, n=1)
    hint = f"Did you mean {close[0]}?" if close else "`--cfg job` lists the settings."
    return f"There is no setting {key}. {hint}"


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, dict) and value
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def to_yaml(cfg: Config) -> str:
    """The settings as they are saved: resolved, and with secrets hidden."""
    return yaml.safe_dump(hide_secrets(asdict(cfg)), sort_keys=False, allow_unicode=True)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError as error:
        # Not the error's own text, which quotes the line, and the line may hold a secret.
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise RlxError(
            f"{path}{where} is not valid YAML: {getattr(error, 'problem', 'not UTF-8')}."
        ) from error
    if not isinstance(values, dict | None):
        raise RlxError(f"{path} must hold settings as `key: value` lines.")
    return values or {}
