r"""LaTeX that was typed into JSON with one backslash, where `\frac` is a form feed and `rac`."""

import re

# No text has a control character before these letters. A `{` is part of a name that could be a word.
_COMMANDS = (
    r"frac|fbox|flat|forall|frown|footnote|backslash|bar|barwedge|bbox|because|begin|beta|beth|between|bf"
    r"|big[a-z]*|binom|black[a-z]+|bm|bmatrix|bmod|bold[a-z]*|bot|bowtie|box[a-z]*|brace|brack|breve|bullet"
    r"|nabla|natural|nearrow|newcommand|newline|noindent|nonumber|notin|nsubseteq"
    r"|rangle|rbrace|rbrack|rceil|rfloor|rho|right[a-z]*|rm|r[vV]ert"
    r"|tbinom\{|tfrac\{|text\{|text(?:bf|color|dollar|it|normal|rm|sf|style|tt)|therefore|theta|tilde|times"
    r"|triangle[a-z]*"
)
# After a tab or a line break these could be words or a program's variables, so they count only in a formula.
_IN_FORMULAS = "tanh?|tau|text|tfrac|top?|ncong|ne[gq]?|nexists|n[gl]eq|ngtr|ni|nless|nmid|not|nparallel|nu"

_ODD_BACKSLASH = r"\\(?<!\\\\)(?:\\\\)*"
_ESCAPE = re.compile(
    rf"{_ODD_BACKSLASH}(?P<command>(?:{_COMMANDS}|(?P<unsure>{_IN_FORMULAS}))"
    r"(?:(?<=\{)|(?![a-zA-Z])))"
)
_END_OF_LINE = re.compile(rf'{_ODD_BACKSLASH}n(?!(?:eq?|u)\b)|(?<!\\)"')
_READ_AS = {"b": "a backspace", "f": "a form feed", "n": "a line break", "r": "a return", "t": "a tab"}
_CONTROLS = dict(zip("bfnrt", "\b\f\n\r\t", strict=True))
_REACH = 300
REMEDY = "Double each backslash, as in \\\\frac."


def find_single_backslash(source: str, start: int, end: int) -> tuple[int, str] | None:
    """The place of the first such command in a stretch of JSON source, and what is wrong with it."""
    for match in _ESCAPE.finditer(source, start, end):
        at, command = match.start("command") - 1, match["command"].rstrip("{")
        before, after = source[max(start, at - _REACH) : at], source[match.end() : match.end() + _REACH]
        if not match["unsure"] or _is_in_formula(command, before, after):
            code = ord(_CONTROLS[command[0]])
            return at, (
                f"\\{command} has one backslash, which JSON reads as {_READ_AS[command[0]]} and "
                f"{command[1:]!r}. {REMEDY} If that is meant, write it as \\u{code:04x}."
            )
    return None


def _is_in_formula(command: str, before: str, after: str) -> bool:
    before, after = _END_OF_LINE.split(before)[-1], _END_OF_LINE.split(after, maxsplit=1)[0]
    if before.count("$") % 2 and "$" in after and not after.startswith((")", ".", ":", "'")):
        return True
    # A tab that indents follows a line break or another tab, and a line seldom ends in a space.
    spaced = before.endswith(" ") and not re.match(r" *[-+*/]?=", after)
    if command.startswith("t"):
        return spaced or (command == "tan" and not before and not re.match(r"\w| *=", after))
    return spaced and command == "neq"
