"""How a fused step is cut to the server's limits."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from attnd import errors
from attnd._split._attend import check_rows
from attnd._split._batch import Cutter, Piece, StepSequence, Tables, indices, moved, runs, unpack
from attnd.v1 import attnd_pb2 as pb

#: The most that a token's position and slot add to a request.
TOKEN_BYTES = 16


@dataclass(frozen=True)
class FusedCutter(Cutter):
    """Cuts by sequence, and then by tokens. Each piece stores the tokens that it attends."""

    #: Whether the step's options hide every later token.
    causal: bool

    def pieces(self, tokens: int, callers: bool) -> list[Piece]:
        message = self.batch.message
        for index, s in enumerate(message.sequences):
            if s.HasField("appended") and s.appended != s.queries:
                raise errors.InvalidArgument(
                    f"sequences[{index}].appended is {s.appended}, but a fused step appends its "
                    f"{s.queries} queries"
                )
        check_rows("hidden", [s.queries for s in message.sequences], tokens)
        positions = slots = None
        if message.HasField("positions"):
            positions = unpack("positions", message.positions, tokens)
        if callers:
            slots = self._slots(tokens)
        pieces = list((self.of_tables if callers else self.of_sequences)(tokens, 0))
        for piece in pieces:
            part = piece.batch.message
            if positions is not None:
                part.MergeFrom(
                    pb.StepBatch(positions=indices("positions", positions[piece.queries], 1))
                )
            if slots is not None:
                part.tables[0].MergeFrom(
                    pb.GroupTables(slots=indices("slots", slots[piece.queries], 1))
                )
            piece.batch.encode()
        return pieces

    def _cut_one(
        self, whole: StepSequence, tables: Tables | None, query: int, row: int
    ) -> Iterator[Piece]:
        if tables is not None:
            yield from super()._cut_one(whole, tables, query, row)
            return
        first = whole.position if whole.query_position is None else whole.query_position
        if not self.causal or first > whole.position:
            raise errors.ResourceExhausted(
                f"a sequence of {whole.queries} tokens does not fit a message of "
                f"{self.limits.bytes} bytes, and a fused step can be split only where no token "
                "sees a later one"
            )
        width = 0 if whole.mask is None else whole.mask.shape[1]
        for run in runs(whole.queries, self.limits.bytes // (self.query_bytes + width)):
            # The piece's keys end with its last token, and so must its mask.
            columns = width - (whole.queries - run.stop)
            piece = dataclasses.replace(
                whole,
                queries=run.stop - run.start,
                position=whole.position + run.start,
                appended=None,
                query_position=first + run.start,
                mask=whole.mask[run, :columns] if whole.mask is not None and columns > 0 else None,
            )
            yield Piece(self._batch([piece], None), moved(run, query), None)
