"""What rlx's processes spare themselves at the start. test_asynchrony.py holds what each job may import."""

import sys
from importlib.machinery import SourceFileLoader
from unittest import mock

from harness import call

from rlx.runs import code

SPARING = """
import sys
from rlx.imports import import_arrow, import_transformers

import_arrow()
import_transformers()
import pyarrow, transformers.models

table = pyarrow.Table.from_pylist([{"a": [1]}])
assert not {"pandas", "scipy"} & sys.modules.keys()

# A user's plug-in still has all of them.
import scipy
assert table.to_pandas()["a"][0] == [1]
assert transformers.models.llama.__name__ == "transformers.models.llama"
assert transformers.models.logging is transformers.logging
assert not hasattr(transformers.models, "absent")
"""


def test_what_libraries_are_spared_is_still_there_for_whoever_asks():
    call([sys.executable, "-c", SPARING])


def test_a_copy_of_the_code_is_compiled_again_only_if_it_is_edited(tmp_path, monkeypatch):
    (package := tmp_path / "package").mkdir()
    for name in ("kept", "edited", "edited_since_read"):
        (package / f"{name}.py").write_text("x = 1")
    monkeypatch.setattr(code, "PACKAGE", package)
    sources = code._sources.__wrapped__()
    monkeypatch.setattr(code, "_sources", lambda: sources)
    monkeypatch.setattr(code, "_bytecode", code._bytecode.__wrapped__)
    (package / "edited_since_read.py").write_text("x = 3")
    code.copy_code(tmp_path)
    (tmp_path / "rlx/edited.py").write_text("x = 2")

    def load(name):
        loader, found = SourceFileLoader(name, file := str(tmp_path / f"rlx/{name}.py")), {}
        with mock.patch.object(loader, "source_to_code", wraps=loader.source_to_code) as compiling:
            exec(loaded := loader.get_code(name), found)
        assert loaded.co_filename == file
        return found["x"], compiling.called

    assert list(map(load, ("kept", "edited", "edited_since_read"))) == [(1, False), (2, True), (1, True)]
