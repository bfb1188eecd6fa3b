"""Lets the user's methods and tools be plain or async."""

import asyncio
import inspect
from functools import cache
from typing import Any


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One for all of a process's calls, since a connection that `reset` opens belongs to its loop.

    asyncio's current loop will not do: a tool that calls `asyncio.run` unsets it.
    """
    return asyncio.new_event_loop()


def finished(result: Any) -> Any:
    """What a function returned, awaited if it is async."""
    return event_loop().run_until_complete(result) if inspect.isawaitable(result) else result
