"""Whole messages over a stream socket or a pipe."""

import os
import sys

_HEADER = 8


def send(fd: int, message: bytes) -> None:
    unsent = memoryview(len(message).to_bytes(_HEADER) + message)
    while unsent:
        unsent = unsent[os.write(fd, unsent) :]


def receive(fd: int, limit: int = sys.maxsize) -> bytes:
    """Raises EOFError if the other end has gone, and ValueError for a message of over `limit` bytes."""
    size = int.from_bytes(_read(fd, _HEADER))
    if size > limit:
        raise ValueError(f"a message is larger than the limit of {limit} bytes")
    return _read(fd, size)


def _read(fd: int, size: int) -> bytes:
    chunks = []
    while size:
        try:
            chunk = os.read(fd, min(size, 1 << 20))
        except ConnectionResetError:
            chunk = b""
        if not chunk:
            raise EOFError
        chunks.append(chunk)
        size -= len(chunk)
    return b"".join(chunks)
