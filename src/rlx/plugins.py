"""Turns a setting into a function: a built-in name, FILE.py:NAME or package.module:NAME.

A file is read once, with the modules that it imports from its folder. A run keeps those texts, and loads them
as if they were still the files, so that editing a file never changes a run that has started.
"""

import ast
import builtins
import hashlib
import importlib
import importlib.util
import inspect
import json
import linecache
import os
import re
import sys
import tokenize
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from rlx.errors import RlxError, require

# The text of each file, by its absolute path.
Sources = Mapping[str, str]

_REFERENCE = re.compile(r"(.+\.py|\w+(\.\w+)*):[^\W\d]\w*", re.DOTALL)


def is_reference(value: object) -> bool:
    """Whether it is FILE.py:NAME or package.module:NAME, rather than a built-in name."""
    return isinstance(value, str) and bool(_REFERENCE.fullmatch(value))


def is_file(value: object) -> bool:
    return is_reference(value) and str(value).rpartition(":")[0].endswith(".py")


def require_plugin(key: str, value: object, built_ins: Collection[str]) -> None:
    """Check a setting's form. This reads no file."""
    expected = ", ".join([*built_ins, "FILE.py:NAME or package.module:NAME"])
    require(value in built_ins or is_reference(value), key, value, f"one of {expected}")


def locate(reference: str) -> tuple[Path, str]:
    """The absolute file and the name in FILE.py:NAME."""
    file, _, name = reference.rpartition(":")
    return Path(os.path.expanduser(file)).absolute(), name  # noqa: PTH111, as Path's version raises


def absolute(value: str) -> str:
    """The same plug-in from any working directory."""
    return "{}:{}".format(*locate(value)) if is_file(value) else value


def read(key: str, value: str) -> dict[str, str]:
    """The file of FILE.py:NAME first, then what it imports from its folder. Nothing for other values."""
    if not is_file(value):
        return {}
    file, name = locate(value)
    sources = _with_imports(file, lambda path: _read(key, path) if path == file or path.is_file() else None)
    tree = ast.parse(sources[str(file)])
    if not {name, "*"} & set(map(_bound_name, ast.walk(tree))):
        functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
        raise RlxError(f"{key}: {file} defines no function {name}. It has: {', '.join(functions) or 'none'}.")
    return sources


def digest(reference: str, sources: Sources) -> str:
    """A hash of the function's name, its file and that file's imports, wherever their folder lies."""
    file, name = locate(reference)
    texts = _with_imports(file, lambda path: sources.get(str(path)))
    own = texts.pop(str(file))
    imports = {os.path.relpath(path, file.parent): text for path, text in texts.items()}
    return hashlib.sha256(json.dumps([name, own, imports], sort_keys=True).encode()).hexdigest()


def imported(file: Path, sources: Sources) -> list[str]:
    """The paths of the pinned `file`, and of what it imports from its folder."""
    return list(_with_imports(file, lambda path: sources.get(str(path))))


def changed(sources: Sources) -> list[str]:
    """The files that are still there, and no longer have their pinned text."""

    def differs(path: str) -> bool:
        try:
            return _read("", Path(path)) != sources[path]
        except RlxError:
            return Path(path).is_file()

    return list(filter(differs, sources))


@dataclass(frozen=True)
class Plugin:
    """A function with its options. Whatever a user's function raises becomes an error that names its line."""

    key: str
    value: str
    function: Callable[..., Any]
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_built_in(self) -> bool:
        return not is_reference(self.value)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if self.is_built_in:
            return self.function(*arguments, **named, **self.options)
        try:
            return self.function(*arguments, **named, **self.options)
        except (Exception, SystemExit) as error:
            where = place(error) or self.place
            raise RlxError(f"{self._subject} failed in {where}: {type(error).__name__}: {error}") from error

    @property
    def place(self) -> str:
        """The file and line that define it."""
        function = inspect.unwrap(getattr(self.function, "func", self.function))
        code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
        return f"{code.co_filename}, line {code.co_firstlineno}" if code else self.value.rpartition(":")[0]

    def error(self, problem: str) -> RlxError:
        """For a bad result: `raise plugin.error("returned NaN. Guard the division.")`."""
        return RlxError(f"{self._subject} ({self.place}) {problem}")

    def check_call(self, *arguments: str) -> None:
        """Refuse it unless it takes these arguments by position, and its options."""
        signature = inspect.signature(self.function)
        try:
            signature.bind(*arguments, **self.options)
        except TypeError as error:
            call = ", ".join([*arguments, *(f"{name}=..." for name in self.options)])
            raise self.error(
                f"takes ({', '.join(signature.parameters)}), and is called with ({call}): {error}. "
                f"An option is given as +{self.key}_options.NAME=VALUE."
            ) from error

    @property
    def _subject(self) -> str:
        return f"{self.key}={self.value.rpartition(':')[2]}"


_pinned: list[Sources] = []


@contextmanager
def pinned(sources: Sources) -> Iterator[None]:
    """Within this, `load` takes these texts in place of the files."""
    _pinned.append(sources)
    try:
        yield
    finally:
        _pinned.remove(sources)


def load(
    key: str,
    value: str,
    built_ins: Mapping[str, Callable[..., Any]] | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    arguments: Sequence[str] | None = None,
    sources: Sources | None = None,
    live_imports: bool = False,
) -> Plugin:
    """The function that the setting `key=value` names. A file's text is run once in each process.

    `arguments` names what it will be called with, to check its signature and options now. A file comes from
    `sources`, else from `pinned`, else from the disk. `live_imports` lets it also import files of its folder
    that were not pinned.
    """
    require_plugin(key, value, built_ins or {})
    if built_ins and value in built_ins:
        function = built_ins[value]
    else:
        function = _find(key, value, sources, live_imports)
    plugin = Plugin(key, value, function, dict(options or {}))
    if arguments is not None:
        plugin.check_call(*arguments)
    return plugin


def is_users(frame: FrameType) -> bool:
    """Whether it runs a line of a plug-in's file, or of a module that was pinned with it."""
    in_module = isinstance(frame.f_globals.get("__loader__"), _Folder)
    return in_module and frame.f_code.co_filename == frame.f_globals.get("__file__")


def place(error: BaseException) -> str | None:
    """The last line of the user's files that an error passed through, as "FILE, line N"."""
    lines = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame)]
    return f"{lines[-1][0].f_code.co_filename}, line {lines[-1][1]}" if lines else None


def _find(key: str, reference: str, sources: Sources | None, live_imports: bool) -> Callable[..., Any]:
    where, _, name = reference.rpartition(":")
    if is_file(reference):
        file, _ = locate(reference)
        kept = [each for each in [sources or {}, *reversed(_pinned)] if str(file) in each]
        where = _mount(file, kept[0] if kept else read(key, reference), live_imports)
    try:
        module = importlib.import_module(where)
    except (Exception, SystemExit) as error:
        at = f" in {line}" if (line := place(error)) else ""
        remedy = ". Install it where rlx runs." if isinstance(error, ModuleNotFoundError) else ""
        raise RlxError(
            f"{key}={reference} cannot be loaded{at}: {type(error).__name__}: {error}{remedy}"
        ) from error
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise RlxError(f"{key}: {reference.rpartition(':')[0]} defines no function {name}.")
    return function


def _read(key: str, path: Path) -> str:
    try:
        with tokenize.open(path) as file:
            text = file.read()
        ast.parse(text, str(path))
    except OSError as error:
        raise RlxError(f"{key}: cannot read {path}: {error.strerror}. Check its path.") from error
    except SyntaxError as error:
        line = f", line {error.lineno}," if error.lineno else ""
        raise RlxError(f"{key}: {path}{line} has a syntax error: {error.msg}.") from error
    except ValueError as error:
        raise RlxError(f"{key}: {path} is not Python text ({error}). Save it as UTF-8.") from error
    return text


def _bound_name(node: ast.AST) -> str | None:
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Name(id=name, ctx=ast.Store()):
            return name
        case ast.alias(name=name, asname=alias):
            return alias or name
    return None


def _with_imports(file: Path, text_of: Callable[[Path], str | None]) -> dict[str, str]:
    """`file`, and every module in its folder that a chain of import statements reaches."""
    found: dict[str, str] = {}
    waiting = [file]
    for path in waiting:
        if str(path) in found or (text := text_of(path)) is None:
            continue
        found[str(path)] = text
        for parts in _imports(text, path.relative_to(file.parent).parts[:-1]):
            # A folder of rewards may well hold math.py, and `import math` does not mean that.
            if parts and parts[0] not in (*sys.stdlib_module_names, "rlx"):
                for depth in range(1, len(parts) + 1):
                    module = file.parent.joinpath(*parts[:depth])
                    waiting += [module / "__init__.py", module.with_name(f"{module.name}.py")]
    return found


def _imports(text: str, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """The dotted names, in parts, that the import statements of a module in `package` may load."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package):
            base = package[: len(package) - node.level + 1] if node.level else ()
            base += tuple(node.module.split(".")) if node.module else ()
            yield from ((*base, alias.name) for alias in node.names)


class _Folder:
    """Imports one folder's modules from their pinned texts.

    A module keeps its own name unless that is taken, by a library or by another folder's module. It then gets
    a private name, to which this folder's import statements are redirected.
    """

    def __init__(self, root: Path, sources: Sources) -> None:
        self.root, self.sources = root, sources
        self.names: dict[str, str] = {}

    def mount(self, name: str, *, private: bool) -> str:
        if name not in self.names:
            taken = private or name in sys.modules or self._found_elsewhere(name)
            unique = f"rlx_plugin_{_folders.index(self)}_{name.replace('.', '_')}"
            self.names[name] = unique if taken else name
        return self.names[name]

    def _found_elsewhere(self, name: str) -> bool:
        spec = importlib.util.find_spec(name)
        ours = (str(self.root / f"{name}.py"), str(self.root / name / "__init__.py"))
        return spec is not None and (isinstance(spec.loader, _Folder) or spec.origin not in ours)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        top, *rest = name.split(".")
        own = next((own for own, mounted in self.names.items() if mounted == top), None)
        if own is None:
            return None
        module = self.root.joinpath(own, *rest)
        for file in (module / "__init__.py", module.with_name(f"{module.name}.py")):
            if str(file) in self.sources:
                folders = [str(module)] if file.parent == module else None
                return importlib.util.spec_from_file_location(
                    name,
                    file,
                    loader=self,  # type: ignore[arg-type]
                    submodule_search_locations=folders,
                )
        if any(Path(file).is_relative_to(module) for file in self.sources):
            # A package without __init__.py.
            spec = ModuleSpec(name, self)  # type: ignore[arg-type]
            spec.submodule_search_locations = [str(module)]
            return spec
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if file := getattr(module, "__file__", None):
            text = self.sources[file]
            # Tracebacks and `inspect` then show the text that runs.
            linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
            exec(compile(text, file, "exec", dont_inherit=True), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top, dot, rest = name.partition(".")
        # In math_verify.py, `import math_verify` means the library.
        itself = (globals or {}).get("__file__") == str(self.root / f"{top}.py")
        if not level and not itself and top in self.names and top not in (*sys.stdlib_module_names, "rlx"):
            name = self.names[top] + dot + rest
        return builtins.__import__(name, globals, locals, fromlist, level)


_folders: list[_Folder] = []


def _mount(file: Path, sources: Sources, live_imports: bool) -> str:
    """The name under which the pinned `file` can be imported."""
    root = file.parent
    texts = _with_imports(file, lambda path: sources.get(str(path)))

    def agrees(folder: _Folder) -> bool:
        return folder.root == root and all(
            folder.sources.get(path, text) == text for path, text in texts.items()
        )

    # Plug-ins from one folder share its modules, as they would in a script.
    folder = next(filter(agrees, _folders), None)
    if folder is None:
        _folders.append(folder := _Folder(root, {}))
        sys.meta_path.insert(0, folder)
    folder.sources = {**folder.sources, **texts}
    own = folder.mount(file.stem, private=True)
    for path in texts:
        folder.mount(Path(path).relative_to(root).parts[0].removesuffix(".py"), private=False)
    if live_imports and str(root) not in sys.path:
        hides_a_library = any(parts[0] == file.stem for parts in _imports(texts[str(file)], ()))
        sys.path.insert(len(sys.path) if hides_a_library else 0, str(root))
    return own
