"""Gets an indexer's queries, keys and weights from its own code, which is stopped before it scores.

The indexer is given a cache that returns no keys at all. Its first product with those has the
queries, and its product with the resulting scores has the weights.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


class _Enough(BaseException):
    """Stops the indexer."""


class _Watched(Tensor):
    """No keys, and all that is computed from them."""

    factors: list[Tensor]
    wanted: int

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        source = next(each for each in (*args, *(kwargs or {}).values()) if isinstance(each, cls))
        if function in _PRODUCTS and source is args[1]:
            source.factors.append(args[0])
            if len(source.factors) == source.wanted:
                raise _Enough
        result = super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        if isinstance(result, cls):
            result.factors, result.wanted = source.factors, source.wanted
        return result


class KeyCache:
    """Stands for the cache, under the names that transformers' versions give its one method.

    Args:
        extend: Takes the new keys [batch, tokens, D], and the count of keys before each token if
            the indexer gives that. It returns all keys.
    """

    def __init__(self, extend: Callable[[Tensor, Tensor | None], Tensor]) -> None:
        self._extend = extend

    def update_indexer(self, keys: Tensor, layer_idx: int) -> Tensor:
        return self._extend(keys, None)

    def update_compressed_states(
        self, keys: Tensor, layer_idx: int, counts: Tensor, query_length: int
    ) -> Tensor:
        return self._extend(keys, counts)


def capture(run: Callable[[KeyCache], object], products: int) -> list[Tensor]:
    """The new keys, and the left factors of the first products. Fewer if the indexer has fewer."""
    keys: list[Tensor] = []
    factors: list[Tensor] = []

    def extend(new: Tensor, _: object) -> Tensor:
        keys.append(new)
        none = new[:, :0].as_subclass(_Watched)
        none.factors, none.wanted = factors, products
        return none

    with contextlib.suppress(_Enough):
        run(KeyCache(extend))
    return keys + factors
