"""The arguments of `Client`, and what its connections to one address share."""

import dataclasses
import math
import numbers
import os
from dataclasses import dataclass, field
from typing import Any, TypedDict

from attnd import errors
from attnd._transport import _secrets
from attnd._transport._secrets import Secrets
from attnd._transport._target import Target, host_and_port, join


class Arguments(TypedDict, total=False):
    timeout: float
    reconnect_seconds: float
    lease_seconds: float
    poll_seconds: float
    regions: bool
    ca: str | os.PathLike[str] | None
    cert: str | os.PathLike[str] | None
    key: str | os.PathLike[str] | None
    server_name: str | None
    token: str | None
    token_file: str | os.PathLike[str] | None


def check_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or math.isnan(value):
        raise errors.InvalidArgument(f"{name} is {value!r}, but must be a number of seconds")


@dataclass(frozen=True)
class Settings:
    address: str
    #: HOST:PORT, whose host a certificate must name, whichever address is dialled.
    authority: str
    secrets: Secrets
    timeout: float = 120
    reconnect_seconds: float = 2
    lease_seconds: float = 60
    poll_seconds: float | None = None
    regions: bool = True
    #: The addresses among which calls take turns, if there are several.
    balanced: tuple[str, ...] = ()
    #: Whether it is one of those.
    among_several: bool = False
    #: The process that made the client.
    pid: int = field(default_factory=os.getpid)

    @staticmethod
    def of(target: Target, arguments: Arguments) -> "Settings":
        rest: dict[str, Any] = {k: v for k, v in arguments.items() if k not in _secrets.NAMES}
        for name, value in rest.items():
            if name not in Arguments.__annotations__:
                raise TypeError(f"Client got an unexpected keyword argument {name!r}")
            if name != "regions":
                check_seconds(name, value)
                if value < 0:
                    raise errors.InvalidArgument(f"{name} is {value}, but must not be negative")
                rest[name] = float(value)  # NumPy's f32 would round the deadlines made from it.
            elif value not in (False, True):
                raise errors.InvalidArgument(f"regions is {value!r}, but must be True or False")
        secrets = Secrets(arguments)
        host, port = host_and_port(target.listed[0])
        return Settings(target.text, join(secrets.server_name or host, port), secrets, **rest)

    def at(self, address: str, balanced: tuple[str, ...] = ()) -> "Settings":
        """A region belongs to one server, so balanced calls use none."""
        regions, among = self.regions and not balanced, bool(self.balanced)
        return dataclasses.replace(
            self, address=address, balanced=balanced, among_several=among, regions=regions
        )

    def check_process(self) -> None:
        """A forked process shares its parent's sockets, regions and write numbers."""
        if self.pid != os.getpid():
            raise errors.FailedPrecondition(
                f"the client belongs to process {self.pid}: a forked process must make a client "
                "of its own"
            )
