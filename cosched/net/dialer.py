"""The command's side of the Unix socket. Calls in quick succession reuse one connection."""

import _socket
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from cosched.base.errors import DeniedError, UnreachableError
from cosched.net.framing import HEADER, peer_of, socket_address
from cosched.protocol.calls import BusyError

TIMEOUT_S = 15
# Far below the server's idle timeout, so that it never closes a connection that is being reused.
_REUSED_WITHIN_S = 5


class _Connection(_socket.socket):
    def __init__(self) -> None:
        super().__init__(_socket.AF_UNIX)
        # The server checks the caller's identity only once, so a child process must not reuse it.
        self.owner = os.getpid(), os.geteuid()
        # When its last call was sent.
        self.used_at = 0.0

    def __del__(self) -> None:
        self.close()

    def is_reusable(self) -> bool:
        if self.owner != (os.getpid(), os.geteuid()):
            return False
        try:
            self.setblocking(False)
            self.recv(1, _socket.MSG_PEEK)
        except OSError as error:
            recent = time.monotonic() - self.used_at < _REUSED_WITHIN_S
            return recent and isinstance(error, BlockingIOError)
        return False


class Dialer:
    """Sends requests and reads replies. Thread-safe: a call has its connection to itself."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        self._idle: list[_Connection] = []

    @property
    def connected(self) -> bool:
        """Whether a recently used connection is still open."""
        if connection := self._idle_connection():
            self._idle.append(connection)
        return connection is not None

    def exchange(self, request: bytearray, timeout_s: float) -> bytearray:
        return self._send(self._idle_connection() or self._connect(), request, timeout_s)()

    def send_ahead(self, request: bytearray) -> Callable[[], bytearray] | None:
        """Send on an open connection, if any. Return a function that waits for the answer."""
        connection = self._idle_connection()
        return self._send(connection, request, TIMEOUT_S) if connection else None

    def hang_up(self) -> None:
        self._idle.clear()

    def _send(
        self, connection: _Connection, request: bytearray, timeout_s: float
    ) -> Callable[[], bytearray]:
        def receive() -> bytearray:
            with self._closed_on_failure(connection):
                (size,) = HEADER.unpack(_read(connection, HEADER.size))
                reply = _read(connection, size)
            self._idle.append(connection)
            return reply

        connection.used_at = time.monotonic()
        connection.settimeout(timeout_s)
        # After a failed send, a refusal may be waiting to be read.
        with self._closed_on_failure(connection), suppress(ConnectionError):
            connection.sendall(request, _socket.MSG_NOSIGNAL)
        return receive

    @contextmanager
    def _closed_on_failure(self, connection: _Connection) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError) as error:
            what = _describe_timeout(connection) if isinstance(error, TimeoutError) else "hung up"
            connection.close()
            raise UnreachableError(f"the daemon at {self._path} {what}") from None

    def _idle_connection(self) -> _Connection | None:
        with suppress(IndexError):
            while not (connection := self._idle.pop()).is_reusable():
                pass
            return connection
        return None

    def _connect(self) -> _Connection:
        connection = _Connection()
        connection.settimeout(TIMEOUT_S)
        try:
            with socket_address(self._path) as address:
                connection.connect(address)
        except BlockingIOError:
            raise BusyError(f"too many commands are waiting at {self._path}") from None
        except PermissionError:
            raise DeniedError(
                f"cannot open {self._path}: a personal cluster serves only its own user"
            ) from None
        except OSError as error:
            raise UnreachableError(
                f"cannot reach the daemon at {self._path} ({error.strerror}); {self._advice()}"
            ) from None
        return connection

    def _advice(self) -> str:
        from cosched.base.home import Home
        from cosched.net import host_file

        if os.path.normpath(self._path) != os.path.normpath((home := Home.find()).socket):
            return "is coschedd or the gateway up?"
        with suppress(OSError):
            host = host_file.read(home)
            if host and not host.is_here and host.name != _socket.gethostname():
                return f"this cluster was started on {host.name}, so run commands there"
        return "`cosched up` starts one"


def _describe_timeout(connection: _Connection) -> str:
    """Describe a timeout. Say if the server's process is stopped, since its log cannot."""
    with suppress(OSError):
        pid, _ = peer_of(connection)
        with open(f"/proc/{pid}/status", "rb") as file:
            status = file.read()
        if b"\nState:\tT" in status:
            return f"does not answer: its process is stopped, and `kill -CONT {pid}` resumes it"
    return "does not answer"


def _read(stream: _socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := stream.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return data
