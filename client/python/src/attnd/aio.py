"""The client for asyncio. Its calls are those of `attnd.Client` and `attnd.Pool`, awaited."""

from attnd._client import Client
from attnd._shard._sharded_pool import ShardedPool, shard_by_heads, shard_by_keys
from attnd._state._pool import Pool, Sequences
from attnd._state._steps import Buffers, FusedBuffers
from attnd._state._weights import Weight

__all__ = [
    "Buffers",
    "Client",
    "FusedBuffers",
    "Pool",
    "Sequences",
    "ShardedPool",
    "Weight",
    "shard_by_heads",
    "shard_by_keys",
]
