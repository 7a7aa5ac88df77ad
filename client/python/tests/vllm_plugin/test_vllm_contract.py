"""Drives the plugin with the installed vLLM's own classes, where an engine on the CPU cannot."""

import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch
from models import WINDOW, tiny
from servers import Server
from support import CAUSAL, assert_close, normal, reference, tokens

import attnd
import attnd.vllm
from attnd.vllm import _settings

vllm = pytest.importorskip("vllm")

DIM, PAGE, LENGTH = 32, 8, 16
WINDOWED = attnd.AttentionOptions(causal=True, window_left=WINDOW - 1)
SCALES = 1 / 1024, 3 / 16  # At the first, the second layer's values would saturate.
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}


@pytest.fixture(scope="module")
def configure(tmp_path_factory: pytest.TempPathFactory, server: Server) -> Iterator[Any]:
    """Gives an engine's configuration, with the plugin turned on."""
    from vllm.platforms import current_platform

    folder = tmp_path_factory.mktemp("model")
    tiny("llama", head_dim=DIM, hidden_size=128).save_pretrained(folder)

    def configured(**settings: Any) -> Any:
        usual = {"model": str(folder), "skip_tokenizer_init": True, "enforce_eager": True}
        sizes = {"dtype": "float32", "max_model_len": 64, "block_size": PAGE}
        return vllm.EngineArgs(**usual | sizes | settings).create_engine_config()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTND_VLLM_SERVER", server.address)
        attnd.vllm.register()
        yield configured
    del current_platform.check_and_update_config


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"attention_backend": "FLEX_ATTENTION"}, "back end is FLEX_ATTENTION"),
        ({"worker_cls": "other.Worker"}, "worker_cls is other.Worker"),
        ({"kv_offloading_size": 1}, "kv_offloading_size is set"),
        ({"enable_extensible_kv_cache": True}, "enable_extensible_kv_cache is set"),
        ({"hf_overrides": {"index_topk": 2048}}, "index_topk is set, but .* no sparse attention"),
        ({"kv_sharing_fast_prefill": True}, "kv_sharing_fast_prefill is set"),
        ({"tensor_parallel_size": 4, "decode_context_parallel_size": 2}, "parallel_size is 2"),
    ],
    ids=[
        "back end",
        "worker",
        "offloading",
        "extensible",
        "sparse",
        "fast prefill",
        "context parallel",
    ],
)
def test_refuses_settings(configure: Any, settings: dict[str, Any], words: str) -> None:
    if not all(hasattr(vllm.EngineArgs, name) for name in settings if "extensible" in name):
        pytest.skip("this release has no extensible cache")
    with pytest.raises(Exception, match=words):  # pydantic wraps some errors.
        configure(**settings)


def test_refuses_a_connector(configure: Any) -> None:
    connector = vllm.config.KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both")
    with pytest.raises(attnd.Unsupported, match="kv_transfer_config is set"):
        configure(kv_transfer_config=connector)


def test_the_refused_settings_exist(configure: Any) -> None:
    """One that vLLM renamed would no longer be refused."""
    config = configure(speculative_config=NGRAM, hf_overrides={"index_topk": 0})
    missing = set()
    for path in _settings._REFUSED:
        *parts, name = path.split(".")
        if not hasattr(functools.reduce(getattr, parts, config), name):
            missing.add(name)
    is_old = vllm.__version__.startswith(("0.32.", "0.33."))
    assert missing == ({"enable_extensible_kv_cache"} if is_old else set())
    assert is_old or config.cache_config.enable_extensible_kv_cache is False


def test_an_image_is_neither_cut_nor_replayed(configure: Any) -> None:
    from attnd.vllm._builder import AttndBuilder

    config = configure(hf_overrides={"is_mm_prefix_lm": True})
    assert config.scheduler_config.disable_chunked_mm_input
    assert AttndBuilder.get_cudagraph_support(config, None).name == "UNIFORM_SINGLE_TOKEN_DECODE"


def test_full_graphs_need_drafts_without_a_model(configure: Any) -> None:
    from attnd.vllm._builder import AttndBuilder

    model = configure().model_config.model
    drafts = {"method": "draft_model", "model": model, "num_speculative_tokens": 2}
    configs = [configure(speculative_config=each) for each in (None, NGRAM, drafts)]
    support = [AttndBuilder.get_cudagraph_support(config, None).name for config in configs]
    assert support == ["UNIFORM_BATCH", "UNIFORM_BATCH", "NEVER"]


@pytest.mark.parametrize(("fraction", "gib"), [(0.5, 20), (0.9, 52), (0.98, 57)])
def test_a_pool_on_the_ranks_gpu_keeps_to_the_utilization(
    configure: Any, monkeypatch: pytest.MonkeyPatch, fraction: float, gib: int
) -> None:
    """Of 80 GiB, others hold 1. The model's peak is 19 in tensors and 1 besides."""
    from vllm.v1.worker.utils import request_memory

    from attnd.vllm.worker import AttndWorker

    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 19 << 30)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 16 << 30)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (62 << 30, 80 << 30))
    start = SimpleNamespace(free_memory=79 << 30, total_memory=80 << 30)
    requested = request_memory(start, configure(gpu_memory_utilization=fraction).cache_config)
    worker = SimpleNamespace(device=None, init_snapshot=start, requested_memory=requested)
    assert AttndWorker._room_on_gpu(worker, has_size=False) == pytest.approx(gib << 30)
    assert AttndWorker._room_on_gpu(worker, has_size=True) == 57 << 30


@pytest.mark.parametrize(("pool", "blocks"), [(None, 100), (8 << 20, 64), (16 << 20, None)])
def test_a_hybrids_states_fit_the_ranks_memory(
    configure: Any, monkeypatch: pytest.MonkeyPatch, pool: int | None, blocks: int | None
) -> None:
    """The server has room for far more blocks than the rank's 100."""
    from attnd.vllm import worker

    monkeypatch.setattr(worker._layout, "lay_out", lambda *_: SimpleNamespace(block_bytes=1 << 17))
    state = type("MambaSpec", (), {"real_page_size_bytes": 500})
    specs = [{"a": state(), "b": state()}, {"c": state()}]
    rank = SimpleNamespace(
        _remote=SimpleNamespace(default_pool_bytes=lambda _: 1 << 40),
        _layers=dict,
        model_config=configure().model_config,
    )
    count = functools.partial(worker.AttndWorker._blocks, rank, specs, pool, 100 * 2 * 512)
    if blocks is None:
        with pytest.raises(attnd.ResourceExhausted, match=r"131072 bytes .* recurrent states"):
            count()
    else:
        assert count() == blocks


class Layers:
    """vLLM's windowed, full and chunked layers, in groups of their own on one layer of a pool."""

    def __init__(self, config: Any, client: attnd.Client, scales: tuple[float, ...] = ()) -> None:
        from vllm.utils.torch_utils import set_default_torch_dtype

        from attnd.vllm._layout import lay_out, specs_in
        from attnd.vllm._passes import Passes

        self.config, self.dtype = config, config.model_config.dtype
        with vllm.config.set_current_vllm_config(config), set_default_torch_dtype(self.dtype):
            self.layers = self._made()
            groups = [self._group(layer) for layer in self.layers]
        for layer, scale in zip(self.layers, scales, strict=False):
            layer._k_scale_float, layer._v_scale_float = scale, 2 * scale
        named = {layer.layer_name: layer for layer in self.layers}
        self.layout = lay_out(specs_in(groups, named), named, self.dtype, pages=7)
        self.pool = client.create_pool(self.layout.groups, self.dtype, owner="caller")
        passes, self.builders = Passes(self.pool, torch.device("cpu")), []
        for name, layer in named.items():
            layer.impl.adopt(layer)
            layer.impl.passes, layer.impl.place = passes, self.layout.places[name]
            builder = layer.attn_backend.get_builder_cls()
            spec = SimpleNamespace(block_size=PAGE)
            self.builders.append(builder(spec, [name], config, passes.device))

    def _made(self) -> list[Any]:
        from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention

        self.sinks = torch.zeros(4)
        shape, cache = (4, DIM, DIM**-0.5), {"cache_config": self.config.cache_config}
        return [
            Attention(*shape, 2, **cache, prefix="layers.0.attn", per_layer_sliding_window=WINDOW),
            Attention(*shape, 2, **cache, prefix="layers.1.attn", sinks=self.sinks),
            ChunkedLocalAttention(*shape, PAGE, 2, **cache, prefix="layers.2.attn"),
        ]

    def _forward(self, layer: Any, *tensors: torch.Tensor) -> Any:
        return layer(*(tensor.flatten(1) for tensor in tensors))

    def _group(self, layer: Any) -> Any:
        from vllm.v1 import kv_cache_interface as kinds

        if hasattr(kinds, "KVCacheGroupSpec"):
            return kinds.KVCacheGroupSpec([layer.layer_name], layer.get_kv_cache_spec(self.config))
        configs = {layer.layer_name: layer.get_kv_cache_config(self.config)}
        return kinds.KVCacheGroup.from_layers(configs)

    def attend(self, index: int, tensors: Any, start: int, stop: int, **more: Any) -> torch.Tensor:
        """Each layer has two blocks, and the batch has a row of padding."""
        from vllm.forward_context import set_forward_context
        from vllm.v1.attention.backend import CommonAttentionMetadata

        count, layer = stop - start, self.layers[index]
        starts = torch.tensor([0, count, count], dtype=torch.int32)
        first = 2 * index + 1
        slots = torch.cat([torch.arange(start, stop) + first * PAGE, torch.tensor([-1])])
        common = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=torch.tensor([stop, 0], dtype=torch.int32),
            seq_lens_cpu_upper_bound=torch.tensor([stop, 0], dtype=torch.int32),
            num_reqs=2,
            num_actual_tokens=count + 1,
            max_query_len=count,
            max_seq_len=stop,
            block_table_tensor=torch.tensor([[first, first + 1], [0, 0]], dtype=torch.int32),
            slot_mapping=slots,
            **more,
        )
        metadata = {layer.layer_name: self.builders[index].build(0, common)}
        with set_forward_context(metadata, self.config, slot_mapping={layer.layer_name: slots}):
            out = self._forward(layer, *(tensor[start : stop + 1] for tensor in tensors))
        return out[:count].unflatten(1, (4, DIM))

    def check(self, index: int, tensors: Any, start: int, stop: int, causal: bool = True) -> None:
        q, k, v = tensors
        full = attnd.AttentionOptions(causal=causal, sinks=self.sinks.tolist())
        expected, _ = reference(q[start:stop], k[:stop], v[:stop], full if index else WINDOWED)
        assert_close(self.attend(index, tensors, start, stop, causal=causal), expected)


class LatentLayers(Layers):
    """Two MLA layers, whose up-projections keep the first DIM elements of a latent of 2 DIM."""

    def _made(self) -> list[Any]:
        from vllm.model_executor.layers.attention import MLAAttention

        cache, sizes = self.config.cache_config, (DIM, DIM, DIM, None, 2 * DIM)
        layers = [
            MLAAttention(
                4, (2 * DIM) ** -0.5, *sizes, torch.nn.Identity(), False, cache, None, name
            )
            for name in ("layers.0.attn", "layers.1.attn")
        ]
        for layer in layers:
            layer.W_UK_T = torch.eye(DIM, 2 * DIM).repeat(4, 1, 1)
            layer.W_UV = layer.W_UK_T.mT
        return layers

    def _forward(self, layer: Any, *tensors: torch.Tensor) -> Any:
        return layer(*tensors, output_shape=(len(tensors[0]), 4 * DIM))

    def check(self, index: int, tensors: Any, start: int, stop: int, causal: bool = True) -> None:
        q, latent, rotary = tensors
        v = latent[:stop, None, :DIM]
        expected, _ = reference(q[start:stop], torch.cat([v, rotary[:stop]], 2), v, CAUSAL)
        assert_close(self.attend(index, tensors, start, stop), expected)


@pytest.fixture
def client(server: Server) -> Iterator[attnd.Client]:
    with attnd.Client(server.address) as client:
        yield client


def inputs(seed: int, dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    return [torch.from_numpy(tensor).to(dtype) for tensor in tokens(seed, LENGTH, DIM)]


def test_a_cache_type_that_is_the_models(configure: Any, client: attnd.Client) -> None:
    layers = Layers(configure(dtype="bfloat16", kv_cache_dtype="bfloat16"), client)
    assert [list(group.layers) for group in layers.pool.spec.groups] == [[0]]
    for start, stop in [(0, 12), (12, 13)]:
        for index in range(2):
            layers.check(index, inputs(index, torch.bfloat16), start, stop)


def test_layers_in_one_place_keep_their_fp8_scales(configure: Any, client: attnd.Client) -> None:
    layers = Layers(configure(kv_cache_dtype="fp8"), client, SCALES)
    for start, stop in [(0, 12), (12, 13)]:
        for index, scale in enumerate(SCALES):
            q, k, v = inputs(index)
            k, v = (t.to(torch.float8_e4m3fn).float() * 4 * scale for t in (k, v))
            layers.check(index, (q, k, v), start, stop)
    layers.layers[1]._k_scale_float = 1.0
    with pytest.raises(attnd.FailedPrecondition, match=r"scales of layers\.1\.attn have changed"):
        layers.attend(1, inputs(1), 13, 14)


@pytest.mark.parametrize("cache", ["fp8", "fp8_per_token_head", "int8_per_token_head"])
def test_a_cache_with_no_scales_takes_any_magnitude(
    configure: Any, client: attnd.Client, cache: str
) -> None:
    """The full layer keeps the model's type. In the other, a scale of 1 would saturate V."""
    layers = Layers(configure(kv_cache_dtype=cache, kv_cache_dtype_skip_layers=["1"]), client)
    layers.check(1, inputs(1), 0, 12)
    q, k, v = inputs(0)
    q, k, v = q * 1e3, k / 1e3, v * 1e3
    out = torch.cat([layers.attend(0, (q, k, v), *rows) for rows in [(0, 12), (12, 13)]])
    expected, _ = reference(q[:13], k[:13], v[:13], WINDOWED)
    assert np.linalg.norm(out.numpy() - expected) < 0.06 * np.linalg.norm(expected)
    assert layers.layout.block_bytes == PAGE * 2 * 2 * ((DIM + 4) + 4 * DIM)
    assert 7 * layers.layout.block_bytes == pytest.approx(layers.pool.inspect().bytes, abs=1024)


def latents(seed: int) -> list[torch.Tensor]:
    shapes = (LENGTH, 4, 2 * DIM), (LENGTH, 2 * DIM), (LENGTH, 1, DIM)
    return [torch.from_numpy(tensor) for tensor in normal(seed, *shapes)]


def test_mla_layers_keep_their_fp8_scales(configure: Any, client: attnd.Client) -> None:
    layers = LatentLayers(configure(kv_cache_dtype="fp8"), client, SCALES)
    assert [list(group.layers) for group in layers.pool.spec.groups] == [[0]]
    for start, stop in [(0, 5), (5, 12), (12, 13)]:
        for index, scale in enumerate(SCALES):
            q, *key = latents(index)
            key = [tensor.to(torch.float8_e4m3fn).float() * 4 * scale for tensor in key]
            layers.check(index, (q, *key), start, stop)


def test_an_mla_draft_stores_its_context(configure: Any, client: attnd.Client) -> None:
    layers, (q, latent, rotary) = LatentLayers(configure(), client), latents(0)
    layer, slots = layers.layers[0], torch.arange(9) + PAGE
    layer.impl.do_kv_cache_update(latent[:9], rotary[:9], None, slots, "auto", layer._k_scale)
    layers.check(0, (q, latent, rotary), 9, 13)


def test_refuses_an_mla_layer_of_a_models_own(configure: Any, client: attnd.Client) -> None:
    impl = LatentLayers(configure(), client).layers[0].impl
    with pytest.raises(attnd.Unsupported, match="own is a SimpleNamespace, which uses a local"):
        impl.adopt(SimpleNamespace(layer_name="own"))


@pytest.mark.parametrize("index", [0, 1], ids=["window", "full"])
def test_image_spans(configure: Any, client: attnd.Client, index: int) -> None:
    """The second is longer than the window, and its first token is in a cached prefix."""
    layers, (q, k, v) = Layers(configure(hf_overrides={"is_mm_prefix_lm": True}), client), inputs(0)
    layers.layers[0].mm_prefix_clamp_sliding_window = True
    visible = np.tri(LENGTH, dtype=bool)
    visible[1:3, 1:3] = visible[4:14, 4:14] = True
    options = layers.layers[index].impl.options(causal=False, ahead=True)
    assert options.HasField("window_left") == (index == 0)
    for start, stop in [(0, 5), (5, 15), (15, 16)]:
        spans = {"mm_req_doc_ranges": {0: [(1, 2), (4, 13)]}}
        expected, _ = reference(
            q[start:stop], k[:stop], v[:stop], options, visible[start:stop, :stop]
        )
        assert_close(layers.attend(index, (q, k, v), start, stop, **spans), expected)


def test_a_draft_stores_its_context_and_is_not_causal(configure: Any, client: attnd.Client) -> None:
    layers, (q, k, v) = Layers(configure(), client), inputs(0)
    layer = layers.layers[1]
    slots = torch.cat([torch.arange(9) + 3 * PAGE, torch.tensor([-1])])
    layer.impl.do_kv_cache_update(layer, k[:10], v[:10], layer.kv_cache, slots)
    layers.check(1, (q, k, v), 9, 13, causal=False)


def test_chunked_layers(configure: Any, client: attnd.Client) -> None:
    layers, (q, k, v) = Layers(configure(), client), inputs(0)
    chunks = [slice(0, PAGE), slice(PAGE, LENGTH)]
    expected = np.concatenate([reference(q[c], k[c], v[c], CAUSAL)[0] for c in chunks])
    for start, stop in [(0, 5), (5, 12), (12, 13)]:
        assert_close(layers.attend(2, (q, k, v), start, stop), expected[start:stop])


def test_sinks_follow_the_weights(configure: Any, client: attnd.Client) -> None:
    layers = Layers(configure(), client)
    layers.check(1, inputs(0), 0, 5)
    layers.sinks += 3
    layers.check(1, inputs(0), 5, 6)


def test_refuses_metadata_that_it_cannot_honour(configure: Any, client: attnd.Client) -> None:
    layers = Layers(configure(), client)
    with pytest.raises(attnd.Unsupported, match="rswa_prefix_lens"):
        layers.attend(0, inputs(0), 0, 5, rswa_prefix_lens=torch.tensor([2, 0]))
    with pytest.raises(attnd.Unsupported, match="span of 9 tokens reaches behind the window"):
        layers.attend(0, inputs(0), 0, 12, mm_req_doc_ranges={0: [(1, 9)]})
