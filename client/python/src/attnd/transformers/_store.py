"""The pool that all caches of one model share."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import torch

import attnd
from attnd.torch._process import Owner
from attnd.transformers._layout import CachedLayer, Heads, Layout
from attnd.transformers._steps import AnyPool, ChannelStep

PAGE_SIZE = 16
# How far before its last step a cache whose windowed layers free their pages can be cropped.
_REWIND_TOKENS = 128
_RANGE_TOKENS = 4096
_MOST_TOKENS = 1 << 30
_MLA_RECORD = 576, 512, True  # Its key, its value, and whether that is part of the key.


@dataclass(frozen=True)
class PoolOptions:
    """The arguments of `attach` that describe the pool."""

    max_tokens: int
    window_tokens: int | None
    cache_dtype: Literal["fp8", "int8"] | None
    device: str
    shard: Literal["heads", "keys"] | None
    range_tokens: int | None
    fused: bool

    def __post_init__(self) -> None:
        for name in ("max_tokens", "window_tokens", "range_tokens"):
            if (tokens := getattr(self, name)) is not None and tokens < 1:
                raise attnd.InvalidArgument(f"{name} is {tokens}, but must be at least 1")
        if self.cache_dtype not in (None, "fp8", "int8"):
            raise attnd.Unsupported(
                f"cache_dtype is {self.cache_dtype!r}, but must be 'fp8', 'int8', or None for the "
                "model's type"
            )
        if self.shard not in (None, "heads", "keys"):
            raise attnd.InvalidArgument(
                f"shard is {self.shard!r}, but must be 'heads', 'keys' or None"
            )
        if self.range_tokens is not None and self.shard is None:
            raise attnd.InvalidArgument("range_tokens is set, but needs shard='keys'")
        if self.shard and self.fused:
            raise attnd.Unsupported("a sharded cache takes no fused layers")


class Store:
    """Makes sequences. Threads may share it.

    Args:
        layout: Describes the model as it is when called.
    """

    def __init__(
        self,
        client: attnd.Client,
        options: PoolOptions,
        layout: Callable[[], Layout],
        owns_client: bool,
    ) -> None:
        self.client = client
        self._owns_client = owns_client
        self.options = options
        self.layout = layout
        self.device = options.device
        self.owner = Owner("this attachment", "close it here, and attach with a new client")
        self.pool: AnyPool | None = None
        self._shape: tuple[Layout, Heads] | None = None  # Of the pool.
        self._closed = False
        #: Pools that are full, on draining servers or for what the model was. Each is freed with
        #: its last cache.
        self._retired: weakref.WeakSet[AnyPool] = weakref.WeakSet()
        self._lock = threading.Lock()
        #: Each pool's channels that no pass is using. The keys are weak, as for `_retired`.
        self._idle: weakref.WeakKeyDictionary[AnyPool, dict[torch.device, list[attnd.Channel]]] = (
            weakref.WeakKeyDictionary()
        )

    def __reduce_ex__(self, _: object) -> NoReturn:
        raise attnd.Unsupported(
            "an attached model holds a connection, so it cannot be copied or pickled: close the "
            "attachment first, or use save_pretrained()"
        )

    def check_server(self) -> None:
        """A wrong address or device fails here, and not in the middle of the model."""
        names = [device.name for device in self.client.status().devices]
        if self.device and self.device not in names:
            raise attnd.InvalidArgument(
                f"device is {self.device!r}, but the server has {', '.join(names)}"
            )

    def attend(self, *args: Any, **kwargs: Any) -> Any:
        """A call that uses no cache."""
        self.owner.check()
        return self.client.attend(*args, **kwargs, placement=attnd.Placement(device=self.device))

    def create(
        self, count: int, layout: Layout, heads: Heads, length: int = 0
    ) -> tuple[AnyPool, list[int]]:
        """Makes sequences, and first the pool if there is none.

        A new cache holds nothing yet, so it can start again on a server that has restarted, or on
        another one. Sequences whose final `length` is given get a pool with room for them.
        """
        if self._closed:
            raise attnd.FailedPrecondition("this cache's attachment is closed")
        pages = count * -(-length // PAGE_SIZE)
        with self._lock:
            if self.pool is not None and self._shape != (layout, heads):
                self._retire(self.pool)
            elif self.pool is not None:
                try:
                    if not pages or pages <= _free_pages(self.pool):
                        return self.pool, self.pool.create_sequences(count)
                    self._retire(self.pool)
                except attnd.CacheLost:
                    self.pool.close()
                except attnd.Unavailable:  # It is draining, or its machine may have gone.
                    # Fused layers' weights move with the pool, and its live caches need them.
                    if self.options.fused and _has_sequences(self.pool):
                        raise
                    self._retired.add(self.pool)
            self.pool = None
            dtype = self.options.cache_dtype or heads.dtype
            self.pool = self._create_pool(self._groups(layout, heads, pages), dtype)
            self._shape = layout, heads
            return self.pool, self.pool.create_sequences(count)

    def begin_step(
        self, pool: AnyPool, batch: attnd.Batch, device: torch.device, layer_bytes: int
    ) -> ChannelStep:
        idle = self._idle.setdefault(pool, {}).setdefault(device, [])
        try:
            channel = idle.pop()
        except IndexError:
            channel = pool.channel(device)
        step = ChannelStep(channel, device, lambda: idle.append(channel))
        try:
            channel.begin(batch, layer_bytes=layer_bytes)
        except BaseException:
            step.abandon()
            raise
        return step

    def _retire(self, pool: AnyPool) -> None:
        """If no cache has the pool, its memory is free for the next one when this returns."""
        self._retired.add(pool)
        with contextlib.suppress(attnd.CacheLost):
            if _has_sequences(pool):
                return
        pool.close()

    def close(self) -> None:
        self._closed = True
        if not self.owner.is_current:
            return
        with self._lock:
            for pool in list(self._retired):
                pool.close()
            if self.pool is not None:
                self.pool.close()
            self.pool = None
        if self._owns_client:
            self.client.close()

    def _create_pool(self, groups: list[attnd.LayerGroup], dtype: object) -> AnyPool:
        if self.options.shard is None:
            return self.client.create_pool(groups, dtype, device=self.device)
        servers = self.client.servers()
        if self.options.shard == "heads":
            return attnd.shard_by_heads(
                servers[: min(group.kv_heads for group in groups)],
                groups,
                dtype,
                device=self.device,
            )
        tokens = self.options.range_tokens or _RANGE_TOKENS
        return attnd.shard_by_keys(servers, groups, dtype, tokens, device=self.device)

    def capacity(self) -> int:
        """The most tokens that the caches can have in all."""
        if all(self.window_of(layer) is not None for layer in self.layout().cached):
            return _MOST_TOKENS
        servers = len(self.client.servers()) if self.options.shard == "keys" else 1
        return self.options.max_tokens * servers

    def window_of(self, layer: CachedLayer) -> int | None:
        """The window outside which the pool frees the layer's pages."""
        # Freeing pages would limit crop(), and gains nothing unless the group is smaller.
        return layer.window if layer.slides and self.options.window_tokens is not None else None

    def _groups(self, layout: Layout, first: Heads, least_pages: int) -> list[attnd.LayerGroup]:
        options = self.options
        windows = [*map(self.window_of, layout.cached), *(None for _ in layout.index_layers())]
        kinds = list(zip(windows, layout.all_heads(first), strict=True))
        groups = []
        for window, heads in dict.fromkeys(kinds):
            tokens = options.max_tokens if window is None else options.window_tokens or 0
            sizes = heads.key_dim, heads.value_dim, heads.v_in_k
            groups.append(
                attnd.LayerGroup(
                    layers=[layer for layer, its in enumerate(kinds) if its == (window, heads)],
                    kv_heads=heads.count,
                    key_dim=heads.key_dim,
                    value_dim=heads.value_dim,
                    v_in_k=heads.v_in_k,
                    mla_record=options.cache_dtype == "fp8" and sizes == _MLA_RECORD,
                    page_size=PAGE_SIZE,
                    pages=max(-(-tokens // PAGE_SIZE), least_pages),
                    window_left=window,
                    rewind_tokens=0 if window is None else _REWIND_TOKENS,
                )
            )
        return groups


def _shards(pool: AnyPool) -> Sequence[attnd.Pool]:
    return pool.shards if isinstance(pool, attnd.ShardedPool) else [pool]


def _has_sequences(pool: AnyPool) -> bool:
    return any(shard.inspect().sequences for shard in _shards(pool))


def _free_pages(pool: AnyPool) -> int:
    return min(pages for shard in _shards(pool) for pages in shard.inspect().free_pages)
