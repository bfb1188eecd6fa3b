"""Atomic publishing. A folder under its final name is complete, and says what it was made from."""

import errno
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlx.checksums import TAIL_BYTES, Checksum, checksum, recall
from rlx.errors import RlxError
from rlx.runs.manifest import MANIFEST, Manifest
from rlx.world import World

_ALONE = World()


class AlreadyPublished(RlxError):
    """Another process got there first."""


@contextmanager
def publishing(
    target: Path,
    inputs: Mapping[str, str] | None = None,
    world: World = _ALONE,
    *,
    draft: Path | None = None,
    timing: Callable[[], dict[str, Any]] | None = None,
    last: Callable[[Path], None] = lambda draft: None,
) -> Iterator[Path]:
    """Yield a hidden folder for all ranks to fill, then give it the name `target` in one rename.

    `draft` is that folder, where the ranks have agreed on it earlier. The leader calls `timing` and then
    `last` just before the rename, when the folder is whole. What `last` adds is neither synced nor listed.
    """
    draft = draft or world.broadcast(hidden_beside(target))
    try:
        draft.mkdir(parents=True, exist_ok=True)
        yield draft
        files = _flush(draft, world)
        if world.leads:
            manifest = Manifest(
                uuid.uuid4().hex,
                time.time(),
                dict(inputs or {}),
                {name: file.size for name, file in files.items()},
                {name: file.whole for name, file in files.items()},
                {name: file.tail for name, file in files.items() if file.size > TAIL_BYTES},
                timing() if timing else None,
            )
            _write_durably(draft / MANIFEST, json.dumps(asdict(manifest), indent=1))
            last(draft)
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
    trash = hidden_beside(folder)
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
    draft = hidden_beside(path)
    try:
        _write_durably(draft, text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    replace_text(path, json.dumps(value, indent=1) + "\n")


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


def hidden_beside(path: Path) -> Path:
    """A name that readers pass over, and that `clear_drafts` removes."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")


def _rename_once(draft: Path, target: Path) -> None:
    try:
        draft.rename(target)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            raise AlreadyPublished(f"{target} exists already.") from error
        raise


def _flush(folder: Path, world: World) -> dict[str, Checksum]:
    """Collective. Puts every file on the disk, and returns their checksums. Each is taken once."""
    world.barrier()
    own = recall(folder)
    # Each rank lists what it sees, since on NFS it may not see the others' files yet.
    seen = {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    gathered = world.gather((own, seen))
    files = {path: known for theirs, _ in gathered for path, known in theirs.items()}
    # Any rank may have written these.
    unclaimed = sorted({path for _, sizes in gathered for path in sizes} - files.keys())
    for path in (*own, *filter(seen.__contains__, unclaimed)):
        _sync(path)
    mine = {}
    for place, path in enumerate(unclaimed):
        views = [sizes.get(path, -1) for _, sizes in gathered]
        able = [rank for rank, size in enumerate(views) if size == max(views)]
        if able[place % len(able)] == world.rank:
            mine[path] = checksum(path)
    for theirs in world.gather(mine):
        files |= theirs
    return {str(path.relative_to(folder)): files[path] for path in sorted(files)}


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
