"""Stands in for SGLang's CPU kernels, which PyPI does not have.

SGLang imports them on any CPU, but without AMX it computes with PyTorch. A call is an error.
"""

from collections.abc import Callable
from typing import NoReturn


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"sgl_kernel.{name} is not installed")

    return missing
