"""Keeps passwords and tokens out of everything that is saved or printed.

They reach jobs in the environment alone, which Slurm passes on.
"""

import re
from typing import Any

HIDDEN = "***"
_SECRET_NAME = r"(?:\w*_)?(?:TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS|API_?KEY|ACCESS_KEY|KEY)"
_ASSIGNMENT = re.compile(rf"(\b{_SECRET_NAME}=)(?![\"']?[$`])[^\s,}}]+")
_URL_USER = re.compile(r"(://)[^/\s]+(@)")
_URL_QUERY = re.compile(r"([?&](?:password|pwd|token)=)[^&\s]+", re.IGNORECASE)


def hide(text: str) -> str:
    text = _URL_USER.sub(rf"\1{HIDDEN}\2", text)
    return _ASSIGNMENT.sub(rf"\1{HIDDEN}", _URL_QUERY.sub(rf"\1{HIDDEN}", text))


def hide_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` without the secrets that `tracking.uri` and `launcher.env` may hold."""
    uri = settings["tracking"]["uri"]
    env = {
        name: HIDDEN if re.fullmatch(_SECRET_NAME, name, re.IGNORECASE) else hide(value)
        for name, value in settings["launcher"]["env"].items()
    }
    return settings | {
        "tracking": settings["tracking"] | {"uri": uri and hide(uri)},
        "launcher": settings["launcher"] | {"env": env},
    }
