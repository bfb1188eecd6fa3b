"""Lets MkDocs build the same pages that are read as plain files.

The README becomes the site's first page, and each file outside docs/ that a page links to gets a page.
"""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
LINK = re.compile(r"(?<=\]\()(?!https?:|#)[^)#\s]+")


def on_files(files: Files, config: Any) -> Files:
    files.append(File.generated(config, "index.md", content=(ROOT / "README.md").read_text()))
    targets = {
        _target(page, link)
        for page in files.documentation_pages()
        for link in LINK.findall(page.content_string)
    }
    for target in sorted(targets):
        if target.exists() and _uri(target).startswith("source/"):
            files.append(File.generated(config, _uri(target), content=_listing(target)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri.startswith("source/"):
        return markdown
    return LINK.sub(lambda link: _uri(_target(page.file, link[0])), markdown)


def _target(page: File, link: str) -> Path:
    return ((ROOT if page.src_uri == "index.md" else DOCS) / link).resolve()


def _uri(target: Path) -> str:
    if target == ROOT / "README.md":
        return "index.md"
    if target.is_relative_to(DOCS) and target.suffix != ".py":
        return target.relative_to(DOCS).as_posix()
    return f"source/{target.relative_to(ROOT).as_posix().lstrip('.')}.md"


def _listing(target: Path) -> str:
    """A file, or all the files in a folder."""
    parts = ["---\nsearch: {exclude: true}\n---\n", f"# {target.relative_to(ROOT)}\n"]
    for file in sorted(target.rglob("*")) if target.is_dir() else [target]:
        if file.is_file() and "__pycache__" not in file.parts:
            heading = f"## {file.relative_to(target)}\n\n" if file != target else ""
            parts.append(f"{heading}````{file.suffix[1:]}\n{file.read_text()}````\n")
    return "\n".join(parts)
