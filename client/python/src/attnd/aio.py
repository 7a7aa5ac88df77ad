"""The client for asyncio. Its calls are those of `attnd.Client` and `attnd.Pool`, awaited."""

from attnd._channel import Channel, Recording, Step
from attnd._client import Client, Weight, shard_by_heads, shard_by_keys
from attnd._pool import Buffers, FusedBuffers, Pool, Sequences, ShardedPool

__all__ = [
    "Buffers",
    "Channel",
    "Client",
    "FusedBuffers",
    "Pool",
    "Recording",
    "Sequences",
    "ShardedPool",
    "Step",
    "Weight",
    "shard_by_heads",
    "shard_by_keys",
]
