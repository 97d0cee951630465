"""A supervisor's end of its socket. It sends its state to each agent that connects."""

import os
import select
import signal
import socket
from collections.abc import Mapping
from functools import partial
from typing import Any

from cosched_agent.supervisor.channel import Channel
from cosched_agent.supervisor.kernel import Call


class Control:
    def __init__(self, listener: socket.socket) -> None:
        self.terminated = False
        # It has had a SIGCONT, so someone may have stopped it. The reader clears this.
        self.continued = False
        self._wakeup, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self._terminate)
        signal.signal(signal.SIGCONT, self._continue)
        self._listener = listener
        self._channel = Channel(listener.accept()[0])
        self._state: dict[str, object] = {"pid": os.getpid(), "phase": "starting"}

    @property
    def agent_is_gone(self) -> bool:
        return self._channel.ended

    def first_messages(self, timeout_s: float | None = None) -> list[dict[str, Any]]:
        """Waits for an attempt's plan or sweep order, and returns it with what follows it.

        Returns nothing if the agent that made this supervisor has hung up. Orders that came too
        late for the last attempt are dropped.
        """
        self._state = {"pid": os.getpid(), "phase": "starting"}
        poller = select.poll()
        poller.register(self._channel.stream, select.POLLIN)
        poller.register(self._wakeup, select.POLLIN)
        while not (self._channel.ended or self.terminated):
            if not (ready := dict(poller.poll(timeout_s and timeout_s * 1000))):
                break
            if self._wakeup in ready:
                os.read(self._wakeup, 4096)
            messages = self._channel.receive()
            for position, message in enumerate(messages):
                if "plan" in message or "sweep" in message:
                    return messages[position:]
        return []

    def wait(
        self, timeout_s: float, pipe: int | None = None, events: int = select.POLLIN
    ) -> list[dict[str, Any]]:
        """Waits for the agent's messages. Returns early for a signal, or `events` on `pipe`."""
        channel = self._channel
        poller = self._poller()
        if pipe is not None:
            poller.register(pipe, events)
        ready = {fd for fd, found in poller.poll(timeout_s * 1000) if found != select.POLLOUT}
        if self._wakeup in ready:
            os.read(self._wakeup, 4096)
        channel.flush()
        messages = channel.receive() if channel.stream.fileno() in ready else []
        if self._listener.fileno() in ready:
            channel.stream.close()
            self._channel = Channel(self._listener.accept()[0])
            self._channel.send(self._state)
        return messages

    def resting(self, timeout_s: float) -> Call:
        """Returns a call that sleeps until `wait` has something to do, and reads nothing."""
        return partial(self._poller().poll, max(0, timeout_s) * 1000)

    def remember(self, **state: object) -> None:
        """Updates the state, to be sent with the next announcement."""
        self._state |= state

    def announce(self, **state: object) -> None:
        self._state |= state
        self.send(self._state)

    def send(self, message: Mapping[str, object]) -> None:
        self._channel.send(message)

    def _poller(self) -> "select.poll":
        # Not select(): a job with many steps takes descriptors past what that can name.
        poller, channel = select.poll(), self._channel
        poller.register(self._listener, select.POLLIN)
        poller.register(self._wakeup, select.POLLIN)
        if not channel.ended:
            poller.register(channel.stream, select.POLLIN | select.POLLOUT * bool(channel.unsent))
        return poller

    def _terminate(self, *_: object) -> None:
        self.terminated = True

    def _continue(self, *_: object) -> None:
        self.continued = True
