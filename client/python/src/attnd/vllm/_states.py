"""The states of a hybrid model's recurrent layers, which stay in vLLM's memory.

vLLM pads a state to the size of an attention page and lays the two over one another. Here a block
has room for unpadded states alone.
"""

from typing import Any

from vllm.v1.kv_cache_interface import KVCacheTensor

from attnd.vllm._layout import Specs, is_state

_ALIGNMENT = 256


def block_bytes(specs: Specs) -> int:
    """What vLLM's memory has for each block."""
    return _stride(specs) * max(len(_names(group)) for group in specs)


def tensors(specs: Specs, blocks: int) -> list[Any]:
    """In place of a `KVCacheConfig`'s. All groups lie in the same bytes, layer by layer."""
    stride, size = _stride(specs), blocks * block_bytes(specs)
    return [
        KVCacheTensor(size, [name], blocks * stride, stride, offset=index * blocks * stride)
        for group in specs
        for index, name in enumerate(_names(group))
    ]


def _names(group: dict[str, Any]) -> list[str]:
    return [name for name, spec in group.items() if is_state(spec)]


def _stride(specs: Specs) -> int:
    sizes = [group[name].real_page_size_bytes for group in specs for name in _names(group)]
    return int(-(-max(sizes, default=0) // _ALIGNMENT) * _ALIGNMENT)
