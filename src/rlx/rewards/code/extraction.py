"""Finds the program in a completion, among fences, drafts, examples and prose."""

import ast
import keyword
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType

from rlx.rewards.code.fragments import is_fragment
from rlx.rewards.reasoning import reply_of

# Compiling absurd text fails in any of these ways.
COMPILE_ERRORS = (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError)

# After a label may come a file's name or attributes, as in python:a.py or python title="a.py".
_FENCE = re.compile(
    r"(?P<before>.*?)(?<![`~])(?:`{3,}+|~{3,}+)[ \t]*+(?P<label>[\w+#-]*+)"
    r"(?:(?<=\w)(?::[\w./-]++|(?: ++\w++=(?:\"[^\"]*+\"|[\w.-]++))++| *+\{[^}]*+\}))?\s*"
)
# Inside a fence, one with text after it. Indented or after a quote, it is in a string.
_CLOSING_FENCE = re.compile(r"(?P<before>(?: *+[^`'\"#\s][^`'\"#]*+)?)```(?P<label>)[^`]*")
_INDENTED = re.compile(r"(?:[ \t]*\n)*+[ \t]")
_PYTHON_LABELS = ("", "python", "python3", "py", "py3")
_CODE_LINE = re.compile(
    r"^(?:(?:async )?def \w+ *\(|class \w+ *[:(]|import \w|from [\w.]+ import |@\w|[\w.]+\("
    r"|[\w.]+(?:, *\w+)* *=[^=]|(?:for|while|if|with|try)\b.*:[ \t]*$|[ \t]*return\b)",
    re.MULTILINE,
)
_PROSE_LINE = re.compile(
    r"\W*[A-Z][\w']*[,:]?(?: +\S+){2}|\W*[A-Z][\w ]*[:.!]\W*$|</?\w+>|<\||\[[A-Z]+\]|(?:[-*]|\d+\.|>>>) "
    rf"|(?!(?:{'|'.join(keyword.kwlist)})\b)[a-z']+,? [a-z']+,? [a-z]"
)


def extract_program(
    text: str, subjects: Sequence[str] = (), starter: str = "", prompt: str = ""
) -> list[str]:
    """The pieces of source to run in order, or none if there is no code. `subjects` are the names that the
    tests need; a stdin/stdout task has none."""
    text = re.sub(r"\r\n?", "\n", text)
    text = re.sub(r"(```python) +(?=(?:def|class|import|from) )", r"\1\n", text)
    text = _outside_reasoning(text, prompt)
    blocks = [block for block in _blocks(text, starter) if block.strip()]
    if not blocks:
        return []
    wanted = [number for number, block in enumerate(blocks) if _is_wanted(block, subjects)]
    whole = (number for number in reversed(wanted) if _is_whole(blocks[number], blocks[:number], subjects))
    chosen = 0 if len(blocks) == len(wanted) == 1 else next(whole, None)
    if chosen is None:
        bodies = (_continue_starter(starter, block) for block in reversed(blocks))
        if program := next(filter(None, bodies), None):
            return [program]
        compiling = (number for number, block in enumerate(blocks) if _compiles(block))
        chosen = max(wanted or compiling, default=len(blocks) - 1)
    main = blocks[chosen]
    if not _compiles(main) and (program := _continue_starter(starter, main)):
        return [program]
    main = _dedent(main)
    others = [*blocks[chosen + 1 :], *blocks[:chosen]]
    return [*filter(None, [with_body(starter)]), *_helpers(main, others, subjects), main]


def given_helpers(prefix: str) -> str:
    """The imports, constants and functions that a prefix gives before the definition that it leaves open."""
    *_, (_, code) = _sections(re.sub(r"\r\n?", "\n", prefix))
    definitions = list(re.finditer(r"^(?:@.*\n)*(?:def|async def|class) +(\w*)", code, re.MULTILINE))
    if len(definitions) < 2:
        return ""
    given, left_open = _without_prose(code[: definitions[-1].start()], ""), definitions[-1][1]
    if not _compiles(given):
        return ""
    # Classes stay the program's, which must be able to tell their instances. Annotations may name them.
    kept = ["from __future__ import annotations"]
    for node in parse(given):
        match node:
            case ast.FunctionDef(name, decorator_list=[]) if name != left_open:
                kept.append(ast.unparse(node))
            case ast.Assign(value=value) if not any(isinstance(part, ast.Name) for part in ast.walk(value)):
                kept.append(ast.unparse(node))
            case ast.Import() | ast.ImportFrom():
                kept.append(ast.unparse(node))
    return "\n".join(kept)


# Finding a program compiles it several times.
@lru_cache(maxsize=16)
def compile_source(source: str | ast.Module, name: str = "<program>") -> CodeType:
    # A sloppy escape in a string is not worth a line in the log. Asserts stay, even under `python -O`.
    with warnings.catch_warnings(action="ignore"):
        return compile(source, name, "exec", dont_inherit=True, optimize=0)


def parse(source: str) -> list[ast.stmt]:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source).body


def names_in(code: CodeType) -> Iterator[str]:
    """Its global names and attributes, and those of the functions in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def with_body(starter: str) -> str:
    """Starter code that ends in a bare signature gets a body."""
    if not starter.rstrip().endswith(":") or _compiles(starter):
        return starter
    return f"{starter.rstrip()}\n{_body_indent(starter)}pass\n"


def _outside_reasoning(text: str, prompt: str) -> str:
    """A tag that is part of a program, as in a string, is no tag."""
    if "think>" not in text:
        return reply_of(text, prompt)
    if _compiles(text) and _CODE_LINE.search(text):
        return text

    def masked(fence: re.Match[str]) -> str:
        return fence[0].replace("think>", "think\0>") if _compiles(fence[1]) else fence[0]

    text = re.sub(r"```python\n(.*?)```", masked, text, flags=re.DOTALL)
    return reply_of(text, prompt).replace("think\0>", "think>")


def _is_whole(block: str, earlier: Sequence[str], subjects: Sequence[str]) -> bool:
    block = _dedent(block)
    if _compiles(block):
        return not is_fragment(parse(block), map(parse, filter(_compiles, earlier)), subjects)
    # A broken solution is still the answer. Prose is none, and nor is a bare signature.
    is_signature = re.fullmatch(r"(?:\s*+(?:def |class |#)[^\n]*+)+\s*", block) and "return" not in block
    return bool(_CODE_LINE.search(block)) and not is_signature and not re.search(r"(?m)^\s*\.\.\.", block)


def _is_wanted(block: str, subjects: Sequence[str]) -> bool:
    if subjects:
        return _defines(block, subjects)
    # Not a comment or a shell command that only mentions the input.
    reads = re.search(r"^[^#\n]*(\binput\b|\bstdin\b|\b(open|read)\(0)", block, re.MULTILINE)
    return bool(reads) and "(" in block


def _blocks(text: str, starter: str) -> list[str]:
    """The Python fences, or else the text without the prose around it."""
    if _CODE_LINE.search(text) and _compiles(text):
        return [text]
    (_, before_fences), *rest = _sections(text)
    bare = _without_prose(before_fences, starter)
    if rest and rest[0][0] == "" and len(rest) % 2 == 1 and bare and not _CODE_LINE.search(rest[0][1]):
        # The prompt opened the fence, so the first one here closes it.
        return [bare]
    labelled = any(label for label, _ in rest if label in _PYTHON_LABELS)
    fenced = [
        body
        for label, body in rest
        if label in _PYTHON_LABELS and (label or not labelled or _may_be_code(body, starter))
    ]
    code = [body for body in fenced if labelled or _CODE_LINE.search(_dedent(body))]
    return [bare, *code] if _CODE_LINE.match(before_fences.lstrip("\n")) or not code else code


def _may_be_code(block: str, starter: str) -> bool:
    """Beside a fence marked as Python, an unmarked one may well hold pseudocode."""
    defines = re.match(r"\s*(?:def|class|import|from) ", block)
    return bool(defines or _compiles(_dedent(block)) or _continue_starter(starter, block))


def _sections(text: str) -> Iterator[tuple[str | None, str]]:
    """The text as (label, body) for each fence, and (None, prose) around them. A last fence may be open."""
    label: str | None = None
    lines, margin = [], ""
    for line in text.split("\n"):
        fence = _FENCE.fullmatch(line) if "```" in line or line.startswith("~~~") else None
        if fence is None and label is not None and "```" in line:
            fence = _CLOSING_FENCE.fullmatch(line.removeprefix(margin))
        if fence is None:
            lines.append(line.removeprefix(margin))
            continue
        before = fence["before"]
        yield label, "\n".join([*lines, before.removeprefix(margin)])
        opens = label is None or bool(fence["label"])
        label, lines = fence["label"].lower() if opens else None, []
        margin = before if opens and before.isspace() else ""
    yield label, "\n".join(lines)


def _without_prose(text: str, starter: str) -> str:
    """From the first line of code up to the prose after it."""
    continues = starter and _INDENTED.match(text)
    first = _CODE_LINE.search(text)
    if not continues and not first:
        return ""
    lines = text[first.start() if first and not continues else 0 :].split("\n")
    for end in [len(lines), *(number for number, line in enumerate(lines) if _is_prose(line))][:20]:
        code = "\n".join(lines[:end])
        if _compiles(code) or _continue_starter(starter, code):
            return code
    return "\n".join(lines)


def _is_prose(line: str) -> bool:
    return not line[:1].isspace() and not line.startswith("#") and bool(_PROSE_LINE.match(line))


def _continue_starter(starter: str, body: str) -> str | None:
    """The starter with `body` as the rest of its last function, if that is what it is."""
    if not starter.strip() or not body.strip():
        return None
    head, indent = starter.rstrip() + "\n", _body_indent(starter)
    if _INDENTED.match(body):
        options = [body, textwrap.indent(textwrap.dedent(body), indent)]
    elif _compiles(body):
        return None
    else:
        # Indented nowhere, or everywhere but on a first line that was stripped.
        options = [textwrap.indent(body, indent), indent + body.lstrip("\n")]
    return next((head + option for option in options if _compiles(head + option)), None)


def _body_indent(starter: str) -> str:
    margins = re.findall(r"^([ \t]*)(?:async )?def ", starter, re.MULTILINE)
    return (margins[-1] if margins else "") + "    "


def _defines(block: str, names: Sequence[str]) -> bool:
    name = "|".join(map(re.escape, names))
    pattern = rf"^(?:(?:async )?def|class)\s+(?:{name})\b|^(?:{name}) *=[^=]"
    return bool(re.search(pattern, textwrap.dedent(block), re.MULTILINE))


def _helpers(main: str, blocks: list[str], subjects: Sequence[str]) -> list[str]:
    """The blocks that only define things, among them one that is needed and missing. Later ones win."""
    if not blocks or not _compiles(main):
        return []
    helpers, have = list[str](), set().union(*map(_bound_names, parse(main)))
    need = {*subjects, *names_in(compile_source(main)), "*"}
    for block in filter(_compiles, reversed(blocks)):
        bound = list(map(_bound_names, parse(block)))
        if all(bound) and set().union(*bound) & (need - have):
            helpers.insert(0, block)
            have.update(*bound)
            need.update(names_in(compile_source(block)))
    return helpers


def _bound_names(node: ast.stmt) -> set[str]:
    match node:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Assign([ast.Name(name)]):
            return {name}
        case ast.Import(aliases) | ast.ImportFrom(_, aliases):
            return {alias.asname or alias.name.partition(".")[0] for alias in aliases}
    return set()


def _dedent(block: str) -> str:
    # Dedenting also empties blank lines inside strings, so only where it is needed.
    return textwrap.dedent(block) if _INDENTED.match(block) else block


def _compiles(source: str) -> bool:
    try:
        compile_source(source)
    except COMPILE_ERRORS:
        return False
    return True
