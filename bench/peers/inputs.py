"""What a peer offers for a batch, and the views of a batch that several peers take."""

from collections.abc import Callable

import torch

from bench.lib.batch import Batch

# Attends the batch, and returns a tensor whose elements are in the order of Batch.out's.
Attend = Callable[[], torch.Tensor]
# A peer's ways to run a batch, by name. Each does its planning, and may raise if it cannot.
Settings = dict[str, Callable[[], Attend]]


def by_sequence(batch: Batch, rows: torch.Tensor) -> torch.Tensor:
    """q, or K or V without pages, of an even batch as [batch, tokens, heads, dim]."""
    return rows.view(batch.shape.batch, -1, rows.shape[1], rows.shape[-1])


def page_table(batch: Batch) -> torch.Tensor:
    """[batch, most pages], on the device."""
    return torch.nn.utils.rnn.pad_sequence(list(batch.tables), batch_first=True).to(batch.q.device)


def latent_and_rotary(batch: Batch, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of MLA's q or K: the part that is also V, and the rest."""
    return tensor[..., : batch.shape.v_dim], tensor[..., batch.shape.v_dim :]
