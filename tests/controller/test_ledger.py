from hypothesis import given
from hypothesis import strategies as st

from rlx.controller.ledger import Group, Ledger


@given(st.integers(1, 4), st.integers(0, 3), st.integers(1, 9), st.integers(0, 5), st.randoms())
def test_no_order_of_finishing_makes_a_group_staler_than_allowed(size, staleness, most, first, random):
    ledger = Ledger(size, staleness, most, first)
    ledger.waiting += [Group(None, [], [], streamed=True) for _ in range(400)]
    running, started_at, accepted = [], {}, first * size
    for _ in range(150):
        capacity = min(most - len(running), (staleness + ledger.version + 1) * size - accepted - len(running))
        new = ledger.start(1000)
        assert len(new) == min(capacity, len(ledger.waiting) + len(new))
        running += new
        started_at |= dict.fromkeys(new, ledger.version)
        if running:
            group = running.pop(random.randrange(len(running)))
            group.episodes, kept = [], random.random() < 0.8
            ledger.finish(group, kept)
            accepted += kept
        if batch := ledger.take(size):
            assert all(ledger.version - started_at[group] <= staleness for group in batch)
            ledger.version += 1
