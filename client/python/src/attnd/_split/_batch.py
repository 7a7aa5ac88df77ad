"""The description of a step's batch, and how a step is cut to the server's limits."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnd import errors
from attnd._data import _tensors
from attnd._data._payload import field_prefix
from attnd._data._tensors import BOOL, I32, I64, Tensor
from attnd._split._attend import SEQUENCE_BYTES, check_rows, halves, mask_message
from attnd._transport._connection import Limits
from attnd.v1 import attnd_pb2 as pb

_BATCH_FIELD = pb.StepRequest.DESCRIPTOR.fields_by_name["batch"].number
_INDICES = (I32, I64)
_SLOT_BYTES = 8
_NO_TABLES = pb.GroupTables()


@dataclass(slots=True)
class StepSequence:
    """One sequence of a step. It takes the next `queries` rows of q."""

    queries: int
    _: dataclasses.KW_ONLY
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
        message = pb.StepBatch(
            pool=pool, placement=placement, positions=indices("positions", positions, 1)
        )
        for s in sequences:
            message.sequences.add(
                queries=s.queries,
                keys=s.keys,
                sequence=s.sequence,
                position=s.position,
                appended=s.appended,
                query_position=s.query_position,
                mask=mask_message(s.mask),
            )
        for group, table in tables.items():
            message.tables.add(
                group=group,
                block_table=indices("block_table", table.block_table, 2),
                slots=indices("slots", table.slots, 1),
            )
        self.message = message
        self.pool = pool
        self.count = len(message.sequences)
        self.encode()

    def sequences(self) -> list[StepSequence]:
        sequences = []
        for index, s in enumerate(self.message.sequences):
            mask = None
            if s.HasField("mask"):
                mask = unpack(f"sequences[{index}].mask", s.mask, s.queries)
            sequences.append(
                StepSequence(
                    s.queries,
                    keys=s.keys,
                    sequence=s.sequence,
                    position=s.position,
                    appended=s.appended if s.HasField("appended") else None,
                    query_position=s.query_position if s.HasField("query_position") else None,
                    mask=mask,
                )
            )
        return sequences

    @functools.cached_property
    def appended(self) -> list[int]:
        return [appended_by(sequence) for sequence in self.sequences()]

    def renamed(self, pool: int, sequences: list[int]) -> "Batch":
        """A copy for another pool, and its sequences if they are the server's."""
        other = Batch(pool, [], {}, None)
        other.message.CopyFrom(self.message)
        other.message.pool, other.count = pool, self.count
        for sequence, handle in zip(other.message.sequences, sequences, strict=False):
            sequence.sequence = handle
        other.encode()
        return other

    def in_phase(self, phase: pb.StepPhase) -> "Batch":
        other = self.renamed(self.pool, [])
        other.message.phase = phase
        other.encode()
        return other

    def outlines(self, limits: Limits) -> Iterator["Batch"]:
        """What a CHECK or a RESERVE in the server's pool needs, in as few messages as can be."""
        message, extremes = self.message, None
        sequences = [dataclasses.replace(s, mask=None) for s in self.sequences()]
        if message.positions.data:
            rows = _tensors.from_message(message.positions, _INDICES)
            extremes = np.array([rows.min(), rows.max()])
        for run in runs(self.count, min(limits.sequences, limits.bytes // SEQUENCE_BYTES)):
            yield Batch(self.pool, sequences[run], {}, message.placement, extremes)

    def encode(self) -> None:
        """Brings `field` up to date with `message`."""
        data = self.message.SerializeToString()
        self.field = field_prefix(_BATCH_FIELD, len(data)) + data


def indices(name: str, tensor: Tensor | None, rank: int) -> pb.Tensor | None:
    return None if tensor is None else _tensors.to_message(name, tensor, rank, _INDICES)


@dataclass(frozen=True)
class Piece:
    """One message of a step that was cut: the rows of q and of k that it takes, if any."""

    batch: Batch
    queries: slice | None
    rows: slice | None


@dataclass(frozen=True)
class Cutter:
    """Cuts by sequence. What is still too large is appended in pieces, and then attended in pieces.

    In a caller's pool the appends always come first, since slots belong to no sequence and one
    sequence may read what another writes in the same step.
    """

    batch: Batch
    group: int
    limits: Limits
    query_bytes: int  # Of one row, in the request or the response. 0 without q.
    row_bytes: int  # Of one row of k and v. 0 without k.

    def of_sequences(self, queries: int, rows: int) -> Iterator[Piece]:
        """For the server's pool, given the rows of q and k."""
        sequences = self._sequences(queries)
        check_sequences(sequences)
        if self.batch.message.tables:
            raise errors.InvalidArgument(
                "tables must be empty, as the pool's pages are the server's"
            )
        if len({s.sequence for s in sequences}) < len(sequences):
            raise errors.InvalidArgument("the batch names a sequence twice, but may name it once")
        if self.row_bytes:
            check_rows("k", [appended_by(s) for s in sequences], rows)
        return self._cut(sequences, None, 0, 0)

    def of_tables(self, queries: int, rows: int) -> Iterator[Piece]:
        """For a caller's pool, given the rows of q and k."""
        sequences = self._sequences(queries)
        tables = self._tables()
        slots = table = None
        if self.row_bytes:
            slots = self._slots(rows)
        if self.query_bytes:
            table = unpack("block_table", tables.block_table, len(sequences))
        if slots is not None:
            for piece in runs(rows, self.limits.bytes // (self.row_bytes + _SLOT_BYTES)):
                yield Piece(self._batch([], Tables(slots=slots[piece])), None, piece)
        if table is not None:
            yield from dataclasses.replace(self, row_bytes=0)._cut(sequences, table, 0, 0)

    def _slots(self, rows: int) -> Any:
        slots = unpack("slots", self._tables().slots, rows)
        named, counts = np.unique(slots[slots != -1], return_counts=True)
        if counts.max(initial=0) > 1:
            raise errors.InvalidArgument(f"slots names slot {named[counts.argmax()]} twice")
        return slots

    def _tables(self) -> pb.GroupTables:
        return next((t for t in self.batch.message.tables if t.group == self.group), _NO_TABLES)

    def _sequences(self, queries: int) -> list[StepSequence]:
        sequences = self.batch.sequences()
        if self.query_bytes:
            check_rows("q", [s.queries for s in sequences], queries)
        return sequences

    def _batch(self, sequences: list[StepSequence], tables: Tables | None) -> Batch:
        by_group = {} if tables is None else {self.group: tables}
        return Batch(self.batch.pool, sequences, by_group, self.batch.message.placement)

    def _cut(
        self, sequences: list[StepSequence], table: Any, query: int, row: int
    ) -> Iterator[Piece]:
        tables = None if table is None else Tables(table)
        batch = self._batch(sequences, tables)
        queries, rows = sum(s.queries for s in sequences), sum(map(appended_by, sequences))
        size = len(batch.field) + queries * self.query_bytes + rows * self.row_bytes
        if size <= self.limits.bytes and len(sequences) <= self.limits.sequences:
            yield Piece(
                batch,
                slice(query, query + queries) if self.query_bytes else None,
                slice(row, row + rows) if self.row_bytes else None,
            )
        elif len(sequences) > 1:
            for half in halves(len(sequences)):
                yield from self._cut(
                    sequences[half], None if table is None else table[half], query, row
                )
                query += sum(s.queries for s in sequences[half])
                row += sum(map(appended_by, sequences[half]))
        else:
            yield from self._cut_one(sequences[0], tables, query, row)

    def _cut_one(
        self, whole: StepSequence, tables: Tables | None, query: int, row: int
    ) -> Iterator[Piece]:
        keys = whole.keys if tables else whole.position + appended_by(whole)
        first = keys - whole.queries if whole.query_position is None else whole.query_position
        if self.row_bytes:
            for rows in runs(appended_by(whole), self.limits.bytes // self.row_bytes):
                append = StepSequence(
                    0,
                    sequence=whole.sequence,
                    position=whole.position + rows.start,
                    appended=rows.stop - rows.start,
                )
                yield Piece(self._batch([append], None), None, moved(rows, row))
        if self.query_bytes:
            stored = whole if tables else dataclasses.replace(whole, position=keys, appended=0)
            room = self.limits.bytes - len(self._batch([], tables).field)
            each = self.query_bytes + (0 if whole.mask is None else whole.mask.shape[1])
            for queries in runs(whole.queries, room // each):
                attend = dataclasses.replace(
                    stored,
                    queries=queries.stop - queries.start,
                    query_position=first + queries.start,
                    mask=None if whole.mask is None else whole.mask[queries],
                )
                yield Piece(self._batch([attend], tables), moved(queries, query), None)


def appended_by(sequence: StepSequence) -> int:
    return sequence.queries if sequence.appended is None else sequence.appended


def check_sequences(sequences: list[StepSequence]) -> None:
    for index, s in enumerate(sequences):
        counts = {"queries": s.queries, "position": s.position, "appended": appended_by(s)}
        for name, value in counts.items():
            if value < 0:
                raise errors.InvalidArgument(
                    f"sequences[{index}].{name} is {value}, but must be 0 or more"
                )
        if s.mask is not None and s.mask.shape[1] > (keys := s.position + appended_by(s)):
            raise errors.InvalidArgument(
                f"sequences[{index}].mask has shape {list(s.mask.shape)}, but must be "
                f"[{s.queries}, at most {keys}]"
            )


def runs(count: int, most: int) -> Iterator[slice]:
    most = max(most, 1)
    return (slice(start, min(start + most, count)) for start in range(0, count, most))


def moved(rows: slice, offset: int) -> slice:
    return slice(rows.start + offset, rows.stop + offset)


def unpack(name: str, message: pb.Tensor, rows: int) -> Any:
    shape = list(message.shape)
    if shape[:1] != [rows]:
        raise errors.InvalidArgument(f"{name} has shape {shape}, but must have {rows} rows")
    return _tensors.from_message(message, (BOOL, *_INDICES))
