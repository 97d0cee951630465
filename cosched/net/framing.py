"""The Unix socket's wire format: a four-byte length, then that much MessagePack."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

HEADER = struct.Struct("!I")
_MAX_ADDRESS_BYTES = 107


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """A name for the path that fits in `sockaddr_un`, however deep its folder is."""
    if len(os.fsencode(path)) <= _MAX_ADDRESS_BYTES:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def is_served(path: Path) -> bool:
    """The file alone proves nothing, since a killed process leaves it behind."""
    try:
        with socket.socket(socket.AF_UNIX) as trial, socket_address(path) as address:
            trial.setblocking(False)
            trial.connect(address)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return True
