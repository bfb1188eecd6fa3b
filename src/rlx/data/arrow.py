"""Rows of Parquet and Arrow files, as plain JSON values."""

import base64
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlx.data.limits import RowLimit, check_depth
from rlx.data.records import Row
from rlx.data.text import open_bytes
from rlx.errors import RlxError

_BATCH_BYTES = 1 << 20
_BATCH_ROWS = 256


def arrow_rows(path: Path, limit: RowLimit) -> Iterator[tuple[str, Row]]:
    count = 0
    with ExitStack() as stack:
        file: Any = stack.enter_context(open_bytes(path))
        if not isinstance(file, BufferedReader):
            # Parquet is read from its end, which a compressed stream cannot do quickly.
            unzipped = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, unzipped)
            file = unzipped
        try:
            for batch in _batches(file):
                for row, size in _rows(batch, limit):
                    count += 1
                    place = f"{path}, row {count}"
                    if size > limit.characters:
                        raise limit.exceeded(place)
                    check_depth(row, place)
                    yield place, _plain(row)
        except (pa.ArrowException, ValueError) as error:
            raise RlxError(
                f"{path}, row {count + 1}: the file is damaged or incomplete ({error}). Write it again."
            ) from error


def _batches(file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    file.seek(0)
    magic = file.read(4)
    # An Arrow file is an Arrow stream behind eight bytes of signature.
    file.seek(8 if magic == b"ARRO" else 0)
    if magic != b"PAR1":
        for batch in pa.ipc.open_stream(file):
            yield from (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS))
        return
    # With a buffer, a row group is read page by page and not whole.
    parquet = pq.ParquetFile(file, buffer_size=_BATCH_BYTES, pre_buffer=False)
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
        yield from parquet.iter_batches(rows, row_groups=[index], use_threads=False)


def _rows(batch: pa.RecordBatch, limit: RowLimit) -> Iterator[tuple[Row, int]]:
    """Each row with its size in bytes, or 0 where the whole batch is within the limit."""
    names = batch.schema.names
    if len(set(names)) < len(names):
        raise ValueError(f"two of its columns have one name: {', '.join(names)}")
    large = batch.nbytes > limit.characters
    for index, values in enumerate(zip(*map(_values, batch.columns), strict=True)):
        yield dict(zip(names, values, strict=True)), batch.slice(index, 1).nbytes if large else 0


def _values(column: pa.Array) -> list[Any]:
    if pa.types.is_float32(column.type):
        # Through text, 0.1 stays 0.1 and does not become 0.10000000149011612.
        column = column.cast(pa.string()).cast(pa.float64())
    if isinstance(column.type, pa.JsonType):
        return [None if text is None else json.loads(text) for text in column.to_pylist()]
    return column.to_pylist(maps_as_pydicts="strict")


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        # Some writers store text as bytes.
        text = value.decode(errors="replace")
        return text if text.encode() == value else base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
