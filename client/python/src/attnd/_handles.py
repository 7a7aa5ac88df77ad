"""Numbers that stand for objects, as PyTorch's operators take only tensors and numbers."""

import itertools
import weakref
from typing import Any

from attnd.errors import FailedPrecondition

_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_handles = itertools.count(1)


def new_handle(owner: object) -> int:
    _owners[handle := next(_handles)] = owner
    return handle


def owner_of(handle: int) -> Any:
    if (owner := _owners.get(handle)) is None:
        raise FailedPrecondition("a compiled graph has outlived the attnd object that it uses")
    return owner
