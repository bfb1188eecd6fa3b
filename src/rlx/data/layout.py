"""Which files of a folder or hub repository make which split, by the hub's conventions."""

import json
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from rlx.data.files import ARROW_SUFFIXES, DELIMITED_SUFFIXES, JSON_SUFFIXES, format_suffix
from rlx.errors import RlxError

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SHARD = re.compile(r"(?P<split>\w+)-\d{5}-of-\d{5}.*")
_NOT_DATA = {"config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
# The split of files whose names say nothing.
UNNAMED = ""

Splits = dict[str, list[str]]


def usual_split(word: str) -> str | None:
    return _SPLIT_WORDS.get(word.strip().lower())


def find_splits(names: list[str], fetch: Callable[[str], Path], subset: str | None, key: str) -> Splits:
    """Group `names`, which are relative paths, by split. `fetch` gives the local copy of one."""
    data = sorted(filter(_is_data, names))
    if "dataset_dict.json" in names:
        return {split: _saved(f"{split}/", fetch) for split in _json(fetch("dataset_dict.json"), "splits")}
    if "state.json" in names and "dataset_info.json" in names:
        return {UNNAMED: _saved("", fetch)}
    if "README.md" in names and (configs := _card_configs(fetch("README.md"))):
        return _from_card(_choose_config(configs, subset, key), data, key)
    # A named set's subset is moot in a flat copy of its files.
    within = [name for name in data if name.startswith(f"{subset}/")] if subset else []
    if subset and not within and (tops := _subset_folders(data)):
        raise RlxError(f"{key}.subset={subset} is not one of the dataset's subsets: {', '.join(tops)}.")
    return _from_names(within or data, key)


def _is_data(name: str) -> bool:
    path = PurePosixPath(name)
    hidden = any(part.startswith((".", "__")) for part in path.parts)
    known = format_suffix(name) in (*JSON_SUFFIXES, *DELIMITED_SUFFIXES, *ARROW_SUFFIXES)
    return known and not hidden and path.name not in _NOT_DATA


def _json(path: Path, field: str) -> Any:
    try:
        return json.loads(path.read_bytes())[field]
    except (OSError, ValueError, KeyError) as error:
        raise RlxError(
            f"{path} is not as `datasets` writes it ({error!r}). Save the dataset again."
        ) from error


def _saved(folder: str, fetch: Callable[[str], Path]) -> list[str]:
    """The files of `Dataset.save_to_disk`. Other Arrow files beside them are caches of `map`."""
    return [folder + file["filename"] for file in _json(fetch(f"{folder}state.json"), "_data_files")]


def _card_configs(readme: Path) -> list[dict[str, Any]]:
    header = re.match(r"\s*---\n(.*?)\n---", readme.read_text("utf-8-sig", errors="replace"), re.DOTALL)
    try:
        card = yaml.safe_load(header[1]) if header else None
    except yaml.YAMLError as error:
        raise RlxError(f"The header of {readme} is not valid YAML: {error}") from error
    configs = card.get("configs") if isinstance(card, dict) else None
    return [config for config in configs or [] if isinstance(config, dict)]


def _choose_config(configs: list[dict[str, Any]], subset: str | None, key: str) -> dict[str, Any]:
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    if subset in by_name:
        return by_name[subset]
    defaults = [
        c for name, c in by_name.items() if name == "default" or c.get("default") or len(configs) == 1
    ]
    # A named set's subset is moot in a copy that has only the unnamed one.
    if defaults and (subset is None or list(by_name) == ["default"]):
        return defaults[0]
    raise RlxError(f"{key}.subset={subset} must be one of the dataset's subsets: {', '.join(by_name)}.")


def _from_card(config: dict[str, Any], data: list[str], key: str) -> Splits:
    folder = PurePosixPath(config.get("data_dir") or "")
    entries = config.get("data_files")
    if not entries:
        return _from_names([name for name in data if PurePosixPath(name).is_relative_to(folder)], key)
    if isinstance(entries, str) or isinstance(entries[0], str):
        entries = [{"split": "train", "path": entries}]
    splits = {}
    for entry in entries:
        patterns = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
        splits[str(entry["split"])] = [
            name
            for pattern in patterns
            for name in data
            if _matches(PurePosixPath(name).parts, (folder / pattern).parts)
        ]
    return splits


def _matches(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    """Glob matching in which only `**` crosses folders."""
    if not pattern or not parts:
        return not pattern and not parts
    if pattern[0] == "**":
        return len(pattern) == 1 or any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts)))
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _from_names(data: list[str], key: str) -> Splits:
    if len(tops := _subset_folders(data)) > 1:
        raise RlxError(f"The dataset has several subsets. Set {key}.subset to one of {', '.join(tops)}.")
    splits: Splits = {}
    for name in data:
        splits.setdefault(_split_of(name), []).append(name)
    # As on the hub, files such as `metadata.json` beside named splits are not data.
    if len(splits) > 1:
        splits.pop(UNNAMED, None)
    for files in splits.values():
        if len({format_suffix(name) for name in files}) > 1:
            raise RlxError(
                f"{key}.path holds files of several formats ({', '.join(files[:4])}), which may be copies "
                "of each other. Give the path of one file, or keep one format in the folder."
            )
    return splits


def _subset_folders(data: list[str]) -> list[str]:
    """Top folders that hold splits of their own, as in `main/train.parquet` and `socratic/train.parquet`."""
    pairs = (name.split("/", 1) for name in data if "/" in name)
    return sorted({top for top, rest in pairs if top != "data" and not _split_of(top) and _split_of(rest)})


def _split_of(name: str) -> str:
    path = PurePosixPath(name)
    if shard := _SHARD.fullmatch(path.name):
        return shard["split"]
    for part in path.parts:
        for word in re.split(r"[-._ 0-9]+", part):
            if split := usual_split(word):
                return split
    return UNNAMED
