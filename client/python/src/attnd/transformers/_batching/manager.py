"""transformers' manager of requests, with attnd's engine in place of its cache and scheduler."""

import copy
import logging
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.utils import drain_queue

import attnd
from attnd.transformers._batching.engine import Engine
from attnd.transformers._batching.packed import PackedModel
from attnd.transformers._batching.sampler import Sampler
from attnd.transformers._batching.scheduler import Limits, Scheduler
from attnd.transformers._cache.layers import make_layers, with_state
from attnd.transformers._store import Store

_log = logging.getLogger("attnd")
_KEPT = "_cached_continuous_batching_manager"  # By transformers, for `persistent_manager`.

_POOL_SIZE = "the pool's size is attach's max_tokens"
_UNCOMPILED = "attnd compiles a model only as default_compile_level does"
_REFUSED = {
    "num_blocks": _POOL_SIZE,
    "num_sectors": _POOL_SIZE,
    "max_memory_percent": _POOL_SIZE,
    "cpu_offload_space": "a request that is preempted computes its tokens again",
    "use_async_batching": "attnd runs each forward pass to its end",
    "varlen_compile_config": _UNCOMPILED,
    "decode_compile_config": _UNCOMPILED,
}


def manager_for(
    model: PreTrainedModel,
    store: Store,
    generation_config: GenerationConfig | None = None,
    continuous_batching_config: ContinuousBatchingConfig | None = None,
    workload_hints: object = None,
) -> "Manager":
    """Stands in for the model's `init_continuous_batching`."""
    if isinstance(kept := getattr(model, _KEPT, None), Manager):
        return kept
    generation = copy.deepcopy(generation_config or model.generation_config)
    if generation.eos_token_id is None:
        generation.eos_token_id = -1
    config = continuous_batching_config or getattr(generation, "continuous_batching_config", None)
    return Manager(model, store, generation, config or ContinuousBatchingConfig(), workload_hints)


def drop_kept_manager(model: Any) -> None:
    if isinstance(getattr(model, _KEPT, None), Manager):
        model.destroy_cached_continuous_batching_manager()


def _wants_graphs(config: ContinuousBatchingConfig) -> bool | None:
    """The setting may be a pair, for transformers' two kinds of pass."""
    wanted = config.use_cuda_graph
    return any(wanted) if isinstance(wanted, tuple | list) else wanted


def _can_record(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def _check(model: PreTrainedModel, store: Store, config: ContinuousBatchingConfig) -> None:
    for name, reason in _REFUSED.items():
        if value := getattr(config, name, None):
            raise attnd.Unsupported(f"{name} is {value!r}, but {reason}")
    if _wants_graphs(config) and not _can_record(model.device):
        raise attnd.Unsupported("use_cuda_graph is set, but the model is not on an NVIDIA GPU")
    if config.scheduler_type not in ("fifo", "prefill_first"):
        raise attnd.Unsupported(
            f"scheduler_type is {config.scheduler_type!r}, but must be 'fifo' or 'prefill_first'"
        )
    if store.options.fused:
        raise attnd.Unsupported("continuous batching takes no fused layers")
    if any(layer.window is not None and not layer.slides for layer in store.layout().cached):
        raise attnd.Unsupported("transformers' continuous batching takes no chunked attention")
    if with_state(make_layers(layout := store.layout())) or layout.index_layers():
        raise attnd.Unsupported("continuous batching takes no recurrent states and no indexers")
    if getattr(model, "_device_mesh", None) is not None:
        raise attnd.Unsupported("continuous batching on attnd has no tensor parallelism")


class Manager(ContinuousBatchingManager):
    def __init__(
        self,
        model: Any,
        store: Store,
        generation: GenerationConfig,
        config: ContinuousBatchingConfig,
        hints: Any,
    ) -> None:
        _check(model, store, config)
        self._use_graphs = _can_record(model.device) and _wants_graphs(config)
        super().__init__(model, generation, config, hints)
        self._compiled = None
        settings = self.continuous_batching_config.decode_compile_config
        if config.default_compile_level and settings:
            self._compiled = torch.compile(model, **settings.to_dict())
        self._store = store
        self._limits = Limits(
            pool_tokens=store.capacity(),
            batch_tokens=config.max_batch_tokens or (1024 if model.device.type == "cpu" else 8192),
            batch_requests=config.max_requests_per_batch or 1024,
            margin=0.1 if config.safety_margin is None else config.safety_margin,
            prefill_first=config.scheduler_type == "prefill_first",
        )
        # Made here, so that a model that cannot run is refused in the caller's thread.
        self._unused: Engine | None = self._new_engine()
        self._keeps_engine = False

    def switch_to_cb_friendly_attn(self, *_: Any, **__: Any) -> None:
        """The model keeps attnd's attention."""

    def warmup(self) -> None:
        self.warmed_up = True

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        self._keeps_engine = keep_for_next_session
        super().stop(block, timeout, keep_for_next_session, hard_stop)

    def destroy(self) -> None:
        super().destroy()
        if self._unused is not None:
            self._unused.close()
            self._unused = None

    def _new_engine(self) -> Engine:
        model: Any = self.model
        sampler = Sampler(
            self.logit_processor,
            bool(self.generation_config.do_sample),
            self.continuous_batching_config.return_logprobs,
        )
        packed = PackedModel(model, self._store, self._use_graphs, self._compiled)
        engine = Engine(packed, Scheduler(self._limits), sampler, self.output_router.deliver_batch)
        self.batch_processor: Any = engine
        return engine

    def _run_generation_loop(self, use_inference_mode: bool = False) -> None:
        status, engine = self.background_thread_status, None
        error: Exception = RuntimeError("the manager stopped before this request had ended")
        try:
            if self.model.device.type == "cuda":
                torch.cuda.set_device(self.model.device)
            engine, self._unused = self._unused or self._new_engine(), None
            if (seed := self.continuous_batching_config.seed) is not None:
                torch.manual_seed(seed)
            with torch.inference_mode(use_inference_mode), torch.no_grad():
                while self._turn(engine):
                    pass
        except Exception as fatal:
            _log.exception("continuous batching has stopped")
            status.request_stop(status.HARD_STOP, 0)
            error = fatal
        finally:
            if engine is not None:
                engine.fail(engine.requests, error)
                if self._keeps_engine and error.__traceback__ is None:
                    self._unused = engine
                else:
                    engine.close()
            for state in drain_queue(self.input_queue):
                self.output_router.fail_and_deliver(state, error)
            if error.__traceback__ is not None:
                status.record_fatal_error(error)
            status.mark_as_stopped()

    def _turn(self, engine: Engine) -> bool:
        """Whether the loop goes on."""
        status: Any = self.background_thread_status
        wanted = status.local_status  # Read first, so that no earlier request is missed.
        cancelled: list[Any] = drain_queue(self.cancel_queue)
        for state in drain_queue(self.input_queue):
            engine.add(state)
        for name in cancelled:
            engine.cancel(name)
        if wanted >= status.HARD_STOP:
            return False
        if hasattr(status, "is_pause_requested") and status.is_pause_requested():
            status.pause_and_wait()
        if engine.requests:
            engine.step()
        elif wanted == status.FLUSH_AND_STOP:
            return False
        else:
            arrival = vars(self).get("_wake_up_loop") or vars(self)["_has_new_requests"]
            arrival.wait(0.02)
            arrival.clear()
        return True
