from fractions import Fraction

import hypothesis
import numpy as np
import pytest
from hypothesis import given, strategies
from hypothesis import strategies as st

from pinfold.data.batching.packing import best_fit, cut, in_order
from pinfold.data.batching.rows import Row, batch_rows, source_at, spread_rows


@pytest.mark.parametrize("arrange", [best_fit, in_order])
@given(st.lists(st.integers(1, 50), max_size=120), st.integers(2, 200))
def test_every_token_is_in_one_row_and_only_long_documents_are_cut(arrange, lengths, seq_len):
    rows = list(arrange(cut(lengths, seq_len), seq_len))
    pieces = sorted(piece for row in rows for piece in row)
    assert all(0 < sum(length for _, length in row) <= seq_len for row in rows)
    assert [start + k for start, length in pieces for k in range(length)] == list(
        range(sum(lengths))
    )
    assert len(pieces) == sum(-(-length // seq_len) for length in lengths)


def test_best_fit_pads_less():
    pieces = list(cut([6, 6, 6, 4, 4, 4], 10))
    assert (len(list(best_fit(pieces, 10))), len(list(in_order(pieces, 10)))) == (3, 4)


def test_neither_padding_nor_the_next_document_is_a_target():
    row = Row(np.array([5, 1, 6, 7, 1, 0, 0]), np.array([0, 0, 1, 1, 1, -1, -1]))
    assert row.targets().tolist() == [1, 0, 1, 1, 0, 0, 0]
    assert row.targets(count_padding=True).tolist() == [1, 1, 1, 1, 1, 1, 0]


def test_each_epoch_visits_every_row_in_a_new_order_whatever_the_batch_size():
    def stream(size, seed=0):
        return [row for batch in range(60 // size) for row in batch_rows(20, size, seed, batch)]

    epochs = [stream(3)[start : start + 20] for start in (0, 20, 40)]
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    assert stream(3) == stream(30) != stream(3, seed=1)


def test_a_limited_evaluation_spans_the_data():
    assert (spread_rows(10, 3), spread_rows(2, 5)) == ([0, 3, 6], [0, 1])


@hypothesis.given(
    strategies.lists(strategies.integers(1, 50), min_size=1, max_size=5),
    strategies.integers(1, 300),
)
def test_a_mixture_keeps_its_shares_and_reads_each_source_in_order(weights, places):
    found = [source_at(list(map(Fraction, weights)), place) for place in range(places)]
    for source, weight in enumerate(weights):
        taken = [earlier for which, earlier in found if which == source]
        assert taken == list(range(len(taken)))
        assert abs(len(taken) - places * weight / sum(weights)) < len(weights)
