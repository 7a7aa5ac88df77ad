"""The function that `AttentionInterface` calls."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import attnd
from attnd.torch._checks import check_tensor
from attnd.torch._modes import autocast, without_gradient
from attnd.torch._process import default_client
from attnd.torch._versions import version_of
from attnd.transformers._arguments import check_arguments
from attnd.transformers._cache import token_rows
from attnd.transformers._masks import Mask, Rules, described_by, from_tensor
from attnd.transformers._stand_ins import CHANGES_CACHED, Cached, Update

#: Takes the arguments of `Client.attend`, and gives its `out`.
Attend = Callable[..., Tensor]
#: In continuous batching, this attribute of the mask takes a layer's q, k and v.
PACKED = "_attnd_packed"
# Where each module of an attached model sends its calls that have no `RemoteCache`.
_routes: weakref.WeakKeyDictionary[torch.nn.Module, Attend] = weakref.WeakKeyDictionary()
# Each module's sinks, and their version.
_sinks: weakref.WeakKeyDictionary[torch.nn.Module, tuple[object, tuple[float, ...]]] = (
    weakref.WeakKeyDictionary()
)


@contextlib.contextmanager
def routing(model: torch.nn.Module, attend: Attend) -> Iterator[None]:
    modules = list(model.modules())
    _routes.update(dict.fromkeys(modules, attend))
    try:
        yield
    finally:
        for module in modules:
            _routes.pop(module, None)


def is_routed(model: torch.nn.Module) -> bool:
    return any(module in _routes for module in model.modules())


@torch.compiler.disable  # type: ignore[misc]
def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, D] and gives [batch, tokens, heads, Dv]."""
    refuse_dropout(dropout)
    if type(attention_mask) is Tensor and (packed := vars(attention_mask).get(PACKED)):
        return packed(query, key, value), None
    update, kind = _update_of(key, value), None
    if update and s_aux is None and (described := described_by(attention_mask)):
        kind = described, scaling, softcap, *rest, *map(_name_of, rest.values())
        if (out := update.cache.attend_again(update, query, kind)) is not None:
            return out, None
    check_tensor("Q", query)
    batch, _, queries, _ = query.shape
    keys = key.shape[2]
    mask = mask_of(module, attention_mask, rest, batch, queries, keys)
    if mask.keys != keys:
        raise attnd.Unsupported(f"attention was given {keys} keys for a mask of {mask.keys}")
    sinks = () if s_aux is None else _sinks_of(module, s_aux)
    options = options_of(mask.rules, scaling, softcap, sinks)
    if update:
        key, value = update.keys, update.values
        out = update.cache.attend(update, autocast(query), mask, options, kind)
    else:
        out = _stateless(module, autocast(query), autocast(key), autocast(value), mask, options)
    return without_gradient(out, query, key, value, s_aux), None


def _name_of(argument: object) -> object:
    """As much as `check_arguments` reads of an argument, or more."""
    if isinstance(argument, Tensor):
        return argument.shape
    return argument if isinstance(argument, int) else type(argument)


def _sinks_of(module: torch.nn.Module, sinks: Tensor) -> tuple[float, ...]:
    """Reading them waits for their GPU, so a parameter is read again only when it has changed."""
    if not isinstance(sinks, torch.nn.Parameter) or sinks.is_cpu:
        return tuple(sinks.flatten().tolist())
    version, known = version_of(sinks), _sinks.get(module)
    if known is None or known[0] != version:
        known = _sinks[module] = version, tuple(sinks.detach().clone().flatten().tolist())
    return known[1]


def _update_of(key: Tensor, value: Tensor) -> Update | None:
    """Gives None if K and V are here, and not on the server."""
    if isinstance(key, Cached) and isinstance(value, Cached):
        if key.carried is key.update.keys and value.carried is key.update.values:
            return key.update
    elif not isinstance(key, Cached) and not isinstance(value, Cached):
        check_tensor("K", key)
        check_tensor("V", value)
        return None
    raise attnd.Unsupported(f"attention was given other K or V than were cached: {CHANGES_CACHED}")


def refuse_dropout(dropout: float) -> None:
    if dropout:
        raise attnd.Unsupported(f"dropout is {dropout}, but attnd has none: call model.eval()")


def mask_of(
    module: torch.nn.Module,
    given: Tensor | None,
    arguments: dict[str, Any],
    batch: int,
    queries: int,
    keys: int,
) -> Mask:
    if given is None:
        mask = Mask(_own_rules(module, arguments), keys - queries, 0, keys)
    else:
        mask = from_tensor(given, batch, queries, keys)
    check_arguments(arguments, mask.dense is not None)
    return mask


def _own_rules(module: torch.nn.Module, arguments: dict[str, Any]) -> Rules:
    """For a model that makes no mask."""
    causal = arguments.get("is_causal")
    causal = bool(getattr(module, "is_causal", True) if causal is None else causal)
    window = arguments.get("sliding_window")
    if window is not None and not causal:
        raise attnd.Unsupported("the model has a two-sided window, but makes no mask for it")
    return Rules(causal, None if window is None else window - 1)


@functools.lru_cache(maxsize=1024)
def options_of(
    rules: Rules, scale: float | None, softcap: float | None, sinks: tuple[float, ...]
) -> attnd.AttentionOptions:
    return attnd.AttentionOptions(**vars(rules), scale=scale, softcap=softcap, sinks=sinks)


def _route_of(module: torch.nn.Module) -> Attend:
    """A module that joined an attached model later is known by its configuration."""
    route, config = _routes.get(module), getattr(module, "config", None)
    if route is None and config is not None:
        relatives = (r for m, r in list(_routes.items()) if vars(m).get("config") is config)
        route = next(relatives, None)
    return route or _attend_by_default


def _attend_by_default(q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    out: Tensor = default_client().attend(q, *args, **kwargs).out
    return out


def _stateless(
    module: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    options: attnd.AttentionOptions,
) -> Tensor:
    """With no cache, or with one of transformers' own, all of K and V travel with the call."""
    batch, heads, queries, _ = q.shape
    if mask.even is not None and mask.dense is not None and not options.sinks:
        # A query of zeros gives every key the same score.
        q = q.masked_fill(torch.from_numpy(mask.even.any(2)).to(q.device)[:, None, :, None], 0)
        mask = dataclasses.replace(mask, dense=mask.dense | mask.even)
    sequences = [
        attnd.Sequence(
            queries,
            mask.keys,
            query_position=mask.first_query - padding,
            key_position=mask.first_key - padding,
            mask=mask.of_row(row, queries, mask.first_key, 0),
        )
        for row, padding in enumerate(mask.leading_padding(batch))
    ]
    out: Tensor = _route_of(module)(*map(token_rows, (q, k, v)), options, sequences=sequences)
    return out.view(batch, queries, heads, v.shape[3])
