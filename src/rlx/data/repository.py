"""Which files of a folder or hub dataset make which split. `datasets` decides, and our readers read them."""

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import datasets
from datasets.data_files import FILES_TO_IGNORE, DataFilesDict, EmptyDatasetError, get_data_patterns
from huggingface_hub import DatasetCard

from rlx.data.config import DatasetConfig
from rlx.data.files import format_suffix, is_data_file
from rlx.data.splits import UNNAMED, Splits, usual_split
from rlx.errors import RlxError

# A plain copy of one of these named sets has no subsets, and stands for the one that its preset asks for.
_PRESET_SUBSETS = {"gsm8k": "main", "mbpp": "full"}
_SAVED = (("dataset_dict.json",), ("dataset_info.json", "state.json"))
_SHARD = re.compile(r"(?P<split>\w+)-\d{5}-of-\d{5}.*")
# Stored runs have read a .gz file as well as the same file unpacked.
_PACKED = re.compile(r"\.(bz2|xz|zstd?|lz4|zip)$", re.IGNORECASE)


def folder_splits(folder: Path, cfg: DatasetConfig, key: str) -> Splits:
    """By paths within the folder."""
    folder = folder.resolve()
    try:
        if any(all((folder / name).exists() for name in names) for names in _SAVED):
            return _within(folder, saved_files(datasets.load_from_disk(str(folder), keep_in_memory=False)))
        if configs := card_configs(folder / "README.md"):
            with tempfile.TemporaryDirectory() as cache:
                files = _within(folder, builder_for(str(folder), cfg, cache_dir=cache).config.data_files)
        else:
            files = _plain_folder(folder, cfg, key)
    except EmptyDatasetError:
        return {}
    except RlxError:
        raise
    # It lets through the errors of YAML, JSON and Arrow, besides its own.
    except Exception as error:
        raise unreadable(error, cfg, key) from error
    return checked(files, configs, key)


def builder_for(path: str, cfg: DatasetConfig, **options: Any) -> datasets.DatasetBuilder:
    """A subset is one of the card's configurations, or else a folder."""
    try:
        return datasets.load_dataset_builder(path, cfg.subset, **options)
    except ValueError as unknown:
        if cfg.subset is None or "Available: ['default']" not in str(unknown):
            raise
        try:
            return datasets.load_dataset_builder(path, data_dir=cfg.subset, **options)
        except FileNotFoundError:
            if cfg.subset != _PRESET_SUBSETS.get(cfg.name):
                raise unknown from None
    return datasets.load_dataset_builder(path, **options)


def card_configs(readme: Path) -> list[dict[str, Any]]:
    if not readme.is_file():
        return []
    card = DatasetCard(readme.read_text("utf-8-sig", errors="replace"), ignore_metadata_errors=True)
    return card.data.get("configs") or []


def saved_files(saved: datasets.Dataset | datasets.DatasetDict) -> Splits:
    parts = saved if isinstance(saved, dict) else {UNNAMED: saved}
    return {str(split): [file["filename"] for file in part.cache_files] for split, part in parts.items()}


def checked(files: Splits, configs: list[dict[str, Any]], key: str) -> Splits:
    """Unless a card lists the files, refuse to merge what should stay apart, as `datasets` would."""
    if any("data_files" in config for config in configs):
        return files
    names = sorted({name for each in files.values() for name in each})
    if len(tops := _subset_folders(names)) > 1:
        raise RlxError(f"The dataset has several subsets. Set {key}.subset to one of {', '.join(tops)}.")
    if list(files) == ["train"]:
        # That is also its name for files in which it sees no splits, such as Train.csv and Test.csv.
        files = {
            split: [name for name in names if _split_of(name) == split] for split in map(_split_of, names)
        }
        files = {split: each for split, each in files.items() if split or len(files) == 1}
    # Outside data/ it merges the shards of train_sft and train_gen, and renames those of val.
    placed = [(_shard_split(name) or split, name) for split, each in files.items() for name in each]
    files = {split: [name for own, name in placed if own == split] for split in dict(placed)}
    for each in files.values():
        if len(set(map(format_suffix, each))) > 1:
            raise RlxError(
                f"{key}.path holds files of several formats ({', '.join(each[:4])}), which may be copies "
                "of each other. Give the path of one file, or keep one format in the folder."
            )
    # A file that two splits' names fit, such as train_test.jsonl, must not be in both.
    if twice := [name for name in names if sum(name in each for each in files.values()) > 1]:
        files = {s: [n for n in each if n not in twice or _split_of(n) == s] for s, each in files.items()}
    return {split: sorted(set(each)) for split, each in files.items() if each}


def unreadable(error: Exception, cfg: DatasetConfig, key: str) -> RlxError:
    cause = " ".join(str(error).partition("Example of usage")[0].split()) or type(error).__name__
    if "config" in cause.lower() and "available" in cause.lower():
        return RlxError(f"{key}.subset={cfg.subset} must be one of the subsets of {cfg.path}. {cause}")
    return RlxError(
        f"{key}.path={cfg.path} could not be opened by `datasets` ({cause}). "
        f"To read a local file, set {key}.path=FILE."
    )


def _plain_folder(folder: Path, cfg: DatasetConfig, key: str) -> Splits:
    subset = cfg.subset if cfg.subset and (folder / cfg.subset).is_dir() else ""
    if not subset and cfg.subset not in (None, _PRESET_SUBSETS.get(cfg.name)):
        inner = ", ".join(sorted(path.name for path in folder.iterdir() if path.is_dir())) or "it has none"
        raise RlxError(f"{key}.subset={cfg.subset} is not one of the folders of {cfg.path} ({inner}).")
    # `datasets` passes over linked and unreadable folders, and takes test.py for a split. So it is shown
    # empty copies of the data files.
    with tempfile.TemporaryDirectory() as scratch:
        outline = Path(scratch).resolve()
        for parent, folders, names in os.walk(folder / subset, onerror=_raise, followlinks=True):
            folders[:] = [name for name in folders if not name.startswith((".", "__"))]
            (copy := outline / Path(parent).relative_to(folder)).mkdir(parents=True, exist_ok=True)
            for name in _data_files(names):
                (copy / name).touch()
        base = outline / subset
        files = _within(outline, DataFilesDict.from_patterns(get_data_patterns(str(base)), str(base)))
        # It stops at the first way of naming splits that fits, so beside train/ it misses test.jsonl.
        taken = {outline / name for each in files.values() for name in each}
        for path in sorted(set(filter(Path.is_file, base.rglob("*"))) - taken):
            if split := _split_of(path.relative_to(base).as_posix()):
                files.setdefault(split, []).append(path.relative_to(outline).as_posix())
        return files


def _data_files(names: list[str]) -> list[str]:
    """Of one folder. An archive that lies beside the file that was unpacked from it is a copy."""
    wanted = {name for name in names if is_data_file(name) and not name.startswith((".", "__"))}
    wanted -= set(FILES_TO_IGNORE)
    return [name for name in wanted if not (_PACKED.search(name) and _PACKED.sub("", name) in wanted)]


def _within(folder: Path, files: Mapping[str, Sequence[str]]) -> Splits:
    return {str(split): [os.path.relpath(path, folder) for path in paths] for split, paths in files.items()}


def _subset_folders(names: list[str]) -> list[str]:
    """Top folders that hold splits of their own, as in `main/train.parquet` and `socratic/train.parquet`."""
    pairs = (name.split("/", 1) for name in names if "/" in name)
    return sorted({top for top, rest in pairs if top != "data" and not _split_of(top) and _split_of(rest)})


def _split_of(name: str) -> str:
    return _shard_split(name) or _usual_split_in(name)


def _shard_split(name: str) -> str | None:
    """The name that a shard begins with, unless only its folder names a split, as in test/data-00000-..."""
    path = PurePosixPath(name)
    if not (shard := _SHARD.fullmatch(path.name)):
        return None
    only_folder = _usual_split_in(str(path.parent)) and not _usual_split_in(shard["split"])
    return None if only_folder else shard["split"]


def _usual_split_in(name: str) -> str:
    return next(filter(None, map(usual_split, re.split(r"[-._/ 0-9]+", name))), UNNAMED)


def _raise(error: OSError) -> None:
    raise error
