"""What a layer's attention takes beside q, k, v and its options."""

from dataclasses import dataclass

import torch
from torch import Tensor

import attnd
from attnd.transformers._sparse.lists import Lists


@dataclass(frozen=True)
class Extras:
    lists: Lists | None = None
    #: [batch, heads, queries, keys], or broadcast to it.
    bias: Tensor | None = None
    #: [batch * queries, heads]: sinks that differ by token.
    sinks: Tensor | None = None


def with_sinks(result: attnd.Result[Tensor], sinks: Tensor | None) -> Tensor:
    """A sink only adds to the softmax's denominator, so it can be applied afterwards."""
    if sinks is None:
        return result.out
    share = torch.sigmoid(result.lse - sinks.to(result.lse.device))
    return (result.out * share[..., None]).to(result.out.dtype)
