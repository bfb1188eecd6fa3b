"""Opening a text file whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rlx.errors import RlxError

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Without a mark, the zero bytes of the first ASCII characters give these away.
_ZERO_BYTES = {
    (False, True, True, True): "utf-32-le",
    (True, True, True, False): "utf-32-be",
    (False, True, False, True): "utf-16-le",
    (True, False, True, False): "utf-16-be",
}
_COMPRESSIONS: dict[bytes, tuple[str, Any]] = {
    b"\x1f\x8b": ("gzip", gzip.open),
    b"\xfd7zXZ": ("xz", lzma.open),
    **{b"BZh%d1AY" % level: ("bzip2", bz2.open) for level in range(1, 10)},
}
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a spreadsheet workbook",
    b"\xd0\xcf\x11\xe0": "a spreadsheet workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\x04\x22\x4d\x18": "compressed with LZ4",
    b"version https://git-lfs": "a Git LFS pointer, not the data (run `git lfs pull`)",
}

# Decoding runs ahead of reading, so a bad byte is marked here and reported when its line is reached.
_BAD_BYTE = "\udc80"
codecs.register_error("rlx-mark", lambda error: (_BAD_BYTE, error.end))


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """The file's content, decompressed if its first bytes say so."""
    name, unzip = "", None
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            known = (each for magic, each in _COMPRESSIONS.items() if file.peek(8).startswith(magic))
            name, unzip = next(known, ("", None))
            yield stack.enter_context(unzip(file)) if unzip else file
    except (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError) as error:
        raise RlxError(f"{path} is a damaged or incomplete {name} file ({error}). Copy it again.") from error
    except OSError as error:
        raise RlxError(f"Cannot read {path}: {error.strerror or error}.") from error


class Text:
    """A file's characters, with every line end read as a newline."""

    def __init__(self, file: io.TextIOWrapper, path: Path, encoding_setting: str | None) -> None:
        self.path = path
        self._file = file
        self._encoding_setting = encoding_setting
        self._line = 1

    def read(self, size: int) -> str:
        return self._checked(self._file.read(size))

    def readline(self, size: int) -> str:
        return self._checked(self._file.readline(size))

    def _checked(self, text: str) -> str:
        if _BAD_BYTE in text:
            # Legacy encodings cannot be told apart, and a wrong guess would garble questions silently.
            setting = self._encoding_setting
            other = f", or name its encoding, such as {setting}=cp1252 (Excel on Windows)" if setting else ""
            raise RlxError(
                f"{self._place(text, _BAD_BYTE)}: this is not {self._file.encoding} text. "
                f"Save the file with the UTF-8 encoding{other}."
            )
        if "\0" in text:
            place = self._place(text, "\0")
            raise RlxError(
                f"{place}: a NUL character, which text does not have. Save the file as UTF-8 text."
            )
        self._line += text.count("\n")
        return text

    def _place(self, text: str, mark: str) -> str:
        line = self._line + text.count("\n", 0, text.index(mark))
        return f"{self.path}, line {line}"


@contextmanager
def open_text(path: Path, encoding: str | None = None, encoding_setting: str | None = None) -> Iterator[Text]:
    with open_bytes(path) as file:
        head = file.peek(32)[:32]
        for magic, what in _UNREADABLE.items():
            if head.startswith(magic):
                raise RlxError(f"{path} is {what}. Save its rows as JSON lines, plain or gzipped.")
        marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
        zeros = tuple(byte == 0 for byte in head[:4])
        encoding = marked or encoding or _ZERO_BYTES.get(zeros, "utf-8")  # type: ignore[arg-type]
        try:
            yield Text(io.TextIOWrapper(file, encoding, errors="rlx-mark"), path, encoding_setting)
        except UnicodeError as error:
            raise RlxError(f"{path} is not {encoding} text ({error}). Save it as UTF-8.") from error
