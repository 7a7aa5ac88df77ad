"""A client's token and certificates. No error holds a token or a key."""

import codecs
import os
import re
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from attnd import errors

NAMES = ("ca", "cert", "key", "server_name", "token", "token_file")

_MOST_FILE_BYTES = 1 << 20
# gRPC servers take 8 KiB of headers in all.
_TOKEN = re.compile(rb"[!-~]{1,4096}")
_TOKEN_SECONDS = 1.0
_VARIABLES = [f"ATTND_CLIENT_{name.upper()}" for name in NAMES]
# Kubernetes sets these for each Service whose name starts with attnd-client.
_SERVICE_LINK = re.compile(r"_SERVICE_HOST$|_PORT(_|$)")


def _check_variables() -> None:
    for name in os.environ:
        if name.startswith("ATTND_CLIENT_") and not (
            name in _VARIABLES or _SERVICE_LINK.search(name)
        ):
            known = ", ".join(_VARIABLES)
            raise errors.InvalidArgument(f"{name} is set, but the client has only {known}")


def _read(kind: str, path: str) -> bytes:
    if "-----BEGIN" in path:
        raise errors.InvalidArgument(f"the {kind} is PEM text, but must be a file's path")
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_FILE_BYTES)
    except OSError as error:
        raise errors.InvalidArgument(f"cannot read the {kind} {path}: {error.strerror}") from None
    if len(data) == _MOST_FILE_BYTES:
        raise errors.InvalidArgument(f"the {kind} {path} has 1 MiB or more")
    return data.removeprefix(codecs.BOM_UTF8)


def _read_pem(kind: str, path: str, label: str) -> bytes | None:
    if not path:
        return None
    if f"{label}-----".encode() not in (data := _read(kind, path)):
        raise errors.InvalidArgument(f"the {kind} {path} has no {label} in PEM form")
    return data


def _clean_token(data: bytes, source: str) -> str:
    if not _TOKEN.fullmatch(data := data.strip()):
        raise errors.InvalidArgument(
            f"{source} must be just one token: 1 to 4096 printable ASCII characters, with no space"
            + " (it is saved as UTF-16)" * data.startswith((b"\xff\xfe", b"\xfe\xff"))
        )
    return data.decode()


@dataclass(frozen=True)
class Tls:
    pems: tuple[bytes | None, ...] = field(repr=False)
    context: ssl.SSLContext


class Secrets:
    """Reads files again as they are needed. While one is being replaced, its last text stands."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """An argument that is None or absent comes from its variable."""
        _check_variables()
        given = {name: arguments.get(name) for name in NAMES}
        if given["token"] is not None or given["token_file"] is not None:
            given |= {name: given[name] or "" for name in ("token", "token_file")}
        self.ca, self.cert, self._key, self.server_name, token, self._token_file = (
            os.environ.get(f"ATTND_CLIENT_{name.upper()}", "")
            if text is None
            else os.fsdecode(text)
            for name, text in given.items()
        )
        if token and self._token_file:
            raise errors.InvalidArgument("a token and a token file are both given")
        if bool(self.cert) != bool(self._key):
            raise errors.InvalidArgument("a client certificate and its key must be given together")
        self._token = _clean_token(token.encode(errors="replace"), "the token") if token else ""
        self._token_due = 0.0
        self._tls: Tls | None = None
        self.token()
        self.tls()

    def token(self) -> str:
        """Empty if there is none."""
        if (path := self._token_file) and time.monotonic() >= self._token_due:
            self._token_due = time.monotonic() + _TOKEN_SECONDS
            try:
                self._token = _clean_token(_read("token file", path), f"the token file {path}")
            except errors.InvalidArgument:
                if not self._token:
                    raise
        return self._token

    def metadata(self) -> tuple[tuple[str, str], ...]:
        token = self.token()
        return (("authorization", f"Bearer {token}"),) if token else ()

    def tls(self) -> Tls | None:
        """For a new connection."""
        if self.ca or self.cert or self.server_name:
            try:
                self._tls = self._load()
            except errors.InvalidArgument:
                if self._tls is None:
                    raise
        return self._tls

    def hint(self, error: str) -> str:
        """What may lie behind a failure. A server says nothing to a peer that it cannot read."""
        if "WRONG_VERSION_NUMBER" in error:
            return " (it does not use TLS)"
        if re.search("[Hh]ostname|address mismatch", error):
            return " (give a name that its certificate has, as ATTND_CLIENT_SERVER_NAME does)"
        if "CERTIFICATE_VERIFY_FAILED" in error:
            signer = f"the CA {self.ca}" if self.ca else "an authority of this system"
            return f" (its certificate has expired, or is not signed by {signer})"
        if "the handshake failed" not in error:
            return ""
        if self._tls is None:
            return " (if it uses TLS, give its CA, as ATTND_CLIENT_CA does)"
        if self.cert:
            return f" (it may be that it does not accept the certificate {self.cert})"
        return " (it may not use TLS)"

    def _load(self) -> Tls:
        ca = self.ca or ssl.get_default_verify_paths().cafile or ""
        pems = (
            _read_pem("CA file", ca, "CERTIFICATE"),
            _read_pem("key file", self._key, "PRIVATE KEY"),
            _read_pem("certificate file", self.cert, "CERTIFICATE"),
        )
        if self._tls is not None and self._tls.pems == pems:
            return self._tls
        if b"ENCRYPTED" in (pems[1] or b""):
            raise errors.InvalidArgument(
                f"the key file {self._key} is encrypted, but must have no passphrase"
            )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.set_alpn_protocols(["h2"])
        files = f"the CA file {ca}"
        try:
            if ca:
                context.load_verify_locations(ca)
            else:
                context.load_default_certs()
            files = f"the certificate {self.cert} with the key {self._key}"
            if self.cert:
                context.load_cert_chain(self.cert, self._key)
        except OSError as error:
            raise errors.InvalidArgument(f"cannot use {files}: {error}") from None
        return Tls(pems, context)
