"""The client of attnd, a service for attention and the KV cache.

`attnd.aio` has the same client for asyncio. `attnd.torch`, `attnd.transformers` and `attnd.vllm`
need those libraries, and nothing else does.
"""

from attnd import aio
from attnd._attend import Sequence, merge
from attnd._batch import Batch, StepSequence, Tables
from attnd._blocking import Buffers, Client, Pool, Sequences
from attnd._payload import Result
from attnd.errors import (
    Aborted,
    Busy,
    CacheLost,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    ResourceExhausted,
    Unavailable,
    Unsupported,
)
from attnd.v1.attnd_pb2 import AttentionOptions, LayerGroup, Placement

__all__ = [
    "Aborted",
    "AttentionOptions",
    "Batch",
    "Buffers",
    "Busy",
    "CacheLost",
    "Client",
    "DeadlineExceeded",
    "Error",
    "FailedPrecondition",
    "InvalidArgument",
    "LayerGroup",
    "Placement",
    "Pool",
    "ResourceExhausted",
    "Result",
    "Sequence",
    "Sequences",
    "StepSequence",
    "Tables",
    "Unavailable",
    "Unsupported",
    "aio",
    "merge",
]
