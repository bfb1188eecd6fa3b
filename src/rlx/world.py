"""The ranks that work on a stage together."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import compress
from typing import Any, Literal, TypeVar

from rlx.errors import RlxError

T = TypeVar("T")

# A rank may wait as long as the slowest shard takes. Dead ranks are the supervisor's to notice.
_PATIENCE = timedelta(days=7)
_ARRIVAL = timedelta(minutes=30)


@dataclass(frozen=True)
class World:
    """A lone process by default, which needs no torch.

    These collectives run on gloo even beside GPUs, because a long wait in NCCL times out.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    control: Any = None
    # Set where the ranks are split in two worlds, which work side by side.
    lane: Literal["train", "sample"] | None = None

    @classmethod
    def join(cls, samplers: int = 0) -> "World":
        """Meet the other ranks that RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT describe.

        The last `samplers` of them make a world of their own.
        """
        env = os.environ
        size = int(env.get("WORLD_SIZE", "1"))
        if size == 1:
            return cls()
        try:
            return cls._meet(size, samplers)
        except RuntimeError as error:
            if "CUDA" in str(error):
                raise
            names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
            given = " and ".join(f"{name} (now {env.get(name, 'not set')})" for name in names)
            raise RlxError(
                f"The ranks cannot reach each other: {str(error).partition(chr(10))[0]}\n"
                f"In launcher.env, set {given} to an interface that joins the nodes. `ip address` lists them."
            ) from error

    @classmethod
    def _meet(cls, size: int, samplers: int) -> "World":
        import torch
        import torch.distributed as dist

        env = os.environ
        rank, local_rank, trainers = int(env["RANK"]), int(env["LOCAL_RANK"]), size - samplers
        if torch.cuda.is_available():
            # Where Slurm binds GPUs to tasks, each rank sees only its own.
            torch.cuda.set_device(local_rank % torch.cuda.device_count())
        backend = "nccl" if torch.cuda.is_available() and rank < trainers else "gloo"
        lane: Literal["train", "sample"] | None = None
        if samplers:
            # DeepSpeed trains on the default group, so each lane needs a default group of its own.
            store = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), size, rank == 0, _ARRIVAL)
            lane, rank, size = (
                ("train", rank, trainers) if rank < trainers else ("sample", rank - trainers, samplers)
            )
            env.update(RANK=str(rank), WORLD_SIZE=str(size))
            dist.init_process_group(backend, store=dist.PrefixStore(lane, store), rank=rank, world_size=size)
        else:
            dist.init_process_group(backend)
        return cls(rank, size, local_rank, dist.new_group(backend="gloo", timeout=_PATIENCE), lane)

    def aside(self) -> "World":
        """Collective. The same ranks for another thread, whose collectives must not mix with these."""
        if self.size == 1:
            return self
        import torch.distributed as dist

        return replace(self, control=dist.new_group(backend="gloo", timeout=_PATIENCE))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def select(self, items: Sequence[T], wanted: Callable[[T], bool]) -> list[T]:
        """The items that the leader wants. Ranks on other nodes may see other files, and must still agree."""
        chosen = self.broadcast([wanted(item) for item in items] if self.leads else [])
        return list(compress(items, chosen))

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order, on every rank."""
        if self.size == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def broadcast(self, value: T) -> T:
        """The leader's `value`."""
        return self.gather(value)[0]

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def barrier(self) -> None:
        self.gather(None)
