"""Tells a Hugging Face hub id from a local path."""

import re
from pathlib import Path

_FILE_SUFFIXES = (
    ".json",
    ".jsonl",
    ".ndjson",
    ".csv",
    ".tsv",
    ".parquet",
    ".arrow",
    ".txt",
    ".xlsx",
    ".zip",
    ".gz",
)


def is_hub_id(path: str) -> bool:
    """OWNER/NAME, unless it names a file or OWNER is a folder here: the hub is never asked for a mistyped path."""
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) and not path.lower().endswith(_FILE_SUFFIXES)
    return bool(shaped) and not Path(path).parent.is_dir()
