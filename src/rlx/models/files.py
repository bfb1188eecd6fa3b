"""The files of a model's folder, read without torch."""

import json
from pathlib import Path
from typing import Any

from rlx.errors import RlxError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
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


def companions(folder: Path) -> dict[str, bytes]:
    files = sorted({file for pattern in COMPANIONS for file in folder.glob(pattern)})
    return {file.name: file.read_bytes() for file in files if file.is_file()}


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


def is_weight(tensor: str) -> bool:
    """Old Llama checkpoints also store their rotary frequencies."""
    return not tensor.endswith("rotary_emb.inv_freq")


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
