"""Weights and tables on the server, for asyncio. `_blocking.py` derives the other form."""

import contextlib
import functools
import weakref
import zlib
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from attnd import errors
from attnd._data import _tensors
from attnd._data._payload import field_prefix
from attnd._data._tensors import F32, FLOATS, Form, Tensor
from attnd._split._batch import runs
from attnd._state._lease import Lease
from attnd._state._regions import shared_gpu
from attnd._transport._connection import Connection, Limits, request_id
from attnd._transport._servers import Servers
from attnd.v1 import attnd_pb2 as pb

# Larger chunks are no faster, and other calls on the connection wait behind each.
_CHUNK_BYTES = 4 << 20
_DATA_FIELD = pb.UploadChunkRequest.DESCRIPTOR.fields_by_name["data"].number


class WeightHandle:
    """Names a weight or a table without owning it, to any client of its server."""

    def __init__(self, handle: int, spec: pb.WeightSpec, address: str = "") -> None:
        self.handle = handle
        #: Its type, shape and device.
        self.spec = spec
        #: Of its server. If it is empty, a client of several servers looks for it.
        self.address = address


class Weight(WeightHandle):
    """A weight or a table on the server. `Client.upload_weight` and `upload_table` give one.

    It is freed when it is closed or dropped, or its client is closed.
    """

    def __init__(self, lease: Lease, begun: pb.Weight) -> None:
        super().__init__(begun.weight, begun.spec, lease.connection.settings.address)
        self._connection = lease.connection
        self._lease = lease  # Which lasts for as long as something holds it.
        self._release = "ReleaseWeights", pb.ReleaseWeightsRequest(weights=[begun.weight])
        self._discard = weakref.finalize(self, lease.discard, self._release)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """If the server does not answer now, the lease's thread frees it later."""
        if not self._discard.alive or self._connection.closed:
            return
        if await self._connection.try_free(*self._release):
            self._discard.detach()
        else:
            self._discard()


@dataclass(frozen=True)
class FusedLayer:
    """The weights and tables of one attention layer, all on its pool's device."""

    #: Its outputs are all heads of q, then of k, then of v.
    qkv: WeightHandle
    out: WeightHandle
    _: KW_ONLY
    #: Tables [Dk]. A head x becomes x / sqrt(mean(x^2) + norm_epsilon), times the table.
    q_norm: WeightHandle | None = None
    k_norm: WeightHandle | None = None
    norm_epsilon: float = 0
    #: A table [positions, R]. A row has the cosines of R / 2 angles, and then their sines.
    rotary: WeightHandle | None = None
    #: Pair i is elements (2i, 2i + 1), and not (i, i + R / 2).
    interleaved: bool = False
    #: For tests and benchmarks: the kernel and the order of both projections.
    projection_kernel: str = ""
    stationary: pb.Stationary = pb.STATIONARY_AUTO

    @functools.cached_property
    def message(self) -> pb.FusedStep:
        """All but the hidden states."""
        return pb.FusedStep(
            qkv_weight=self.qkv.handle,
            out_weight=self.out.handle,
            q_norm=self.q_norm.handle if self.q_norm else 0,
            k_norm=self.k_norm.handle if self.k_norm else 0,
            norm_epsilon=self.norm_epsilon,
            rotary=self.rotary.handle if self.rotary else 0,
            interleaved=self.interleaved,
            projection_kernel=self.projection_kernel,
            stationary=self.stationary,
        )


def weight_form(weight: Tensor, bias: Tensor | None) -> Form:
    """Checks that the two suit each other."""
    form = _tensors.form_of("weight", _tensors.signature(weight), 2, FLOATS)
    if 0 in form.shape:
        raise errors.InvalidArgument(
            f"weight has shape {list(form.shape)}, but must have at least one output and one input"
        )
    if bias is not None:
        given = _tensors.form_of("bias", _tensors.signature(bias), 1, (form.type,))
        if given.shape != form.shape[:1]:
            raise errors.InvalidArgument(
                f"bias has {given.shape[0]} elements, but weight has {form.shape[0]} outputs"
            )
    return form


def table_form(table: Tensor) -> Form:
    signature = _tensors.signature(table)
    return _tensors.form_of("table", signature, 1 if len(signature[1]) == 1 else 2, (F32,))


class Uploads:
    """A client's weights go beside its last pool or weight, and share a lease and its thread."""

    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._weights: weakref.WeakSet[Weight] = weakref.WeakSet()
        self._lease: Lease | None = None
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()

    async def upload(
        self, spec: pb.WeightSpec, form: Form, tensors: list[Any], deadline: float
    ) -> Weight:
        """`spec` lacks the type and shape, which are those of `form`."""
        spec.dtype, spec.shape[:] = form.type.code, form.shape
        weight = await self._begin(spec, form.device, deadline)
        self._weights.add(weight)
        connection = weight._connection
        try:
            chunk_bytes = min(Limits.of(await connection.status(deadline)).bytes, _CHUNK_BYTES)
            checksum = await self._send(weight, tensors, chunk_bytes, deadline)
            request = pb.FinishUploadRequest(weight=weight.handle, crc32=checksum)
            await connection.call("FinishUpload", request, pb.Weight, deadline)
        except BaseException:
            weight._discard()  # It does not wait, so that an interrupt or a cancel need not.
            raise
        return weight

    def any_alive(self) -> bool:
        return any(weight._discard.alive for weight in list(self._weights))

    async def close(self) -> None:
        for lease in list(self._leases):
            await lease.close()

    async def _begin(self, spec: pb.WeightSpec, device: Any, deadline: float) -> Weight:
        async def begin(lease: Lease, status: pb.GetStatusResponse) -> Weight:
            request = pb.BeginUploadRequest(lease=lease.handle, spec=spec, request_id=request_id())
            # Tensors of the same GPU can then reach it through a region.
            request.spec.device = spec.device or shared_gpu(status, device, "")
            return Weight(
                lease, await lease.connection.call("BeginUpload", request, pb.Weight, deadline)
            )

        async def start(connection: Connection, _: pb.GetStatusResponse) -> Weight:
            status = await connection.status(deadline, fresh=True)  # It may have restarted.
            lease = self._lease = await Lease.open(connection, deadline)
            self._leases.add(lease)
            return await begin(lease, status)

        home = self._servers.home
        if self._lease is not None and self._lease.connection is home:
            with contextlib.suppress(errors.CacheLost, errors.Unavailable):
                return await begin(self._lease, await home.status(deadline))
        return await self._servers.place(start, deadline, near=home)

    async def _send(self, weight: Weight, tensors: list[Any], most: int, deadline: float) -> int:
        """Returns the checksum."""
        connection, handle = weight._connection, weight.handle
        offset = checksum = 0
        for data in map(_tensors.raw, tensors):
            for run in runs(len(data), most):
                chunk = data[run].data
                header = pb.UploadChunkRequest(weight=handle, offset=offset).SerializeToString()
                request = b"".join([header, field_prefix(_DATA_FIELD, len(chunk)), chunk])
                send = functools.partial(connection.channel.call, "UploadChunk", request, deadline)
                await connection.retry(send, deadline)
                offset, checksum = offset + len(chunk), zlib.crc32(chunk, checksum)
        return checksum
