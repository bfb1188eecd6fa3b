"""Loading and pinning a user's function."""

import shutil
import sys

import pytest

from rlx import plugins
from rlx.errors import RlxError

KEY = "trainer.loss"


def write(folder, **files):
    for name, text in files.items():
        path = folder / f"{name.replace('__in__', '/')}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return f"{folder}/main.py:f"


def test_the_three_forms_take_options(tmp_path):
    reference = write(tmp_path, main="def f(x, scale=1):\n    return x * scale\n")
    assert plugins.load(KEY, reference, options={"scale": 3}, arguments=["x"])(2) == 6
    assert plugins.load(KEY, "near", {"near": round}, {"ndigits": 1})(0.26) == 0.3
    assert plugins.load(KEY, "os.path:basename")("a/b") == "b"
    with pytest.raises(RlxError, match=r"one of near, FILE\.py:NAME or package\.module:NAME"):
        plugins.load(KEY, "far", {"near": round})
    with pytest.raises(RlxError, match=r"main\.py, line 1\) takes \(x, scale\).*'scael'"):
        plugins.load(KEY, reference, options={"scael": 3}, arguments=["x"])


def test_a_file_and_its_imports_run_from_their_pinned_text(tmp_path):
    reference = write(
        tmp_path / "mine",
        main="import math, pin_a\nfrom pin_pkg.b import B\n"
        "def f():\n    from pin_bare import late\n    return pin_a.A, B, late.L, math.floor(4.5)\n",
        pin_a="A = 1",
        pin_pkg__in____init__="",
        pin_pkg__in__b="from .c import C as B",
        pin_pkg__in__c="C = 2",
        pin_bare__in__late="L = 3",
        math="raise SystemExit",
        unused="syntax error here",
    )
    sources = plugins.read(KEY, reference)
    assert len(sources) == 6
    shutil.rmtree(tmp_path / "mine")
    with plugins.pinned(sources):
        assert plugins.load(KEY, reference)() == (1, 2, 3, 4)


def test_folders_do_not_see_each_others_modules_or_hide_a_library(tmp_path):
    main = "def f():\n    import pin_shared, yaml\n    return pin_shared.X, yaml.X\n"
    first = plugins.load(KEY, write(tmp_path / "a", main=main, pin_shared="X = 1", yaml="X = 3"))
    second = plugins.load(KEY, write(tmp_path / "b", main=main, pin_shared="X = 2", yaml="X = 4"))
    assert (second(), first()) == ((2, 4), (1, 3))
    assert not hasattr(__import__("yaml"), "X")
    assert plugins.load(KEY, write(tmp_path / "a", pin_shared="X = 5"))() == (5, 3)


def test_a_file_may_import_the_library_that_it_is_named_after(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(tmp_path, yaml="from yaml import safe_load\ndef f():\n    return safe_load('1')\n")
    assert plugins.load(KEY, f"{tmp_path}/yaml.py:f", live_imports=True)() == 1


def test_the_digest_follows_the_contents_and_not_the_place(tmp_path):
    def digest(folder, helper, name="f"):
        reference = write(tmp_path / folder, main="import helper\nf = g = print", helper=helper)[:-1] + name
        return plugins.digest(reference, plugins.read(KEY, reference))

    assert digest("a", "X = 1") == digest("b", "X = 1")
    assert len({digest("a", "X = 1"), digest("a", "X = 2"), digest("a", "X = 1", "g")}) == 3


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"main": "def f():\n    return 1 / 0"}, r"failed in .*main\.py, line 2: ZeroDivisionError"),
        ({"main": "from bad import f", "bad": "\ndef f():\n    exit(1)"}, r"bad\.py, line 3: SystemExit"),
        ({"main": "\nimport not_installed\nf = 1"}, r"main\.py, line 2: ModuleNotFoundError.*Install"),
        ({"main": "import bad\nf = 1", "bad": "\n\ndef"}, r"bad\.py, line 3, has a syntax error"),
        ({"main": "def g(): pass"}, "defines no function f. It has: g"),
        ({"main": "f = 1"}, "defines no function f"),
        ({}, "cannot read .* No such file"),
    ],
)
def test_an_error_names_the_users_file_and_line(tmp_path, files, message):
    with pytest.raises(RlxError, match=message):
        plugins.load(KEY, write(tmp_path, **files))()
