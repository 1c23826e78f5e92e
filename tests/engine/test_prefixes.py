"""Rows that share a prefix are batched together, and it is read once."""

from conftuner_trl.engine.packing import TokenTree, batches_by_prefix, grafted


def test_batches_keep_an_opening_together_within_bounds():
    rows = [TokenTree([number % 4] * 100 + [number] * 20) for number in range(16)]
    found = list(batches_by_prefix(rows, 100))
    assert found == [list(range(first, 16, 4)) for first in range(4)]
    assert max(map(len, batches_by_prefix(rows[:1] * 100, 100))) == 10


def test_a_short_common_opening_does_not_cost_a_long_one():
    rows = [TokenTree([1] * 40 + [document] * 200 + [reply] * 5) for document in (2, 3) for reply in (4, 5)]
    assert grafted(rows, [[244]] * 4)[2] == [0, 240, 0, 240]
