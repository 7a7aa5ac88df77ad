"""Keeps what lives on the server with the process that put it there."""

import functools
import os

import attnd


def default_client() -> attnd.Client:
    """The client of calls that name none. It connects to $ATTND_SERVER, or 127.0.0.1:50051."""
    return _client_of(os.getpid(), os.environ.get("ATTND_SERVER"))


@functools.cache
def _client_of(process: int, address: str | None) -> attnd.Client:
    """The arguments are the key by which a forked child, or a new address, gets a new client."""
    return attnd.Client()


class Owner:
    """The process that made an object, which a forked child must neither use nor free.

    Args:
        subject: What the object is, for errors.
        remedy: What a child should do instead.
    """

    def __init__(self, subject: str, remedy: str) -> None:
        self._process = os.getpid()
        self._subject, self._remedy = subject, remedy

    @property
    def is_current(self) -> bool:
        return os.getpid() == self._process

    def check(self) -> None:
        if not self.is_current:
            raise attnd.FailedPrecondition(
                f"{self._subject} belongs to process {self._process}, from which this one was "
                f"forked: {self._remedy}"
            )
