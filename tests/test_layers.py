import ast
import re

from needs import ROOT

PACKAGE = ROOT / "src/rlx"


def test_imports_point_down_the_table_in_the_architecture_page():
    table = (
        (ROOT / "docs/architecture.md").read_text().partition("| In `src/rlx` | Job |")[2].split("\n\n")[0]
    )
    rows = [re.findall(r"`(\w+)", line.split("|")[1]) for line in table.strip().splitlines()[1:]]
    # Single files that it does not name belong to its last row.
    level = dict.fromkeys((file.stem for file in PACKAGE.glob("*.py")), len(rows) - 1)
    level |= {name: number for number, row in enumerate(rows) for name in row}
    upward = []
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else []
            modules += [each.name for each in node.names] if isinstance(node, ast.Import) else []
            upward += [
                (str(file.relative_to(PACKAGE)), module)
                for module in modules
                if module and module.startswith("rlx.") and level[module.split(".")[1]] < level[own]
            ]
    assert upward == []
