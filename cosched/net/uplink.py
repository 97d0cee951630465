"""An agent's or gateway's CURVE connection to the daemon. It reconnects by itself."""

import logging
from contextlib import suppress

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from cosched.core.errors import BadInputError
from cosched.net import link
from cosched.net.calls import decode
from cosched.net.keys import KeyPair

log = logging.getLogger(__name__)

_DOWNWARD = msgspec.msgpack.Decoder(link.Downward)
_BATCH = 256
_WRONG_KEYS = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_WATCHED = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_DISCONNECTED
    | _WRONG_KEYS
)


def tune(socket: zmq.Socket[bytes]) -> None:
    """The options that both ends share."""
    socket.linger = 0
    socket.maxmsgsize = link.MAX_FRAME_BYTES
    socket.sndhwm = 10_000
    socket.heartbeat_ivl = 5_000
    socket.heartbeat_timeout = 20_000


class Uplink:
    def __init__(self, address: str, daemon_key: bytes, key: KeyPair) -> None:
        self.connected = False
        self.problem = f"no answer from {address}"
        self._address = address
        self._refused = False
        self._context = zmq.Context()
        self.socket = self._context.socket(zmq.DEALER)
        tune(self.socket)
        self.socket.ipv6 = address.startswith("[")
        self.socket.curve_serverkey = daemon_key
        self.socket.curve_publickey = key.public
        self.socket.curve_secretkey = key.secret
        # Nothing is queued for a daemon that is away: it would be stale on arrival.
        self.socket.immediate = True
        self.socket.reconnect_ivl_max = 1000
        self.monitor = self.socket.get_monitor_socket(_WATCHED)
        self.socket.connect(f"tcp://{address}")

    def send(self, message: link.Upward) -> bool:
        try:
            self.socket.send(msgspec.msgpack.encode(message), zmq.DONTWAIT)
        except zmq.Again:
            return False
        return True

    def receive(self) -> list[link.Downward]:
        messages = []
        with suppress(zmq.Again):
            for _ in range(_BATCH):
                try:
                    messages.append(decode(_DOWNWARD, self.socket.recv(zmq.DONTWAIT)))
                except BadInputError as error:
                    log.warning("from the daemon: %s", error)
        return messages

    def changed(self) -> bool:
        """Read the monitor. True if the connection was made or broken, even if both."""
        changed = False
        while self.monitor.poll(0):
            event = recv_monitor_message(self.monitor)["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.connected = changed = True
                self.problem = ""
                log.info("connected to the daemon at %s", self._address)
            elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                self._refused = True
                self._note("the daemon does not admit this key; run `cosched node add` there")
            elif event & _WRONG_KEYS:
                self._note(f"the handshake with {self._address} failed; is daemon_key right?")
            elif self.connected:
                self.connected, changed = False, True
                self._note(f"no answer from {self._address}")
        return changed

    def retry(self) -> None:
        """Call now and then: ZeroMQ gives up for good on a daemon that has refused the key."""
        if self._refused and not self.connected:
            self._refused = False
            with suppress(zmq.ZMQError):
                self.socket.disconnect(f"tcp://{self._address}")
            self.socket.connect(f"tcp://{self._address}")

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _note(self, problem: str) -> None:
        if problem != self.problem:
            self.problem = problem
            log.warning("%s", problem)
