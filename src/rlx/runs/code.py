"""Records and copies the code that a launch runs."""

import hashlib
import marshal
import platform
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER, cache_from_source, source_hash
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parents[1]
_LIBRARIES = (
    *("rlx", "torch", "transformers", "tokenizers", "safetensors", "deepspeed", "numpy"),
    *("pyarrow", "math-verify", "mlflow", "hydra-core", "submitit"),
)
_CHECKED_BY_HASH = (0b11).to_bytes(4, "little")


@cache
def _sources() -> dict[Path, bytes]:
    """Read once, so that every run of a sweep gets the same code, however late it starts."""
    return {file.relative_to(PACKAGE): file.read_bytes() for file in sorted(PACKAGE.rglob("*.py"))}


@cache
def _bytecode() -> dict[Path, bytes]:
    """Without it, every process would compile the copy anew wherever Python may not write its own.

    It is the package's own, where that is up to date, in the form that is checked by content (PEP 552).
    """
    found = {}
    for name, text in _sources().items():
        file = PACKAGE / name
        # A file that has been edited since it was read is compiled by whoever imports its copy.
        with suppress(OSError, SyntaxError):
            code = SourceFileLoader(file.stem, str(file)).get_code(file.stem)
            if code and file.read_bytes() == text:
                target = name.parent / "__pycache__" / Path(cache_from_source(name)).name
                found[target] = MAGIC_NUMBER + _CHECKED_BY_HASH + source_hash(text) + marshal.dumps(code)
    return found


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
    for name, text in (_sources() | _bytecode()).items():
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
