"""The client, for asyncio. `_blocking.py` derives the blocking form."""

import math
import os
import ssl
import weakref
from collections.abc import Iterable
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack

from google.protobuf.message import Message

from attnd import _core, _tensors, errors
from attnd._calls import Calls, Resource, seconds
from attnd._descriptions import Sequence, WeightHandle
from attnd._pool import Pool, ShardedPool
from attnd._results import ATTENTION, PROJECTION, Result, layout_of, weight_forms
from attnd._sparse import export_extras
from attnd._tensors import CACHE_TYPES, F32, FLOATS, CacheType, Form, T, Tensor
from attnd.v1 import attnd_pb2 as pb

M = TypeVar("M", bound=Message)

_OWNERS = {"server": pb.PAGE_OWNER_SERVER, "caller": pb.PAGE_OWNER_CALLER}
_CREDENTIALS = "ca", "cert", "key", "server_name", "token", "token_file"


class Arguments(TypedDict, total=False):
    timeout: float
    reconnect_seconds: float
    lease_seconds: float
    poll_seconds: float
    regions: bool
    ca: str | os.PathLike[str] | None
    cert: str | os.PathLike[str] | None
    key: str | os.PathLike[str] | None
    server_name: str | None
    token: str | None
    token_file: str | os.PathLike[str] | None


class Weight(Resource, WeightHandle):
    """A weight or a table on the server. `Client.upload_weight` and `upload_table` give one.

    It is freed when it is closed or dropped, or its client is closed.
    """

    def __init__(self, client: "Client", native: Any, handle: int, spec: bytes, at: str) -> None:
        super().__init__(handle, pb.WeightSpec.FromString(spec), at)
        self._calls, self._native = client._calls, native
        self._client = client  # Dropping that would free the weight.


class Client(Resource):
    """Connects at the first call. Calls may overlap.

    Among several servers, stateless calls and new pools take them in turn, and state stays where it
    was made. A weight goes beside the last pool or weight, and pools stay beside live weights.

    Args:
        address: HOST:PORT, dns:///HOST:PORT, ipv4:IP:PORT,... or ipv6:[IP]:PORT,... The default is
            $ATTND_SERVER, or 127.0.0.1:50051.
        timeout: The seconds that a call may take, with all its parts and retries (120).
        reconnect_seconds: For how long a call keeps trying a server that it cannot reach (2).
        lease_seconds: For how long the server keeps a pool after this process has died (60).
        poll_seconds: For how long a blocking step polls for its answer before it sleeps (0.001).
        regions: Whether to share memory with a server on this machine that allows it (True).
        ca: A PEM file of the authorities that may sign a server's certificate. It turns TLS on, as
            the next three do. These six default to $ATTND_CLIENT_CA and the like, and "" is off.
        cert: A PEM file of the client's own certificate, for mutual TLS.
        key: A PEM file of that certificate's key.
        server_name: The name that a server's certificate must have (the address's first host).
        token: A bearer token.
        token_file: A file that holds one, and may be replaced while the client runs.
    """

    _blocks = False

    def __init__(self, address: str | None = None, **arguments: Unpack[Arguments]) -> None:
        given: dict[str, Any] = dict(arguments)
        if (regions := given.pop("regions", True)) not in (False, True):
            raise errors.InvalidArgument(f"regions is {regions!r}, but must be True or False")
        texts = [given.pop(name, None) for name in _CREDENTIALS]
        times = {"timeout": 120, "reconnect_seconds": 2, "lease_seconds": 60.0}
        times["poll_seconds"] = 0.001 if self._blocks else 0
        for name, value in given.items():
            if name not in times:
                raise TypeError(f"Client got an unexpected keyword argument {name!r}")
            times[name] = seconds(name, value)
            if value < 0:
                raise errors.InvalidArgument(f"{name} is {value}, but must not be negative")
        timeout, reconnect, lease, poll = times.values()
        if poll and not self._blocks:
            raise errors.InvalidArgument("poll_seconds is set, but an asyncio client never polls")
        address = address or os.environ.get("ATTND_SERVER") or "127.0.0.1:50051"
        system_ca = os.fsencode(ssl.get_default_verify_paths().cafile or "")
        credentials = (None if text is None else os.fsencode(text) for text in texts)
        native = _core.client(os.fsencode(address), regions, lease, poll, system_ca, *credentials)
        self._start(Calls(self._blocks, timeout, reconnect), native, address)

    def _start(self, calls: Calls, native: Any, address: str) -> Self:
        self._calls, self._native = calls, native
        #: As it was given, or the server's own if the client is from `servers`.
        self.address = address
        self._pools: weakref.WeakSet[Resource] = weakref.WeakSet()
        self._children: dict[str, Self] = {}
        self._closed = False
        return self

    async def close(self) -> None:
        """Closes its pools and weights too, and the clients that `servers` gave."""
        self._closed = True
        owned: list[Resource] = [*self._children.values(), *self._pools]
        for each in owned:
            await each.close()
        await super().close()

    async def servers(self, *, draining: bool = False, timeout: float | None = None) -> list[Self]:
        """A client of each server that answers now, in the order of their addresses.

        Those that are draining are left out unless asked for. It is an error if there is none.
        """
        found = await self._calls.run(_core.servers, timeout, self._native, draining)
        for native, address in found:
            if address not in self._children or self._children[address]._closed:
                child = object.__new__(type(self))
                self._children[address] = child._start(self._calls, native, address)
        return [self._children[address] for _, address in found]

    async def status(self, *, timeout: float | None = None) -> pb.GetStatusResponse:
        """A server's devices, kernels and limits."""
        request = pb.GetStatusRequest()
        return await self.call("GetStatus", request, pb.GetStatusResponse, timeout=timeout)

    async def explain_plan(
        self, request: pb.ExplainPlanRequest, *, timeout: float | None = None
    ) -> pb.ExplainPlanResponse:
        """Where a batch's heads would run, and what the cache model expects of that."""
        return await self.call("ExplainPlan", request, pb.ExplainPlanResponse, timeout=timeout)

    async def explain_projection(
        self, request: pb.ExplainProjectionRequest, *, timeout: float | None = None
    ) -> pb.ExplainProjectionResponse:
        """A projection's plan, and what the traffic model expects of each order."""
        response = pb.ExplainProjectionResponse
        return await self.call("ExplainProjection", request, response, timeout=timeout)

    async def tune(
        self, request: pb.TuneRequest, *, timeout: float | None = None
    ) -> pb.TuneResponse:
        """Times the ways to run a batch. `attnctl tune` keeps the results for the server."""
        return await self.call("Tune", request, pb.TuneResponse, timeout=timeout)

    async def call(
        self, method: str, request: Message, response: type[M], *, timeout: float | None = None
    ) -> M:
        """Any unary call of attnd.proto, with this client's retries and errors and no splitting.

        It goes to any server, so for a call on state use a client of that state's server alone.
        """
        arguments = self._native, method.encode(), request.SerializeToString()
        return response.FromString(await self._calls.run(_core.call, timeout, *arguments))

    async def attend(
        self,
        q: T,
        k: T,
        v: T | int,
        options: pb.AttentionOptions | None = None,
        *,
        sequences: Iterable[Sequence] | None = None,
        indices: Tensor | None = None,
        bias: Tensor | None = None,
        placement: pb.Placement | None = None,
        in_stream: bool = False,
        timeout: float | None = None,
    ) -> Result[T]:
        """Attends q [tokens, Hq, Dk] to k [keys, Hkv, Dk] and v [keys, Hkv, Dv].

        A number for `v` means that V is that many of K's first elements. Without `sequences`, all
        rows are one sequence.

        `indices` [tokens, n] or [tokens, Hkv, n], in i32 or i64, has the positions of the keys that
        each query may see, and -1 for none. `bias`, in f32 or q's type, is added to the scores, and
        is broadcast to [sequences, Hq, Lq, Lk]. Both are where q is.

        With `in_stream`, a call on a GPU that the server shares may return once it is enqueued on
        the current stream, with an empty `execution`. It does so if the same call has succeeded
        before and has no `indices`. If it fails after all, its output has NaN and the next such
        call raises `Aborted`.
        """
        settings, values = pb.AttendRequest(options=options, placement=placement), None
        if not isinstance(v, int):
            values, width = v, (_tensors.signature(v)[1] or (0,))[-1]
        elif v < 1:
            raise errors.InvalidArgument(f"v is {v}, but a head size must be at least 1")
        else:
            settings.v_dim_in_k = width = v
        layout = layout_of(ATTENTION, width, True, q, k, values)
        messages, last = [], None
        for index, sequence in enumerate(sequences or ()):
            messages.append(messages[-1] if sequence is last else sequence._message(index))
            last = sequence
        settings.sequences.extend(messages)
        tensors, out, lse = layout.export(q, k, values, None)
        if indices is not None or bias is not None:
            fields, extras = export_extras(layout.q, indices, bias)
            if fields:
                raise errors.InvalidArgument("indices is SELECTION, which only a channel keeps")
            tensors += extras
        arguments = self._native, settings.SerializeToString(), tensors, in_stream
        return layout.result(out, lse, await self._calls.run(_core.attend, timeout, *arguments))

    async def project(
        self,
        x: T,
        weight: WeightHandle | T,
        bias: T | None = None,
        options: pb.ProjectionOptions | None = None,
        *,
        in_stream: bool = False,
        timeout: float | None = None,
    ) -> Result[T]:
        """Computes x [..., inputs] times the transpose of `weight` [outputs, inputs], plus `bias`.

        The weight is a resident one, which has its own bias or none, or a tensor that travels with
        the call. `in_stream` is as in `attend`, and needs a resident one.
        """
        settings, inline = pb.ProjectRequest(options=options), None
        if not isinstance(weight, WeightHandle):
            inline, (outputs, inputs) = weight, weight_forms(weight, bias)[0].shape
        elif weight.spec.table:
            raise errors.InvalidArgument("weight is a table, but must come from upload_weight")
        elif bias is not None:
            raise errors.InvalidArgument("bias is given, but a resident weight has its own or none")
        else:
            settings.weight, (outputs, inputs) = weight.handle, weight.spec.shape
        shape = _tensors.signature(x)[1]
        if not shape or shape[-1] != inputs:
            raise errors.InvalidArgument(
                f"x has shape {list(shape)}, but must end with the weight's {inputs} inputs"
            )
        rows = x.reshape(math.prod(shape[:-1]), inputs)  # type: ignore[attr-defined]
        layout = layout_of(PROJECTION, outputs, False, rows, inline, bias)
        tensors, y, _ = layout.export(rows, inline, bias, None)
        arguments = self._native, settings.SerializeToString(), tensors, in_stream
        execution = await self._calls.run(_core.project, timeout, *arguments)
        return layout.result(y.reshape(*shape[:-1], outputs), None, execution)

    async def upload_weight(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        device: str = "",
        timeout: float | None = None,
    ) -> Weight:
        """Keeps `weight` [outputs, inputs] and `bias` [outputs] on the server's `device`."""
        spec = pb.WeightSpec(bias=bias is not None, device=device)
        return await self._upload(spec, weight_forms(weight, bias), [weight, bias], timeout)

    async def upload_table(
        self, table: Tensor, *, device: str = "", timeout: float | None = None
    ) -> Weight:
        """Keeps a table of a `FusedLayer` on the server. With one or two dimensions it is f32."""
        signature = _tensors.signature(table)
        rank = min(max(len(signature[1]), 1), 3)
        form = _tensors.form_of("table", signature, rank, FLOATS if rank == 3 else (F32,))
        return await self._upload(
            pb.WeightSpec(table=True, device=device), [form], [table], timeout
        )

    async def create_pool(
        self,
        groups: Iterable[pb.LayerGroup],
        dtype: CacheType | Any,
        *,
        owner: Literal["server", "caller"] = "server",
        device: str = "",
        timeout: float | None = None,
    ) -> Pool:
        """Allocates a KV cache on the server.

        `dtype` is a name, or a NumPy or PyTorch type, for the groups that have no type of their
        own. The server's pool is used through sequences, and a caller's through block tables and
        slots.
        """
        return await self._pool(_core.create_pool, _spec(groups, dtype, owner, device), timeout)

    async def open_pool(self, handle: int, *, timeout: float | None = None) -> Pool:
        """Uses a pool that another client has created, and which stays that client's."""
        return await self._pool(_core.open_pool, handle, timeout)

    async def _pool(self, function: Any, argument: Any, timeout: float | None) -> Pool:
        pool = Pool(self._calls, *await self._calls.run(function, timeout, self._native, argument))
        self._pools.add(pool)
        return pool

    async def _upload(
        self, spec: pb.WeightSpec, forms: list[Form], tensors: list[Any], timeout: float | None
    ) -> Weight:
        spec.dtype, spec.shape[:] = forms[0].type.code, forms[0].shape
        exported = [form.export(tensor) for form, tensor in zip(forms, tensors, strict=False)]
        arguments = self._native, spec.SerializeToString(), exported
        return Weight(self, *await self._calls.run(_core.upload, timeout, *arguments))


def _spec(groups: Iterable[pb.LayerGroup], dtype: Any, owner: str, device: str) -> bytes:
    if owner not in _OWNERS:
        raise errors.InvalidArgument(f"owner is {owner!r}, but must be 'server' or 'caller'")
    code = _tensors.data_type("the pool", dtype, CACHE_TYPES).code
    spec = pb.PoolSpec(owner=_OWNERS[owner], dtype=code, groups=groups, device=device)
    return spec.SerializeToString()


async def shard_by_heads(
    servers: Iterable[Client],
    groups: Iterable[pb.LayerGroup],
    dtype: CacheType | Any,
    *,
    owner: Literal["server", "caller"] = "server",
    device: str = "",
    timeout: float | None = None,
) -> ShardedPool:
    """A pool whose servers each hold some of the KV heads of every token.

    `servers` may be from `Client.servers`, and each of them gets all of a group's `pages`.
    """
    return await _shard(list(servers), _spec(groups, dtype, owner, device), None, timeout)


async def shard_by_keys(
    servers: Iterable[Client],
    groups: Iterable[pb.LayerGroup],
    dtype: CacheType | Any,
    range_tokens: int,
    *,
    device: str = "",
    timeout: float | None = None,
) -> ShardedPool:
    """A pool whose sequences keep `range_tokens` keys on one server and as many on each next one.

    The last takes all the rest. New sequences start on each server in turn.
    """
    return await _shard(
        list(servers), _spec(groups, dtype, "server", device), range_tokens, timeout
    )


async def _shard(
    servers: list[Client], spec: bytes, range_tokens: int | None, timeout: float | None
) -> ShardedPool:
    if not servers:
        raise errors.InvalidArgument("servers is empty, but a sharded pool needs at least one")
    calls, natives = servers[0]._calls, [server._native for server in servers]
    pool = ShardedPool(calls, *await calls.run(_core.shard, timeout, natives, spec, range_tokens))
    for server in servers:
        server._pools.add(pool)
    return pool
