"""One writer at a time, on a file system where locks cannot be trusted."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from rlx.runs.manifest import DamagedFile, read_record
from rlx.runs.owner import Owner
from rlx.runs.publish import write_json

EXPIRY_S = 120


@contextmanager
def lease(folder: Path) -> Iterator[Callable[[], None]]:
    """Wait for the lease, and yield a function that renews it.

    Each holder makes the next numbered folder. So taking over an expired lease is one `mkdir`, which only
    one contender can win.
    """
    folder.mkdir(parents=True, exist_ok=True)
    while not (mine := _try_to_take(folder)):
        time.sleep(0.1)
    try:
        write_json(mine / "owner.json", asdict(Owner.me()))
        yield mine.touch
    finally:
        # It is gone if this holder stalled for so long that another took over.
        with suppress(FileNotFoundError):
            (mine / "released").mkdir()


def _numbers(folder: Path) -> list[int]:
    return sorted(int(entry.name) for entry in folder.iterdir() if entry.name.isdigit())


def _try_to_take(folder: Path) -> Path | None:
    earlier = _numbers(folder)
    number = earlier[-1] + 1 if earlier else 0
    try:
        if earlier and _held(folder / str(earlier[-1])):
            return None
        (folder / str(number)).mkdir()
    except (FileExistsError, FileNotFoundError):
        return None
    # A slow contender can make a number again after it was cleared away.
    if _numbers(folder)[-1] != number:
        return None
    for old in earlier:
        shutil.rmtree(folder / str(old), ignore_errors=True)
    return folder / str(number)


def _held(holder: Path) -> bool:
    age = time.time() - holder.stat().st_mtime
    if (holder / "released").exists():
        return False
    try:
        alive = read_record(holder / "owner.json", Owner).alive()
    except (FileNotFoundError, DamagedFile):
        return age < 10
    return alive is not False and age < EXPIRY_S
