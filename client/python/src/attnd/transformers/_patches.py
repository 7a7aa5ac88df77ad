"""Changes to a model and its code that last as long as a block."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

_users: collections.Counter[tuple[int, str]] = collections.Counter()


@contextlib.contextmanager
def replacing(owner: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Gives one object a method of its own."""
    before = vars(owner).get(name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        vars(owner).pop(name, None)
        if before is not None:
            setattr(owner, name, before)


@contextlib.contextmanager
def wrapping(scope: dict[str, Any], name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Wraps a global function once for all models that use it. `wrap` must set `__wrapped__`."""
    key = id(scope), name
    if not _users[key]:
        scope[name] = wrap(scope[name])
    _users[key] += 1
    try:
        yield
    finally:
        _users[key] -= 1
        if not _users[key]:
            scope[name] = getattr(scope[name], "__wrapped__", scope[name])
