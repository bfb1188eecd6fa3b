"""Tells a run that was moved from a copy of one.

A run records where it lies. If it is found elsewhere, it was moved, unless another folder has the same id
and a better claim to it. So a move across file systems, which is a copy and a deletion, is still a move.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rlx.errors import RlxError
from rlx.runs.manifest import MANIFEST, read_object
from rlx.runs.settings import saved_place


@dataclass(frozen=True)
class Claim:
    """What speaks for a folder being the run whose id it holds."""

    path: Path
    id: str
    inode: int
    # When its files came into being. A rename leaves that alone, and a copy cannot imitate it.
    born: int
    # Where it says that it has been, the latest last.
    places: tuple[Path, ...]
    # Early releases recorded none.
    recorded_inode: int | None

    @classmethod
    def of(cls, path: Path) -> "Claim":
        record = read_object(path / "run.json", ["id"])
        if place := record.get("place"):
            places: tuple[Path, ...] = (Path(place["path"]),)
        else:
            launches = list(numbered(path / "launches").values())
            places = tuple(filter(None, map(saved_place, (*launches[:1], *launches[-1:], path))))
        born = (path / MANIFEST if (path / MANIFEST).exists() else path / "run.json").stat().st_ctime_ns
        return cls(path, record["id"], path.stat().st_ino, born, places, place and place["inode"])

    @property
    def undisturbed(self) -> bool:
        return set(self.places) <= {self.path} and self.recorded_inode in (None, self.inode)

    @property
    def strength(self) -> tuple[bool, bool, int]:
        return self.inode == self.recorded_inode, self.path in self.places[-1:], -self.born


def numbered(parent: Path) -> dict[int, Path]:
    """In order. What a user has put beside them, such as 0001.bak, is passed over."""
    return dict(sorted((int(each.name), each) for each in parent.glob("[0-9]*") if each.name.isdecimal()))


def place_of(path: Path) -> dict[str, object]:
    return {"path": str(path), "inode": path.stat().st_ino}


def original_of(mine: Claim, seen_at: Iterable[Path] = ()) -> Path | None:
    """The run that a folder is a copy of, if that still exists. `seen_at` are further places to look."""
    places = {*mine.places, *seen_at}
    if mine.undisturbed and places <= {mine.path}:
        return None
    # The original may have been renamed since.
    near = {folder for place in (*places, mine.path) for folder in _folders_in(place.parent)}
    # One folder can have two paths, where it is mounted twice.
    rivals = [each for each in _claims(near, mine.id) if (each.inode, each.born) != (mine.inode, mine.born)]
    best = max([mine, *rivals], key=lambda claim: claim.strength)
    return None if best is mine else best.path


def _folders_in(parent: Path) -> list[Path]:
    try:
        return list(parent.glob("[!.]*"))
    except OSError:
        return []


def _claims(folders: Iterable[Path], run_id: str) -> Iterator[Claim]:
    for folder in folders:
        try:
            if read_object(folder / "run.json").get("id") == run_id:
                yield Claim.of(folder.resolve())
        except (OSError, RlxError):
            # It is no run, or not one that can be read.
            continue
