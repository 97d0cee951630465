"""Unix socket helpers, and the wire format: a four-byte length, then that much MessagePack."""

import _socket  # `socket` would add a twentieth to the time that a command takes.
import os
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from pathlib import Path  # As slow to import as `socket`.

HEADER = struct.Struct("!I")
_CREDENTIALS = struct.Struct("iII")
_MAX_ADDRESS_BYTES = 107


def frame(message: object) -> bytearray:
    """Encode in place, since an answer may be tens of megabytes."""
    msgspec.msgpack.Encoder().encode_into(message, data := bytearray(HEADER.size), HEADER.size)
    HEADER.pack_into(data, 0, len(data) - HEADER.size)
    return data


@contextmanager
def socket_address(path: "str | Path") -> Iterator[str]:
    """Yield an address for the path that fits in `sockaddr_un`, however deep its folder is."""
    if len(os.fsencode(path)) <= _MAX_ADDRESS_BYTES:
        yield str(path)
        return
    folder = os.open(os.path.dirname(path) or os.curdir, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


def listen_at(listener: _socket.socket, path: "Path") -> None:
    """Listen at `path` for any user, replacing a socket file that is already there."""
    if path.is_socket():
        path.unlink()
    with socket_address(path) as address:
        listener.bind(address)
    # The folder's mode is what makes a personal cluster private.
    path.chmod(0o666)
    listener.listen(4096)


def peer_of(stream: _socket.socket) -> tuple[int, int]:
    """Return the pid and uid of the process at the other end, as the kernel gives them."""
    peer = stream.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(peer)[:2]


def is_served(path: "Path") -> bool:
    """Whether a process listens there. A killed process leaves its socket file behind."""
    try:
        with closing(_socket.socket(_socket.AF_UNIX)) as trial, socket_address(path) as address:
            trial.setblocking(False)
            trial.connect(address)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return True
