"""How a rank and its supervisor talk: through the rank's standard streams, which pass through any container.

A byte on standard input is a warning, and its end means that the supervisor has died. The rank answers on
standard output, with lines of MARK and a JSON object.
"""

import logging

MARK = "rlx-message "
# The exit status of a rank that stopped early with its progress saved (EX_TEMPFAIL).
INTERRUPTED = 75


class Interrupted(Exception):
    """The stage was warned that time is running out, and has saved its progress."""


def start_logging() -> None:
    """In a job the two share one log on standard error, so they write it alike."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("rlx").setLevel(logging.INFO)
