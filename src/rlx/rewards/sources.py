"""The user's reward files: read once, pinned as text, and loaded from that text."""

import ast
import sys
import tokenize
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import FrameType, ModuleType

from rlx.errors import RlxError
from rlx.rewards.config import RewardConfig, Term

_MODULE_PREFIX = "rlx_reward_"


def locate(function: str) -> tuple[Path, str]:
    """The absolute file and the name in FILE.py:NAME."""
    file, _, name = function.rpartition(":")
    return Path(file).expanduser().absolute(), name


def read_sources(cfg: RewardConfig) -> dict[str, str]:
    """The text of each reward file that `cfg` names, by absolute path."""
    sources = {}
    for term in cfg.terms():
        if not term.is_built_in:
            path, name = locate(term.reward)
            sources[str(path)] = _read(path, name)
    return sources


def absolute(cfg: RewardConfig) -> RewardConfig:
    return _rename_functions(cfg, lambda path, name: f"{path}:{name}")


def without_paths(cfg: RewardConfig) -> RewardConfig:
    """For a run's identity only: the result names no files, so it cannot grade."""
    return _rename_functions(cfg, lambda path, name: name)


def load_function(function: str, sources: Mapping[str, str]) -> Callable[..., object]:
    """Run the pinned text as if it were still the file at its original place. Only workers call this."""
    path, name = locate(function)
    # Not the file's own name, which may be that of a module already in use, such as math.py.
    module_name = f"{_MODULE_PREFIX}{list(sources).index(str(path))}"
    if module_name not in sys.modules:
        module = sys.modules[module_name] = ModuleType(module_name)
        module.__file__ = str(path)
        sys.path.insert(0, str(path.parent))
        exec(compile(sources[str(path)], str(path), "exec", dont_inherit=True), vars(module))
    return getattr(sys.modules[module_name], name)


def is_users(frame: FrameType) -> bool:
    """Whether it runs a line of a reward file."""
    in_module = frame.f_globals.get("__name__", "").startswith(_MODULE_PREFIX)
    return in_module and frame.f_code.co_filename == frame.f_globals.get("__file__")


def _rename_functions(cfg: RewardConfig, rename: Callable[[Path, str], str]) -> RewardConfig:
    def renamed(term: Term) -> str:
        return term.reward if term.is_built_in else rename(*locate(term.reward))

    main, *others = cfg.terms()
    return replace(
        cfg,
        function=None if main.is_built_in else renamed(main),
        plus=[f"{term.weight}*{renamed(term)}" for term in others],
    )


def _read(path: Path, name: str) -> str:
    try:
        with tokenize.open(path) as file:
            text = file.read()
        tree = ast.parse(text, str(path))
    except OSError as error:
        raise RlxError(f"Cannot read the reward file {path}: {error.strerror}. Check its path.") from error
    except SyntaxError as error:
        place = f", line {error.lineno}," if error.lineno else ""
        raise RlxError(f"The reward file {path}{place} has a syntax error: {error.msg}.") from error
    except ValueError as error:
        raise RlxError(f"The reward file {path} is not Python text ({error}). Save it as UTF-8.") from error
    if not {name, "*"} & set(map(_bound_name, ast.walk(tree))):
        functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
        raise RlxError(
            f"The reward file {path} defines no function {name}. It has: {', '.join(functions) or 'none'}."
        )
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
