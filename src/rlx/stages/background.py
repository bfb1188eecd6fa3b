"""Publishes a checkpoint from a thread, while the ranks go on with stages that do not read it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from rlx.errors import RlxError
from rlx.world import World

T = TypeVar("T")


class BackgroundWriter:
    """One write at a time. If it fails on any rank, the next wait for it raises on all."""

    def __init__(self) -> None:
        self._aside: World | None = None
        self._folders: Sequence[Path] = ()
        self._write: Future[None] | None = None

    def start(self, folders: Sequence[Path], publish: Callable[[World], None], world: World) -> None:
        """Collective. `publish` makes these folders, and may use only the world that it is given."""
        self.wait()
        self._aside = self._aside or world.aside()
        thread = ThreadPoolExecutor(1)
        self._folders, self._write = folders, thread.submit(_Writers(**vars(self._aside)).run, publish)
        thread.shutdown(wait=False)

    def is_writing(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._folders))

    def wait(self) -> None:
        if self._write:
            self._write.result()
        self._folders, self._write = (), None

    def wait_for(self, path: Path) -> None:
        if self.is_writing(path):
            self.wait()

    def check(self) -> None:
        """Raise if the write has failed. Never blocks."""
        if self._write and self._write.done():
            self.wait()


@dataclass(frozen=True)
class _Failure:
    cause: str


@dataclass(frozen=True)
class _Writers(World):
    """The ranks' writing threads.

    Every collective is a `gather`, so a thread that fails can tell the others in whichever they come to next.
    They would otherwise wait for it for ever, and their ranks for them.
    """

    failures: list[_Failure] = field(default_factory=list)

    def run(self, publish: Callable[[World], None]) -> None:
        try:
            publish(self)
            self.barrier()
        except Exception as error:
            # A peer that has died cannot be told.
            with suppress(RuntimeError):
                if not self.failures:
                    self._exchange(_Failure(str(error)))
            # A thread that fails removes the draft, so another's error may only follow from that one.
            if self._causes() not in ("", str(error)):
                raise RlxError(self._causes()) from error
            raise

    def gather(self, value: T) -> list[T]:
        values = self._exchange(value)
        if self.failures:
            raise RlxError(self._causes())
        return values

    def _exchange(self, value: T) -> list[T]:
        values = super().gather(value)
        self.failures.extend(each for each in values if isinstance(each, _Failure))
        return values

    def _causes(self) -> str:
        return "\n".join(dict.fromkeys(each.cause for each in self.failures))
