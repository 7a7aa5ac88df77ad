"""How a caller describes sequences, batches and weights."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass

from attnd import _core
from attnd._tensors import BOOL, I32, I64, Tensor, to_message
from attnd.v1 import attnd_pb2 as pb


@dataclass(frozen=True)
class Sequence:
    """One sequence of a stateless batch. It takes the next rows of q, and of k and v."""

    queries: int
    keys: int
    #: The position of the first query. By default the last query stands at the last key.
    query_position: int | None = None
    #: The position of the first key.
    key_position: int = 0
    #: Boolean [queries, n] over the last n keys, shared by all heads. False hides a key.
    mask: Tensor | None = None

    def _message(self, index: int) -> pb.Sequence:
        return pb.Sequence(
            queries=self.queries,
            keys=self.keys,
            query_position=self.query_position,
            key_position=self.key_position or None,
            mask=to_message(f"sequences[{index}].mask", self.mask, 2, (BOOL,)),
        )


@dataclass(slots=True)
class StepSequence:
    """One sequence of a step. It takes the next `queries` rows of q."""

    queries: int
    _: KW_ONLY
    #: In a caller's pool: its length, with the tokens of this step.
    keys: int = 0
    #: In the server's pool: its handle.
    sequence: int = 0
    #: In the server's pool: its length before this step, which is where the new tokens go.
    position: int = 0
    #: In the server's pool: how many rows of k and v it takes, if not `queries`.
    appended: int | None = None
    #: The position of the first query. By default the last query stands at the last key.
    query_position: int | None = None
    #: Boolean [queries, n] over the last n keys, shared by all heads. False hides a key.
    mask: Tensor | None = None


@dataclass(frozen=True)
class Tables:
    """Where one layer group's tokens lie in a caller's pool. Both are i32 or i64."""

    #: [sequences, n]: key j of sequence s is in page block_table[s, j // page_size].
    block_table: Tensor | None = None
    #: [rows of k]: page * page_size + token, or -1 for a row that is not written.
    slots: Tensor | None = None


class Batch:
    """What the steps of all layers have in common. `Pool.batch` makes one."""

    def __init__(
        self,
        pool: int,
        sequences: Iterable[StepSequence],
        tables: Mapping[int, Tables],
        placement: pb.Placement | None,
        positions: Tensor | None = None,
    ) -> None:
        rows = to_message("positions", positions, 1, (I32, I64))
        message = pb.StepBatch(pool=pool, placement=placement, positions=rows)
        for s in sequences:
            message.sequences.add(
                queries=s.queries,
                keys=s.keys,
                sequence=s.sequence,
                position=s.position,
                appended=s.appended,
                query_position=s.query_position,
                mask=to_message("a mask", s.mask, 2, (BOOL,)),
            )
        for group, table in tables.items():
            message.tables.add(
                group=group,
                block_table=to_message("block_table", table.block_table, 2, (I32, I64)),
                slots=to_message("slots", table.slots, 1, (I32, I64)),
            )
        self.pool = pool
        self._native = _core.batch(message.SerializeToString())

    def __deepcopy__(self, _: object) -> "Batch":
        return self  # It never changes.


class WeightHandle:
    """Names a weight or a table without owning it, to any client of its server."""

    def __init__(self, handle: int, spec: pb.WeightSpec, address: str = "") -> None:
        self.handle = handle
        #: Its type, shape and device.
        self.spec = spec
        #: Of its server, if that is known.
        self.address = address


@dataclass(frozen=True, kw_only=True)
class LatentWeights:
    """Makes a `FusedLayer` MLA, for a group whose key is a latent of Dv and then R rotary elements.

    The layer's `qkv` then gives q's latent, or with no `q_weight` q itself, and then the key. Its
    norms are for the two latents, and the step's options need a scale.
    """

    #: From q's latent to q, whose Hq heads each have N + R elements.
    q_weight: WeightHandle | None = None
    #: A table [Hq, Dv, N] in the weights' type, which takes each head of q into the latent.
    k_up: WeightHandle
    #: A table [Hq, V, Dv] in the weights' type, which takes each head's result out of it.
    v_up: WeightHandle

    def _message(self) -> pb.LatentWeights:
        q_weight = self.q_weight.handle if self.q_weight else 0
        return pb.LatentWeights(q_weight=q_weight, k_up=self.k_up.handle, v_up=self.v_up.handle)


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
    latent: LatentWeights | None = None
    #: For tests and benchmarks: the kernel and the order of all projections.
    projection_kernel: str = ""
    stationary: pb.Stationary = pb.STATIONARY_AUTO

    @functools.cached_property
    def _settings(self) -> bytes:
        """The fields that it adds to a `StepRequest`."""
        fused = pb.FusedStep(
            qkv_weight=self.qkv.handle,
            out_weight=self.out.handle,
            q_norm=self.q_norm.handle if self.q_norm else 0,
            k_norm=self.k_norm.handle if self.k_norm else 0,
            norm_epsilon=self.norm_epsilon,
            rotary=self.rotary.handle if self.rotary else 0,
            interleaved=self.interleaved,
            latent=self.latent._message() if self.latent else None,
            projection_kernel=self.projection_kernel,
            stationary=self.stationary,
        )
        return pb.StepRequest(fused=fused).SerializeToString()
