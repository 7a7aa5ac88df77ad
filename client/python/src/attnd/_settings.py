"""The arguments of `Client`."""

import os
import re
from dataclasses import dataclass
from typing import TypedDict

from attnd import errors

_ADDRESS = re.compile(r"(\[[^\]]+\]|[^:/]+):(\d{1,5})")


class Arguments(TypedDict, total=False):
    timeout: float
    reconnect_seconds: float
    lease_seconds: float
    poll_seconds: float
    regions: bool


@dataclass(frozen=True)
class Settings:
    address: str
    timeout: float = 120
    reconnect_seconds: float = 2
    lease_seconds: float = 60
    poll_seconds: float = 0.001
    regions: bool = True


def find_address(given: str | None) -> str:
    address = given or os.environ.get("ATTND_SERVER") or "127.0.0.1:50051"
    if not (parts := _ADDRESS.fullmatch(address)) or int(parts[2]) > 65535:
        raise errors.InvalidArgument(f"the address is {address!r}, but must be HOST:PORT")
    return address
