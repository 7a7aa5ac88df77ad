"""The blocking client: the coroutines of the asyncio one, run on the calling thread."""

import functools
from collections.abc import Callable, Coroutine, Iterable
from contextlib import AbstractContextManager
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

from attnd import _channel, _client, _pool
from attnd._calls import finish
from attnd._descriptions import Batch, WeightHandle
from attnd._handles import new_handle
from attnd._tensors import T

P = ParamSpec("P")
R = TypeVar("R")
W = TypeVar("W")


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Any, P], R]:
    return _opening(method, lambda result: result)


def _opening(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], wrap: Callable[[R], W]
) -> Callable[Concatenate[Any, P], W]:
    """For a method that returns a resource, which needs its blocking form too."""

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> W:
        return wrap(finish(method(self._inner, *args, **kwargs)))

    return call


class _Resource:
    _inner: Any

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        finish(self._inner.close())


class Sequences(list[int], AbstractContextManager["Sequences"]):
    __doc__ = _pool.Sequences.__doc__

    def __init__(self, inner: _pool.Sequences) -> None:
        super().__init__(inner)
        self._pool = inner.pool

    def __exit__(self, *_: object) -> None:
        finish(self._pool._discard(self))


class Buffers(_Resource, Generic[T]):
    __doc__ = _pool.Buffers.__doc__

    def __init__(self, inner: _pool.Buffers[T]) -> None:
        self._inner = inner
        self.q, self.k, self.v, self.out = inner.q, inner.k, inner.v, inner.out


class FusedBuffers(_Resource, Generic[T]):
    __doc__ = _pool.FusedBuffers.__doc__

    def __init__(self, inner: _pool.FusedBuffers[T]) -> None:
        self._inner, self.hidden, self.out = inner, inner.hidden, inner.out


class Weight(_Resource, WeightHandle):
    __doc__ = _client.Weight.__doc__

    def __init__(self, inner: _client.Weight) -> None:
        super().__init__(inner.handle, inner.spec, inner.address)
        self._inner = inner


class Step(AbstractContextManager["Step"]):
    __doc__ = _channel.Step.__doc__

    def __init__(self, inner: _channel.Step) -> None:
        self._inner = inner

    def __exit__(self, *error: object) -> None:
        finish(self._inner.__aexit__(*error))


class Recording:
    __doc__ = _channel.Recording.__doc__

    def __init__(self, inner: _channel.Recording) -> None:
        self._inner = inner

    def __enter__(self) -> Self:
        finish(self._inner.__aenter__())
        return self

    def __exit__(self, *error: object) -> None:
        finish(self._inner.__aexit__(*error))


class Channel(_Resource):
    __doc__ = _channel.Channel.__doc__

    def __init__(self, inner: _channel.Channel) -> None:
        self._inner: _channel.Channel = inner

    @property
    def transport(self) -> _channel.Transport:
        """That of the last step, or before the first the best that works."""
        return self._inner.transport

    def begin(
        self,
        batch: Batch,
        recording: Recording | None = None,
        *,
        layer_bytes: int = 0,
        timeout: float | None = None,
    ) -> Step:
        recorded = None if recording is None else recording._inner
        begun = self._inner.begin(batch, recorded, layer_bytes=layer_bytes, timeout=timeout)
        return Step(finish(begun))

    def record(self, layer_bytes: int = 0) -> Recording:
        return Recording(self._inner.record(layer_bytes))

    begin.__doc__ = _channel.Channel.begin.__doc__
    record.__doc__ = _channel.Channel.record.__doc__
    step = _blocking(_channel.Channel.step)
    fused_step = _blocking(_channel.Channel.fused_step)
    select = _blocking(_channel.Channel.select)
    post = _blocking(_channel.Channel.post)
    post_fused = _blocking(_channel.Channel.post_fused)
    wait = _blocking(_channel.Channel.wait)
    end = _blocking(_channel.Channel.end)
    abandon = _blocking(_channel.Channel.abandon)


class _Cache(_Resource):
    channel = _opening(_pool.Cache.channel, Channel)
    step = _blocking(_pool.Cache.step)
    select = _blocking(_pool.Cache.select)
    append = _blocking(_pool.Cache.append)
    create_sequences = _opening(_pool.Cache.create_sequences, Sequences)
    fork = _opening(_pool.Cache.fork, Sequences)
    truncate = _blocking(_pool.Cache.truncate)
    inspect_sequences = _blocking(_pool.Cache.inspect_sequences)
    release = _blocking(_pool.Cache.release)
    _discard = _blocking(_pool.Cache._discard)


class Pool(_Cache):
    __doc__ = _pool.Pool.__doc__

    def __init__(self, inner: _pool.Pool) -> None:
        self._inner, self.batch = inner, inner.batch
        self.handle, self.spec, self.address = inner.handle, inner.spec, inner.address

    delete = _blocking(_pool.Pool.delete)
    inspect = _blocking(_pool.Pool.inspect)
    fused_step = _blocking(_pool.Pool.fused_step)
    buffers = _opening(_pool.Pool.buffers, Buffers)
    fused_buffers = _opening(_pool.Pool.fused_buffers, FusedBuffers)
    read_pages = _blocking(_pool.Pool.read_pages)
    write_pages = _blocking(_pool.Pool.write_pages)
    copy_pages = _blocking(_pool.Pool.copy_pages)


class ShardedPool(_Cache):
    __doc__ = _pool.ShardedPool.__doc__

    def __init__(self, inner: _pool.ShardedPool) -> None:
        self._inner, self.batch = inner, inner.batch
        self.shards = [Pool(pool) for pool in inner.shards]

    close = _blocking(_pool.ShardedPool.close)


class _BlockingCore(_client.Client):
    _blocks = True


def _blocking_clients(cores: list[_client.Client]) -> "list[Client]":
    clients = [object.__new__(Client) for _ in cores]
    for client, core in zip(clients, cores, strict=True):
        client._adopt(core)
    return clients


class Client(_Resource):
    __doc__ = _client.Client.__doc__

    def __init__(self, address: str | None = None, **arguments: Unpack[_client.Arguments]) -> None:
        self._adopt(_BlockingCore(address, **arguments))

    def _adopt(self, core: _client.Client) -> None:
        self._inner, self._handle = core, new_handle(self)
        self.address: str = core.address

    servers = _opening(_client.Client.servers, _blocking_clients)
    close = _blocking(_client.Client.close)
    status = _blocking(_client.Client.status)
    tune = _blocking(_client.Client.tune)
    explain_plan = _blocking(_client.Client.explain_plan)
    explain_projection = _blocking(_client.Client.explain_projection)
    call = _blocking(_client.Client.call)
    attend = _blocking(_client.Client.attend)
    project = _blocking(_client.Client.project)
    upload_weight = _opening(_client.Client.upload_weight, Weight)
    upload_table = _opening(_client.Client.upload_table, Weight)
    create_pool = _opening(_client.Client.create_pool, Pool)
    open_pool = _opening(_client.Client.open_pool, Pool)


def _sharding(
    create: Callable[Concatenate[Any, P], Coroutine[Any, Any, _pool.ShardedPool]],
) -> Callable[Concatenate[Iterable[Client], P], ShardedPool]:
    @functools.wraps(create)
    def call(servers: Iterable[Client], /, *args: P.args, **kwargs: P.kwargs) -> ShardedPool:
        return ShardedPool(finish(create([server._inner for server in servers], *args, **kwargs)))

    return call


shard_by_heads = _sharding(_client.shard_by_heads)
shard_by_keys = _sharding(_client.shard_by_keys)
