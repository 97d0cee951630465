"""The transports, as `Router`, `Uplink` and `LocalServer` present them.

It is worse than TCP: messages of one connection are lost, repeated and reordered too, and may
arrive after it has closed. Each is really encoded and decoded.
"""

from itertools import count

import msgspec

from cosched.protocol import link
from cosched_daemon.agents.router import Sender

_encode = msgspec.msgpack.Encoder().encode
_UPWARD = msgspec.msgpack.Decoder(link.Upward)
_DOWNWARD = msgspec.msgpack.Decoder(link.Downward)
_LONGEST_DELAY_S = 4


class Cable:
    """Between one machine and the daemon's. It outlives the processes at both ends."""

    def __init__(self, timeline, head, peer):
        self.timeline, self.head, self.peer = timeline, head, peer
        # How many partitions hold back each direction.
        self.cuts = {"up": 0, "down": 0}
        # How many messages have been dropped or long delayed.
        self.losses = 0
        self._latest = {"up": 0.0, "down": 0.0}

    def carry(self, direction, message, arrive, *arguments):
        timeline, name = self.timeline, self.peer.name
        data = _encode(message)
        timeline.absorb(data)
        if isinstance(message, link.Heartbeat):
            timeline.reached["heartbeat"] += 1
        elif isinstance(message, link.Welcome) and message.heartbeat_s > link.REPORT_INTERVAL_S:
            timeline.reached["rare heartbeats"] += 1
        elif isinstance(message, link.LaunchOrder) and message.roster:
            timeline.reached["roster"] += 1
        if self.cuts[direction]:
            timeline.note("message lost to a partition", name, message)
        elif timeline.strikes("message dropped", name, message):
            self.losses += 1
        else:
            at = max(self._latest[direction], timeline.now + 0.002 * timeline.rng.random())
            self._latest[direction] = at + 1e-6
            if timeline.strikes("message delayed", name, message):
                self.losses += 1
                timeline.within(_LONGEST_DELAY_S, arrive, data, *arguments)
            elif timeline.strikes("message reordered", name, message):
                timeline.within(0.05, arrive, data, *arguments)
            else:
                timeline.after(at - timeline.now, arrive, data, *arguments)
            if timeline.strikes("message repeated", name, message):
                timeline.within(_LONGEST_DELAY_S, arrive, data, *arguments)


class Uplink:
    """One process's end of a cable."""

    def __init__(self, cable, wake):
        self.cable, self._wake = cable, wake
        self.connected, self.awaits_standby, self.problem = False, False, "no answer"
        self._router = self._sender = None
        self._inbox, self._changed, self._closed = [], False, False

    def send(self, message):
        if self.connected:
            self.cable.carry("up", message, self._router.arrive, self._sender)
        return self.connected

    def receive(self):
        messages, self._inbox = self._inbox, []
        return messages

    def changed(self):
        changed, self._changed = self._changed, False
        return changed

    def retry(self):
        head = self.cable.head
        if not self.connected and head.listening and not any(self.cable.cuts.values()):
            self._router, self._sender = head.router, head.router.accept(self)
            self.connected = self._changed = True

    def arrive(self, data):
        if not self._closed:
            self._inbox.append(message := _DOWNWARD.decode(data))
            self.cable.timeline.trace("to", self.cable.peer.name, message)
            self._wake()

    def sever(self, noticed_within_s):
        """Each end notices in its own time."""
        if self.connected:
            self.cable.timeline.within(noticed_within_s, self._router.hang_up, self._sender)
            self.cable.timeline.within(noticed_within_s, self.hang_up, self._sender)

    def hang_up(self, sender):
        if self.connected and sender is self._sender and not self._closed:
            self.connected, self._changed = False, True
            self._wake()

    def close(self, noticed_within_s):
        self.sever(noticed_within_s)
        self._closed = True


class Router:
    """One run of the daemon's socket. Like the kernel, it reuses the lowest free descriptor."""

    keys_version = 0

    def __init__(self, timeline, wake, before_send):
        self._timeline, self._wake, self._before_send = timeline, wake, before_send
        self._open = {}
        self._serials = count()
        self._inbox, self._hung_up, self._closed = [], set(), False

    def accept(self, uplink):
        taken = {sender.descriptor for sender, _ in self._open.values()}
        descriptor = next(number for number in count() if number not in taken)
        peer, serial = uplink.cable.peer, next(self._serials)
        sender = Sender(peer, peer.name.encode(), b"%d" % serial, descriptor, serial)
        self._open[sender.route] = sender, uplink
        return sender

    def arrive(self, data, sender):
        if not self._closed:
            self._inbox.append((sender, message := _UPWARD.decode(data)))
            self._timeline.trace("from", sender.peer.name, sender.serial, message)
            self._wake()

    def hang_up(self, sender):
        if self._open.pop(sender.route, None):
            self._timeline.trace("closed", sender.peer.name, sender.serial)
            self._hung_up.add(sender.descriptor)
            self._wake()

    def closed_connections(self):
        descriptors, self._hung_up = self._hung_up, set()
        return descriptors

    def receive(self):
        messages, self._inbox = self._inbox, []
        return messages

    def send(self, route, message):
        self._before_send()
        if route in self._open:
            _, uplink = self._open[route]
            uplink.cable.carry("down", message, uplink.arrive)
        return route in self._open

    def admits(self, sender):
        return True

    def reload_peers(self):
        pass

    def complain(self, problem, *_):
        self._timeline.trace("the daemon complains", problem)

    def close(self):
        self._closed = True
        for sender, uplink in self._open.values():
            self._timeline.within(0.01, uplink.hang_up, sender)
        self._open.clear()


class CommandSocket:
    """A Unix socket, which loses nothing while its server lives."""

    def __init__(self):
        self.calls = []

    def receive(self):
        calls, self.calls = self.calls, []
        return calls
