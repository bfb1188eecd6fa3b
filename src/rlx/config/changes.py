"""Settings that are given as changes to others: an evaluation's decoding, an agent's model."""

import re
from dataclasses import asdict, fields
from typing import Any, TypeVar, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlx.errors import RlxError, require

T = TypeVar("T")


def as_text(value: Any) -> Any:
    """`value` with every `${` escaped, so that OmegaConf takes none for an interpolation."""
    if isinstance(value, dict):
        return {key: as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_text(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def require_label(key: str, name: str) -> None:
    """A name that can stand in a metric's and a folder's."""
    plain = isinstance(name, str) and re.fullmatch(r"(?!turn_\d)[\w-]+", name, re.ASCII)
    require(plain, key, name, "a name of letters, digits, - and _, other than turn_N")


def changed(base: T, changes: Any, key: str) -> T:
    """The settings `base` with `changes` laid over them, and every type checked."""
    known = [item.name for item in fields(cast(Any, base))]
    valid = isinstance(changes, dict) and changes.keys() <= set(known)
    require(valid, key, changes, f"a mapping with keys among {', '.join(known)}")
    if not changes:
        return base
    try:
        layers = as_text(asdict(cast(Any, base))), as_text(changes)
        return cast(T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(type(base)), *layers)))
    except OmegaConfBaseException as error:
        raise RlxError(f"{key}: {str(error).splitlines()[0]}") from error
