"""Image spans, whose tokens see one another both ways. It needs no vLLM.

A step's rules hold for all of its sequences. So a step with spans is not causal, and each request
is cut into sequences that end where their queries' sight does. Text gets a causal mask over its own
keys. Every query keeps its position, so windows and ALiBi need no change.
"""

from collections.abc import Iterable, Iterator

import numpy as np

import attnd

#: The first position and the last.
Span = tuple[int, int]

# The longest piece of text. Masks take this many bytes for each token.
_TEXT_QUERIES = 256
_CAUSAL = np.tri(_TEXT_QUERIES, dtype=bool)


def spans_ahead(spans: Iterable[Span], queries: int, keys: int) -> list[range]:
    """The parts of spans in which one of a request's queries sees a later one."""
    parts = (range(max(first, keys - queries), min(last + 1, keys)) for first, last in spans)
    return sorted((part for part in parts if len(part) > 1), key=lambda part: part.start)


def pieces(ahead: list[range], queries: int, keys: int) -> Iterator[attnd.StepSequence]:
    """One request's sequences in a step that is not causal."""
    start = keys - queries
    for part in ahead:
        yield from _text(start, part.start)
        yield attnd.StepSequence(len(part), keys=part.stop)
        start = part.stop
    yield from _text(start, keys)


def _text(start: int, stop: int) -> Iterator[attnd.StepSequence]:
    for first in range(start, stop, _TEXT_QUERIES):
        count = min(stop - first, _TEXT_QUERIES)
        mask = _CAUSAL[:count, :count] if count > 1 else None
        yield attnd.StepSequence(count, keys=first + count, mask=mask)
