"""Changes that a starting model needs before training: new special tokens, and block diffusion."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlx.errors import RlxError
from rlx.models.adapter import ADAPTER_CONFIG, SHIPPED
from rlx.models.checkpoint import CONVERTED, Checkpoint, read_checkpoint
from rlx.models.config import ModelConfig
from rlx.models.files import CONFIG, INDEX, WEIGHTS, companions, json_bytes, read_json, tensor_shapes
from rlx.models.tokenizer import Tokenizer, load_tokenizer

MASK_TOKEN = "<|MASK|>"
# New rows differ from the mean row by this share of the old rows' spread, so that they can be told apart.
_NOISE = 0.1
# An embedding, an output head and its bias.
_MOST_VOCABULARY_TENSORS = 3


def adapted_tokenizer(folder: Path | str, cfg: ModelConfig) -> Tokenizer:
    """The tokenizer that `adapt_model` writes. No weights are read."""
    tokenizer = load_tokenizer(folder)
    tokenizer.add_tokens([*cfg.special_tokens, *[MASK_TOKEN] * cfg.from_autoregressive], special_tokens=True)
    return tokenizer


def adapt_model(
    source_folder: Path, out_folder: Path, cfg: ModelConfig, seed: int, block_size: int | None = None
) -> None:
    """Write the adapted model into another folder. A converted model's config notes `block_size`."""
    from rlx.models.saving import write_file

    source = read_checkpoint(source_folder)
    if source.adapter:
        raise RlxError(f"{source_folder} holds only adapters, which cannot be adapted. Use the run's final/.")
    known = set(load_tokenizer(source_folder).get_vocab().values())
    tokenizer = adapted_tokenizer(source_folder, cfg)
    new_ids = sorted(set(tokenizer.get_vocab().values()) - known)
    out_folder.mkdir(parents=True, exist_ok=True)

    config = dict(source.config)
    size = max([source.vocabulary, *(token + 1 for token in new_ids)])
    if size > source.vocabulary:
        config = _with_vocabulary(config, size)
    if cfg.from_autoregressive:
        config[CONVERTED] = True
        config["mask_token_id"] = tokenizer.convert_tokens_to_ids(MASK_TOKEN)
        config |= {"block_size": block_size} if block_size else {}
    files = companions(source.base) | _tokenizer_files(source.base, tokenizer) | {CONFIG: json_bytes(config)}
    added_bytes = _write_weights(source, out_folder, new_ids, size, len(known), seed)
    if WEIGHTS not in source.shards:
        index = read_json(source.base / INDEX)
        if "total_size" in index.get("metadata", {}):
            index["metadata"]["total_size"] += added_bytes
        files[INDEX] = json_bytes(index)
    if source.is_merged:
        # It marks the weights as ones that must not be rounded to the nearest.
        (out_folder / SHIPPED).mkdir(exist_ok=True)
        files[f"{SHIPPED}/{ADAPTER_CONFIG}"] = (source.base / SHIPPED / ADAPTER_CONFIG).read_bytes()
    for name, content in files.items():
        write_file(out_folder / name, content)


def _with_vocabulary(config: Mapping[str, Any], size: int) -> dict[str, Any]:
    if "text_config" in config:
        return {**config, "text_config": _with_vocabulary(config["text_config"], size)}
    # LLaDA's config also states its embedding's size.
    return {**config, "vocab_size": size, **({"embedding_size": size} if "embedding_size" in config else {})}


def _tokenizer_files(folder: Path, tokenizer: Tokenizer) -> dict[str, bytes]:
    """Only what lists added tokens changes, so that the model's own tokenizer class still opens it."""
    files = {"tokenizer.json": tokenizer.backend_tokenizer.to_str().encode()}
    added = tokenizer.added_tokens_decoder
    if (file := folder / "tokenizer_config.json").exists():
        listed = {str(number): token.__getstate__() for number, token in added.items()}
        files[file.name] = json_bytes(read_json(file) | {"added_tokens_decoder": listed})
    if (folder / "added_tokens.json").exists():
        files["added_tokens.json"] = json_bytes({token.content: number for number, token in added.items()})
    return files


def _write_weights(
    source: Checkpoint, out: Path, new_ids: Sequence[int], size: int, trained: int, seed: int
) -> int:
    """New tokens start near the mean of the `trained` first rows, which leaves the others' odds alone.

    Returns how many bytes the weights grew by.
    """
    import torch
    from safetensors.torch import load_file

    from rlx.models.saving import write_file
    from rlx.seeds import derive_seed

    growing = {
        file: [name for name, shape in tensor_shapes(source.base / file).items() if _counts(shape, source)]
        for file in source.shards
    }
    if new_ids and not 1 <= sum(map(len, growing.values())) <= _MOST_VOCABULARY_TENSORS:
        raise RlxError(
            f"rlx cannot tell the embeddings in {source.base} by their size. Add the tokens yourself."
        )
    added_bytes = 0
    for file, names in growing.items():
        if not (names and new_ids):
            try:
                shutil.copyfile(source.base / file, out / file)
            except OSError as error:
                raise RlxError(f"Cannot write {out / file}: {error}. Check the free space.") from error
            continue
        tensors = load_file(source.base / file)
        for name in names:
            old = tensors[name]
            # The same numbers for each tensor, so that a tied head that is stored stays tied.
            generator = torch.Generator().manual_seed(derive_seed(seed, "new tokens") % 2**63)
            spread, mean = torch.std_mean(old[:trained].float(), dim=0)
            noise = torch.randn(len(new_ids), *old.shape[1:], generator=generator)
            tensors[name] = torch.cat([old, old.new_zeros(size - len(old), *old.shape[1:])])
            tensors[name][list(new_ids)] = (mean + _NOISE * spread * noise).to(old.dtype)
            added_bytes += tensors[name].nbytes - old.nbytes
        write_file(out / file, tensors)
    return added_bytes


def _counts(shape: Sequence[int], source: Checkpoint) -> bool:
    """Whether a tensor has a row for each token."""
    return len(shape) in (1, 2) and shape[0] == source.vocabulary
