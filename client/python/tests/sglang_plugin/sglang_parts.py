"""SGLang's own classes in this process, with the plugin loaded through its entry point."""

import os
import sys
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from sglang_server import STAND_INS
from support import assert_close, reference

import attnd

# Its CPU platform needs no GPU kernels, and these classes still take CUDA tensors.
os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
sys.path.insert(0, str(STAND_INS))

with (
    mock.patch("torch.cuda.is_available", return_value=False),
    mock.patch.dict(os.environ, ATTND_SGLANG_SERVER="127.0.0.1:0"),
):
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
    from sglang.srt.plugins import load_plugins

    from attnd.sglang.pool import AttndPool

    load_plugins()

DIM, PAGE, PAGES, WINDOW = 32, 4, 24, 5


def attention(layer_id: int = 0, kv_heads: int = 2, **changes: Any) -> Any:
    return RadixAttention(4, DIM, DIM**-0.5, kv_heads, layer_id, **changes)


def local_pool(dtype: torch.dtype, device: str = "cpu") -> AttndPool:
    return AttndPool(PAGES * PAGE, PAGE, dtype, 2, DIM, 2, device, False)


class Runner:
    """In place of the model runner: a full and a windowed layer, and each request's K and V."""

    def __init__(
        self, client: attnd.Client, device: str = "cpu", fp8_scale: float | None = None
    ) -> None:
        self.device, self.dtype, self._scale = device, torch.float32, fp8_scale
        self.layers = [attention(2), attention(3, sliding_window_size=WINDOW)]
        for layer in self.layers:
            layer.k_scale = layer.v_scale = fp8_scale
        self.req_to_token_pool = ReqToTokenPool(4, 40, device, False)
        self.token_to_kv_pool = local_pool(torch.float8_e4m3fn if fp8_scale else self.dtype, device)
        self.token_to_kv_pool.open(client, self.layers)
        self.attn_backend = ATTENTION_BACKENDS["attnd"](self)
        self._free = list(range(1, PAGES + 1))  # The last page is given out first.
        self._slots: dict[int, list[int]] = {request: [] for request in range(5)}
        self._stored: dict[tuple[int, int], tuple[Any, Any]] = {}  # By layer and slot.
        torch.manual_seed(0)

    def share(self, source: int, target: int, pages: int) -> None:
        self._slots[target] = self._slots[source][: pages * PAGE]

    def batch(self, mode: str, queries: dict[int, int]) -> Any:
        """`queries` has the new tokens of each request. Requests count from 1."""
        written = []
        for request, count in queries.items():
            slots = self._slots[request]
            for _ in range(count):
                slots.append(slots[-1] + 1 if len(slots) % PAGE else self._free.pop() * PAGE)
                written.append(slots[-1])
            self.req_to_token_pool.req_to_token[request, : len(slots)] = self._tensor(slots)
        lengths = [len(self._slots[request]) for request in queries]
        return ForwardBatch(
            forward_mode=ForwardMode[mode],
            batch_size=len(queries),
            input_ids=self._tensor([0] * len(written)),
            req_pool_indices=self._tensor(list(queries)),
            seq_lens=self._tensor(lengths),
            seq_lens_cpu=torch.tensor(lengths),
            seq_lens_sum=sum(lengths),
            out_cache_loc=self._tensor(written),
            extend_seq_lens_cpu=None if mode == "DECODE" else list(queries.values()),
        )

    def inputs(self, rows: int) -> torch.Tensor:
        """[layers, rows, q and k and v], as from a fused projection."""
        return torch.randn(len(self.layers), rows, 8 * DIM, device=self.device)

    def model(self, batch: Any, inputs: torch.Tensor, **more: Any) -> list[torch.Tensor]:
        with forward_context(ForwardContext(attn_backend=self.attn_backend), forward_batch=batch):
            return [
                layer(*qkv.split([4 * DIM, 2 * DIM, 2 * DIM], 1), batch, **more)
                for layer, qkv in zip(self.layers, inputs, strict=True)
            ]

    def eager(self, batch: Any, inputs: torch.Tensor, **more: Any) -> list[torch.Tensor]:
        with self.attn_backend.forward_pass():
            self.attn_backend.init_forward_metadata(batch)
            return self.model(batch, inputs, **more)

    def step(self, mode: str, queries: dict[int, int]) -> None:
        inputs = self.inputs(sum(queries.values()))
        self.check(queries, inputs, self.eager(self.batch(mode, queries), inputs))

    def check(self, queries: dict[int, int], inputs: torch.Tensor, outputs: Any) -> None:
        """Against f64. Rows past those of `queries` are padding."""
        for layer, window in enumerate((None, WINDOW)):
            options = attnd.AttentionOptions(causal=True, window_left=window)
            q, k, v = inputs[layer].unflatten(1, (8, DIM)).split([4, 2, 2], 1)
            row = 0
            for request, count in queries.items():
                slots, rows = self._slots[request], slice(row, row + count)
                for slot, key, value in zip(slots[-count:], k[rows], v[rows], strict=True):
                    self._stored[layer, slot] = self._rounded(key), self._rounded(value)
                keys, values = zip(*(self._stored[layer, slot] for slot in slots), strict=True)
                expected, _ = reference(q[rows], torch.stack(keys), torch.stack(values), options)
                assert_close(outputs[layer][rows], expected.reshape(count, -1))
                row += count

    def graph_runner(self) -> Any:
        """What SGLang's `FullCudaGraphBackend` reads of its owner."""
        return SimpleNamespace(model_runner=self, device_module=torch.cuda)

    def _rounded(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._scale is None:
            return tensor.clone()
        scale = tensor.abs().amax(-1, keepdim=True) / 448 if self._scale == 1 else self._scale
        return (tensor / scale).to(torch.float8_e4m3fn).float() * scale

    def _tensor(self, numbers: list[int]) -> torch.Tensor:
        return torch.tensor(numbers, device=self.device)
