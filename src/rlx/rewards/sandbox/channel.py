"""Calls between the checker and the program, which share no memory and exchange only `values`."""

import builtins
import json
from collections.abc import Callable, Mapping
from typing import Any

from rlx.rewards import wire
from rlx.rewards.sandbox.values import Codec

Operations = Mapping[str, Callable[..., object]]


class Broken(BaseException):
    """The other side ended, tried to, or sent nonsense. Not an Exception, so that tests do not catch it."""


class Remote:
    """An object that lives on the other side. It is never asked to compare itself or to do arithmetic,
    because that would show it the expected value and let it decide the test."""

    __slots__ = ("_rlx_channel", "_rlx_number")
    _rlx_channel: "Channel"
    _rlx_number: int

    def __init__(self, channel: "Channel", number: int) -> None:
        object.__setattr__(self, "_rlx_channel", channel)
        object.__setattr__(self, "_rlx_number", number)

    def __call__(self, /, *arguments: object, **keywords: object) -> Any:
        return self._rlx_channel.ask("call", self, tuple(keywords.items()), *arguments)

    def __getattr__(self, name: str) -> Any:
        # Libraries probe for hooks such as __array_interface__, and trust what they find.
        if name.startswith(("__", "_rlx_")) and name not in ("__name__", "__doc__", "__dict__"):
            raise AttributeError(name)
        return self._rlx_channel.ask("getattr", self, name)

    def __eq__(self, other: object) -> bool:
        """Two of the program's objects are equal when their class and their fields are."""
        if self is other or not isinstance(other, Remote):
            return self is other
        mine, theirs = (self._rlx_channel.ask("fields", side) for side in (self, other))
        return type(mine) is tuple and len(mine) > 1 and mine == theirs

    def __hash__(self) -> int:
        return self._rlx_number


def _forward(operation: str) -> Callable[..., Any]:
    return lambda self, *arguments: self._rlx_channel.ask(operation, self, *arguments)


for _name in "bool float getitem instancecheck int iter len next repr setattr setitem str".split():  # noqa: SIM905
    setattr(Remote, f"__{_name}__", _forward(_name))


class Channel:
    """One end. While it waits for a reply it serves the other end's requests, so callbacks work."""

    def __init__(self, fd: int, operations: Operations, max_bytes: int, *, trusted: bool) -> None:
        self.trusted = trusted
        # Kept here as well as raised, in case a test has a bare `except`.
        self.broken: Broken | None = None
        self.closed = False
        self._fd, self._operations, self._max_bytes = fd, operations, max_bytes
        self._lent: dict[int, object] = {}
        self._numbers: dict[int, int] = {}
        self._borrowed: dict[int, Remote] = {}
        self._exceptions: dict[tuple[str, str], type[Exception]] = {}

    def ask(self, operation: str, *arguments: object) -> Any:
        if self.broken:
            raise self.broken
        codec = Codec(self)
        self._send(["ask", operation, list(map(codec.encode, arguments))])
        try:
            while (message := self._receive())[0] == "ask":
                self._answer(*message[1:])
            outcome, changes, data = message
            for container, contents in zip(list(codec.containers), changes, strict=False):
                codec.fill(container, contents)
            value = codec.decode(data)
            if outcome == "returned":
                return value
            error = self._exception(operation, *value)
        except Exception as cause:
            error = Broken(f"the program's reply cannot be used: {describe(cause)}")
        if isinstance(error, Broken):
            self.broken = error
        raise error

    def serve(self) -> None:
        while True:
            self._answer(*self._receive()[1:])

    def refer_to(self, value: object) -> list[Any]:
        if isinstance(value, Remote):
            return ["yours", value._rlx_number]
        if isinstance(value, type) and issubclass(value, Exception):
            return ["exception", value.__name__, _built_in_base(value)]
        number = self._numbers.setdefault(id(value), len(self._lent))
        self._lent[number] = value
        return ["mine", number]

    def resolve(self, tag: str, *parts: Any) -> object:
        if tag == "yours":
            return self._lent[parts[0]]
        if tag == "mine":
            return self._borrowed.setdefault(parts[0], Remote(self, int(parts[0])))
        if tag == "exception":
            name, base = parts[0], getattr(builtins, parts[1])
            if isinstance(base, type) and issubclass(base, Exception):
                return (
                    base if name == parts[1] else self._exceptions.setdefault(parts, type(name, (base,), {}))
                )
        raise ValueError(f"unknown tag {tag!r}")

    def _answer(self, operation: str, data: list[Any]) -> None:
        request = Codec(self)
        arguments = list(map(request.decode, data))

        def reply(outcome: str, value: object) -> list[Any]:
            codec, changes = Codec(self, request.containers), []
            if request.containers and list(map(Codec(self).encode, arguments)) != data:
                changes = list(map(codec.contents, request.containers))
            return [outcome, changes, codec.encode(value)]

        try:
            message = reply("returned", self._operations[operation](*arguments))
        except Broken:
            raise
        except BaseException as error:
            kind = type(error) if isinstance(error, Exception) else None
            message = reply("raised", (kind, str(error), describe(error)))
        self._send(message)

    def _exception(self, operation: str, kind: object, text: str, description: str) -> BaseException:
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            return Broken(str(description))
        # It would quietly end a `map` in the test, as if every case had passed.
        if issubclass(kind, StopIteration) and operation != "next":
            kind = RuntimeError
        # Not by calling it: some built-in exceptions need special arguments.
        error = kind.__new__(kind)
        error.args = (str(text),)
        vars(error)["from_other_side"] = str(description)
        return error

    def _send(self, message: list[Any]) -> None:
        try:
            wire.send(self._fd, json.dumps(message, separators=(",", ":")).encode())
        except ConnectionError:
            raise self._close() from None

    def _receive(self) -> list[Any]:
        try:
            return json.loads(wire.receive(self._fd, self._max_bytes).decode())
        except EOFError:
            raise self._close() from None

    def _close(self) -> Broken:
        self.closed, self.broken = True, Broken("the program ended")
        return self.broken


def describe(error: BaseException) -> str:
    text = str(error)[:500]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _built_in_base(kind: type) -> str:
    return next(base.__name__ for base in kind.__mro__ if getattr(builtins, base.__name__, None) is base)
