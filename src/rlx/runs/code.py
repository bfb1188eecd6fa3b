"""Records and copies the code that a launch runs."""

import hashlib
import platform
import shutil
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parents[1]
_LIBRARIES = (
    *("rlx", "torch", "transformers", "tokenizers", "safetensors", "deepspeed", "numpy"),
    *("pyarrow", "math-verify", "mlflow", "hydra-core", "submitit"),
)


@cache
def _sources() -> dict[Path, bytes]:
    """Read once, so that every run of a sweep gets the same code, however late it starts."""
    return {file.relative_to(PACKAGE): file.read_bytes() for file in sorted(PACKAGE.rglob("*.py"))}


@cache
def describe_code() -> dict[str, Any]:
    digest = hashlib.sha256()
    for name, text in _sources().items():
        digest.update(bytes(name) + b"\0" + text)
    # An installed package may lie inside someone else's repository, which does not track it.
    in_checkout = bool(_git("ls-files", "__init__.py"))
    return {
        "digest": digest.hexdigest()[:16],
        "commit": _git("rev-parse", "HEAD") if in_checkout else None,
        "uncommitted_changes": in_checkout and bool(_git("status", "--porcelain", ".")),
        "python": platform.python_version(),
        "packages": {name: _version(name) for name in _LIBRARIES},
    }


def copy_code(folder: Path) -> None:
    """Make `folder` a place to import rlx from."""
    for name, text in _sources().items():
        (target := folder / "rlx" / name).parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(text)


def _git(*arguments: str) -> str:
    if not shutil.which("git"):
        return ""
    command = ["git", "--no-optional-locks", *arguments]
    return subprocess.run(command, cwd=PACKAGE, capture_output=True, text=True).stdout.strip()


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
