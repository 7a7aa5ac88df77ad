"""Hands a model the remote cache wherever it would make one of its own."""

import contextlib
import functools
import inspect
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

import attnd
from attnd.transformers import _attention, _masks
from attnd.transformers._arguments import CACHE_ARGUMENT, CACHE_NAMES, cache_name, given_cache
from attnd.transformers._batching.manager import drop_kept_manager, manager_for
from attnd.transformers._cache.cross import CrossCache, RemoteEncoderDecoderCache
from attnd.transformers._cache.remote import RemoteCache
from attnd.transformers._patches import replacing
from attnd.transformers._registration import using_attnd
from attnd.transformers._steps import AnyPool
from attnd.transformers._store import Store

_PREPARE = "_prepare_cache_for_generation"
# Whisper's, which copies a short input's K and V to the host, row by row, and drops a long one's.
_SPLIT_OUTPUTS = "_postprocess_outputs"

AnyCache = RemoteCache | RemoteEncoderDecoderCache


def _caches_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[AnyCache]:
    return [each for each in (*args, *kwargs.values()) if isinstance(each, AnyCache)]


class Attachment(contextlib.AbstractContextManager["Attachment"]):
    """What `attach` returns. The model keeps it alive, and is as before once it is closed.

    Args:
        undo: What to close with it. It adds its own changes of the model.
    """

    def __init__(self, model: PreTrainedModel, store: Store, undo: contextlib.ExitStack) -> None:
        self._model = model
        self._store = store
        self._cross_store: Store | None = None
        if model.config.is_encoder_decoder or getattr(model.config, "add_cross_attention", False):
            self._cross_store = Store(store.client, store.options, store.layout, owns_client=False)
            undo.callback(self._cross_store.close)
        undo.enter_context(using_attnd(model))
        undo.enter_context(_attention.routing(model, store.attend))
        # A caller may skip the outer model's hooks, as PEFT does, or call an inner model itself.
        for part in {model, model.base_model, model.get_decoder()}.intersection(model.modules()):
            parameters = [*inspect.signature(part.forward).parameters]
            before = functools.partial(self._before_forward, parameters)
            undo.enter_context(part.register_forward_pre_hook(before, with_kwargs=True))
            undo.enter_context(part.register_forward_hook(self._after_forward, with_kwargs=True))
            undo.enter_context(
                part.register_forward_hook(self._in_any_case, with_kwargs=True, always_call=True)
            )
        methods: dict[str, Any] = {
            _PREPARE: self._before_generate,
            "init_continuous_batching": functools.partial(manager_for, model, store),
        }
        if split := getattr(model, _SPLIT_OUTPUTS, None):
            methods[_SPLIT_OUTPUTS] = lambda **given: split(**given | {"is_shortform": False})
        for name, method in methods.items():
            undo.enter_context(replacing(model, name, method))
        undo.callback(drop_kept_manager, model)
        self._undo = undo.pop_all()

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce_ex__(self, _: object) -> NoReturn:
        self._store.__reduce_ex__(_)

    @property
    def pool(self) -> AnyPool | None:
        """It is created by the first forward pass."""
        return self._store.pool

    @property
    def cross_pool(self) -> AnyPool | None:
        """The same for the encoder's K and V, in a model with cross-attention."""
        return None if self._cross_store is None else self._cross_store.pool

    def new_cache(self) -> Any:
        """An empty cache to pass to the model, as for the turns of a conversation.

        It is a `RemoteCache`, or with cross-attention an `EncoderDecoderCache` that holds one.
        """
        cache = RemoteCache(self._store)
        if self._cross_store is None:
            return cache
        return RemoteEncoderDecoderCache(cache, CrossCache(self._cross_store, len(cache)))

    def close(self) -> None:
        """In a forked child it restores the model, and leaves the server to the parent."""
        self._undo.close()

    @torch.compiler.disable  # type: ignore[misc]
    def _after_forward(
        self, part: object, args: tuple[Any, ...], kwargs: dict[str, Any], output: object
    ) -> None:
        for cache in _caches_in(args, kwargs):
            cache.finish()

    @torch.compiler.disable  # type: ignore[misc]
    def _in_any_case(
        self, part: object, args: tuple[Any, ...], kwargs: dict[str, Any], output: object
    ) -> None:
        for cache in _caches_in(args, kwargs):
            cache.abandon()

    @torch.compiler.disable  # type: ignore[misc]
    def _before_forward(
        self,
        parameters: list[str],
        part: object,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Supplies the cache where the model would make one of its own."""
        for cache in _caches_in(args, kwargs):
            cache.expect_finish(part)
        given = dict(zip(parameters, args, strict=False)) | kwargs
        name = cache_name(parameters)
        if name is None or given_cache(given) is not None:
            return None
        use_cache = given.get("use_cache")
        if use_cache is None:
            use_cache = getattr(
                self._model.config.get_text_config(decoder=True), "use_cache", False
            )
        others = {key: value for key, value in given.items() if key not in CACHE_NAMES}
        if not use_cache:
            return None
        cache = self.new_cache()
        cache.expect_finish(part)
        return (), others | {name: cache}

    def _before_generate(
        self, config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        given = given_cache(model_kwargs)
        if given is None and config.use_cache is not False:
            if config.cache_implementation not in (None, "dynamic", "hybrid"):
                raise attnd.Unsupported(
                    f"cache_implementation is {config.cache_implementation!r}, but an attached "
                    "model keeps its cache on attnd"
                )
            cache = model_kwargs[CACHE_ARGUMENT] = self.new_cache()
            if config.is_assistant:  # Its drafts will be cropped.
                keeps = hasattr(cache, "get_recurrent_states_to_keep")
                states = {"recurrent_states_to_keep": config.num_assistant_tokens} if keeps else {}
                cache.activate_past_recording(**states)
        elif isinstance(given, Cache) and given.is_compileable:
            raise attnd.Unsupported(_masks.NO_STATIC_CACHE)
        else:
            getattr(type(self._model), _PREPARE)(self._model, config, model_kwargs, *args, **kwargs)
