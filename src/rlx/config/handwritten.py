"""Reads the YAML that people write: the site file, and choices such as model/mine.yaml."""

import re
import shlex
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml

from rlx.config.convert import invalid_yaml, unknown_setting
from rlx.config.secrets import hide
from rlx.config.typed import expanded, meaning, names_a_place, type_of
from rlx.errors import RlxError

_Path = tuple[str, ...]
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
# Causes that YAML's own message does not name.
_UNSEEN = {
    r"^ *\t": "This is indented with a tab. Use spaces.",
    ":\u00a0|^ *\u00a0": "This has a no-break space. Type a plain one.",
    "^```": "This is the fence of a code block. Remove it.",
}


def read_text(file: Path) -> str:
    try:
        return (data := file.read_bytes()).decode(yaml.reader.Reader(data).encoding or "").lstrip("\ufeff")
    except (yaml.YAMLError, UnicodeError) as error:
        raise RlxError(f"{file} is not UTF-8 text. Save it as that.") from error


def read_site(file: Path, allowed: tuple[str, ...]) -> dict[str, Any]:
    """`allowed` has the keys that it may set, with all that lies under them."""
    return _Reader(file, allowed).read(())


def read_choice(file: Path, package: _Path) -> dict[str, Any]:
    """For Hydra, which resolves the ${...} that are left. `package` is the section that the file fills."""
    return _Reader(file, None).read(package)


@dataclass(frozen=True)
class _Reader:
    file: Path
    allowed: tuple[str, ...] | None

    def read(self, package: _Path) -> dict[str, Any]:
        text = read_text(self.file)
        try:
            node = yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        except yaml.YAMLError as error:
            for pattern, problem in _UNSEEN.items():
                if found := re.search(pattern, text, re.MULTILINE):
                    line = text.count("\n", 0, found.start()) + 1
                    raise RlxError(f"{self.file}, line {line}: {problem}") from error
            raise invalid_yaml(self.file, error) from error
        if node is None or node.tag == _NULL:
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, "Settings are `key: value` lines, with a space after the colon.")
        try:
            return self._mapping(node, package, type_of(package))
        except RecursionError as error:
            raise self._error(node, "An alias refers to the block that it is in.") from error

    def _value(self, node: yaml.Node, path: _Path, kind: Any) -> Any:
        key, is_list = ".".join(path), get_origin(kind) is list
        is_section = is_dataclass(kind) or get_origin(kind) is dict
        if isinstance(node, yaml.ScalarNode):
            if node.tag == _NULL:
                if path == ("runs_dir",) or path[:-1] == ("launcher", "env"):
                    raise self._error(node, f"{key} has no value. Give it one, or remove the line.")
                return None
            if self.allowed is None and (node.value == "???" or "${" in node.value):
                return self._text(node, key, node.value)
            if is_list and get_args(kind) == (str,):
                words = self._words(node) if key == "launcher.container" else [node.value]
                return [self._text(node, key, word) for word in words]
            if not (is_section or is_list):
                return self._scalar(node, key, kind)
        elif isinstance(node, yaml.SequenceNode) and (is_list or kind in (Any, None)):
            return [self._value(item, path, get_args(kind)[0] if is_list else Any) for item in node.value]
        elif isinstance(node, yaml.MappingNode) and (is_section or kind in (Any, None)):
            return self._mapping(node, path, kind)
        if is_section:
            raise self._error(node, f"{key} holds `key: value` lines, with a space after the colon.")
        expected = "a list" if is_list else "one value. Put it in quotes if it has a colon or brackets"
        raise self._error(node, f"{key} takes {expected}.")

    def _mapping(self, node: yaml.MappingNode, path: _Path, kind: Any) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        values: dict[Any, Any] = {}
        lines: dict[str, int] = {}
        for name_node, item in node.value:
            if name_node.tag == _MERGE:
                for other in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    merged = self._value(other, path, kind) | merged
                continue
            if not isinstance(name := name_node.value, str):
                raise self._error(name_node, "A key must be a name.")
            key = ".".join(inner := (*path, name))
            if name in lines:
                raise self._error(
                    name_node, f"{key} is set on line {lines[name]} already. Keep one of the two."
                )
            lines[name] = name_node.start_mark.line + 1
            inner_kind = Any if kind is Any else type_of(inner)
            self._check_allowed(name_node, key, inner_kind)
            # A section whose lines are all commented out.
            is_bare = item.tag == _NULL and not item.value
            if (
                is_bare
                and (is_dataclass(inner_kind) or get_origin(inner_kind) in (dict, list))
                and self.allowed
            ):
                continue
            is_number = kind is Any and name_node.tag.endswith(":int") and re.fullmatch(r"0|[1-9]\d*", name)
            values[int(name) if is_number else name] = self._value(item, inner, inner_kind)
        return merged | values

    def _check_allowed(self, node: yaml.Node, key: str, kind: Any) -> None:
        if self.allowed is None:
            return
        if "." in node.value and kind is None:
            raise self._error(
                node, f"Write {hide(node.value)} as nested lines, one for each part of the name."
            )
        if not any(f"{key}.".startswith(f"{each}.") or each.startswith(f"{key}.") for each in self.allowed):
            raise self._error(node, f"This sets {key}, but a site file holds only {', '.join(self.allowed)}.")
        if kind is None:
            raise self._error(node, hide(unknown_setting(key)))

    def _scalar(self, node: yaml.ScalarNode, key: str, kind: Any) -> Any:
        is_text = kind not in (int, float, bool) and (node.style or _is_tagged_text(node))
        try:
            value = node.value if is_text else meaning(key, kind, node.value.strip())
        except RlxError as error:
            raise self._error(node, str(error)) from error
        return self._text(node, key, value) if isinstance(value, str) else value

    def _text(self, node: yaml.Node, key: str, text: str) -> str:
        if key.startswith("launcher.") and re.search("^[\u201c\u2018]|\u00a0", text):
            raise self._error(node, f"{key} has a curly quote or a no-break space. Type the plain one.")
        if self.allowed is None and key.endswith(".setup"):
            # For the job's shell, not for Hydra.
            return re.sub(r"(?<!\\)\$\{(?=[A-Z_])", r"\\${", text)
        if not names_a_place(key, text):
            return text
        try:
            value = expanded(key, text, for_hydra=self.allowed is None)
        except RlxError as error:
            raise self._error(node, str(error)) from error
        if key == "runs_dir" and self.allowed and re.search(r"\$[({]|`", value):
            raise self._error(node, "runs_dir takes ~, $NAME and ${NAME}, but no other shell syntax.")
        return value

    def _words(self, node: yaml.ScalarNode) -> list[str]:
        try:
            return shlex.split(node.value)
        except ValueError as error:
            raise self._error(node, f"This is no command: {error}.") from error

    def _error(self, node: yaml.Node, problem: str) -> RlxError:
        return RlxError(f"{self.file}, line {node.start_mark.line + 1}: {problem}")


def _is_tagged_text(node: yaml.ScalarNode) -> bool:
    """Whether it is written as `!!str 12`, whose tag lengthens it."""
    return node.tag.endswith(":str") and node.end_mark.index - node.start_mark.index > len(node.value) + 5
