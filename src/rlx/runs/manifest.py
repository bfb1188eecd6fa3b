"""What a published folder says about itself, and whether it still holds that."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from rlx.checksums import TAIL_BYTES, Checksum, hash_tail, hash_whole
from rlx.errors import RlxError
from rlx.world import World

T = TypeVar("T")

# The underscore makes Parquet readers pass over it.
MANIFEST = "_manifest.json"
_QUICK_BYTES = 16e6


class DamagedFile(RlxError):
    """A file of a run does not hold what was written."""


@dataclass(frozen=True)
class Manifest:
    id: str
    published: float
    # The id of each output that this one was made from, by its path in the run.
    inputs: dict[str, str]
    sizes: dict[str, int]
    # The XXH3 hash of each file, and of the end of each long one. Early releases recorded none.
    checksums: dict[str, str] = field(default_factory=dict)
    tail_checksums: dict[str, str] = field(default_factory=dict)
    # How long the stage took.
    timing: dict[str, Any] | None = None

    def checksum(self, name: str) -> Checksum | None:
        whole = self.checksums.get(name)
        return Checksum(self.sizes[name], whole, self.tail_checksums.get(name, whole)) if whole else None


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise DamagedFile(f"{path} is damaged: it is not whole JSON.") from error


def read_object(path: Path, required: Iterable[str] = ()) -> dict[str, Any]:
    found = read_json(path)
    if not isinstance(found, dict):
        raise DamagedFile(f"{path} is damaged: it holds no JSON object.")
    if missing := [key for key in required if key not in found]:
        raise DamagedFile(f"{path} is damaged: it has no {missing[0]!r}.")
    return found


def read_record(path: Path, record: type[T]) -> T:
    """A dataclass. Keys that a later release has added are passed over."""
    found, names = read_object(path), {each.name for each in fields(record)}  # type: ignore[arg-type]
    try:
        return record(**{name: value for name, value in found.items() if name in names})
    except (TypeError, ValueError) as error:
        raise DamagedFile(f"{path} is damaged: it does not hold what rlx wrote.") from error


def is_published(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def read_manifest(folder: Path) -> Manifest:
    return read_record(folder / MANIFEST, Manifest)


def damage(folder: Path, suffix: str = "", budget: float = _QUICK_BYTES) -> str | None:
    """What is wrong with a published folder's files that end in `suffix`, if anything.

    They are read whole if they come to at most `budget` bytes. Otherwise only their ends are.
    """
    if not is_published(folder):
        return f"{folder} is missing"
    try:
        manifest = read_manifest(folder)
    except FileNotFoundError:
        return f"{folder} is missing"
    except DamagedFile as error:
        return str(error).rstrip(".")
    sizes = {name: size for name, size in manifest.sizes.items() if name.endswith(suffix)}
    return _first_damage(folder, manifest, sizes, budget)


def verify(folder: Path, part: Path, world: World) -> None:
    """Collective. Reads every byte under `part` of a published folder, and each rank a share of the files."""
    manifest = read_manifest(folder)
    inside = [item for item in manifest.sizes.items() if (folder / item[0]).is_relative_to(part)]
    mine = dict(world.share(sorted(inside, key=lambda item: item[1])))
    if problems := list(filter(None, world.gather(_first_damage(folder, manifest, mine, math.inf)))):
        raise DamagedFile(
            f"{problems[0]}. Restore it. Or delete it and resume, which goes back to an earlier checkpoint "
            "if there is one."
        )


def _first_damage(folder: Path, manifest: Manifest, sizes: dict[str, int], budget: float) -> str | None:
    whole = sum(sizes.values()) <= budget
    for name, size in sizes.items():
        file, written = folder / name, manifest.checksum(name)
        try:
            if (found := file.stat().st_size) != size:
                return f"{file} is damaged: it has {found} bytes and was written with {size}"
            if written and not _matches(file, written, whole):
                return f"{file} is damaged: it does not match the checksum that it was written with"
        except FileNotFoundError:
            return f"{file} is missing"
    return None


def _matches(file: Path, written: Checksum, whole: bool) -> bool:
    if whole and written.size > TAIL_BYTES:
        return hash_whole(file) == written.whole
    return hash_tail(file) == written.tail
