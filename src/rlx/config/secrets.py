"""Keeps passwords and tokens out of everything that is saved or printed.

They reach jobs in the environment alone, which Slurm passes on.
"""

import copy
import re
from typing import Any

HIDDEN = "***"
_SECRET_NAME = r"\w*(?:TOKEN|SECRET|PASSWORD|PASSWD|KEY)"
_ASSIGNMENT = re.compile(rf"(\b{_SECRET_NAME}=)(?![\"']?[$`])[^\s,}}]+")
_URL_USER = re.compile(r"(://)[^/\s]+(@)")
_URL_QUERY = re.compile(r"([?&](?:password|pwd|token)=)[^&\s]+", re.IGNORECASE)


def hide(text: str) -> str:
    text = _URL_USER.sub(rf"\1{HIDDEN}\2", text)
    return _ASSIGNMENT.sub(rf"\1{HIDDEN}", _URL_QUERY.sub(rf"\1{HIDDEN}", text))


def hide_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` without the secrets that `tracking.uri` and `launcher.env` may hold."""
    hidden = copy.deepcopy(settings)
    if (tracking := hidden.get("tracking") or {}).get("uri"):
        tracking["uri"] = hide(tracking["uri"])
    env = (hidden.get("launcher") or {}).get("env") or {}
    for name, value in env.items():
        env[name] = HIDDEN if re.fullmatch(_SECRET_NAME, name, re.IGNORECASE) else hide(str(value))
    return hidden
