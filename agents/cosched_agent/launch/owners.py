"""Looks jobs' owners up in threads, since the name service may be a server that never answers."""

import socket
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

from cosched_agent.supervisor.owner import Owner
from cosched_agent.supervisor.plan import LAUNCH_TIMEOUT_S

# A stream of short jobs asks the name service once a second.
_REMEMBERED_S = 1


class Owners:
    def __init__(self) -> None:
        # Each uid's latest lookup, and when it began.
        self._lookups: dict[int, tuple[Future[Owner], float]] = {}
        self._answered, self._wake = socket.socketpair(type=socket.SOCK_DGRAM)
        self._wake.setblocking(False)

    def fileno(self) -> int:
        """Becomes readable when a lookup has ended. Then call `acknowledge`."""
        return self._answered.fileno()

    def acknowledge(self) -> None:
        self._answered.recv(1)

    def ask(self, uid: int) -> Future[Owner]:
        """Starts a lookup, unless there is a recent answer or one that is still worth awaiting."""
        if uid in self._lookups:
            lookup, began = self._lookups[uid]
            if time.monotonic() - began < (_REMEMBERED_S if lookup.done() else LAUNCH_TIMEOUT_S):
                return lookup
        self._lookups[uid] = (lookup := Future()), time.monotonic()
        try:
            threading.Thread(target=self._look_up, args=(uid, lookup), daemon=True).start()
        except RuntimeError as error:
            lookup.set_exception(error)
        return lookup

    def close(self) -> None:
        self._answered.close()
        self._wake.close()

    def _look_up(self, uid: int, lookup: Future[Owner]) -> None:
        try:
            lookup.set_result(Owner.of(uid))
        except OSError as error:
            lookup.set_exception(error)
        with suppress(OSError):
            self._wake.send(b"!")
