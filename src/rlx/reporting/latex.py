"""A study as a LaTeX table, for the booktabs package."""

import re

from rlx.reporting.seeds import Row, Study
from rlx.reporting.settings import short_key
from rlx.reporting.text import visible

_WORDS = {"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum"}
_WORDS |= {"<": "textless", ">": "textgreater", "|": "textbar"}


def escaped(text: str) -> str:
    def written(match: re.Match[str]) -> str:
        # After a row's end, LaTeX takes a bracket or a star for an argument.
        if match[0] in "[*":
            return f"{{{match[0]}}}"
        return f"\\{_WORDS[match[0]]}{{}}" if match[0] in _WORDS else f"\\{match[0]}"

    return re.sub(r"[\\~^<>|&%$#_{}[*]", written, " ".join(visible(text).split()))


def latex(study: Study) -> str:
    """A line for each row, and a column for each evaluation."""
    labels = list(dict.fromkeys(label for row in study.rows for label in row.cells))
    names = [escaped(short_key(key)) for key in study.telling] or ["trainer"]
    headings = [cell for label in labels for cell in [escaped(label), r"$\Delta$ [95\% CI]"][: _width(study)]]
    lines = [
        f"\\begin{{tabular}}{{{'l' * len(names)}{'r' * (1 + len(headings))}}}",
        r"\toprule",
        " & ".join([*names, "seeds", *headings]) + r" \\",
        r"\midrule",
        *(_line(study, row, labels) for row in study.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    notes = [escaped(f"{study.label(row)}: {note}.") for row in study.rows for note in study.notes(row)]
    return "\n".join([*lines, *(f"% {note}" for note in notes)])


def _width(study: Study) -> int:
    return 2 if study.baseline else 1


def _line(study: Study, row: Row, labels: list[str]) -> str:
    names = [study.value(row, key) for key in study.telling] or [study.label(row)]
    counts = sorted({len(cell.runs) for cell in row.cells.values()} or {0})
    cells = [*map(escaped, names), "--".join(map(str, dict.fromkeys([counts[0], counts[-1]])))]
    for label in labels:
        score = str(row.cells.get(label, "")).replace("±", r"\pm")
        against = study.against(row, label).removeprefix("baseline").replace(" [", r"\ [")
        cells += [f"${text}$" if text else "--" for text in (score, against)[: _width(study)]]
    return " & ".join(cells) + r" \\"
