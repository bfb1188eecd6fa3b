"""Writing weights in the layout that they came in, with the work spread over ranks."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from rlx import checksums
from rlx.errors import RlxError
from rlx.models.architecture import Part
from rlx.models.builtin import stored_buffers
from rlx.models.checkpoint import HEAD, VALUE_HEAD, Checkpoint
from rlx.models.files import CONFIG, INDEX, WEIGHTS, companions, is_weight, json_bytes, read_json
from rlx.world import World

# Tensors by name, each fetched by a call that every rank must make.
LazyTensors = Mapping[str, Callable[[], Tensor]]
Write = Callable[[], None]


def write_file(file: Path, content: bytes | dict[str, Tensor]) -> None:
    try:
        if isinstance(content, bytes):
            file.write_bytes(content)
        else:
            # safetensors makes a private file. Colleagues should get what the umask gives them.
            file.touch()
            mode = file.stat().st_mode
            save_file(content, file, metadata={"format": "pt"})
            file.chmod(mode)
            checksums.remember(file)
    except (OSError, SafetensorError) as error:
        raise RlxError(f"Cannot write {file}: {error}. Check the free space and your quota.") from error


class Snapshot:
    """A rank's share of a checkpoint, copied to main memory, and the writes that will put it on the disk."""

    def __init__(self) -> None:
        self.writes: list[Write] = []
        # Memory serves again for the next checkpoint: touching new pages takes longer than the copy does.
        self._spare: dict[tuple[torch.Size, torch.dtype], list[Tensor]] = defaultdict(list)
        self._used: list[Tensor] = []

    def copy(self, tensor: Tensor) -> Tensor:
        spare = self._spare[tensor.shape, tensor.dtype]
        self._used.append(spare.pop() if spare else torch.empty(tensor.shape, dtype=tensor.dtype))
        return self._used[-1].copy_(tensor.detach())

    def take_writes(self) -> list[Write]:
        writes, self.writes = self.writes, []
        return writes

    def clear(self) -> None:
        """Only once its writes have ended."""
        while self._used:
            tensor = self._used.pop()
            self._spare[tensor.shape, tensor.dtype].append(tensor)


def on_host(tensor: Tensor, snapshot: Snapshot | None) -> Tensor:
    return snapshot.copy(tensor) if snapshot else tensor.detach().to("cpu", copy=True)


def carry_out(writes: Sequence[Write], world: World, snapshot: Snapshot | None = None) -> None:
    """Collective. Each rank does its own writes, or leaves them to `snapshot`. If one fails, all raise."""
    if snapshot:
        snapshot.writes += writes
        return
    failure = None
    try:
        for write in writes:
            write()
    except RlxError as error:
        failure = str(error)
    if failures := list(filter(None, world.gather(failure))):
        raise RlxError(failures[0])


def write_together(
    folder: Path, files: Mapping[str, bytes | LazyTensors], world: World, snapshot: Snapshot | None = None
) -> None:
    """Ranks write side by side. Without a `snapshot`, each holds one file at a time."""
    names = list(files)
    for first in range(0, len(names), world.size):
        turn = {folder / name: files[name] for name in names[first : first + world.size]}
        carry_out(_own_write(turn, world, snapshot), world, snapshot)


def _own_write(
    files: Mapping[Path, bytes | LazyTensors], world: World, snapshot: Snapshot | None
) -> list[Write]:
    """Help to fetch all the files. Returns the write of the one at this rank's place, if there is one."""
    contents = {
        file: _fetch(content, rank == world.rank, snapshot)
        for rank, (file, content) in enumerate(files.items())
    }
    return [partial(write_file, file, contents[file]) for file in world.share(list(files))]


def _fetch(content: bytes | LazyTensors, keep: bool, snapshot: Snapshot | None) -> bytes | dict[str, Tensor]:
    if isinstance(content, bytes):
        return content
    tensors = {}
    for name, fetch in content.items():
        tensor = fetch()
        if keep:
            tensors[name] = on_host(tensor, snapshot)
        del tensor
    return tensors


def _with_scalar_head(source: Checkpoint) -> dict[str, list[str]]:
    """The scalar head takes the output head's place, which may be a whole file."""
    shards = {
        file: [VALUE_HEAD if source.parameter_name(name) == HEAD else name for name in names]
        for file, names in source.shards.items()
    }
    if not any(VALUE_HEAD in names for names in shards.values()):
        shards[max(shards)].append(VALUE_HEAD)
    return shards


class WeightsWriter:
    """Remembers all of a checkpoint but its weights, since its folder may be pruned while we train."""

    def __init__(self, source: Checkpoint, network: nn.Module, dtype: torch.dtype) -> None:
        shards = _with_scalar_head(source) if hasattr(network, "value_head") else source.shards
        self._parts = {name: source.parts(name) for names in shards.values() for name in names}
        # Tensors that come from one parameter follow each other, so that it is fetched once.
        self._shards = {
            file: sorted(names, key=lambda name: self._parts[name][0].parameter)
            for file, names in shards.items()
        }
        # What no training changes.
        self._constants = {name: each.to("cpu", copy=True) for name, each in stored_buffers(network).items()}
        for file, names in source.shards.items():
            with safe_open(source.base / file, "pt") as shard:
                self._constants |= {
                    name: shard.get_tensor(name).clone() for name in names if not is_weight(name)
                }

        self._files = companions(source.base)
        dtype_keys = [key for key in ("dtype", "torch_dtype") if key in source.config]
        if not dtype_keys and source.architecture.states_dtype:
            dtype_keys = ["torch_dtype"]
        dtype_name = str(dtype).removeprefix("torch.")
        self._files[CONFIG] = json_bytes(source.config | dict.fromkeys(dtype_keys, dtype_name))
        if WEIGHTS not in source.shards:
            index = read_json(source.base / INDEX)
            stored = {part.parameter for parts in self._parts.values() for part in parts}
            elements = sum(network.get_parameter(name).numel() for name in stored - self._constants.keys())
            total = elements * dtype.itemsize + sum(tensor.nbytes for tensor in self._constants.values())
            index["metadata"] = index.get("metadata", {}) | {"total_size": total}
            index["weight_map"] = dict(
                sorted((name, file) for file, names in self._shards.items() for name in names)
            )
            self._files[INDEX] = json_bytes(index)

    def write(
        self, folder: Path, weight: Callable[[str], Tensor], world: World, snapshot: Snapshot | None = None
    ) -> None:
        held: dict[str, Tensor] = {}

        def piece(part: Part) -> Tensor:
            name = part.parameter
            if name not in held:
                held.clear()
                held[name] = self._constants[name] if name in self._constants else weight(name)
            return held[name][part.place]

        def fetch(name: str) -> Tensor:
            first, *rest = map(piece, self._parts[name])
            return torch.cat([first, *rest]) if rest else first

        shards = {
            file: {name: partial(fetch, name) for name in names} for file, names in self._shards.items()
        }
        write_together(folder, {**shards, **self._files}, world, snapshot)
