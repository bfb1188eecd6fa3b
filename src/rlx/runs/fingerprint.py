"""Recognises a model folder by its contents, without reading all of its weights."""

import hashlib
from pathlib import Path

_SAMPLES = 256
_SAMPLE_BYTES = 4096


def fingerprint(folder: Path) -> str:
    """A hash of the small files, and of evenly spread samples of the large ones."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in (".safetensors", ".json", ".txt", ".jinja") and not path.name.startswith(
            ("_", ".")
        ):
            size = path.stat().st_size
            digest.update(f"{path.name} {size}".encode())
            with path.open("rb") as file:
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
