"""Keeps passwords and tokens out of everything that is saved or printed.

They reach jobs in the environment alone, which Slurm passes on.
"""

import copy
import re
from typing import Any

HIDDEN = "***"

# A name holds a secret if it has one of these words, or ends in one of the endings.
_WORDS = {"token", "secret", "password", "passwd", "passphrase", "pass", "pwd", "pw", "apikey"}
_ENDINGS = re.compile(
    r"(token|secret|password|passwd|passphrase|key|(?<!by)(?<!com)pass|credentials?|cookie|webhook(_url)?"
    r"|(^|_)(pat|auth|authorization|creds|dsn))(_?\d+)?$"
)
# These say where a secret is, or speak of a model's tokens.
_HARMLESS = re.compile(
    r"^(old)?pwd$|_(file|path|dir|sock|url|id|ids|variable|application_credentials)$(?<!webhook_url)"
    r"|(^|_)(pad|eos|bos|mask|unk|sep|stop|start|end|first|last|next|per|max|min)_token|(^|_)pass_(at|k|rate)"
)
# In small letters, `key` is mostly a dictionary's.
_SMALL_KEY = re.compile(r"(api|access|secret|private|licen[cs]e|auth|wandb|openai|anthropic|hf)_?key$")
_SWITCH = re.compile(r"[\"']?(true|false|yes|no|on|off|none|null|0|1)?[\"']?", re.IGNORECASE)

# A value that the shell will fetch, such as $TOKEN or "$(cat file)", is no secret yet.
_VALUE = r"""(?P<value>(?!["']?[$`])(?:"[^"]*"|'[^']*'|[^\s,;}&])+)"""
_NAMED = (
    re.compile(rf"(?<![\w-])-*(?P<name>\w[\w-]*)={_VALUE}"),
    re.compile(rf"(?<![\w-])--(?P<name>\w[\w-]*) +(?![-<>|]){_VALUE}"),
    re.compile(rf"""(?:[{{,] ?|["'])(?P<name>\w[\w-]*)["']?: ?(?!(?:Bearer|Basic) ){_VALUE}"""),
)
_PLACED = (
    # A URL's user and password, up to its last @, since a password may hold any character.
    re.compile(
        r"(://)(?!git@|(?:[\w-]+\.[\w.-]+|localhost):\d+/)(?:[^\s/:@]*:(?!\$\{?[A-Z_]+\}?@)\S*|[^\s/:$]+)(?=@)"
    ),
    re.compile(r"([?&;](?:pwd|key|sig|signature|x-amz-signature)=)(?!\$)[^&;\s]+", re.IGNORECASE),
    re.compile(r"(\b(?:Bearer|Authorization: Basic) +)[\w.~+/=-]{6,}"),
    re.compile(r"(\bcurl\b.* (?:-u|--user) +[\"']?[^\s:]+:)(?!\$)[^\s\"']+"),
    re.compile(r"(\bwandb login +(?:--\w+ +)*)\w{20,}"),
    # Tokens that say what they are.
    re.compile(
        r"()\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,})"
    ),
)
# In a whole setting a password may have spaces, and a proxy no scheme.
_WHOLE_URL = re.compile(r"^([\w+]+://|)(?![\w.-]+:\d+/)[\w.\\%-]*:(?!//)(?!\$\{?[A-Z_]+\}?@).*(?=@[\w\[])")


def is_secret_name(name: str) -> bool:
    plain = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    if _HARMLESS.search(plain):
        return False
    if plain.endswith("key") and not name.endswith("KEY"):
        return bool(_SMALL_KEY.search(plain))
    return bool(_WORDS.intersection(plain.split("_")) or _ENDINGS.search(plain))


def hide(text: str) -> str:
    """A line of shell, a command line or a message, without the secrets that it shows."""
    if "://" in text.partition(" ")[0]:
        text = _WHOLE_URL.sub(rf"\1{HIDDEN}", text)
    for pattern in _PLACED:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    for pattern in _NAMED:
        start = 0
        while found := pattern.search(text, start):
            start = found.start("value")
            if is_secret_name(found["name"]) and not _SWITCH.fullmatch(found["value"]):
                text = text[:start] + HIDDEN + text[found.end() :]
    return text


def hide_value(name: str, value: object) -> str:
    """The value of a variable or an option, as it may be saved."""
    if is_secret_name(name) and not _SWITCH.fullmatch(str(value)):
        return HIDDEN
    return hide(_WHOLE_URL.sub(rf"\1{HIDDEN}", str(value)))


def hide_override(override: str) -> str:
    """One KEY=VALUE of a command line. All of the value goes, since it does not show where a secret ends."""
    key, _, value = override.partition("=")
    if key.lstrip("+") == "tracking.uri":
        return hide(override)
    is_plain = hide(override) == override and (".env." not in key or hide_value("", value) == value)
    return override if is_plain else f"{key}={HIDDEN}"


def hide_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` without the secrets that `tracking.uri` and `launcher.env` may hold."""
    hidden = copy.deepcopy(settings)
    if (tracking := hidden.get("tracking") or {}).get("uri"):
        tracking["uri"] = hide(tracking["uri"])
    env = (hidden.get("launcher") or {}).get("env") or {}
    for name, value in env.items():
        env[name] = hide_value(name, value)
    return hidden


def exposed_secrets(settings: dict[str, Any]) -> dict[str, str]:
    """The secrets that would have to be saved to be of use, by key, as they may be shown.

    `settings` is flat. Prompts and the like are not looked at: a task may well be about passwords.
    """
    found = {}
    for key, value in settings.items():
        if not (isinstance(value, str | list) and re.match(r"launcher\.(?!env\.)|.*options\.", key)):
            continue
        name = key.rpartition(".")[2]
        texts = [value] if isinstance(value, str) else list(map(str, value))
        for text in [" ".join(texts)] if key == "launcher.container" else texts:
            # An option such as answer_token is one of a model's, unless its value looks like a key.
            by_name = is_secret_name(name) and ("token" not in name or re.fullmatch(r"[\w.~+/=-]{12,}", text))
            if (shown := hide_value(name, text) if by_name else hide(text)) != text:
                found[key] = shown
    return found
