"""Makes "attnd" an `attn_implementation`, for the models that would use it.

transformers accepts a registered name for every model, even one that then computes attention by
itself, and has no hook for refusing. So three methods of `PreTrainedModel` are wrapped. They act
only when the name is "attnd".
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

import attnd
from attnd.transformers import _attention, _masks

NAME = "attnd"


def register() -> None:
    AttentionInterface.register(NAME, _attention.attention)
    AttentionMaskInterface.register(NAME, _masks.describe)
    _precede("get_correct_attn_implementation", _before_building)
    _precede("post_init", _after_building)
    _precede("set_attn_implementation", _before_switching)


@contextlib.contextmanager
def using_attnd(model: PreTrainedModel) -> Iterator[None]:
    """Afterwards each of the model's configurations has the implementation that it had."""
    configs = [part.config for part in model.modules() if isinstance(part, PreTrainedModel)]
    for config in configs:  # The list grows by the nested ones.
        configs += (each for each in vars(config).values() if isinstance(each, PreTrainedConfig))
    before = [config._attn_implementation for config in configs]
    try:
        # A model whose image encoder has its own attention may hold a decoder that can be switched.
        switched = model if model._can_set_attn_implementation() else model.get_decoder()
        (switched if isinstance(switched, PreTrainedModel) else model).set_attn_implementation(NAME)
        for (
            config
        ) in configs:  # transformers skips a part that has a copy of the model's, as T5's do.
            if type(config) is type(switched.config):
                config._attn_implementation_internal = NAME
        yield
    finally:
        for config, implementation in zip(configs, before, strict=True):
            config._attn_implementation_internal = implementation


def _precede(name: str, check: Callable[..., None]) -> None:
    method = getattr(PreTrainedModel, name)

    @functools.wraps(method)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(PreTrainedModel, name, checked)


def _before_building(model: Any, requested_attention: object, is_init_check: bool = False) -> None:
    if requested_attention == NAME and is_init_check:
        _check_has_no_table(model)


def _after_building(model: Any) -> None:
    # A part of a larger model, such as an image encoder, may do without attnd.
    if model.config._attn_implementation == NAME and not _is_part(model):
        _check_uses_interface(model)


def _before_switching(model: Any, attn_implementation: object, *_: Any, **__: Any) -> None:
    if attn_implementation == NAME and not _is_part(model):
        _check_uses_interface(model)
        _check_has_no_table(model)
        if model.config._attn_implementation != NAME and not model._can_set_attn_implementation():
            raise _own_attention(model)


def _is_part(model: PreTrainedModel) -> bool:
    """Whether a larger model is building it, or passing an implementation on to it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in ("__init__", "set_attn_implementation"):
            builder = frame.f_locals.get("self")
            if isinstance(builder, PreTrainedModel) and builder is not model:
                return True
    return False


def _check_has_no_table(model: PreTrainedModel) -> None:
    """Older models look their attention's class up in a table of implementations."""
    for value in vars(sys.modules.get(type(model).__module__, object)).values():
        if isinstance(value, dict) and isinstance(value.get("eager"), type) and NAME not in value:
            raise _own_attention(model)


def _check_uses_interface(model: PreTrainedModel) -> None:
    if not any(map(_calls_interface, {type(module) for module in model.modules()})):
        raise _own_attention(model)


def _calls_interface(kind: type[torch.nn.Module]) -> bool:
    """Whether a method of the class names an `AttentionInterface`."""
    for base in kind.__mro__:
        if base in PreTrainedModel.__mro__:
            continue
        for method in filter(inspect.isfunction, vars(base).values()):
            function = inspect.unwrap(method)
            for name in function.__code__.co_names:
                value = function.__globals__.get(name)
                if name == "ALL_ATTENTION_FUNCTIONS" or isinstance(value, AttentionInterface):
                    return True
    return False


def _own_attention(model: PreTrainedModel) -> attnd.Unsupported:
    return attnd.Unsupported(
        f"{type(model).__name__} does not use transformers' AttentionInterface, so it would never "
        "call attnd"
    )
