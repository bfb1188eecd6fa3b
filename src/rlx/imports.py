"""Keeps libraries from importing what rlx never uses of them. Every rank of every job pays for imports.

A program that imports rlx gets Arrow, transformers and MLflow whole. Only rlx's own processes trim them.
"""

import atexit
import gc
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def start_quickly() -> None:
    """Imports, Hydra and shards make many objects and little garbage, and none needs collecting at exit."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


@contextmanager
def without(*packages: str) -> Iterator[None]:
    """They seem not to be installed. A library that looks meanwhile remembers that, and others do not."""

    # Not None in sys.modules, which Cython takes for the module.
    class Hiding(PathFinder):
        @classmethod
        def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
            return None if fullname in packages else super().find_spec(fullname, path, target)

    sys.meta_path[:] = [Hiding if finder is PathFinder else finder for finder in sys.meta_path]
    try:
        yield
    finally:
        sys.meta_path[:] = [PathFinder if finder is Hiding else finder for finder in sys.meta_path]


def import_arrow() -> None:
    """Its first array imports pandas, only to ask whether a list is a Series."""
    with without("pandas"):
        import pyarrow

        pyarrow.array([0])


def import_transformers() -> None:
    """Any model of its imports SciPy, for the losses of object detectors."""
    with without("scipy"):
        import transformers.utils

        transformers.utils.is_scipy_available()
    _skip_second_index(transformers)


def _skip_second_index(transformers: ModuleType) -> None:
    """The package `transformers.models` would read every model's source again, as its parent has just done.

    It does so only to offer names on demand. A plain package does that too, by asking its parent.
    """
    name = "transformers.models"
    if name in sys.modules or not (spec := importlib.util.find_spec(name)):
        return

    def offer(attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        if importlib.util.find_spec(f"{name}.{attribute}"):
            return importlib.import_module(f"{name}.{attribute}")
        return getattr(transformers, attribute)

    sys.modules[name] = vars(transformers)["models"] = package = importlib.util.module_from_spec(spec)
    vars(package)["__getattr__"] = offer
