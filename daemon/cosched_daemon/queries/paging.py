"""Splits large replies into time slices and pages, so that no query stalls the daemon's loop."""

import struct
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import msgspec
from msgspec import Raw

from cosched.protocol.calls import MAX_MESSAGE_BYTES

SLICE_S = 0.02

T = TypeVar("T")

# An unfinished reply. Each step works for one slice, and the state may change between steps.
Work = Iterator[None]
_ENCODER = msgspec.msgpack.Encoder()
# How MessagePack begins a list: a type, and the number of items.
_LIST_HEAD, _LIST_TYPE = struct.Struct("!BI"), 0xDD


def time_sliced(items: Iterable[T]) -> Iterator[T]:
    """Yields items until the caller has spent `SLICE_S`. The first is free: it may set up."""
    ends_at = None
    for item in items:
        yield item
        if ends_at is None:
            ends_at = time.monotonic() + SLICE_S
        elif time.monotonic() > ends_at:
            return


class EncodedList:
    """Encodes a list item by item into one buffer, whose memory is given back when it is freed."""

    def __init__(self) -> None:
        self._buffer, self._count = bytearray(_LIST_HEAD.size), 0

    def add(self, item: object) -> None:
        _ENCODER.encode_into(item, self._buffer, -1)
        self._count += 1

    def whole(self) -> Raw:
        _LIST_HEAD.pack_into(self._buffer, 0, _LIST_TYPE, self._count)
        return Raw(self._buffer)


class Page:
    """Collects encoded items, up to the size limit of one message."""

    def __init__(self) -> None:
        self.items: list[Raw] = []
        self._bytes = 0

    def add(self, item: object) -> bool:
        """Returns False if the page is full. The first item always fits."""
        self._bytes += len(encoded := _ENCODER.encode(item))
        if self.items and self._bytes > MAX_MESSAGE_BYTES:
            return False
        self.items.append(Raw(encoded))
        return True
