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
from attnd.torch._modes import autocast, autocast_type, without_gradient
from attnd.torch._process import default_client
from attnd.torch._versions import version_of
from attnd.transformers._arguments import check_arguments
from attnd.transformers._cache.cross import CrossCache
from attnd.transformers._cache.plans import token_rows
from attnd.transformers._extras import Extras, with_sinks
from attnd.transformers._latent import Expanded, Expansion, fits
from attnd.transformers._masks import Mask, Rules, described_by, from_tensor
from attnd.transformers._sparse.lists import lists_of
from attnd.transformers._stand_ins import CHANGES_CACHED, Cached, Tiled, update_of

#: As `Client.attend`.
Attend = Callable[..., attnd.Result[Tensor]]
#: In continuous batching, this attribute of the mask takes a layer's q, k, v and sinks.
PACKED = "_attnd_packed"
# From this many tokens on, a first prompt of MLA attends to its own expanded K and V. At DeepSeek's
# sizes that is 0.3 of the latent's arithmetic, which pays for a blocking call.
_EXPANDED_FROM = 256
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
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, D] and gives [batch, tokens, heads, Dv]."""
    refuse_dropout(dropout)
    if type(attention_mask) is Tensor and (packed := vars(attention_mask).get(PACKED)):
        return _in_batch(packed, query, key, value, _sinks_of(module, s_aux)), None
    update, kind = update_of(key, value), None
    if (
        update
        and s_aux is sinks is position_bias is indices is block_indices is None
        and type(key) is Cached
        and not update.latent
        and (described := described_by(attention_mask))
    ):
        kind = described, scaling, softcap, *rest, *map(_name_of, rest.values())
        if (out := update.cache.attend_again(update, query, kind)) is not None:
            return out, None
    check_tensor("Q", query)
    batch, _, queries, dim = query.shape
    keys = key.shape[2]
    given, lists = lists_of(module, attention_mask, indices, block_indices, key.shape[1])
    if given is None and update and isinstance(update.cache, CrossCache):
        given = Mask(Rules(), 0, 0, keys)
    mask = mask_of(module, given, rest, batch, queries, keys)
    if mask.keys != keys:
        raise attnd.Unsupported(f"attention was given {keys} keys for a mask of {mask.keys}")
    extras = Extras(lists, _bias_of(position_bias, mask, query), _token_sinks(sinks, query))
    scale = dim**-0.5 if scaling is None and isinstance(key, Expanded) else scaling
    block = lists.index_block() if lists else None
    options = options_of(mask.rules, scale, softcap, _sinks_of(module, s_aux), block)
    if not update:
        out = _stateless(module, query, key, value, mask, options, extras)
    elif update.latent != isinstance(key, Expanded):
        raise attnd.Unsupported(f"attention was not given the latent's K and V: {CHANGES_CACHED}")
    elif isinstance(key, Expanded):
        out = _in_latent(module, query, key, mask, options, extras)
    elif isinstance(key, Tiled):
        out = _to_tiled(query, key, value, mask, options, extras)
    else:
        out = update.cache.attend(update, autocast(query), mask, options, extras, kind)
    if update:
        key, value = update.keys, update.values
    return without_gradient(out, query, key, value, s_aux, sinks, position_bias, mask.bias), None


def _in_latent(
    module: torch.nn.Module,
    q: Tensor,
    key: Expanded,
    mask: Mask,
    options: attnd.AttentionOptions,
    extras: Extras,
) -> Tensor:
    update, is_dense = key.update, extras.lists is None or extras.lists.has_every_key()
    if is_dense and update.position == 0 and q.shape[2] >= _EXPANDED_FROM:
        if not update.stored:
            update.cache.append(update, mask)
        k, v = key.latent.expand(update.keys, update.values)
        return _stateless(module, q, k, v, mask, options, extras)

    def attend(absorbed: Tensor) -> Tensor:
        return update.cache.attend(update, absorbed, mask, options, extras)

    return key.latent.attend(q, update.keys, attend)


def _to_tiled(
    q: Tensor,
    key: Tiled,
    value: Tensor,
    mask: Mask,
    options: attnd.AttentionOptions,
    extras: Extras,
) -> Tensor:
    """Brings together the query heads that read copies of one KV head."""
    by_head = options.sinks or extras.lists or extras.bias is not None or extras.sinks is not None
    if by_head or key.shape[1] != value.shape[1]:
        raise attnd.Unsupported(f"attention was given repeated KV heads: {CHANGES_CACHED}")
    heads = key.carried.shape[1]
    copies = key.shape[1] // heads
    q = q.unflatten(1, (copies, heads, -1)).transpose(1, 2).flatten(1, 3)
    out = key.update.cache.attend(key.update, autocast(q), mask, options, extras)
    in_order: Tensor = out.unflatten(2, (heads, copies, -1)).transpose(2, 3)
    return in_order.flatten(2, 4).contiguous()


def _in_batch(
    packed: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, sinks: tuple[float, ...]
) -> Tensor:
    if (made := Expansion.of(k, v)) is None or not fits(made.latent, made.rotary):
        return packed(q, k, v, sinks)
    made.maker.check(made.latent, made.rotary)
    stored = torch.cat([made.latent, made.rotary], dim=3)
    return made.maker.attend(q, made.latent, lambda absorbed: packed(absorbed, stored, None, sinks))


def _bias_of(given: Tensor | None, mask: Mask, q: Tensor) -> Tensor | None:
    if given is None:
        bias = mask.bias
    else:
        check_tensor("position_bias", given)
        bias = given if mask.bias is None else given + mask.bias
    if bias is None:
        return None
    return bias.detach().to(
        q.device, bias.dtype if bias.dtype == autocast_type(q) else torch.float32
    )


def _token_sinks(sinks: Tensor | None, q: Tensor) -> Tensor | None:
    if sinks is None:
        return None
    check_tensor("sinks", sinks)
    if sinks.shape != (*q.shape[:3], 1):
        raise attnd.Unsupported(
            f"sinks has shape {list(sinks.shape)}, but attnd needs {[*q.shape[:3], 1]}"
        )
    return token_rows(sinks.detach())[..., 0]


def _name_of(argument: object) -> object:
    """As much as `check_arguments` reads of an argument, or more."""
    if isinstance(argument, Tensor):
        return argument.shape
    return argument if isinstance(argument, int) else type(argument)


def _sinks_of(module: torch.nn.Module, sinks: Tensor | None) -> tuple[float, ...]:
    """Reading them waits for their GPU, so a parameter is read again only when it has changed."""
    if sinks is None:
        return ()
    if not isinstance(sinks, torch.nn.Parameter) or sinks.is_cpu:
        return tuple(sinks.flatten().tolist())
    version, known = version_of(sinks), _sinks.get(module)
    if known is None or known[0] != version:
        known = _sinks[module] = version, tuple(sinks.detach().clone().flatten().tolist())
    return known[1]


def refuse_dropout(dropout: float) -> None:
    if dropout:
        raise attnd.Unsupported(f"dropout is {dropout}, but attnd has none: call model.eval()")


def mask_of(
    module: torch.nn.Module,
    given: Tensor | Mask | None,
    arguments: dict[str, Any],
    batch: int,
    queries: int,
    keys: int,
) -> Mask:
    if given is None:
        mask = Mask(_own_rules(module, arguments), keys - queries, 0, keys)
    else:
        mask = from_tensor(given, batch, queries, keys)
    check_arguments(arguments, mask.dense is not None or mask.bias is not None)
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
    rules: Rules,
    scale: float | None,
    softcap: float | None,
    sinks: tuple[float, ...],
    block: int | None = None,
) -> attnd.AttentionOptions:
    return attnd.AttentionOptions(
        **vars(rules), scale=scale, softcap=softcap, sinks=sinks, index_block=block
    )


def _route_of(module: torch.nn.Module) -> Attend:
    """A module that joined an attached model later is known by its configuration."""
    route, config = _routes.get(module), getattr(module, "config", None)
    if route is None and config is not None:
        relatives = (r for m, r in list(_routes.items()) if vars(m).get("config") is config)
        route = next(relatives, None)
    return route or _attend_by_default


def _attend_by_default(q: Tensor, *args: Any, **kwargs: Any) -> attnd.Result[Tensor]:
    return default_client().attend(q, *args, **kwargs)


def _stateless(
    module: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    options: attnd.AttentionOptions,
    extras: Extras,
) -> Tensor:
    """With no cache, or with one of transformers' own, all of K and V travel with the call."""
    q, k, v = map(autocast, (q, k, v))
    batch, heads, queries, _ = q.shape
    if mask.even is not None and mask.dense is not None and not options.sinks:
        # A query of zeros gives every key the same score.
        q = q.masked_fill(torch.from_numpy(mask.even.any(2)).to(q.device)[:, None, :, None], 0)
        mask = dataclasses.replace(mask, dense=mask.dense | mask.even)
    # Chunks start after the left padding, and lists count from the first key.
    indices, origins = None, mask.leading_padding(batch)
    if extras.lists and extras.lists.local is not None:
        indices, origins = extras.lists.local.flatten(0, 1), [mask.first_key] * batch
    sequences = [
        attnd.Sequence(
            queries,
            mask.keys,
            query_position=mask.first_query - origin,
            key_position=mask.first_key - origin,
            mask=mask.of_row(row, queries, mask.first_key, 0),
        )
        for row, origin in enumerate(origins)
    ]
    rows = map(token_rows, (q, k, v))
    result = _route_of(module)(
        *rows, options, sequences=sequences, indices=indices, bias=extras.bias
    )
    return with_sinks(result, extras.sinks).view(batch, queries, heads, v.shape[3])
