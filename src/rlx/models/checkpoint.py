"""A model's folder, read and checked without torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlx.errors import RlxError
from rlx.models import llada
from rlx.models.config import Family, family_of
from rlx.sampling.decoding import Decoding

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
HEAD, VALUE_HEAD = "lm_head.weight", "value_head.weight"
# What travels with the weights. The model's own code is carried along, and never run.
COMPANIONS = (
    "generation_config.json",
    "tokenizer*",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "*.py",
    "LICENSE*",
)

# Published SDAR configs may leave it out.
_SDAR_MASK_ID = 151669
# The other kinds change with the longest sequence in a batch, so a sequence would depend on its neighbours.
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: dict[str, Any]
    # The same model, in the terms of its stock backbone.
    backbone_config: dict[str, Any]
    # The tensor names in each weights file.
    shards: dict[str, list[str]]
    own_stop_ids: list[int]
    # None for autoregressive models.
    mask_id: int | None

    @property
    def model_type(self) -> str:
        return self.config["model_type"]

    @property
    def family(self) -> Family:
        return family_of(self.model_type)

    @property
    def has_scalar_head(self) -> bool:
        return any(VALUE_HEAD in names for names in self.shards.values())

    def parameter_name(self, tensor: str) -> str:
        """What the network calls one of the checkpoint's tensors."""
        return llada.llama_name(tensor) if self.model_type in llada.MODEL_TYPES else tensor

    def stop_ids(self, decoding: Decoding) -> list[int]:
        return list(self.own_stop_ids if decoding.stop_ids is None else decoding.stop_ids)


def read_checkpoint(folder: Path | str) -> Checkpoint:
    folder = Path(folder).absolute()
    config = read_config(folder)
    shapes = {name: tensor_shapes(folder / name) for name in weight_files(folder)}
    shards = {name: sorted(tensors) for name, tensors in shapes.items()}
    backbone = config
    if config["model_type"] in llada.MODEL_TYPES:
        # MMaDA's config may not count the image codes that follow its text vocabulary.
        shape = next(
            (tensors[llada.EMBEDDING] for tensors in shapes.values() if llada.EMBEDDING in tensors), None
        )
        if not shape:
            raise RlxError(f"The weights in {folder} have no {llada.EMBEDDING}. Fetch the model again.")
        backbone = llada.llama_config(config, vocabulary=shape[0])
    stop_ids = _as_list(config.get("eos_token_id"))
    if family_of(config["model_type"]) != "autoregressive":
        # SDAR's generation config also lists the end of a turn, which its own sampler does not stop at.
        mask_id = _mask_id(config, backbone.get("vocab_size", 0), folder)
        return Checkpoint(folder, config, backbone, shards, stop_ids, mask_id)
    if (generation := folder / "generation_config.json").exists():
        stop_ids += _as_list(read_json(generation).get("eos_token_id"))
    return Checkpoint(folder, config, backbone, shards, list(dict.fromkeys(stop_ids)), None)


def read_config(folder: Path) -> dict[str, Any]:
    """config.json, if it describes a model that rlx computes exactly."""
    if not (folder / CONFIG).is_file():
        raise RlxError(f"{folder} has no {CONFIG}. Give the folder of a model in the Hugging Face layout.")
    config = read_json(folder / CONFIG)
    family_of(config.get("model_type", "unknown"))
    if config["model_type"] in llada.MODEL_TYPES:
        llada.require_llama_form(config, folder / CONFIG)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    # Qwen configs state a window even when they do not use one.
    slides = config.get("use_sliding_window", config["model_type"] == "llama") and config.get(
        "sliding_window"
    )
    for feature, present in {
        "sliding-window attention": slides or set(config.get("layer_types") or []) - {"full_attention"},
        f"{rope_type} rotary scaling": rope_type not in _FIXED_ROPES,
        "quantised weights": config.get("quantization_config"),
    }.items():
        if present:
            raise RlxError(f"The model in {folder} has {feature}, which rlx cannot run. Use one without.")
    return config


def weight_files(folder: Path) -> list[str]:
    if (folder / WEIGHTS).exists():
        return [WEIGHTS]
    if not (folder / INDEX).exists():
        raise RlxError(f"{folder} has neither {WEIGHTS} nor {INDEX}. Save the model as safetensors.")
    names = sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
    if not names or any(Path(name).name != name for name in names):
        raise RlxError(f"{folder / INDEX} must map tensors to files beside it. Fetch the model again.")
    return names


def tensor_shapes(file: Path) -> dict[str, list[int]]:
    """What a safetensors file holds, after checking its size against its header."""
    if not file.is_file():
        raise RlxError(f"{file} is missing. Fetch or restore it.")
    damaged = RlxError(f"{file} is truncated or damaged. Fetch or restore it.")
    size = file.stat().st_size
    with file.open("rb") as stream:
        header_size = int.from_bytes(stream.read(8), "little")
        if 8 + header_size > size:
            raise damaged
        try:
            header = json.loads(stream.read(header_size))
            ends = {
                name: entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"
            }
            shapes = {name: header[name]["shape"] for name in ends}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise damaged from error
    if 8 + header_size + max(ends.values(), default=0) != size:
        raise damaged
    return shapes


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise RlxError(f"Cannot read {file}: {error}. Fetch or restore it.") from error
    if not isinstance(content, dict):
        raise RlxError(f"{file} must hold a JSON object. Fetch or restore it.")
    return content


def json_bytes(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or [])


def _mask_id(config: dict[str, Any], vocabulary: int, folder: Path) -> int:
    mask_id = config.get("mask_token_id")
    if mask_id is None and config["model_type"] == "sdar":
        mask_id = _SDAR_MASK_ID
    if mask_id is None or not 0 <= mask_id < vocabulary:
        raise RlxError(f"Set mask_token_id in {folder / CONFIG} to a token of the model's vocabulary.")
    return mask_id
