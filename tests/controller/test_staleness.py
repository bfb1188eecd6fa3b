from hypothesis import given
from hypothesis import strategies as st

from rlx.controller.staleness import RowGroup, StalenessManager


@given(st.integers(1, 4), st.integers(0, 3), st.integers(1, 9), st.integers(0, 5), st.randoms())
def test_no_order_of_finishing_makes_a_group_staler_than_allowed(size, staleness, most, first, random):
    queue = StalenessManager(size, staleness, most, first)
    queue.waiting += [RowGroup(None, None, streamed=True) for _ in range(400)]
    running, started_at, accepted = [], {}, first * size
    for _ in range(150):
        capacity = min(most - len(running), (staleness + queue.version + 1) * size - accepted - len(running))
        new = queue.start(1000)
        assert len(new) == min(capacity, len(queue.waiting) + len(new))
        running += new
        started_at |= dict.fromkeys(new, queue.version)
        if running:
            group = running.pop(random.randrange(len(running)))
            group.episodes, kept = [], random.random() < 0.8
            queue.finish(group, kept)
            accepted += kept
        if batch := queue.take(size):
            assert all(queue.version - started_at[group] <= staleness for group in batch)
            queue.version += 1
