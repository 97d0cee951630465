"""The Unix socket that commands talk to. The kernel says who is calling.

It never blocks. A connection has one call in flight, so a client that does not read its answer
holds one answer's worth of memory and delays nobody.
"""

import pwd
import resource
import selectors
import socket
import struct
from collections import Counter
from contextlib import suppress
from pathlib import Path

from cosched.core.errors import BadInputError, CoschedError
from cosched.core.job import User
from cosched.net.calls import MAX_MESSAGE_BYTES, Reply
from cosched.net.framing import HEADER, frame, is_served, socket_address

_CREDENTIALS = struct.Struct("iII")
_ACCEPTS_PER_TURN = 64


def user_of(uid: int) -> User:
    try:
        return User(uid, pwd.getpwuid(uid).pw_name)
    except KeyError:
        return User(uid, str(uid))


class Connection:
    def __init__(self, server: "LocalServer", stream: socket.socket, user: User) -> None:
        self.user = user
        self.stream = stream
        self._server = server
        self._received = bytearray()
        self._unsent = memoryview(b"")
        self._busy = False

    def reply(self, reply: Reply) -> None:
        """Does nothing if the client has gone."""
        if self.stream.fileno() >= 0:
            self._unsent = memoryview(frame(reply))
            self.write()

    def refuse(self, error: CoschedError) -> None:
        self.reply(Reply.failure(error))
        self._server.drop(self)

    def write(self) -> None:
        try:
            self._unsent = self._unsent[self.stream.send(self._unsent) :]
        except BlockingIOError:
            pass
        except OSError:
            self._server.drop(self)
            return
        self._busy = bool(self._unsent)
        self._server.watch(self, selectors.EVENT_WRITE if self._busy else selectors.EVENT_READ)

    def read(self) -> bytes | None:
        """The call, once all of it has come."""
        try:
            data = self.stream.recv(1 << 18)
        except BlockingIOError:
            return None
        except OSError:
            data = b""
        if not data or self._busy:
            self._server.drop(self)
            return None
        self._received += data
        if len(self._received) < HEADER.size:
            return None
        (size,) = HEADER.unpack_from(self._received)
        if size > MAX_MESSAGE_BYTES:
            self.refuse(BadInputError(f"a message may be {MAX_MESSAGE_BYTES >> 20} MiB at most"))
        elif len(self._received) >= HEADER.size + size:
            call = bytes(self._received[HEADER.size :])
            self._received.clear()
            self._busy = True
            return call
        return None


class LocalServer:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if is_served(path):
                raise CoschedError(f"another process already serves {path}")
            if path.is_socket():
                path.unlink()
            with socket_address(path) as address:
                self._listener.bind(address)
            # Anyone may connect; the folder's mode is what makes a personal cluster private.
            path.chmod(0o666)
        except OSError as error:
            raise CoschedError(f"cannot listen on {path}: {error.strerror}") from None
        self._listener.listen(4096)
        self._listener.setblocking(False)
        self._selector = selectors.EpollSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._open_by_uid: Counter[int] = Counter()
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most_for_one_user = min(4096, descriptors // 4)

    def fileno(self) -> int:
        """Readable when `receive` has something to do."""
        return self._selector.fileno()

    def receive(self) -> list[tuple[Connection, bytes]]:
        calls = []
        for key, events in self._selector.select(0):
            connection: Connection | None = key.data
            if connection is None:
                self._accept()
            elif events & key.events & selectors.EVENT_WRITE:
                connection.write()
            elif (call := connection.read()) is not None:
                calls.append((connection, call))
        return calls

    def watch(self, connection: Connection, events: int) -> None:
        self._selector.modify(connection.stream, events, connection)

    def drop(self, connection: Connection) -> None:
        if connection.stream.fileno() >= 0:
            self._selector.unregister(connection.stream)
            connection.stream.close()
            self._open_by_uid[connection.user.uid] -= 1

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        for key in list(self._selector.get_map().values()):
            if key.data:
                self.drop(key.data)
        self._listener.close()
        self._selector.close()

    def _accept(self) -> None:
        with suppress(OSError):
            for _ in range(_ACCEPTS_PER_TURN):
                stream, _ = self._listener.accept()
                stream.setblocking(False)
                peer = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                uid = _CREDENTIALS.unpack(peer)[1]
                connection = Connection(self, stream, user_of(uid))
                self._selector.register(stream, selectors.EVENT_READ, connection)
                self._open_by_uid[uid] += 1
                if self._open_by_uid[uid] > self._most_for_one_user:
                    limit = self._most_for_one_user
                    connection.refuse(CoschedError(f"you already have {limit} commands connected"))
