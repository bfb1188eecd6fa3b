"""Tells a Hugging Face hub id from a local path, so that a mistyped path is never asked of the hub."""

import re
from pathlib import Path

_FILE = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|parquet|arrow|txt|xlsx|zip|gz)", re.IGNORECASE)
_USUAL_FOLDERS = ("data", "datasets", "models", "checkpoints", "runs")


def is_hub_id(path: str) -> bool:
    """OWNER/NAME, unless NAME is a data file's or OWNER is a folder."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) or _FILE.fullmatch(path):
        return False
    owner = Path(path).parent
    return owner.name not in _USUAL_FOLDERS and not owner.is_dir()
