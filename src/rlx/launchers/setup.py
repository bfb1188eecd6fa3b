"""Stops a job at a `setup` line that fails."""

import shlex
from collections.abc import Sequence


def checked(lines: Sequence[str], report: Sequence[str] = ()) -> list[str]:
    """Bash lines that exit at the first of `lines` to fail, after running `report` with the message.

    Unlike `set -e`, this leaves alone the insides of functions and sourced files, such as conda's.
    """
    if not lines:
        return []
    message = 'message="This setup line failed with status $1: $(sed -n "$2p" "$0")"'
    told = f'{shlex.join(report)} "$message"; ' if report else ""
    return [
        f'rlx_setup_failed() {{ {message}; echo "$message" >&2; {told}exit 1; }}',
        "trap 'rlx_status=$?; ((${#BASH_SOURCE[@]} > 1)) || rlx_setup_failed $rlx_status $LINENO' ERR",
        *lines,
        "trap - ERR",
    ]
