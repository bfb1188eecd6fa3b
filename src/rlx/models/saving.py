"""Writing weights in the layout that they came in, with the work spread over ranks."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rlx.errors import RlxError
from rlx.models import llada
from rlx.models.checkpoint import HEAD, VALUE_HEAD, Checkpoint
from rlx.models.files import CONFIG, INDEX, WEIGHTS, companions, json_bytes, read_json
from rlx.models.network import is_weight
from rlx.world import World

# Tensors by name, each fetched by a call that every rank must make.
LazyTensors = Mapping[str, Callable[[], Tensor]]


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
    except (OSError, SafetensorError) as error:
        raise RlxError(f"Cannot write {file}: {error}. Check the free space and your quota.") from error


def write_together(folder: Path, files: Mapping[str, bytes | LazyTensors], world: World) -> None:
    """Ranks write side by side, each holding one file at a time. If one fails, all raise."""
    names = list(files)
    for first in range(0, len(names), world.size):
        mine, failure = {}, None
        for rank, name in enumerate(names[first : first + world.size]):
            content = _fetch(files[name], keep=rank == world.rank)
            if rank == world.rank:
                mine[name] = content
        try:
            for name, content in mine.items():
                write_file(folder / name, content)
        except RlxError as error:
            failure = str(error)
        if failures := list(filter(None, world.gather(failure))):
            raise RlxError(failures[0])


def _fetch(content: bytes | LazyTensors, keep: bool) -> bytes | dict[str, Tensor]:
    if isinstance(content, bytes):
        return content
    tensors = {}
    for name, fetch in content.items():
        tensor = fetch()
        if keep:
            tensors[name] = tensor.detach().to("cpu", copy=True)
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

    def __init__(self, source: Checkpoint, dtype: torch.dtype, sizes: Mapping[str, int]) -> None:
        """`sizes` has the number of elements in each of the network's weights."""
        self._shards = _with_scalar_head(source) if VALUE_HEAD in sizes else source.shards
        self._parameter_name = source.parameter_name
        self._files = companions(source.base)
        dtype_keys = [key for key in ("dtype", "torch_dtype") if key in source.config]
        # LLaDA's config is not in transformers' form, and gains no key.
        if not dtype_keys and source.model_type not in llada.MODEL_TYPES:
            dtype_keys = ["torch_dtype"]
        dtype_name = str(dtype).removeprefix("torch.")
        self._files[CONFIG] = json_bytes(source.config | dict.fromkeys(dtype_keys, dtype_name))
        self._constants: dict[str, Tensor] = {}
        for file, names in source.shards.items():
            with safe_open(source.base / file, "pt") as shard:
                self._constants |= {
                    name: shard.get_tensor(name).clone() for name in names if not is_weight(name)
                }
        if WEIGHTS not in source.shards:
            index = read_json(source.base / INDEX)
            elements = sum(
                sizes[source.parameter_name(name)]
                for names in self._shards.values()
                for name in filter(is_weight, names)
            )
            total = elements * dtype.itemsize + sum(tensor.nbytes for tensor in self._constants.values())
            index["metadata"] = index.get("metadata", {}) | {"total_size": total}
            index["weight_map"] = dict(
                sorted((name, file) for file, names in self._shards.items() for name in names)
            )
            self._files[INDEX] = json_bytes(index)

    def write(self, folder: Path, weight: Callable[[str], Tensor], world: World) -> None:
        def fetch(name: str) -> Tensor:
            return weight(self._parameter_name(name)) if is_weight(name) else self._constants[name]

        shards = {
            file: {name: partial(fetch, name) for name in names} for file, names in self._shards.items()
        }
        write_together(folder, {**shards, **self._files}, world)
