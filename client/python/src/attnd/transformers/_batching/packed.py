"""A forward pass over the next tokens of many sequences, packed into one row."""

import copy
import inspect
import itertools
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import attnd
from attnd.torch import Stepper
from attnd.transformers._attention import PACKED
from attnd.transformers._batching.graphs import (
    MOST_ROWS,
    CaptureFailed,
    Graphs,
    has_foreign_hooks,
    watching_for_waits,
)
from attnd.transformers._probe import describe_layers
from attnd.transformers._store import Store

_log = logging.getLogger("attnd")


@dataclass(frozen=True)
class Piece:
    """A sequence's share of a pass."""

    sequence: int
    position: int
    tokens: list[int]
    #: Whether the logits of its last token are wanted.
    samples: bool


def _most_positions(model: Any) -> int:
    """Past this, learned positions end, or rope's angles depend on the longest row of a pass."""
    config = model.config.get_text_config(decoder=True)
    trained: int = getattr(config, "max_position_embeddings", None) or sys.maxsize
    if not (rope := getattr(config, "rope_parameters", None)):
        return trained
    limits = [sys.maxsize]
    for each in (rope, *(of_layers for of_layers in rope.values() if isinstance(of_layers, dict))):
        if each.get("rope_type") == "longrope":
            limits.append(each.get("original_max_position_embeddings", trained))
        elif each.get("rope_type") == "dynamic":
            limits.append(trained)
    return min(limits)


class PackedModel:
    """Runs the model with no local cache. All of its sequences lie in one pool."""

    def __init__(
        self, model: Any, store: Store, use_graphs: bool | None, compiled: Callable[..., Any] | None
    ) -> None:
        """With `use_graphs` None, it has graphs if the model allows. `compiled` runs the model."""
        parameters = inspect.signature(model.forward).parameters
        if "position_ids" not in parameters:
            raise attnd.Unsupported(
                f"{type(model).__name__} takes no position_ids, which continuous batching needs"
            )
        self._model, self._call, self._store = model, model, store
        self._keeps_logits = "logits_to_keep" in parameters
        self._layout = store.layout()
        self._heads, options = describe_layers(model, self._layout)
        self._widths = [heads.value_dim for heads in self._layout.all_heads(self._heads)]
        self._options = [copy.deepcopy(each) for each in options]  # Sinks can change.
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]
        self.most_positions = _most_positions(model)
        self._stepper: Stepper | None = None
        self._layer = 0  # The next to attend.
        # The first pass finds these: a token's q, k, v and output, and the form of its logits.
        self._row_bytes = 0
        self._logits: Tensor | None = None
        self._is_padding: Tensor | None = None  # Of the pass that is running.
        self._use_graphs, self._needs_graphs = False, bool(use_graphs)
        self._graphs: Graphs | None = None
        # transformers hands a mask of four dimensions to each layer as it is.
        self._mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=model.device)
        sequence, _ = self.new_sequence()
        try:
            pieces = ([Piece(sequence, start, [0, 0], True)] for start in itertools.count(0, 2))
            self._logits = self.run(next(pieces))
            if use_graphs is not False:
                obstacle = self._obstacle_to_graphs(next(pieces))
                if use_graphs and obstacle:
                    raise attnd.Unsupported(f"use_cuda_graph is set, but {obstacle}")
                self._use_graphs = not obstacle
            self._call = model if compiled is None else compiled
            for _ in range(2 if self._use_graphs else 0):  # The second captures a graph.
                self.run(next(pieces))
        finally:
            self.release([sequence])

    def new_sequence(self) -> tuple[int, bool]:
        """Also says whether the pool is a new one, to which no earlier sequence belongs."""
        pool, (sequence,) = self._store.create(1, self._layout, self._heads)
        moved = self._stepper is None or self._stepper.pool is not pool
        if moved:
            self._stepper, self._graphs = Stepper(pool, self._model.device), None
            self._stepper.options = dict(enumerate(self._options))
        return sequence, moved

    def release(self, sequences: Sequence[int]) -> None:
        assert self._stepper is not None
        self._stepper.pool.release(sequences)

    def close(self) -> None:
        self._graphs = None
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
        inputs, wanted = given[: 2 * len(tokens)].view(2, -1), given[2 * len(tokens) :]
        batch = stepper.pool.batch(
            attnd.StepSequence(len(p.tokens), sequence=p.sequence, position=p.position)
            for p in pieces
        )
        with stepper.ending(), torch.no_grad(), torch.autocast(given.device.type, enabled=False):
            if self._use_graphs and len(tokens) <= MOST_ROWS:
                assert self._logits is not None
                self._graphs = self._graphs or Graphs(
                    stepper, self._forward, self._logits, self._row_bytes
                )
                try:
                    return self._graphs.run(batch, inputs)[wanted]
                except CaptureFailed as error:
                    if self._needs_graphs:
                        raise
                    _log.warning("going on without graphs, as %s", error)
                    self._use_graphs, self._graphs = False, None
            stepper.begin(batch, len(tokens))
            return self._forward(inputs, wanted)

    def _obstacle_to_graphs(self, pieces: Sequence[Piece]) -> str | None:
        if any(options.sinks for options in self._options):
            return "a graph would miss changed sinks"
        if not self._needs_graphs and has_foreign_hooks(self._model):
            return "a graph would skip the model's hooks"
        waits: list[str] = []

        def watched(**arguments: Any) -> Any:
            with watching_for_waits(waits):
                return self._model(**arguments)

        self._call = watched
        self.run(pieces)
        return f"the model waits for the GPU at {waits[0]}" if waits else None

    def _forward(
        self, inputs: Tensor, wanted: Tensor | None = None, is_padding: Tensor | None = None
    ) -> Tensor:
        """Takes [tokens, positions], and gives the logits of the wanted rows, or of all."""
        self._layer, self._is_padding = 0, is_padding
        setattr(self._mask, PACKED, self._attend)
        keeps = wanted is not None and self._keeps_logits
        logits: Tensor = self._call(
            input_ids=inputs[:1],
            position_ids=inputs[1:],
            attention_mask=self._mask,
            use_cache=False,
            **({"logits_to_keep": wanted} if keeps else {}),
        ).logits[0]
        if self._layer != len(self._options):
            raise self._unsuited()
        return logits if keeps or wanted is None else logits[wanted]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor | None, sinks: tuple[float, ...]) -> Tensor:
        """Takes q, k and v as [1, heads, tokens, D], and gives [1, tokens, heads, Dv]."""
        assert self._stepper is not None
        if self._layer == len(self._options):
            raise self._unsuited()
        if sinks and sinks != tuple((options := self._options[self._layer]).sinks):
            options.sinks[:] = sinks
        q, k, v = (
            q[0].transpose(0, 1),
            k[0].transpose(0, 1),
            v if v is None else v[0].transpose(0, 1),
        )
        out = q.new_empty(*q.shape[:2], self._widths[self._layer])
        if self._logits is None:
            sizes = (t[0].nbytes for t in (q, k, v, out) if t is not None)
            self._row_bytes = max(self._row_bytes, sum(sizes))
        self._stepper.attend(self._layer, q, k, v, out)
        self._layer += 1
        if self._is_padding is not None:  # A scale for a whole tensor would spread its garbage.
            out.masked_fill_(self._is_padding, 0)
        return out[None]

    def _unsuited(self) -> attnd.Unsupported:
        return attnd.Unsupported(
            f"{type(self._model).__name__} changes its mask, or has attention without a cache of "
            "its own, so attnd cannot batch it continuously"
        )
