"""The server of this process's rank, and the size of its pool."""

import functools
import os
from unittest import mock

import torch
from sglang.srt.runtime_context import get_parallel

import attnd.vllm
from attnd.sglang import SERVER_VARIABLE
from attnd.vllm._ranks import Rank


@functools.cache
def rank() -> Rank:
    parallel = get_parallel()
    size = parallel.launch_world_size  # Of one data-parallel replica.
    number = (parallel.dp_rank or 0) * size + parallel.launch_world_rank
    # A Rank reads its servers from the vLLM plugin's variable.
    with mock.patch.dict(os.environ, {attnd.vllm.SERVER_VARIABLE: os.environ[SERVER_VARIABLE]}):
        return Rank(number, parallel.dp_size * size)


def pool_bytes() -> int:
    """The ranks of a replica share their slots, so all take the least that any has room for."""
    room = torch.tensor(rank().default_pool_bytes(), device="cpu")
    group = get_parallel().world_group.cpu_group
    torch.distributed.all_reduce(room, torch.distributed.ReduceOp.MIN, group)
    return int(room)
