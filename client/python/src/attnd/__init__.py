"""The client of attnd, a service for attention, the KV cache and linear projections.

`attnd.aio` has the same client for asyncio. `attnd.torch`, `attnd.transformers` and `attnd.vllm`
need those libraries, and nothing else does.
"""

from attnd import aio
from attnd._blocking import (
    Buffers,
    Channel,
    Client,
    FusedBuffers,
    Pool,
    Recording,
    Sequences,
    ShardedPool,
    Step,
    Weight,
    shard_by_heads,
    shard_by_keys,
)
from attnd._descriptions import (
    Batch,
    FusedLayer,
    LatentWeights,
    Sequence,
    StepSequence,
    Tables,
    WeightHandle,
)
from attnd._results import Result, merge
from attnd._sparse import SELECTION
from attnd.errors import (
    Aborted,
    Busy,
    CacheLost,
    DeadlineExceeded,
    Draining,
    Error,
    FailedPrecondition,
    InvalidArgument,
    ResourceExhausted,
    ServerLost,
    Unauthenticated,
    Unavailable,
    Unsupported,
)
from attnd.v1.attnd_pb2 import AttentionOptions, LayerGroup, Placement, ProjectionOptions

__all__ = [
    "SELECTION",
    "Aborted",
    "AttentionOptions",
    "Batch",
    "Buffers",
    "Busy",
    "CacheLost",
    "Channel",
    "Client",
    "DeadlineExceeded",
    "Draining",
    "Error",
    "FailedPrecondition",
    "FusedBuffers",
    "FusedLayer",
    "InvalidArgument",
    "LatentWeights",
    "LayerGroup",
    "Placement",
    "Pool",
    "ProjectionOptions",
    "Recording",
    "ResourceExhausted",
    "Result",
    "Sequence",
    "Sequences",
    "ServerLost",
    "ShardedPool",
    "Step",
    "StepSequence",
    "Tables",
    "Unauthenticated",
    "Unavailable",
    "Unsupported",
    "Weight",
    "WeightHandle",
    "aio",
    "merge",
    "shard_by_heads",
    "shard_by_keys",
]
