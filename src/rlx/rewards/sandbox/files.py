"""Two ways to show programs only the readable folders and a scratch folder: namespaces, and Landlock."""

import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path

from rlx.rewards.sandbox import libc

DEVICES = [Path("/dev/null"), Path("/dev/zero"), Path("/dev/urandom")]

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 1 << 12, 1 << 14, 1 << 18

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _READ_FILE, _READ_FOLDER = 1 << 1, 1 << 2, 1 << 3
# How many kinds of access versions 1 and 2 of Landlock know, and how many we handle from version 3.
_ACCESS_KINDS = {1: 13, 2: 14, 3: 15}


def enter_namespaces(readable: list[Path], hidden: list[Path], scratch: Path, root: Path) -> Path:
    """Move into a file system built at the empty folder `root`. Returns where `scratch` now is."""
    user, group = os.getuid(), os.getgid()
    libc.call("unshare", _NEW_USER | _NEW_MOUNTS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount(None, Path("/"), _RECURSIVE | _PRIVATE)
    _mount_empty(root)

    def inside(path: Path) -> Path:
        return root / path.relative_to("/")

    for path in _outermost(readable + DEVICES):
        _bind(path, inside(path))
    for path in sorted(readable):
        # Such as /lib, a link to /usr/lib.
        if not os.path.lexists(inside(path)) and not inside(path).exists():
            _bind(path, inside(path))
    for mirror in _mirrors(hidden, readable):
        if inside(mirror).is_dir():
            _mount_empty(inside(mirror))
        elif inside(mirror).exists():
            _mount(Path(os.devnull), inside(mirror), _BIND)
    (root / "scratch").mkdir()
    for mounted in _mount_points_under(root):
        # The kernel refuses a remount that drops one of these flags.
        locked = os.statvfs(mounted).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        _mount(None, mounted, _REMOUNT | _BIND | _READ_ONLY | locked)
    _mount(scratch, root / "scratch", _BIND)
    os.chroot(root)
    return Path("/scratch")


def enter_landlock(readable: list[Path], hidden: list[Path], scratch: Path) -> None:
    version = libc.call("syscall", _CREATE_RULESET, None, 0, 1)
    everything = (1 << _ACCESS_KINDS[min(version, 3)]) - 1
    ruleset = libc.call("syscall", _CREATE_RULESET, struct.pack("Q", everything), 8, 0)
    rules = [(scratch, everything), *((device, _READ_FILE | _WRITE_FILE) for device in DEVICES)]
    for path in _outermost(readable):
        rules += _rules_around(path, hidden)
    for path, access in rules:
        fd = os.open(path, os.O_PATH)
        libc.call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", access, fd), 0)
        os.close(fd)
    libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    libc.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _rules_around(path: Path, hidden: list[Path]) -> Iterator[tuple[Path, int]]:
    """Landlock can only allow, so a folder is hidden by allowing its siblings."""
    if path in hidden:
        return
    beneath = [secret for secret in hidden if secret.is_relative_to(path)]
    if not beneath:
        yield path, _READ_FILE | (_READ_FOLDER if path.is_dir() else 0)
        return
    # Importing lists the folder.
    yield path, _READ_FOLDER
    for child in path.iterdir():
        if not child.is_symlink():
            yield from _rules_around(child, beneath)


def _outermost(paths: list[Path]) -> list[Path]:
    real = {path.resolve() for path in paths}
    return sorted(path for path in real if real.isdisjoint(path.parents))


def _mirrors(hidden: list[Path], readable: list[Path]) -> set[Path]:
    """Every name that a hidden path has beneath a readable folder."""
    folders = [(name, path.resolve()) for path in readable for name in (path, path.resolve())]
    return {
        name / secret.relative_to(real)
        for name, real in folders
        for secret in hidden
        if real in secret.parents
    }


def _mount(source: Path | None, target: Path, flags: int) -> None:
    libc.call("mount", source and bytes(source), bytes(target), None, flags, None)


def _mount_empty(target: Path) -> None:
    libc.call("mount", b"tmpfs", bytes(target), b"tmpfs", 0, None)


def _bind(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        target.mkdir()
    else:
        target.touch()
    _mount(source, target, _BIND | _RECURSIVE)


def _mount_points_under(root: Path) -> list[Path]:
    escaped = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    names = (re.sub(rb"\\([0-7]{3})", lambda digits: bytes([int(digits[1], 8)]), name) for name in escaped)
    points = (Path(os.fsdecode(name)) for name in names)
    return [point for point in points if point.is_relative_to(root) and point.exists()]
