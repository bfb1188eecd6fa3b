"""The rules of the source's structure that `lint-imports` cannot hold."""

import ast
import re
from configparser import ConfigParser

from needs import ROOT


def test_the_architecture_page_lists_the_layers_that_are_checked():
    contracts = ConfigParser()
    contracts.read(ROOT / ".importlinter")
    layers = contracts["importlinter:contract:layers"]["layers"].strip().splitlines()
    page = (ROOT / "docs/architecture.md").read_text()
    rows = page.partition("| In `src/rlx` | Job |")[2].split("\n\n")[0].strip().splitlines()[1:]
    assert [re.findall(r"`(\w+)", row.split("|")[1]) for row in rows] == [
        re.findall(r"\w+", layer) for layer in layers
    ]


def test_only_the_models_package_names_a_family():
    package = ROOT / "src/rlx"
    naming = {
        str(file.relative_to(package))
        for file in set(package.rglob("*.py")) - set(package.glob("models/**/*.py"))
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant)
        and node.value in ("autoregressive", "block_diffusion", "full_attention")
    }
    # Its public `check_family` takes a family's name.
    assert naming == {"sampling/decoding.py"}
