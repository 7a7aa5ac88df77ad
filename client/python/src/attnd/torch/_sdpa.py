"""The drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias

import attnd
from attnd._handles import owner_of
from attnd.torch import _ops
from attnd.torch._checks import check_tensor
from attnd.torch._modes import autocast, without_gradient
from attnd.torch._process import default_client

# A boolean mask travels whole for each sequence. Beyond this size, one that is broadcast is a bias.
_MOST_EXPANDED = 1 << 20


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    client: attnd.Client | None = None,
) -> Tensor:
    """Follows PyTorch, so `is_causal` aligns the first query with the first key.

    Dropout and backward passes raise `attnd.Unsupported`.
    """
    if dropout_p != 0:
        raise attnd.Unsupported(f"dropout_p is {dropout_p}, but attnd has no dropout")
    if not torch.compiler.is_compiling():
        out = _attend(query, key, value, attn_mask, is_causal, scale, enable_gqa, client)
        return without_gradient(out, query, key, value, attn_mask)
    if type(attn_mask) is CausalBias:
        corner, attn_mask = _first_position(attn_mask, is_causal, query, key), None
    else:
        corner = None
    tensors = (None if t is None else autocast(t) for t in (query, key, value, attn_mask))
    handle = 0 if client is None else client._handle
    result: Tensor = torch.ops.attnd.attention(
        *tensors, is_causal, corner, scale, enable_gqa, handle
    )
    return result


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    client: attnd.Client | None,
    first: int | None = None,
) -> Tensor:
    """`first` is the first query's position under a causal bias that is not given itself."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
    if min(query.dim(), key.dim(), value.dim()) < 2:
        raise attnd.InvalidArgument("query, key and value must each be [..., tokens, head size]")
    if key.shape[-2] != value.shape[-2]:
        raise attnd.InvalidArgument(
            f"value has {value.shape[-2]} tokens, but must have key's {key.shape[-2]}"
        )
    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = _broadcast(autocast(query), autocast(key), autocast(value), enable_gqa)
    shape = (*q.shape[:-1], v.shape[-1])
    queries, keys = q.shape[-2], k.shape[-2]

    if type(attn_mask) is CausalBias:
        first, attn_mask = _first_position(attn_mask, is_causal, query, key), None
    first = 0 if is_causal else first
    is_causal = first is not None

    masks: list[Tensor | None] = [None] * math.prod(shape[:-3])
    bias = None
    if attn_mask is None and q.shape[-3] == k.shape[-3] and _is_head_major(k):
        # As sequences of one head, they need not be transposed.
        q, k, v = (t.unsqueeze(-3) for t in (q, k, v))
        masks *= shape[-3]
    elif attn_mask is not None:
        check_tensor("attn_mask", attn_mask)
        mask = _unexpanded(autocast(attn_mask).detach(), (*q.shape[:-1], keys))
        if (visible := _as_booleans(mask, (len(masks), queries, keys), is_causal)) is not None:
            masks = list(visible)
        else:
            bias = _as_bias(mask, q)

    if math.prod(shape) == 0:
        out = q.new_empty(shape)
    else:
        q, k, v = (t.detach().transpose(-2, -3).flatten(0, -3) for t in (q, k, v))
        plain = attnd.Sequence(queries, keys, first)
        rows = (client or default_client()).attend(
            q,
            k,
            v,
            attnd.AttentionOptions(causal=is_causal, scale=scale),
            sequences=[plain if mask is None else replace(plain, mask=mask) for mask in masks],
            bias=bias,
            in_stream=True,
        )
        out = rows.out.unflatten(0, (len(masks), queries)).transpose(1, 2).reshape(shape)
    return out.reshape(shape[-rank:])


def _run_op(*arguments: Any) -> Tensor:
    q, k, v, mask, is_causal, first, scale, enable_gqa, handle = arguments
    client = owner_of(handle) if handle else None
    return _attend(q, k, v, mask, is_causal, scale, enable_gqa, client, first).contiguous()


def _like_result(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    enable_gqa = rest[-2]
    # With groups, the query's heads decide.
    leading = ((*t.shape[:-3], 1) if enable_gqa and t.dim() > 2 else t.shape[:-2] for t in (k, v))
    return q.new_empty(*torch.broadcast_shapes(q.shape[:-2], *leading), q.shape[-2], v.shape[-1])


_ops.define(
    "attention",
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, SymInt? first, float? scale, "
    "bool enable_gqa, int client) -> Tensor",
    _run_op,
    _like_result,
)
_ops.refuse_gradients("attention")


def _first_position(bias: CausalBias, is_causal: bool, query: Tensor, key: Tensor) -> int:
    """For `causal_upper_left` and `causal_lower_right`, whose storage is not a mask."""
    if is_causal:
        raise attnd.InvalidArgument("attn_mask is a causal bias, so is_causal must be False")
    queries, keys = query.shape[-2], key.shape[-2]
    sizes = bias.seq_len_q, bias.seq_len_kv
    if bias.variant.name == "UPPER_LEFT" or sizes[0] == sizes[1]:
        return 0
    if bias.variant.name != "LOWER_RIGHT" or sizes != (queries, keys):
        raise attnd.InvalidArgument(
            f"attn_mask is a {bias.variant.name} bias for {sizes[0]} queries and {sizes[1]} keys, "
            f"but there are {queries} and {keys}"
        )
    return keys - queries


def _is_head_major(k: Tensor) -> bool:
    """A head under 32K elements is quicker to transpose than to describe."""
    return k.is_contiguous() and k.shape[-2] * k.shape[-1] >= 1 << 15


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    have = tensor.shape[-3]
    return tensor if have == heads else tensor.repeat_interleave(heads // have, dim=-3)


def _broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Gives [..., heads, tokens, D] with the same leading sizes, and k and v the same heads."""
    if q.dim() > 2 and q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return q, k, v
    q, k, v = (t if t.dim() > 2 else t.unsqueeze(0) for t in (q, k, v))
    counts = [t.shape[-3] for t in (q, k, v)]
    heads = counts[0] if enable_gqa or counts[0] != 1 else max(counts)
    for name, count in zip(("key", "value"), counts[1:], strict=True):
        if count not in (1, heads) and not (enable_gqa and count and heads % count == 0):
            rule = "must divide" if enable_gqa else "without enable_gqa must be 1 or"
            raise attnd.InvalidArgument(f"{name} has {count} heads, which {rule} query's {heads}")
    kv_heads = math.lcm(*counts[1:])
    leading = torch.broadcast_shapes(*(t.shape[:-3] for t in (q, k, v)))
    q, k, v = (
        _with_heads(t, count).expand(*leading, -1, -1, -1)
        for t, count in ((q, heads), (k, kv_heads), (v, kv_heads))
    )
    return q, k, v


def _unexpanded(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    """As [sequences, heads, queries, keys], with 1 for each of those that it is broadcast over."""
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise attnd.InvalidArgument(f"attn_mask has type {mask.dtype}, but must be bool or a float")
    try:
        mask = mask.expand(scores)
    except RuntimeError:
        raise attnd.InvalidArgument(
            f"attn_mask has shape {list(mask.shape)}, but must broadcast to {list(scores)}"
        ) from None
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    if math.prod(mask.shape[:-3]) > 1:
        mask = mask.expand(*scores[:-3], -1, -1, -1)
    return mask.reshape(math.prod(mask.shape[:-3]), *mask.shape[-3:])


def _as_booleans(mask: Tensor, shape: tuple[int, int, int], is_causal: bool) -> Tensor | None:
    """Each sequence's mask, on the CPU. None if only a bias will do, or a bias is smaller."""
    if mask.shape[1] != 1 or math.prod(shape) > max(mask.numel(), _MOST_EXPANDED):
        return None
    mask = mask[:, 0]
    if mask.dtype == torch.bool:
        return mask.cpu().expand(shape)
    visible = mask == 0
    if not (visible | (mask <= torch.finfo(mask.dtype).min)).all():
        return None
    # The lowest finite value hides a key only beside one that has 0.
    reached = torch.ones(shape[1:], dtype=torch.bool, device=mask.device)
    reached = reached.tril() if is_causal else reached
    if ((mask.isfinite() & reached).any(-1) & ~(visible & reached).any(-1)).any():
        return None
    return visible.cpu().expand(shape)


def _as_bias(mask: Tensor, q: Tensor) -> Tensor:
    mask = mask.to(q.device)
    if mask.dtype == torch.bool:
        return q.new_full(mask.shape, -math.inf).masked_fill_(mask, 0)
    return mask if mask.dtype == q.dtype else mask.float()
