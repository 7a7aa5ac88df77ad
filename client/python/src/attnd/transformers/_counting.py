"""A layer of a cache whose K and V are on the server."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

import attnd

ON_THE_SERVER = "this cache's K and V are on the server, so they cannot be listed or assigned"


class _Absent:
    """A layer's `keys` or `values`. They stay None, since attention would ignore others."""

    def __get__(self, *_: object) -> None:
        return None

    def __set__(self, _: object, value: object) -> None:
        if value is not None:
            raise attnd.Unsupported(ON_THE_SERVER)


class CountingLayer(CacheLayerMixin):
    """Counts tokens."""

    is_croppable = True
    supports_early_init = False
    keys: Any = _Absent()
    values: Any = _Absent()

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.length = 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """There is nothing to allocate."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        raise attnd.Unsupported("the model writes to a layer of its cache directly")

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1
