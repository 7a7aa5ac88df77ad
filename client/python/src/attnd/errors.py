"""What a call can raise. A message names the field at fault, its value and what was expected."""

from grpc import StatusCode


class Error(Exception):
    """Any failed call. `code` is its gRPC status."""

    code = StatusCode.UNKNOWN


class InvalidArgument(Error, ValueError):
    """The call is malformed."""

    code = StatusCode.INVALID_ARGUMENT


class Unsupported(Error, NotImplementedError):
    """The call is well formed, but attnd cannot compute it."""

    code = StatusCode.UNIMPLEMENTED


class FailedPrecondition(Error):
    """The call does not fit the server's state, as with an append that would leave a gap."""

    code = StatusCode.FAILED_PRECONDITION


class Aborted(Error):
    """A newer write has overtaken this one."""

    code = StatusCode.ABORTED


class CacheLost(Error):
    """The pool, sequence or weight was freed, its lease has expired, or the server restarted."""

    code = StatusCode.NOT_FOUND


class ResourceExhausted(Error):
    """A pool or a device is full, or the call is past a limit."""

    code = StatusCode.RESOURCE_EXHAUSTED


class Busy(ResourceExhausted):
    """The server's queue stayed full until the deadline."""


class Unavailable(Error, ConnectionError):
    """The server cannot be reached, or is shutting down. A write may or may not have landed."""

    code = StatusCode.UNAVAILABLE


class Draining(Unavailable):
    """The server is about to stop, and takes no new leases, pools or root sequences."""


class ServerLost(CacheLost, Unavailable):
    """Nothing listens at the cache's server."""

    code = StatusCode.UNAVAILABLE


class Unauthenticated(Error):
    """The token or the client's certificate is missing, or the server does not know it."""

    code = StatusCode.UNAUTHENTICATED


class DeadlineExceeded(Error, TimeoutError):
    """The call's time ran out. A write may or may not have landed."""

    code = StatusCode.DEADLINE_EXCEEDED


_CODES = {code.value[0]: code for code in StatusCode}
_CLASSES = {kind.code: kind for kind in Error.__subclasses__()}


def from_status(number: int, message: str, busy: bool, draining: bool, lost: bool) -> Error:
    """The error for a status of the C++ client."""
    code = _CODES.get(number, StatusCode.UNKNOWN)
    kind = _CLASSES.get(code, Error)
    if kind is Unavailable:
        kind = ServerLost if lost else Draining if draining else kind
    elif kind is ResourceExhausted and busy:
        kind = Busy
    elif kind is CacheLost and not lost:
        kind = Error
    error = kind(message or code.name)
    error.code = code
    return error
