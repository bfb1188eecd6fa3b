"""Settings that are given as changes to others: an evaluation's decoding, an agent's model."""

import copy
import re
from dataclasses import asdict, fields
from typing import Any, TypeVar, cast

from rlx.errors import RlxError, require

T = TypeVar("T")
# OmegaConf is slow, and every stage asks for a team's agents again.
_MERGED: dict[str, Any] = {}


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
    if (question := repr((type(base), asdict(cast(Any, base)), changes))) not in _MERGED:
        _MERGED[question] = _merged(base, changes, key)
    return copy.deepcopy(_MERGED[question])


def _merged(base: T, changes: dict[str, Any], key: str) -> T:
    # Only now: most jobs have no changes to check.
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    kept = asdict(cast(Any, base))
    for name, value in changes.items():
        # Options belong to the plug-in that they were given with.
        if f"{name}_options" in kept and value != kept[name]:
            kept[f"{name}_options"] = {}
    try:
        layers = as_text(kept), as_text(changes)
        return cast(T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(type(base)), *layers)))
    except OmegaConfBaseException as error:
        raise RlxError(f"{key}: {str(error).splitlines()[0]}") from error
