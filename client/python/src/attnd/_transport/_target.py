"""The servers that a gRPC target names."""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass

from attnd import errors

_ADDRESS = re.compile(r"(\[[^\]]+\]|[^:/,\s]+):(\d{1,5})")
_FAMILIES = {"ipv4": 4, "ipv6": 6}


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def are_several_servers(addresses: list[str]) -> bool:
    """One machine may have an IPv4 and an IPv6 address, as localhost does."""
    ipv6 = sum(address.startswith("[") for address in addresses)
    return ipv6 > 1 or len(addresses) - ipv6 > 1


def _ip_version(address: str) -> int | None:
    try:
        return ipaddress.ip_address(host_and_port(address)[0]).version
    except ValueError:
        return None


@dataclass(frozen=True)
class Target:
    text: str
    #: HOST:PORT. There is one, unless all are IP addresses.
    listed: tuple[str, ...]

    @staticmethod
    def parse(given: str | None) -> "Target":
        text = given or os.environ.get("ATTND_SERVER") or "127.0.0.1:50051"
        scheme, _, rest = text.partition(":")
        if rest.isdigit() or scheme not in ("dns", *_FAMILIES):
            scheme, rest = "dns", text
        rest = rest.removeprefix("///")
        listed = (rest,) if scheme == "dns" else tuple(rest.split(","))
        for address in listed:
            parts = _ADDRESS.fullmatch(address)
            well_formed = parts is not None and int(parts[2]) <= 65535
            if not well_formed or (scheme != "dns" and _ip_version(address) != _FAMILIES[scheme]):
                raise errors.InvalidArgument(
                    f"the address is {text!r}, but must be HOST:PORT, dns:///HOST:PORT, "
                    "ipv4:IP:PORT,... or ipv6:[IP]:PORT,..."
                )
        return Target(text, listed)

    @property
    def is_name(self) -> bool:
        return _ip_version(self.listed[0]) is None

    def addresses(self) -> list[str]:
        """The IP:PORT of each server as of now, in order. It blocks, and may raise OSError."""
        if not self.is_name:
            return list(self.listed)
        host, port = host_and_port(self.listed[0])
        found = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM)
        return sorted({join(str(entry[4][0]), port) for entry in found})
