"""What a value means as a person typed it, given the setting that it is for.

YAML and Hydra guess a type from the text alone, so to them 0123 is 83, 12.10 is 12.1 and 12:00:00 is 43,200.
"""

import math
import os
import re
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from rlx import plugins
from rlx.config.schema import Config
from rlx.config.secrets import HIDDEN, hide_value, is_secret_name
from rlx.errors import RlxError

_INTEGER = re.compile(r"[-+]?\d+(_\d+)*", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?\.(inf|nan)", re.ASCII | re.IGNORECASE)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Slurm's forms that have hours: HOURS:MM:SS, DAYS-HH, DAYS-HH:MM and DAYS-HH:MM:SS.
_CLOCK = re.compile(r"(?:(\d+)-|(?=\d+:\d+:))(\d+)(?::([0-5]?\d))?(?::([0-5]?\d))?")
# Settings that name places. `setup` is left to the job's own shell.
_PLACES = re.compile(
    r"runs_dir|tracking\.uri|engine\.python|launcher\.(?!(\w+\.)?(setup|comment)$).*"
    r"|.*\.(path|comparator_paths|readable|checker)"
)
# Hydra reads name=1.10 as 1.1, and the same command must go on finding that run.
_NAMES_A_RUN = ("name", "runs_dir", "model.name", "dataset.name", "eval.dataset.name", "trainer.name")
_VARIABLE = re.compile(r"\\\$(?!\{)|(?<!\\)\$(?:\{(?:oc\.env:)?([A-Za-z_]\w*)\}|([A-Za-z_]\w*))")


@cache
def type_of(path: tuple[str, ...]) -> Any:
    """The type of the setting at `path`, without its `| None`. None if there is no such setting."""
    if not path:
        return Config
    parent = type_of(path[:-1])
    if is_dataclass(parent):
        found: Any = {item.name: item.type for item in fields(parent)}.get(path[-1])
    else:
        found = get_args(parent)[1] if get_origin(parent) is dict else Any if parent is Any else None
    if get_origin(found) is UnionType:
        kinds = [kind for kind in get_args(found) if kind is not NoneType]
        return kinds[0] if len(kinds) == 1 else Any
    return found


def meaning(key: str, kind: Any, text: str) -> Any:
    """What the unquoted `text` means for the setting `key`, whose type is `kind`."""
    if kind is str:
        return text
    if kind is int:
        return _whole_number(key, text)
    if kind is float:
        if not _FLOAT.fullmatch(text):
            raise RlxError(f"{key} must be a number, such as 0.5 or 1e-6, and not {text!r}.")
        return _number(text)
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if kind is bool:
        if text not in ("0", "1"):
            raise RlxError(f"{key} must be true or false, and not {text!r}.")
        return text == "1"
    if not _FLOAT.fullmatch(text) or re.match(r"[-+]?0\d", text):
        return text
    # An sbatch option is passed on as text, so it is a number only if that reads the same.
    return text if ".additional_parameters." in key and str(_number(text)) != text else _number(text)


def _number(text: str) -> float:
    digits = re.sub(r"_|\.(?=[iInN])", "", text)
    return int(digits) if _INTEGER.fullmatch(text) else float(digits)


def _whole_number(key: str, text: str) -> int:
    if _INTEGER.fullmatch(text):
        return int(text)
    if key.endswith(".timeout_min"):
        if not (clock := _CLOCK.fullmatch(text)):
            raise RlxError(
                f"{key} must be minutes (720), hours with minutes and seconds (12:00:00), or days and "
                f"hours (1-12), and not {text!r}."
            )
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return (24 * days + hours) * 60 + minutes + math.ceil(seconds / 60)
    if key.endswith(".mem_gb") and (size := re.fullmatch(r"(\d+) ?G(i?B)?", text, re.IGNORECASE)):
        return int(size[1])
    raise RlxError(f"{key} must be a whole number, and not {text!r}.")


def names_a_place(key: str, text: str) -> bool:
    # A sentence or a line of shell stays as it is, even with a $ in it.
    is_word = text.startswith(("/", "~", "$")) or not re.search(r"\s", text)
    return is_word and bool(_PLACES.fullmatch(key) or plugins.is_file(text))


def expanded(key: str, text: str, for_hydra: bool = False) -> str:
    """`text` with ~ and the environment's $NAME and ${NAME} put in. \\$ is a dollar sign."""
    name = key.rpartition(".")[2]
    # A password may have a $ in it, and must not be quoted in a message.
    is_secret = hide_value(name, text) != text

    def value(found: re.Match[str]) -> str:
        variable = found[1] or found[2]
        if is_secret and not (variable and variable.isupper() and (found[1] or found[0] == text)):
            return found[0]
        # To Hydra, ${seed} is another setting.
        if for_hydra and found[1] and not found[0].isupper():
            return found[0]
        if not variable:
            return "$"
        if " " in text and text[: found.start()][-1:] not in ("", "/"):
            return found[0]
        if not os.environ.get(variable):
            raise RlxError(
                f"{key} uses ${variable}, which is not set here. Set it, or write the value out. A variable "
                "that only jobs have belongs in a line of launcher.setup, and \\$ is a dollar sign."
            )
        used.append(variable)
        return os.environ[variable]

    used: list[str] = []
    if not is_secret:
        text = re.sub(r"(^|(?<=[:=,]))~[\w.-]*(?=/|$)", lambda home: os.path.expanduser(home[0]), text)  # noqa: PTH111, as Path's version raises
    result = _VARIABLE.sub(value, text)
    for variable in filter(is_secret_name, used):
        if hide_value(variable, secret := os.environ[variable]) == HIDDEN and secret in hide_value(
            name, result
        ):
            raise RlxError(
                f"{key} would be saved with the secret ${variable} in it. Jobs inherit your environment, so "
                "read the variable there, such as in a line of launcher.setup."
            )
    return result


def as_typed(override: str) -> str:
    """A command line's setting, written so that Hydra reads what was meant."""
    key, _, values = override.partition("=")
    plain = key.lstrip("+")
    kind = type_of(tuple(plain.split(".")))
    is_ours = plain.startswith("launcher.") or (kind is str and plain not in _NAMES_A_RUN)
    if not is_ours or not re.fullmatch(r"[\w.:+-]+(,[\w.:+-]+)*", values):
        return override

    def written(text: str) -> str:
        if text.lower() == "null" or kind not in (str, Any, int):
            return text
        meant = meaning(plain, kind, text)
        is_misread = isinstance(meant, str) and (_FLOAT.fullmatch(text) or text.lower() in ("true", "false"))
        return f"'{text}'" if is_misread else str(meant) if kind is int else text

    return f"{key}={','.join(map(written, values.split(',')))}"
