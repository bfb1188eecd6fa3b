"""Atomic publishing. A folder under its final name is complete, and says what it was made from."""

import errno
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rlx.errors import RlxError
from rlx.world import World

# The underscore makes Parquet readers pass over it.
MANIFEST = "_manifest.json"
_ALONE = World()


class AlreadyPublished(RlxError):
    """Another process got there first."""


@dataclass(frozen=True)
class Manifest:
    id: str
    published: float
    # The id of each output that this one was made from, by its path in the run.
    inputs: dict[str, str]
    sizes: dict[str, int]


def is_published(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def read_manifest(folder: Path) -> Manifest:
    return Manifest(**read_json(folder / MANIFEST))


def damage(folder: Path, suffix: str = "") -> str | None:
    """What is wrong with a published folder, if anything."""
    if not is_published(folder):
        return f"{folder} is missing"
    try:
        sizes = read_manifest(folder).sizes
        for name, size in sizes.items():
            if name.endswith(suffix) and (found := (folder / name).stat().st_size) != size:
                return f"{folder / name} is damaged: it has {found} bytes and was written with {size}"
    except FileNotFoundError as error:
        return f"{error.filename} is missing"
    except RlxError as error:
        return str(error).rstrip(".")
    return None


@contextmanager
def publishing(
    target: Path, inputs: Mapping[str, str] | None = None, world: World = _ALONE
) -> Iterator[Path]:
    """Yield a hidden folder for all ranks to fill, then give it the name `target` in one rename."""
    draft = world.broadcast(_hidden_beside(target))
    try:
        draft.mkdir(parents=True, exist_ok=True)
        yield draft
        # Each rank lists what it sees, since on NFS it may not see the others' files yet.
        world.barrier()
        sizes: dict[str, int] = {}
        for seen in world.gather(_flush(draft)):
            sizes |= {name: max(size, sizes.get(name, 0)) for name, size in seen.items()}
        if world.leads:
            manifest = Manifest(uuid.uuid4().hex, time.time(), dict(inputs or {}), sizes)
            _write_durably(draft / MANIFEST, json.dumps(asdict(manifest), indent=1))
            _rename_once(draft, target)
            _sync(target.parent)
        world.barrier()
    except BaseException as error:
        shutil.rmtree(draft, ignore_errors=True)
        if is_disk_full(error):
            raise RlxError(
                f"The disk is full, or over quota, at {target}. Free some space and resume."
            ) from error
        raise


def is_disk_full(error: BaseException) -> bool:
    # By its words, since safetensors and Arrow wrap the error in types of their own.
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))


def discard(folder: Path) -> None:
    """Remove a folder so that no half of it is ever seen under its name."""
    trash = _hidden_beside(folder)
    try:
        folder.rename(trash)
    except FileNotFoundError:
        return
    shutil.rmtree(trash, ignore_errors=True)


def clear_drafts(parent: Path) -> None:
    """Remove what killed writers left in `parent`. Only for when none is running."""
    for draft in parent.glob(".*.draft"):
        shutil.rmtree(draft, ignore_errors=True)


def replace_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _hidden_beside(path)
    try:
        _write_durably(draft, text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    replace_text(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise RlxError(f"{path} is damaged: it is not whole JSON.") from error


def appears(path: Path, patience: float, give_up: Callable[[], bool] = lambda: False) -> bool:
    """Wait for a file that another node has written."""
    began = time.monotonic()
    while not path.exists():
        if (waited := time.monotonic() - began) >= patience or give_up():
            return False
        time.sleep(min(0.01 + waited / 50, 0.5))
        # Listing a folder makes NFS forget that a name in it was absent.
        any(next(parent for parent in path.parents if parent.is_dir()).iterdir())
    return True


def _hidden_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")


def _rename_once(draft: Path, target: Path) -> None:
    try:
        draft.rename(target)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            raise AlreadyPublished(f"{target} exists already.") from error
        raise


def _flush(folder: Path) -> dict[str, int]:
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    for path in files:
        _sync(path)
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}


def _write_durably(path: Path, text: str) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno != errno.EINVAL:
            raise
    finally:
        os.close(descriptor)
