"""Writes settings.md from the schemas: python docs/make_settings.py"""

import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from rlx.config.launcher import JOB_KINDS
from rlx.config.schema import Config

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """# Settings

Generated from the schemas by `python docs/make_settings.py`. Set any key as `KEY=VALUE`, and add an entry to
a mapping with `+KEY=VALUE`. These are the schemas' defaults. The groups in [conf/](../conf) lay their own
over them, in the order `trainer`, `reward`, `dataset`, `model`, the site file, `launcher`, `experiment`;
`python launch.py --cfg job` prints the result.
"""


def comments(schema: type) -> dict[str, str]:
    """The comment above each field."""
    source = "".join(inspect.getsource(base) for base in schema.__mro__ if is_dataclass(base))
    found = re.findall(r"((?:^    # .*\n)+)    (\w+):", source, re.MULTILINE)
    return {name: " ".join(line[6:] for line in text.splitlines()) for text, name in found}


def rows(section: Any, prefix: str, deep: bool = True) -> Iterator[str]:
    notes = comments(type(section))
    for item in fields(section):
        key, value, note = prefix + item.name, getattr(section, item.name), notes.get(item.name, "")
        if prefix == "launcher." and item.name in JOB_KINDS:
            yield f"| `{key}.*` | | The keys from `partition` to `additional_parameters`. {note} |"
        elif not is_dataclass(value):
            default = json.dumps(value)
            shown = f"`{default}`" if len(default) < 40 else "(text)"
            yield f"| `{key}` | {shown} | {note.replace('|', chr(92) + '|')} |"
        elif deep:
            yield from rows(value, f"{key}.")


def page() -> str:
    cfg = Config()
    tables = {"The run": rows(cfg, "", deep=False)}
    tables |= {name: rows(value, f"{name}.") for name, value in vars(cfg).items() if is_dataclass(value)}
    heading = "| Key | Default | Meaning |\n|---|---|---|\n"
    return INTRODUCTION + "".join(
        f"\n## {name}\n\n{heading}" + "\n".join(lines) + "\n" for name, lines in tables.items()
    )


if __name__ == "__main__":
    PAGE.write_text(page())
