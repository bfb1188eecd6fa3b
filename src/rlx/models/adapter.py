"""A folder of LoRA adapters, and how it finds its base model. Needs no torch."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from rlx.errors import RlxError
from rlx.models.files import json_bytes, read_json, tensor_shapes, weight_files
from rlx.models.superseded import superseded

# peft's two files, and ours.
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE = "base_model.json"
# The folder in a merged model that holds the adapters. At its top, transformers would add them again.
SHIPPED = "adapter"
# What peft puts before each tensor's name.
PREFIX = "base_model.model."

_OTHER_FORMULAS = ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern")
_SAMPLES, _SAMPLE_BYTES = 64, 4096


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    # The adapted layers' full names, as the model's own code has them.
    layers: tuple[str, ...]


def is_adapter(folder: Path | str) -> bool:
    return (Path(folder) / BASE).is_file()


def read_adapter(folder: Path) -> tuple[Adapter, list[str]]:
    """With the names of its tensors."""
    config = read_json(folder / ADAPTER_CONFIG)
    try:
        adapter = Adapter(int(config["r"]), float(config["lora_alpha"]), tuple(config["target_modules"]))
    except (LookupError, TypeError, ValueError) as error:
        raise RlxError(f"{folder / ADAPTER_CONFIG} is damaged. Restore it.") from error
    if adapter.rank < 1 or not adapter.layers or any(config.get(key) for key in _OTHER_FORMULAS):
        raise RlxError(f"{folder / ADAPTER_CONFIG} is not as rlx wrote it. Restore it, or merge with peft.")
    return adapter, [name.removeprefix(PREFIX) for name in tensor_shapes(folder / ADAPTER_WEIGHTS)]


def base_of(folder: Path) -> Path:
    """The folder that holds the config, the tokenizer and the whole weights: `folder`, or its base."""
    if not is_adapter(folder):
        return folder
    record = read_json(folder / BASE)
    # The relative path holds if the two moved together, and the absolute one if the adapters moved alone.
    places = [(folder / str(record.get(key))).resolve() for key in ("relative", "absolute")]
    problem = "it is missing"
    earlier = [old for place in places for old in superseded(place)]
    for place in filter(Path.is_dir, [*places, *earlier]):
        try:
            if digest(place) == record.get("digest"):
                return place
            problem = "its weights have changed"
        except RlxError as error:
            problem = str(error).partition(". ")[0]
    raise RlxError(
        f"The adapters in {folder} need the model in {places[-1]}, but {problem}. "
        f'Restore it, or set "absolute" in {BASE} to where it is now.'
    )


def digest(folder: Path) -> str:
    """Tells models apart by samples of their weights, since it is taken at every load."""
    summary = hashlib.sha256()
    for name in weight_files(folder):
        tensor_shapes(folder / name)
        size = (folder / name).stat().st_size
        with (folder / name).open("rb") as stream:
            for sample in range(_SAMPLES):
                stream.seek(size * sample // _SAMPLES)
                summary.update(stream.read(_SAMPLE_BYTES))
    return summary.hexdigest()


def describe(adapter: Adapter, folder: Path, base: Path, base_digest: str) -> dict[str, bytes]:
    """The small files of `folder`, which may afterwards be renamed within its parent."""
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(base),
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_dropout": 0.0,
        "target_modules": list(adapter.layers),
    }
    record = {
        "relative": os.path.relpath(base.resolve(), folder.resolve()),
        "absolute": str(base),
        "digest": base_digest,
    }
    return {ADAPTER_CONFIG: json_bytes(config), BASE: json_bytes(record)}
