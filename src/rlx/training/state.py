"""Optimiser state on disk: a safetensors file for each parameter, whatever the rank count or ZeRO stage."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open

from rlx.errors import RlxError
from rlx.models.files import json_bytes, read_json, tensor_shapes
from rlx.models.saving import LazyTensors, Snapshot, write_together
from rlx.training.engine import MASTER, MOMENTS, Engine
from rlx.world import World

MANIFEST = "optimizer.json"
_FORMAT_VERSION = 1

Shapes = Mapping[str, torch.Size]


def save_state(
    folder: Path,
    engine: Engine,
    shapes: Shapes,
    steps: int,
    masters: bool,
    world: World,
    snapshot: Snapshot | None = None,
) -> None:
    keys = (*MOMENTS, MASTER) if masters else MOMENTS
    files: dict[str, bytes | LazyTensors] = {}
    # Before the first step there are no moments, and the masters equal the weights.
    for name in shapes if steps else ():
        files[f"{name}.safetensors"] = {key: partial(engine.get_state, name, key) for key in keys}
    files[MANIFEST] = json_bytes({"format_version": _FORMAT_VERSION, "steps": steps})
    write_together(folder, files, world, snapshot)


def load_state(folder: Path, engine: Engine, shapes: Shapes, masters: bool) -> int:
    """Fill a new engine, and return the number of steps that the state has taken."""
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format_version") != _FORMAT_VERSION:
        raise RlxError(
            f"{folder} holds optimiser state of another format. Use the rlx release that wrote it."
        )
    if manifest["steps"] == 0:
        return 0
    engine.create_state(manifest["steps"])
    for name, shape in shapes.items():
        file = folder / f"{name}.safetensors"
        stored = tensor_shapes(file)
        with safe_open(file, "pt") as tensors:
            # A float32 run stores no masters: its weights are exact.
            for key in (*MOMENTS, MASTER) if masters and MASTER in stored else MOMENTS:
                if key not in stored or tuple(tensors.get_slice(key).get_shape()) != shape:
                    raise RlxError(f"{file} is not the optimiser state of this model. Restore the right one.")
                engine.set_state(name, key, tensors.get_tensor(key))
    return manifest["steps"]
