"""Rotary tables on the server, computed by the model's own rotary module."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import attnd
from attnd.transformers._store import Store

_FEWEST_ROWS = 1024
# Their frequencies do not depend on the length of the sequence.
_STATIC = ("default", "linear", "llama3", "yarn")
# A cosine's last bits depend on where in a vector it is computed.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class _Table:
    rows: torch.Tensor
    resident: attnd.Weight


class Tables:
    """A table grows with the positions that are used, so a short context costs a small one."""

    def __init__(self, module: Any, store: Store) -> None:
        self._module = module
        self._store = store
        self._tables: dict[bool, _Table] = {}  # By whether they are for short passes.
        self._limit()

    def covering(self, positions: NDArray[np.int64]) -> attnd.Weight:
        """A table whose rows at `positions` are what the module gives for them now."""
        limit, length = self._limit(), int(positions.max(initial=0)) + 1
        if positions.min(initial=0) < 0:
            raise attnd.Unsupported("position_ids has a negative one, which fused layers lack")
        short = limit is not None and length <= limit
        if self._module.rope_type == "dynamic" and not short:
            raise attnd.Unsupported(
                f"position {length - 1} is past the model's {limit}, where dynamic rope has "
                "other frequencies at every length: attach without fused=True"
            )
        wanted = torch.from_numpy(np.unique(positions))
        rows = self._compute(wanted)
        table = self._tables.get(short)
        if table is None or len(table.rows) < length or not _agree(table.rows[wanted], rows):
            count = max(_FEWEST_ROWS, 1 << (length - 1).bit_length())
            whole = self._compute(torch.arange(min(count, limit) if short and limit else count))
            if not _agree(whole[wanted], rows):
                raise attnd.Unsupported(
                    "rotary_emb depends on more than the position: attach without fused=True"
                )
            # The old one is freed when the last pass that uses it drops it.
            resident = self._store.client.upload_table(whole, device=self._store.device)
            table = self._tables[short] = _Table(whole, resident)
        return table.resident

    def close(self) -> None:
        tables, self._tables = self._tables, {}
        for table in tables.values():
            table.resident.close()

    def _limit(self) -> int | None:
        """The longest pass that has the frequencies of the shortest, if not every pass has."""
        module = self._module
        if module.rope_type == "dynamic":
            return int(module.original_max_seq_len)
        if module.rope_type == "longrope":
            return int(module.config.rope_parameters["original_max_position_embeddings"])
        if module.rope_type not in _STATIC:
            raise attnd.Unsupported(
                f"rope_type is {module.rope_type!r}, but fused layers need one of "
                f"{', '.join(_STATIC)}, dynamic or longrope"
            )
        return None

    def _compute(self, positions: torch.Tensor) -> torch.Tensor:
        return rows_of(embed(self._module, positions))


def embed(module: Any, positions: torch.Tensor) -> Any:
    """What the rotary module's own code gives its layers for one row of positions, in f32."""
    device = module.inv_freq.device
    like = torch.zeros((), dtype=torch.float32, device=device)
    return type(module).forward(module, like, positions.to(device)[None])


def rows_of(angles: Any) -> torch.Tensor:
    """A table's rows, from cosines and sines or from complex numbers."""
    if isinstance(angles, torch.Tensor):
        cos, sin = angles.real, angles.imag
    else:
        cos, sin = (each.chunk(2, dim=2)[0] for each in angles)  # Each angle is there twice.
    return torch.cat([cos[0], sin[0]], dim=1).detach().cpu()


def _agree(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and float((a - b).abs().max()) <= _ROUNDING
