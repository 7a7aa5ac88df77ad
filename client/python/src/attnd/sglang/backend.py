"""The attention back end: each of SGLang's forward passes is one step of a channel."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.model_executor.forward_mode import ForwardMode
from torch import Tensor

import attnd
from attnd.sglang.pool import AttndPool
from attnd.torch import Stepper
from attnd.torch._engines import is_capturing, refuse_unknown


class AttndBackend(AttentionBackend):
    def __init__(self, runner: Any) -> None:
        # SGLang reads both pools from here.
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool: AttndPool = runner.token_to_kv_pool
        layers = self.token_to_kv_pool.layers
        device = self.req_to_token_pool.req_to_token.device
        self._stepper = Stepper(self.token_to_kv_pool.remote, device)
        self._stepper.options = {layer.layer_id: _options(layer) for layer in layers}
        self._row_bytes: int = runner.dtype.itemsize * max(map(_row_elements, layers))
        self._in_pass = self._warms_up = False

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Surrounds a run of the model, and raises any error of its step before SGLang samples."""
        self._in_pass = True
        try:
            with self._stepper.ending():
                yield
        finally:
            self._in_pass = False

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """For runs on made-up batches. Outside a CUDA graph, their attention gives zeros."""
        before, self._warms_up = self._warms_up, True
        try:
            yield
        finally:
            self._warms_up = before

    @contextlib.contextmanager
    def capturing(self, graph: Hashable, rows: int) -> Iterator[None]:
        """Surrounds the capture of a graph, with the runs that warm it up."""
        with self.warming_up(), self._stepper.recording(graph, rows * self._row_bytes):
            yield

    def begin(self, batch: Any, graph: Hashable = None) -> None:
        """Begins the step of a `ForwardBatch`, whose layers run eagerly or as that graph."""
        if not self._in_pass:
            raise attnd.FailedPrecondition("SGLang has run the model outside its ModelRunner")
        queries = _queries(batch)
        count, rows = len(queries), sum(queries)
        lengths = batch.seq_lens_cpu[:count].tolist()
        # SGLang has a slot for each token, and the first of each page names the page.
        page_size = self.token_to_kv_pool.page_size
        firsts = self.req_to_token_pool.req_to_token[:, : max(lengths) : page_size]
        pages = firsts[batch.req_pool_indices[:count]] // page_size
        slots = batch.out_cache_loc[:rows].cpu()
        tables = attnd.Tables(pages, slots.where(slots != 0, -1))  # Padding rows have slot 0.
        sequences = (attnd.StepSequence(q, keys=n) for q, n in zip(queries, lengths, strict=True))
        described = self._stepper.pool.batch(sequences, {0: tables})
        self._stepper.begin(described, rows, graph=graph, layer_bytes=rows * self._row_bytes)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        """SGLang calls it before an eager run only."""
        if not self._warms_up:
            self.begin(forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A graph needs no tables, since they go to the server when its step begins."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    get_cpu_graph_seq_len_fill_value = get_cuda_graph_seq_len_fill_value

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **others: Any,
    ) -> Tensor:
        refuse_unknown(others)
        if not save_kv_cache:
            raise attnd.Unsupported(f"layer {layer.layer_id} does not let attnd store its K and V")
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        out = q.new_empty(len(q), layer.tp_q_head_num, layer.v_head_dim)
        if self._warms_up and not is_capturing(q):
            out.zero_()
        else:
            self._stepper.attend(layer.layer_id, q, k, v, out)
        return out.flatten(1)

    forward_decode = forward_extend


def _queries(batch: Any) -> list[int]:
    if batch.forward_mode == ForwardMode.DECODE:
        return [1] * int(batch.batch_size)
    if batch.forward_mode in (ForwardMode.EXTEND, ForwardMode.MIXED):
        return list(batch.extend_seq_lens_cpu)
    raise attnd.Unsupported(f"attnd's back end has no forward mode {batch.forward_mode.name}")


def _options(layer: Any) -> attnd.AttentionOptions:
    window = layer.sliding_window_size  # As window_left, it does not count the query's own key.
    return attnd.AttentionOptions(
        scale=layer.scaling,
        causal=True,
        window_left=window if window >= 0 else None,
        softcap=layer.logit_cap or None,
    )


def _row_elements(layer: Any) -> int:
    """Of q, k, v and the output."""
    return int((layer.tp_q_head_num + layer.tp_k_head_num) * (layer.qk_head_dim + layer.v_head_dim))
