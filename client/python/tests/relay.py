"""A loopback relay in front of a test server, which loses, delays or answers what it is told to."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator

# The end of the frame header that opens a connection's first call.
_FIRST_HEADERS = bytes([1, 4, 0, 0, 0, 1])


def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def _answer(link: socket.socket, frames: bytes) -> None:
    """Never opens its window, so a large request is still being sent."""
    with link, contextlib.suppress(OSError):
        link.sendall(frame(4, 0, 0, b""))
        seen = b""
        while _FIRST_HEADERS not in seen and (data := link.recv(1 << 16)):
            seen += data
        link.sendall(frames + frame(7, 0, 0, (1).to_bytes(4) + bytes(4)))
        while link.recv(1 << 16):
            pass


class Relay:
    def __init__(self, listener: socket.socket, target: str) -> None:
        self.address = "{}:{}".format(*listener.getsockname())
        #: The next reply that holds these bytes is lost, and its connection with it.
        self.lose: bytes | None = None
        #: If false, so is every later one.
        self.once = True
        #: The most bytes that it passes on at once.
        self.piece = 1 << 16
        #: Each new connection takes one of these, as the HTTP/2 frames that answer its first call.
        self.answers: list[bytes] = []
        #: The next request that holds these bytes, and all behind it, waits for `deliver`.
        self.hold: bytes | None = None
        #: These bytes become zeros in the next request that holds them.
        self.corrupt: bytes | None = None
        self.holding, self.deliver = threading.Event(), threading.Event()
        self._held: socket.socket | None = None
        self._listener = listener
        self._target = target

    def accept(self) -> None:
        host, port = self._target.split(":")
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self.answers:
                    arguments = near, self.answers.pop()
                    threading.Thread(target=_answer, args=arguments, daemon=True).start()
                    continue
                far = socket.create_connection((host, int(port)))
                for ends in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def cut(self) -> None:
        """Breaks the client's end of the connection that is held."""
        assert self._held is not None
        with contextlib.suppress(OSError):
            self._held.shutdown(socket.SHUT_RDWR)

    def _delay(self, data: bytes, sink: socket.socket) -> None:
        with sink.dup() as kept:  # The server is not told that the client has given up.
            self.holding.set()
            self.deliver.wait()
            kept.sendall(data)
            time.sleep(1)

    def _pass_on(self, source: socket.socket, sink: socket.socket, replies: bool) -> None:
        with source, contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(self.piece):
                if replies and self.lose is not None and self.lose in data:
                    self.lose = None if self.once else self.lose
                    break
                if not replies and self.hold is not None and self.hold in data:
                    self.hold, self._held = None, source
                    self._delay(data, sink)
                    return
                if not replies and self.corrupt is not None and self.corrupt in data:
                    data = data.replace(self.corrupt, bytes(len(self.corrupt)), 1)
                    self.corrupt = None
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def relay(target: str) -> Iterator[Relay]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        relay = Relay(listener, target)
        threading.Thread(target=relay.accept, daemon=True).start()
        try:
            yield relay
        finally:
            listener.shutdown(socket.SHUT_RDWR)
