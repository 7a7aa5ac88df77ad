"""The client, for asyncio. `_blocking.py` derives the blocking form."""

import contextlib
import functools
import weakref
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Literal, Self, Unpack

from google.protobuf.message import Message

from attnd import _project, errors
from attnd._data import _tensors
from attnd._data._payload import Result
from attnd._data._tensors import CACHE_TYPES, CacheType, T, Tensor
from attnd._project import ProjectionInputs
from attnd._split import _attend
from attnd._split._attend import Part, Sequence
from attnd._state._lease import Lease
from attnd._state._pool import Pool
from attnd._state._sessions import StepSession, StepSessions, Transfer
from attnd._state._weights import Uploads, Weight, WeightHandle, table_form, weight_form
from attnd._transport._connection import Connection, Limits, M, on_lost_state, request_id
from attnd._transport._io import AsyncIo, Io
from attnd._transport._servers import Servers
from attnd._transport._settings import Arguments, Settings
from attnd._transport._target import Target
from attnd.v1 import attnd_pb2 as pb

_Call = Callable[[StepSessions, StepSession], Awaitable[Result[Any]]]
_OWNERS = {"server": pb.PAGE_OWNER_SERVER, "caller": pb.PAGE_OWNER_CALLER}


class Client:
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

    def __init__(self, address: str | None = None, **arguments: Unpack[Arguments]) -> None:
        target = Target.parse(address)
        self._start(target, Settings.of(target, arguments))

    @staticmethod
    def _io(settings: Settings) -> Io:
        if settings.poll_seconds:
            raise errors.InvalidArgument("poll_seconds is set, but an asyncio client never polls")
        return AsyncIo()

    def _start(self, target: Target, settings: Settings) -> None:
        #: As it was given, or the server's own if the client is from `servers`.
        self.address = target.text
        self._servers = Servers(self._io(settings), target, settings)
        self._pools: weakref.WeakSet[Pool] = weakref.WeakSet()
        self._sessions: dict[str, StepSessions] = {}  # Of attend and project, by address.
        self._uploads = Uploads(self._servers)
        self._children: dict[str, Self] = {}
        self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes its pools and weights too, and the clients that `servers` gave."""
        self._closed = True
        self._servers.refuse_calls()
        owned: list[Client | Pool | StepSessions] = [*self._children.values(), *self._pools]
        owned += self._sessions.values()
        for each in owned:
            await each.close()
        await self._uploads.close()
        self._servers.close()

    async def servers(self, *, draining: bool = False, timeout: float | None = None) -> list[Self]:
        """A client of each server that answers now, in the order of their addresses.

        Those that are draining are left out unless asked for. It is an error if there is none.
        """
        found = await self._servers.answering(self._servers.deadline(timeout), draining)
        addresses = [connection.settings.address for connection, _ in found]
        for address in addresses:
            if address not in self._children or self._children[address]._closed:
                child = self._children[address] = object.__new__(type(self))
                child._start(Target.parse(address), self._servers.settings)
        return [self._children[address] for address in addresses]

    async def status(self, *, timeout: float | None = None) -> pb.GetStatusResponse:
        """A server's devices, kernels and limits."""
        deadline = self._servers.deadline(timeout)
        return await (await self._servers.any()).status(deadline, fresh=True)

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
        deadline = self._servers.deadline(timeout)
        return await (await self._servers.any()).call(method, request, response, deadline)

    async def attend(
        self,
        q: T,
        k: T,
        v: T | int,
        options: pb.AttentionOptions | None = None,
        *,
        sequences: Iterable[Sequence] | None = None,
        placement: pb.Placement | None = None,
        timeout: float | None = None,
    ) -> Result[T]:
        """Attends q [tokens, Hq, Dk] to k [keys, Hkv, Dk] and v [keys, Hkv, Dv].

        A number for `v` means that V is that many of K's first elements. Without `sequences`, all
        rows are one sequence.
        """
        deadline = self._servers.deadline(timeout)
        part = Part(q, k, v, list(sequences or ()), options or pb.AttentionOptions())
        part.payload()  # Checks the tensors before their shapes are read.
        if not part.sequences:
            part.sequences.append(Sequence(q.shape[0], k.shape[0]))
        call = functools.partial(_attend_on, part, placement or pb.Placement(), deadline)
        return await self._stateless(await self._servers.any(), call, deadline)

    async def project(
        self,
        x: T,
        weight: WeightHandle | T,
        bias: T | None = None,
        options: pb.ProjectionOptions | None = None,
        *,
        timeout: float | None = None,
    ) -> Result[T]:
        """Computes x [..., inputs] times the transpose of `weight` [outputs, inputs], plus `bias`.

        The weight is a resident one, which has its own bias or none, or a tensor that travels with
        the call.
        """
        deadline = self._servers.deadline(timeout)
        product = ProjectionInputs.of(x, weight, bias)
        call = functools.partial(_project_on, product, options or pb.ProjectionOptions(), deadline)
        if isinstance(weight, WeightHandle):
            result = await self._beside(weight, call, deadline)
        else:
            result = await self._stateless(await self._servers.any(), call, deadline)
        result.out = result.out.reshape(*x.shape[:-1], result.out.shape[1])
        return result

    async def upload_weight(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        device: str = "",
        timeout: float | None = None,
    ) -> Weight:
        """Keeps `weight` [outputs, inputs] and `bias` [outputs] on the server's `device`."""
        deadline = self._servers.deadline(timeout)
        spec = pb.WeightSpec(bias=bias is not None, device=device)
        tensors = [weight] if bias is None else [weight, bias]
        return await self._uploads.upload(spec, weight_form(weight, bias), tensors, deadline)

    async def upload_table(
        self, table: Tensor, *, device: str = "", timeout: float | None = None
    ) -> Weight:
        """Keeps a norm's or a rotary table of a `FusedLayer` on the server. It is f32."""
        deadline = self._servers.deadline(timeout)
        spec = pb.WeightSpec(table=True, device=device)
        return await self._uploads.upload(spec, table_form(table), [table], deadline)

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

        `dtype` is a name, or a NumPy or PyTorch type. The server's pool is used through sequences,
        and a caller's through block tables and slots.
        """
        if owner not in _OWNERS:
            raise errors.InvalidArgument(f"owner is {owner!r}, but must be 'server' or 'caller'")
        code = _tensors.data_type("the pool", dtype, CACHE_TYPES).code
        spec = pb.PoolSpec(owner=_OWNERS[owner], dtype=code, groups=groups, device=device)
        deadline = self._servers.deadline(timeout)
        request = pb.CreatePoolRequest(spec=spec, request_id=request_id())
        create = functools.partial(self._pool, "CreatePool", request, deadline)
        # A fused step needs its pool beside its weights.
        near = self._servers.home if self._uploads.any_alive() else None
        return await self._servers.place(create, deadline, near)

    async def open_pool(self, handle: int, *, timeout: float | None = None) -> Pool:
        """Uses a pool that another client has created, and which stays that client's."""
        deadline = self._servers.deadline(timeout)
        request = pb.InspectPoolRequest(pool=handle)
        return await self._servers.search(
            functools.partial(self._pool, "InspectPool", request, deadline), deadline
        )

    async def _pool(
        self,
        method: str,
        request: pb.CreatePoolRequest | pb.InspectPoolRequest,
        deadline: float,
        connection: Connection,
        status: pb.GetStatusResponse,
    ) -> Pool:
        if status.draining:  # It gives no lease, which matters only if it has the pool.
            await connection.call(method, request, pb.Pool, deadline)
        lease = await Lease.open(connection, deadline)
        if isinstance(request, pb.CreatePoolRequest):
            request.lease = lease.handle
        try:
            found = await connection.call(method, request, pb.Pool, deadline)
        except errors.Error:
            await lease.close()
            raise
        pool = Pool(connection, status, lease, found)
        self._pools.add(pool)
        self._servers.home = connection  # Also for a pool that was found, and not placed.
        return pool

    async def _beside(self, weight: WeightHandle, call: _Call, deadline: float) -> Result[Any]:
        async def attempt(connection: Connection, _: object = None) -> Result[Any]:
            try:
                result = await self._stateless(connection, call, deadline)
            except errors.Unavailable as error:
                raise on_lost_state(error) from None
            weight.address = weight.address or connection.settings.address
            return result

        if weight.address or self._servers.fixed:
            return await attempt(self._servers.at(weight.address))
        return await self._servers.search(attempt, deadline)

    async def _stateless_sessions(self, connection: Connection, deadline: float) -> StepSessions:
        status = await connection.status(deadline)
        sessions = self._sessions.get(connection.settings.address)
        if (
            sessions is None
            or sessions.connection is not connection
            or sessions.status.epoch != status.epoch
        ):
            lease = None
            shares = connection.settings.regions and (status.regions.socket or status.regions.gpu)
            if shares and not status.draining:
                with contextlib.suppress(errors.Draining):
                    lease = await Lease.open(connection, deadline)
            sessions = self._sessions[connection.settings.address] = StepSessions(
                connection, status, lease
            )
        return sessions

    async def _stateless(self, connection: Connection, call: _Call, deadline: float) -> Result[Any]:
        async def attempt(sessions: StepSessions) -> Result[Any]:
            session = sessions.take()
            try:
                return await call(sessions, session)
            finally:
                sessions.give(session)

        sessions = await self._stateless_sessions(connection, deadline)
        try:
            return await attempt(sessions)
        except errors.CacheLost:
            if sessions.lease is None or await sessions.lease.is_alive(deadline):
                raise  # It is a weight that was lost.
        # The regions were lost, and the next attempt shares new ones.
        self._sessions.pop(connection.settings.address, None)
        await connection.status(deadline, fresh=True)
        return await attempt(await self._stateless_sessions(connection, deadline))


async def _attend_on(
    whole: Part,
    placement: pb.Placement,
    deadline: float,
    sessions: StepSessions,
    session: StepSession,
) -> Result[Any]:
    gpu = sessions.gpu(whole.payload().device, placement.device)

    async def send(part: Part) -> Result[Any]:
        request = part.request()
        request.placement.CopyFrom(placement)
        request.placement.device = gpu or placement.device
        transfer = Transfer(part.payload(), [*part.tensors().values()], gpu, deadline)
        return await session.call("Attend", request.SerializeToString(), transfer)

    return await _attend.attend(whole, Limits.of(sessions.status), send)


async def _project_on(
    whole: ProjectionInputs,
    options: pb.ProjectionOptions,
    deadline: float,
    sessions: StepSessions,
    session: StepSession,
) -> Result[Any]:
    request, gpu = pb.ProjectRequest(options=options), ""
    if whole.resident:  # An inline weight cannot be in a GPU region.
        request.weight = whole.weight.handle
        gpu = sessions.gpu(whole.payload().device, whole.weight.spec.device)
    settings = request.SerializeToString()

    async def send(part: ProjectionInputs) -> Result[Any]:
        transfer = Transfer(part.payload(), [*part.tensors().values()], gpu, deadline)
        return await session.call("Project", settings, transfer)

    return await _project.project(whole, Limits.of(sessions.status), send)
