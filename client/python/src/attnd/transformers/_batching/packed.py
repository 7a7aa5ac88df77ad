"""A forward pass over the next tokens of many sequences, packed into one row."""

import inspect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

import attnd
from attnd.torch import Stepper
from attnd.transformers._attention import PACKED
from attnd.transformers._probe import describe_layers
from attnd.transformers._store import Store


@dataclass(frozen=True)
class Piece:
    """A sequence's share of a pass."""

    sequence: int
    position: int
    tokens: list[int]
    #: Whether the logits of its last token are wanted.
    samples: bool


class PackedModel:
    """Runs the model with no local cache. All of its sequences lie in one pool."""

    def __init__(self, model: PreTrainedModel, store: Store) -> None:
        parameters = inspect.signature(model.forward).parameters
        if "position_ids" not in parameters:
            raise attnd.Unsupported(
                f"{type(model).__name__} takes no position_ids, which continuous batching needs"
            )
        self._model, self._store = model, store
        self._keeps_logits = "logits_to_keep" in parameters
        self._layout = store.layout()
        self._heads, self._options = describe_layers(model, self._layout)
        self._stepper: Stepper | None = None
        self._layer = 0  # The next to attend.
        # transformers hands a mask of four dimensions to each layer as it is.
        self._mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=model.device)
        sequence, _ = self.new_sequence()
        try:
            self.run([Piece(sequence, 0, [0, 0], True)])
        finally:
            self.release([sequence])

    def new_sequence(self) -> tuple[int, bool]:
        """Also says whether the pool is a new one, to which no earlier sequence belongs."""
        pool, (sequence,) = self._store.create(1, self._layout, self._heads)
        moved = self._stepper is None or self._stepper.pool is not pool
        if moved:
            self._stepper = Stepper(pool, self._model.device)
            self._stepper.options = dict(enumerate(self._options))
        return sequence, moved

    def release(self, sequences: Sequence[int]) -> None:
        assert self._stepper is not None
        self._stepper.pool.release(sequences)

    def close(self) -> None:
        if self._stepper is not None:
            self._stepper.close()

    def run(self, pieces: Sequence[Piece]) -> Tensor:
        """The logits of the pieces that sample. If it raises, no sequence has changed."""
        stepper = self._stepper
        assert stepper is not None
        ends = list(itertools.accumulate(len(piece.tokens) for piece in pieces))
        rows = [end - 1 for end, piece in zip(ends, pieces, strict=True) if piece.samples]
        tokens = [token for piece in pieces for token in piece.tokens]
        positions = [p.position + i for p in pieces for i in range(len(p.tokens))]
        given = torch.tensor([*tokens, *positions, *rows], device=self._model.device)
        ids, position_ids, wanted = given.split([len(tokens), len(tokens), len(rows)])
        batch = stepper.pool.batch(
            attnd.StepSequence(len(p.tokens), sequence=p.sequence, position=p.position)
            for p in pieces
        )
        self._layer = 0
        setattr(self._mask, PACKED, self._attend)
        with stepper.ending(), torch.no_grad(), torch.autocast(given.device.type, enabled=False):
            stepper.begin(batch, len(tokens))
            logits: Tensor = self._model(
                input_ids=ids[None],
                position_ids=position_ids[None],
                attention_mask=self._mask,
                use_cache=False,
                **({"logits_to_keep": wanted} if self._keeps_logits else {}),
            ).logits[0]
            if self._layer != len(self._options):
                raise self._unsuited()
        return logits if self._keeps_logits else logits[wanted]

    def _attend(self, *heads_first: Tensor) -> Tensor:
        """Takes q, k and v as [1, heads, tokens, D], and gives [1, tokens, heads, Dv]."""
        assert self._stepper is not None
        if self._layer == len(self._options):
            raise self._unsuited()
        q, k, v = (tensor[0].transpose(0, 1) for tensor in heads_first)
        out = q.new_empty(*q.shape[:2], v.shape[2])
        self._stepper.attend(self._layer, q, k, v, out)
        self._layer += 1
        return out[None]

    def _unsuited(self) -> attnd.Unsupported:
        return attnd.Unsupported(
            f"{type(self._model).__name__} changes its mask, or has attention without a cache of "
            "its own, so attnd cannot batch it continuously"
        )
