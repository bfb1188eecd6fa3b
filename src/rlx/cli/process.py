"""How commands speak on standard error, and how they exit."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rlx.errors import RlxError, Stopped
from rlx.stages.protocol import INTERRUPTED


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because progress bars replace it while they are shown.
        print(self.format(record), file=sys.stderr)


def start_logging() -> None:
    log = logging.getLogger("rlx")
    log.handlers, log.propagate, log.disabled = [_ToStandardError()], False, False
    log.setLevel(logging.INFO)


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # The reader, such as head, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (RlxError, OSError) as error:
        print(f"rlx: {error}", file=sys.stderr)
        sys.exit(INTERRUPTED if isinstance(error, Stopped) else 1)
