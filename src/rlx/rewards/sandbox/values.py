"""Python values as plain JSON, so that nothing a program sends can run in the checker or claim to be equal.

A scalar is itself, and anything else is `[tag, ...]`. A subclass arrives as its built-in base, without its
own `__eq__`. What is not data stays where it is, and travels as a reference.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, Protocol

# Subclasses come before their bases.
_MUTABLE: dict[str, type] = {
    kind.__name__: kind for kind in (list, Counter, OrderedDict, defaultdict, dict, set, deque, bytearray)
}
_TYPES = _MUTABLE | {
    kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, tuple, frozenset)
}
_BUILDERS: dict[str, Callable[..., object]] = {
    "int": lambda digits: int(digits, 16),
    "complex": complex,
    "bytes": bytes.fromhex,
    "range": range,
    "tuple": lambda *items: items,
    "frozenset": lambda *items: frozenset(items),
    "namedtuple": lambda fields, *items: namedtuple("Record", fields, rename=True)(*items),
    "keys": lambda *items: dict.fromkeys(items).keys(),
    "items": lambda *items: dict(items).items(),
    "type": _TYPES.__getitem__,
    "Decimal": lambda text: import_module("decimal").Decimal(text),
    "Fraction": lambda top, bottom: import_module("fractions").Fraction(top, bottom),
    "timedelta": lambda *parts: import_module("datetime").timedelta(*parts),
    "datetime": lambda text: import_module("datetime").datetime.fromisoformat(text),
    "date": lambda text: import_module("datetime").date.fromisoformat(text),
    "time": lambda text: import_module("datetime").time.fromisoformat(text),
    # Tests that do not use numpy expect a list.
    "array": lambda items, dtype: (
        sys.modules["numpy"].array(items, dtype) if "numpy" in sys.modules else items
    ),
    "argument_array": lambda items, dtype: import_module("numpy").array(items, dtype),
}


class References(Protocol):
    trusted: bool

    def refer_to(self, value: object) -> list[Any]: ...

    def resolve(self, tag: str, *parts: Any) -> object: ...


class Codec:
    """Serves one request and its reply. Both sides number the mutable containers in the order met, which
    keeps aliases and cycles, and lets the reply say what a call did to its arguments."""

    def __init__(self, references: References, containers: Iterable[Any] = ()) -> None:
        self._references = references
        self.containers = list(containers)
        self._numbers = {id(container): number for number, container in enumerate(self.containers)}

    def encode(self, value: Any) -> Any:
        if value is None or isinstance(value, (str, float)):
            return value
        if isinstance(value, int):
            return value if int.bit_length(value) < 64 else ["int", hex(value)]
        if id(value) in self._numbers:
            return ["same", self._numbers[id(value)]]
        for tag, kind in _MUTABLE.items():
            if isinstance(value, kind):
                self._numbers[id(value)] = len(self.containers)
                self.containers.append(value)
                return [tag, *self.contents(value)]
        if _is(value, "numpy", "generic"):
            return self.encode(float(value) if _is(value, "numpy", "floating") else value.item())
        if parts := self._immutable_parts(value):
            return [parts[0], *map(self.encode, parts[1:])]
        if _is(value, "numbers", "Integral"):
            return self.encode(int(value))
        return self._references.refer_to(value)

    def decode(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        tag, *parts = data
        if tag == "same":
            return self.containers[parts[0]]
        if tag in _MUTABLE:
            container = _MUTABLE[tag]()
            self.containers.append(container)
            self.fill(container, parts)
            return container
        if tag in _BUILDERS:
            return _BUILDERS[tag](*map(self.decode, parts))
        return self._references.resolve(tag, *parts)

    def contents(self, container: Any) -> list[Any]:
        if isinstance(container, dict):
            factory = container.default_factory if isinstance(container, defaultdict) else None
            return [self.encode(factory), *(self.encode(part) for pair in container.items() for part in pair)]
        return list(map(self.encode, container))

    def fill(self, container: Any, contents: list[Any]) -> None:
        items = list(map(self.decode, contents))
        container.clear()
        if isinstance(container, dict):
            if isinstance(container, defaultdict):
                container.default_factory = items[0]
            for key, item in zip(items[1::2], items[2::2], strict=True):
                container[key] = item
        elif isinstance(container, set):
            container.update(items)
        else:
            container.extend(items)

    def _immutable_parts(self, value: Any) -> tuple[Any, ...] | None:
        """A tag of _BUILDERS, and the builder's arguments."""
        if isinstance(value, tuple):
            return ("namedtuple", value._fields, *value) if hasattr(value, "_fields") else ("tuple", *value)
        if isinstance(value, frozenset):
            return "frozenset", *value
        if isinstance(value, complex):
            return "complex", value.real, value.imag
        if isinstance(value, bytes):
            return "bytes", value.hex()
        if isinstance(value, range):
            return "range", value.start, value.stop, value.step
        if isinstance(value, type({}.keys())):
            return "keys", *value
        if isinstance(value, type({}.items())):
            return "items", *value
        if isinstance(value, type) and _TYPES.get(value.__name__) is value:
            return "type", value.__name__
        if _is(value, "numpy", "ndarray"):
            return "argument_array" if self._references.trusted else "array", value.tolist(), value.dtype.str
        if _is(value, "decimal", "Decimal"):
            return "Decimal", str(value)
        if _is(value, "fractions", "Fraction"):
            return "Fraction", value.numerator, value.denominator
        if _is(value, "datetime", "timedelta"):
            return "timedelta", value.days, value.seconds, value.microseconds
        for name in ("datetime", "date", "time"):
            if _is(value, "datetime", name):
                return name, value.isoformat()
        return None


class _Kept(list[object]):
    trusted = True

    def refer_to(self, value: object) -> list[Any]:
        self.append(value)
        return ["kept", len(self) - 1]

    def resolve(self, tag: str, *parts: Any) -> object:
        return self[parts[0]]


def copy_data(value: object) -> Any:
    """Unlike `deepcopy`, it shares whatever would travel as a reference."""
    kept = _Kept()
    return Codec(kept).decode(Codec(kept).encode(value))


def _is(value: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a module that no value can have come from."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
