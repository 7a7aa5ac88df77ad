"""Random pages of K or V in each of attnd's formats, and the values that they stand for."""

import math
from dataclasses import dataclass

import torch

from bench.lib.numerics import DTYPES

# An MLA record: a latent in fp8, a scale in f32 for each group of it, and a rotary part in bf16.
LATENT, GROUP, ROTARY = 512, 128, 64
RECORD_PARTS = LATENT, 4 * LATENT // GROUP, 2 * ROTARY


class Pool:
    """Random normal values, which batches that run one at a time can share."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._values: dict[tuple[str, str], torch.Tensor] = {}

    def draw(self, role: str, dtype: str, *size: int) -> torch.Tensor:
        """Tensors overlap only if they have the same role."""
        count = math.prod(size)
        held = self._values.get((role, dtype))
        if held is None or len(held) < count:
            wide = DTYPES[dtype] if DTYPES[dtype].itemsize > 1 else torch.bfloat16
            length = count if held is None else max(count, 2 * len(held))
            held = torch.randn(length, device=self._device, dtype=wide).to(DTYPES[dtype])
            self._values[role, dtype] = held
        return held[:count].view(size)

    def scales(self, *size: int) -> torch.Tensor:
        """They differ enough for a wrong one to show."""
        return torch.empty(size, device=self._device).uniform_(0.5, 1.5)


@dataclass(frozen=True)
class Cache:
    stored: torch.Tensor  # [pages, heads, page size, dim], or with records their bytes.
    scales: torch.Tensor | None = None  # [pages, heads, page size]
    records: bool = False

    @property
    def vector_bytes(self) -> int:
        return int(self.stored[0, 0, 0].nbytes) + (0 if self.scales is None else 4)

    def read(self, pages: torch.Tensor, heads: slice, dtype: torch.dtype) -> torch.Tensor:
        """[pages, heads, page size, dim], with the scales applied."""
        stored = self.stored.view(torch.uint8)[pages, heads]
        if self.records:
            latent, scales, rotary = (part.contiguous() for part in stored.split(RECORD_PARTS, -1))
            latent = latent.view(DTYPES["fp8"]).to(dtype)
            latent *= scales.view(torch.float32).repeat_interleave(GROUP, -1)
            return torch.cat([latent, rotary.view(torch.bfloat16).to(dtype)], -1)
        values = stored.view(self.stored.dtype).to(dtype)
        return values if self.scales is None else values.mul_(self.scales[pages, heads, :, None])


def draw_cache(
    pool: Pool, role: str, dtype: str, scaling: str, pages: tuple[int, int, int], dim: int
) -> Cache:
    if scaling == "record":
        latent = pool.draw(role, "fp8", *pages, LATENT)
        parts = (
            latent,
            pool.scales(*pages, LATENT // GROUP),
            pool.draw(role, "bf16", *pages, ROTARY),
        )
        return Cache(torch.cat([part.view(torch.uint8) for part in parts], -1), records=True)
    scales = pool.scales(*pages) if scaling == "token" else None
    return Cache(pool.draw(role, dtype, *pages, dim), scales)
