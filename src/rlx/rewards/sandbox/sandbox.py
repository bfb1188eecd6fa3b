"""A worker's handle on the sandbox: what programs may see, and starting and ending them."""

import marshal
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlx.errors import RlxError
from rlx.rewards import wire
from rlx.rewards.config import SandboxConfig
from rlx.rewards.sandbox import libc, scratch
from rlx.rewards.stopwatch import has_ended

MECHANISMS = ("seccomp", "namespaces", "landlock")

_SYSTEM = "/lib /lib64 /usr/lib /usr/lib64 /usr/local/lib /usr/share/zoneinfo /etc/ld.so.cache"
# Installed packages that ship a benchmark's tests and solutions.
_PACKAGES_WITH_ANSWERS = ("human_eval",)
_START = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from rlx.rewards.sandbox.spawner import main; main(int(sys.argv[2]))"
)
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TZ": "UTC"}


class SandboxLost(Exception):
    """The spawner ended, and took its programs along."""


@dataclass
class ConfinedProcess:
    pid: int
    link: socket.socket
    exit_code: int | None = None
    # Set for a checker that has finished, and whose tests left no trace in it.
    reusable: bool = False


class Sandbox:
    """Uses the new folder `folder`, which the caller removes. Programs find `preloaded` modules imported."""

    def __init__(
        self,
        cfg: SandboxConfig,
        folder: Path,
        hidden: Sequence[Path],
        mechanisms: Sequence[str] = MECHANISMS,
        preloaded: Sequence[str] = (),
    ) -> None:
        self.cfg = cfg
        folder.mkdir(mode=0o700)
        self.scratch, root = folder.resolve() / "scratch", folder.resolve() / "root"
        self.scratch.mkdir()
        root.mkdir()
        python_path = _python_path()
        readable = _readable(python_path, cfg)
        self._settings = {
            "python_path": list(map(str, python_path)),
            "readable": list(map(str, readable)),
            "hidden": list(map(str, _hidden([*hidden, *_special_files(cfg)], python_path, readable))),
            "preloaded": list(preloaded),
            "scratch": str(self.scratch),
            "root": str(root),
            "memory_mb": cfg.memory_mb,
            "output_mb": cfg.output_mb,
        }
        self._spare_checker: ConfinedProcess | None = None
        self._mechanisms = list(mechanisms)
        self._failures: dict[str, str] = {}
        # A mechanism that fails may leave the spawner half confined, so begin afresh without it.
        while failures := self._start():
            self.close()
            self._failures |= failures
            self._mechanisms = [name for name in self._mechanisms if name not in failures]
        if self._missing() and not cfg.allow_unisolated:
            self.close()
            raise RlxError(
                f"Generated programs cannot be isolated on {socket.gethostname()}: {self._missing()}. "
                "Isolation needs seccomp with libseccomp installed, and either user namespaces or Landlock. "
                "Use a node that has them, or accept the risk with reward.sandbox.allow_unisolated=true."
            )

    def describe(self) -> list[str]:
        active = []
        if "seccomp" in self._mechanisms:
            active.append("no network, child processes or signals (seccomp)")
        if mechanism := self._file_mechanism():
            active.append(f"no files but Python's and a scratch folder ({mechanism})")
        cfg = self.cfg
        active.append(f"{cfg.memory_mb} MB of memory, {cfg.output_mb} MB of output, {cfg.threads} threads")
        lines = [f"Sandbox: {'; '.join(active)}."]
        if self._missing():
            lines.append(f"Warning: programs are NOT isolated, and can fake rewards: {self._missing()}.")
        return lines

    @contextmanager
    def child(self, role: str, job: tuple[Any, ...], *fds: int) -> Iterator[ConfinedProcess]:
        """A confined process that plays one of `roles`, until the block ends."""
        child = self._take_spare_checker() if role == "checker" else None
        child = child or self._fork()
        try:
            # If it has been killed already, its exit code will say so.
            with suppress(ConnectionError):
                socket.send_fds(child.link, [b"!"], fds)
                wire.send(child.link.fileno(), marshal.dumps((role, job)))
            yield child
        finally:
            if child.reusable:
                self._spare_checker = child
            else:
                self.end(child)

    def end(self, child: ConfinedProcess) -> int:
        if child.exit_code is None:
            with child.link:
                child.exit_code = self._ask(child.pid)
        return child.exit_code

    def restart(self) -> None:
        self.close()
        scratch.empty(self.scratch)
        if failures := self._start():
            self.close()
            raise RlxError(f"The sandbox could not be started again: {failures}.")

    def close(self) -> None:
        self._spawner.kill()
        self._spawner.wait()
        self._control.close()
        if self._spare_checker:
            self._spare_checker.link.close()
            self._spare_checker = None

    def _take_spare_checker(self) -> ConfinedProcess | None:
        spare, self._spare_checker = self._spare_checker, None
        if spare is None:
            return None
        if has_ended(spare.pid):
            self.end(spare)
            return None
        return ConfinedProcess(spare.pid, spare.link)

    def _fork(self) -> ConfinedProcess:
        link, far_end = socket.socketpair()
        with far_end:
            return ConfinedProcess(self._ask(0, far_end.fileno()), link)

    def _start(self) -> dict[str, str]:
        self._control, far_end = socket.socketpair()
        libraries = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
        package_parent, fd = Path(__file__).parents[3], far_end.fileno()
        with far_end, _fixed_addresses():
            self._spawner = subprocess.Popen(
                [sys.executable, "-SP", "-Xutf8", "-c", _START, package_parent, str(fd)],
                env=_ENVIRONMENT | libraries,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[fd],
            )
        with _losing_the_spawner():
            wire.send(
                self._control.fileno(), marshal.dumps({**self._settings, "mechanisms": self._mechanisms})
            )
            return marshal.loads(wire.receive(self._control.fileno()))

    def _ask(self, pid: int, *fds: int) -> int:
        with _losing_the_spawner():
            socket.send_fds(self._control, [pid.to_bytes(8)], fds)
            return marshal.loads(wire.receive(self._control.fileno()))

    def _file_mechanism(self) -> str | None:
        return next((name for name in ("namespaces", "landlock") if name in self._mechanisms), None)

    def _missing(self) -> str:
        gaps = []
        if "seccomp" not in self._mechanisms:
            gaps.append("the network and your other processes")
        if not self._file_mechanism():
            gaps.append("your files")
        reasons = "; ".join(f"{name}: {reason}" for name, reason in self._failures.items())
        return f"they can reach {' and '.join(gaps)} ({reasons})" if gaps else ""


@contextmanager
def _losing_the_spawner() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError) as error:
        raise SandboxLost("the sandbox's process ended") from error


@contextmanager
def _fixed_addresses() -> Iterator[None]:
    """None and functions hash by address, so the order of a set that holds them would vary by worker."""
    query, no_randomisation = 0xFFFFFFFF, 0x40000
    usual = libc.call("personality", query)
    # Containers may forbid it. Only programs that depend on such an order notice.
    with suppress(PermissionError):
        libc.call("personality", usual | no_randomisation)
    try:
        yield
    finally:
        libc.call("personality", usual)


def _python_path() -> list[Path]:
    """The standard library and installed packages, without the user's own projects."""
    library = Path(os.__file__).parent
    entries = [Path(entry) for entry in sys.path if Path(entry).is_absolute() and Path(entry).is_dir()]
    kept = ("site-packages", "dist-packages", "lib-dynload")
    return [entry for entry in entries if entry == library or entry.name in kept]


def _readable(python_path: list[Path], cfg: SandboxConfig) -> list[Path]:
    names = [*_SYSTEM.split(), *os.environ.get("LD_LIBRARY_PATH", "").split(":")]
    libraries = [*map(Path, names), Path(sys.base_prefix, "lib"), Path(sys.base_prefix, "lib64")]
    private = [Path.home().resolve(), Path.cwd()]
    found = [
        Path(os.path.normpath(path))
        for path in libraries
        if path.is_absolute()
        and os.access(path, os.R_OK)
        and not any(folder.is_relative_to(path.resolve()) for folder in private)
    ]
    return [*python_path, *found, *_chosen(cfg)]


def _chosen(cfg: SandboxConfig) -> list[Path]:
    chosen = [Path(name).expanduser().absolute() for name in cfg.readable]
    for path in chosen:
        if not path.exists():
            raise RlxError(
                f"reward.sandbox.readable names {path}, which does not exist. Correct or remove it."
            )
        if not (path.is_dir() or path.is_file()):
            raise RlxError(
                f"reward.sandbox.readable names {path}, which is no folder or plain file. Remove it."
            )
    return chosen


def _special_files(cfg: SandboxConfig) -> Iterator[Path]:
    """FIFOs, sockets and devices lead to other processes, even from a read-only folder."""
    folders = [path for path in _chosen(cfg) if path.is_dir()]
    while folders:
        folder = folders.pop()
        try:
            entries = list(os.scandir(folder))
        except (PermissionError, FileNotFoundError):
            # It may hold anything.
            yield folder
            continue
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                folders.append(Path(entry))
            elif not (entry.is_symlink() or entry.is_file()):
                yield Path(entry)


def _hidden(hidden: Sequence[Path], python_path: list[Path], readable: list[Path]) -> list[Path]:
    """Those that lie beneath a readable folder. Python stays readable even from within a hidden one."""
    sites = [*python_path, Path(os.__file__).parent / "site-packages"]
    answers = [site / package for site in sites for package in _PACKAGES_WITH_ANSWERS]
    folders = {path.resolve() for path in readable}
    secrets = {path.resolve() for path in [*hidden, *answers] if path.exists()}
    needed = [path.resolve() for path in python_path]
    return sorted(
        secret
        for secret in secrets
        if not folders.isdisjoint(secret.parents) and not any(path.is_relative_to(secret) for path in needed)
    )
