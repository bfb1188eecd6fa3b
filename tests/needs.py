"""What some tests need beyond the checkout. Without it they skip, except in CI, where they fail."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def need(available, reason):
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared(relative):
    """A parity vector or public benchmark from the `shared` folder beside the checkout."""
    path = ROOT.parent / "shared" / relative
    need(path.exists(), f"needs {relative} in a folder named shared beside the checkout")
    return path
