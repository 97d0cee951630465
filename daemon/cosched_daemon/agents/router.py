"""The daemon's ZeroMQ socket for agents and gateways. Only keys in the peers folder may connect.

Each message is attributed by the key that sent it, which is looked up again every time, so
deleting a peer's file also silences a connection that is already open.
"""

import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import zmq

from cosched.base.errors import BadInputError, CoschedError
from cosched.net.keys import KeyPair, Peer, read_peers
from cosched.net.uplink import events_of, has_input, tune
from cosched.protocol import link
from cosched.protocol.calls import Reply, decode
from cosched_daemon.log import audit
from cosched_daemon.log.rate_limit import LogRateLimit

log = logging.getLogger(__name__)

_UPWARD = msgspec.msgpack.Decoder(link.Upward)
_BATCH = 512
# A live peer pings every five seconds, and so is never probed.
_PROBE_AFTER_S, _DEAD_AFTER_S = 8, 15
_MONITOR = "inproc://closed"
# pyzmq has no name for this option of a context.
_ZERO_COPY_RECV = 10
# As plain numbers, since arithmetic on an enum is slow.
_NO_WAIT, _MORE_NO_WAIT = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)


class Sender(NamedTuple):
    peer: Peer
    key: bytes
    route: bytes
    # The connection's descriptor, which is all that ZeroMQ says about one that closes.
    descriptor: int
    # Higher for a connection that was admitted later.
    serial: int = 0


class Router:
    def __init__(self, address: str, key: KeyPair, peers_dir: Path) -> None:
        self._address = address
        self.public_key = key.public
        # Goes up whenever a key may have been revoked.
        self.keys_version = 0
        self._elastic_peers: dict[bytes, Peer] = {}
        self._peers_dir = peers_dir
        self._peers_version: int | None = None
        self._rate_limit = LogRateLimit("warnings")
        self._refusals = audit.Refusals()
        self._peers = self._read_peers()
        self._admitted = 0
        self._context = zmq.Context()
        # Or a connection gets a new read buffer whenever a message still refers to its last. Those
        # scatter over the heap, and make the unused parts of every connection's queues resident.
        with suppress(zmq.ZMQError):  # ZeroMQ before 4.3 lacks the option.
            self._context.set(_ZERO_COPY_RECV, 0)
        # Before the bind: CURVE without a ZAP handler admits anyone who knows the public key.
        self._zap = self._context.socket(zmq.REP)
        self._zap.bind("inproc://zeromq.zap.01")
        self._socket = self._context.socket(zmq.ROUTER)
        tune(self._socket)
        # The kernel finds dead peers. ZeroMQ's own pings would search a list of every connection's
        # timers for each answer.
        self._socket.tcp_keepalive = 1
        self._socket.tcp_keepalive_idle, self._socket.tcp_keepalive_intvl = _PROBE_AFTER_S, 1
        self._socket.tcp_maxrt = 1000 * _DEAD_AFTER_S
        self._socket.ipv6 = address.startswith("[")
        self._socket.curve_server = True
        self._socket.curve_secretkey = key.secret
        self._socket.router_mandatory = True
        self._socket.backlog = 4096
        self._socket.monitor(_MONITOR, zmq.EVENT_DISCONNECTED)
        self._monitor = self._context.socket(zmq.PAIR)
        # Unbounded, or ZeroMQ's I/O thread would block when thousands of nodes drop at once.
        self._monitor.rcvhwm = 0
        self._monitor.connect(_MONITOR)

    def listen(self) -> None:
        try:
            self._socket.bind(f"tcp://{self._address}")
        except zmq.ZMQError as error:
            raise CoschedError(
                f"cannot listen on {self._address}: {zmq.strerror(error.errno or 0)}; `listen` "
                "takes one of this machine's IP addresses, or *, and a free port"
            ) from None

    def register(self, poller: zmq.Poller) -> None:
        for socket in (self._zap, self._socket, self._monitor):
            poller.register(socket, zmq.POLLIN)

    def closed_connections(self) -> set[int]:
        return {descriptor for _, descriptor in events_of(self._monitor)}

    def receive(self) -> list[tuple[Sender, link.Upward]]:
        self._authenticate()
        messages: list[tuple[Sender, link.Upward]] = []
        for _ in range(_BATCH):
            if not has_input(self._socket):
                break
            route, body = self._socket.recv(), self._socket.recv(copy=False)
            more = body.more
            while more:
                more = self._socket.recv(copy=False).more
            key_hex, serial = str(body["User-Id"]).split()
            key = bytes.fromhex(key_hex)
            peer = self._peers.get(key) or self._elastic_peers.get(key)
            if peer is None:
                self._refusals.record("connect", link.REVOKED, key=key.hex())
                self.send(route, link.Refused(link.REVOKED))
                continue
            try:
                sender = Sender(peer, key, route, int(body.get(zmq.SRCFD)), int(serial))
                messages.append((sender, decode(_UPWARD, body.bytes)))
            except BadInputError as error:
                self.complain(f"from {peer.name}: {error}", peer.name)
        return messages

    def send(self, route: bytes, message: link.Downward) -> bool:
        """Send without blocking. Return False if the peer is gone or far behind."""
        if len(body := msgspec.msgpack.encode(message)) > link.MAX_FRAME_BYTES:
            # The peer would close the connection, which all of its users share.
            self.complain(f"a {type(message).__name__} of {len(body)} bytes is too large to send")
            return False
        try:
            self._socket.send(route, _MORE_NO_WAIT)
            self._socket.send(body, _NO_WAIT)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return False
        return True

    def admits(self, sender: Sender) -> bool:
        return (self._peers.get(sender.key) or self._elastic_peers.get(sender.key)) == sender.peer

    @property
    def elastic_peers(self) -> dict[bytes, Peer]:
        """The keys made for elastic nodes, accepted beside the folder's while those are on."""
        return self._elastic_peers

    @elastic_peers.setter
    def elastic_peers(self, peers: dict[bytes, Peer]) -> None:
        self.keys_version += peers != self._elastic_peers
        self._elastic_peers = peers

    def reload_peers(self) -> None:
        """Reread the peers folder if a file was added, replaced or removed."""
        self._rate_limit.tick()
        self._refusals.tick()
        try:
            version = self._peers_dir.stat().st_mtime_ns
        except OSError as error:
            self.complain(f"cannot read {self._peers_dir}: {error.strerror}")
            version = 0
        if version != self._peers_version:
            # A second change within the clock's resolution would leave the time as it is.
            self._peers_version = version if abs(time.time_ns() - version) > 10**9 else None
            before, self._peers = self._peers.items(), self._read_peers()
            self.keys_version += 1
            for action, keys in (
                ("revoke-key", before - self._peers.items()),
                ("admit-key", self._peers.items() - before),
            ):
                for key, peer in sorted(keys):
                    audit.record(action, peer=peer.name, role=peer.role, key=key.hex())

    def complain(self, problem: str, source: str = "") -> None:
        """Log a warning, rate-limited since a peer can repeat or vary it at will."""
        if self._rate_limit.allows(source, problem):
            log.warning("%s", problem)

    def close(self) -> None:
        self._socket.disable_monitor()
        self._context.destroy(linger=0)

    def _read_peers(self) -> dict[bytes, Peer]:
        peers, problems = read_peers(self._peers_dir)
        for problem in problems:
            self.complain(problem)
        return peers

    def _authenticate(self) -> None:
        for count in range(_BATCH):
            if not has_input(self._zap):
                break
            version, sequence, _, host, _, mechanism, *credentials = self._zap.recv_multipart()
            key = credentials[0] if mechanism == b"CURVE" else b""
            if not count:
                self.reload_peers()
            if key in self._peers or key in self._elastic_peers:
                self._admitted += 1
                response = [b"200", b"OK", f"{key.hex()} {self._admitted}".encode()]
            else:
                response = [b"400", b"unknown key", b""]
                why = f"refused the unknown key {key.hex()}"
                self._refusals.record("connect", why, address=host.decode())
            self._zap.send_multipart([version, sequence, *response, b""])


class RemoteAsker(NamedTuple):
    """Replies to a command on another node, through its gateway or agent."""

    router: Router
    route: bytes
    ticket: str

    def reply(self, reply: Reply) -> None:
        self.router.send(self.route, link.Answer(self.ticket, reply))
