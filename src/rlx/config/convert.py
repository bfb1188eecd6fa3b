"""Between `Config`, Hydra's tree, flat keys and YAML. Reading saved settings imports no OmegaConf."""

from dataclasses import asdict, fields, is_dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args, get_origin

import yaml

from rlx.config.changes import as_text
from rlx.config.other_names import our_name
from rlx.config.schema import Config
from rlx.config.secrets import hide_secrets
from rlx.errors import RlxError

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from omegaconf.errors import OmegaConfBaseException


def from_hydra(tree: "DictConfig") -> Config:
    from omegaconf.errors import OmegaConfBaseException

    try:
        return build({str(key): _resolved(tree[key]) for key in tree if key != "hydra"})
    except OmegaConfBaseException as error:
        raise RlxError(explain(error)) from error


def _resolved(node: Any) -> Any:
    from omegaconf import OmegaConf

    return (
        OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
        if OmegaConf.is_config(node)
        else node
    )


def from_values(*layers: dict[str, Any]) -> Config:
    """The defaults with each layer laid over them, and every type checked."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        return from_hydra(
            cast("DictConfig", OmegaConf.merge(OmegaConf.structured(Config), *map(as_text, layers)))
        )
    except OmegaConfBaseException as error:
        raise RlxError(explain(error)) from error


def build(values: dict[str, Any]) -> Config:
    """From values whose types are known to be right. Many times quicker than OmegaConf."""
    return cast(Config, _build(Config, values, ""))


def _build(schema: type, values: dict[str, Any], prefix: str) -> Any:
    types = {item.name: item.type for item in fields(schema)}
    arguments = {}
    for key, value in values.items():
        # `+key=value` lets any key into Hydra's tree.
        if key not in types:
            raise RlxError(unknown_setting(prefix + key))
        nested = next(filter(is_dataclass, (types[key], *get_args(types[key]))), None)
        if not (isinstance(nested, type) and isinstance(value, dict)):
            arguments[key] = value
        elif get_origin(types[key]) is dict:
            arguments[key] = {
                name: _build(nested, item, f"{prefix}{key}.{name}.") for name, item in value.items()
            }
        else:
            arguments[key] = _build(nested, value, f"{prefix}{key}.")
    return schema(**arguments)


def explain(error: "OmegaConfBaseException") -> str:
    from omegaconf.errors import ConfigAttributeError, ConfigKeyError

    key = str(error.full_key)
    if isinstance(error, ConfigKeyError | ConfigAttributeError):
        return unknown_setting(key)
    return f"Bad setting {key}: {str(error).splitlines()[0]}."


def unknown_setting(key: str) -> str:
    if ours := our_name(key):
        return f"There is no setting {key}. Did you mean {ours}? That is rlx's nearest to TRL's or verl's."
    known = list(flatten(asdict(Config())))
    mistyped = get_close_matches(key, known, n=1, cutoff=0.95)
    # The right name in the wrong section, such as trainer.temperature.
    moved = [each for each in known if each.rpartition(".")[2] == key.rpartition(".")[2]]
    close = mistyped or (
        moved if len(moved) == 1 else get_close_matches(key.removeprefix("hydra."), known, n=1)
    )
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
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(hide_secrets(asdict(cfg)), Dumper=dumper, sort_keys=False, allow_unicode=True)


def invalid_yaml(path: Path, error: yaml.YAMLError) -> RlxError:
    # Not the error's own text, which quotes the line, and the line may hold a secret.
    mark = getattr(error, "problem_mark", None)
    where = f", line {mark.line + 1}" if mark else ""
    return RlxError(f"{path}{where} is not valid YAML: {getattr(error, 'problem', 'not UTF-8')}.")


def read_yaml(path: Path) -> dict[str, Any]:
    """Settings that rlx saved."""
    try:
        values = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError as error:
        raise invalid_yaml(path, error) from error
    if not isinstance(values, dict | None):
        raise RlxError(f"{path} must hold settings as `key: value` lines.")
    return values or {}
