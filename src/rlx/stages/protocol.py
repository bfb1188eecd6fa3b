"""How a rank and its supervisor talk: through the rank's standard streams, which pass through any container.

A byte on standard input is a warning, and its end means that the supervisor has died. The rank answers on
standard output, with lines of MARK and a JSON object.
"""

MARK = "rlx-message "
# The exit status of a rank that stopped early with its progress saved (EX_TEMPFAIL).
INTERRUPTED = 75
