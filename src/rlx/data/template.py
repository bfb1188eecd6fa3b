r"""The syntax of a `dataset.prompt` template.

`{name}` is a column. Other braces, such as those of `\boxed{}`, are text, and may be doubled as in Python.
"""

import re
from functools import lru_cache
from typing import NamedTuple

_SLOT = r"\{(?P<name>[^\W\d][\w .-]*(?:\[\w+\])*)\}"
_AFTER_COMMAND = re.compile(r"\\[a-zA-Z]+\Z")
# A command line has no other way to type a line break. LaTeX's own \neq and the like stay.
_LINE_BREAK = re.compile(r"(?<!\\)\\n(?!(?:eq?|eg|u|ot|otin|abla|mid|ewline)(?![a-zA-Z]))")


class Slot(NamedTuple):
    # With dots for the steps into an object or a list.
    column: str
    # As the template spells it, with its braces.
    text: str
    # Whether it could as well be the argument of a LaTeX command, as in \text{cm}.
    after_command: bool


def is_template(prompt: str) -> bool:
    return "{" in prompt


@lru_cache(maxsize=16)
def parse(template: str) -> tuple[str | Slot, ...]:
    template = _LINE_BREAK.sub("\n", template)
    # Where no opening brace is doubled, two closing ones are LaTeX's.
    pattern = rf"\{{\{{|\}}\}}|{_SLOT}" if "{{" in template else _SLOT
    pieces: list[str | Slot] = []
    end = 0
    for match in re.finditer(pattern, template):
        before, end = template[end : match.start()], match.end()
        if name := match["name"]:
            column = name.strip().replace("[", ".").replace("]", "")
            pieces += [before, Slot(column, match[0], bool(_AFTER_COMMAND.search(before)))]
        else:
            pieces += [before, match[0][0]]
    return (*pieces, template[end:])


def named_columns(template: str) -> list[str]:
    return [piece.column for piece in parse(template) if isinstance(piece, Slot) and not piece.after_command]
