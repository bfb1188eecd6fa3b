"""The process in which rewards are computed, one at a time, so that an overdue one can be killed."""

import os
import pickle
import select
import sys
from pathlib import Path

from rlx.errors import RlxError
from rlx.rewards import wire
from rlx.rewards.loaded import LoadedRewards, WorkerReply


def main(fd: int, folder: Path) -> None:
    """After its set-up, a request is a reward with the attempts to grade, or with none to load it."""
    if not select.select([fd], [], [], 0)[0]:
        # Started ahead of its settings, it spends the wait on the likeliest import.
        import rlx.rewards.code.grading  # noqa: F401
    rewards = LoadedRewards(pickle.loads(wire.receive(fd)), folder)
    while True:
        name, attempts = pickle.loads(wire.receive(fd))
        reply: WorkerReply | RlxError
        try:
            reply = rewards.grade(name, attempts) if attempts else rewards.load(name)
        except RlxError as error:
            reply = error
        wire.send(fd, pickle.dumps(reply))


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), Path(sys.argv[2]))
    except (EOFError, ConnectionError):
        # The grader has gone. Threads that a user's function left running must not keep us here.
        os._exit(0)
