"""How a request with image spans is cut into sequences. These need no vLLM."""

import numpy as np
import pytest

from attnd.vllm._spans import pieces, spans_ahead

SPANS = [(700, 709), (3, 40), (41, 60), (650, 650)]


@pytest.mark.parametrize(("start", "stop"), [(0, 720), (20, 61), (61, 704), (719, 720), (0, 0)])
def test_pieces_see_what_the_request_does(start: int, stop: int) -> None:
    expected = np.tri(720, dtype=bool)
    for first, last in SPANS:
        expected[first : last + 1, first : last + 1] = True
    position = start
    for piece in pieces(spans_ahead(SPANS, stop - start, stop), stop - start, stop):
        assert piece.keys == position + piece.queries  # So each query keeps its position.
        seen = np.tile(np.arange(stop) < piece.keys, (piece.queries, 1))
        if piece.mask is not None:
            assert piece.mask.size <= 256 * piece.queries
            seen[:, position : piece.keys] &= piece.mask
        np.testing.assert_array_equal(seen, expected[position : piece.keys, :stop])
        position = piece.keys
    assert position == stop


def test_a_span_that_no_query_looks_ahead_in_is_ignored() -> None:
    assert spans_ahead(SPANS, 600, 660) == spans_ahead(SPANS, 1, 705) == []
