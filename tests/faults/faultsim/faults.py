"""What goes wrong in a run. Each seed picks some kinds of fault and leaves the others out."""

from cosched.protocol import calls
from faults.faultsim.head import COMMIT_FAULTS

# The highest chance of each in a light run, whenever the moment for it comes.
ODDS = {
    "message dropped": 0.2,
    "message repeated": 0.2,
    "message delayed": 0.2,
    "message reordered": 0.5,
    **dict.fromkeys(COMMIT_FAULTS, 0.06),
    "agent killed before making a folder": 0.15,
    "agent killed before a fork": 0.15,
    "agent killed before sending a plan": 0.15,
    "agent killed after telling a supervisor": 0.15,
    "agent killed before discarding a folder": 0.15,
    "supervisor slow": 0.2,
    "supervisor killed mid-step": 0.05,
    "process cannot be killed": 0.15,
    "job cannot be prepared": 0.2,
    "fork fails": 0.2,
    "spool full": 0.2,
    "claim cannot be written": 0.15,
    "exit cannot be written": 0.3,
}
# These come at a time of their own. Each names a method, which returns False if it found no target.
BLOWS = {
    "daemon killed between turns": "_kill_daemon",
    "daemon paused": "_pause_daemon",
    "agent killed between turns": "_kill_agent",
    "agent paused": "_pause_agent",
    "gateway killed": "_kill_gateway",
    "clock jumps": "_jump",
    "connection reset": "_reset",
    "partition": "_partition",
    "supervisor killed": "_kill_supervisor",
    "node reboots": "_reboot",
    "node drained": "_drain",
    "long partition": "_cut_off",
    "node hangs": "_hang",
    "node dies": "_die",
    "node set down": "_set_down",
    "node lacks a mount": "_unmount",
    "GPU fails or is taken": "_spoil_gpu",
}
# All but these can hold up a start, an ending or a thaw, and so lengthen a freeze.
DELAYING = {*ODDS, *BLOWS} - {
    "message repeated",
    "gateway killed",
    "node drained",
    "node lacks a mount",
    "GPU fails or is taken",
}


class Faults:
    def __init__(self, timeline, head, gateway, nodes, users):
        self._timeline, self._rng = timeline, timeline.rng
        self._head, self._gateway, self._nodes, self._users = head, gateway, nodes, users

    def unleash(self, seconds):
        """Many kinds lightly, or a few heavily, which is what makes them coincide."""
        rng, timeline = self._rng, self._timeline
        share, weight = rng.choice(((0.1, 1), (0.25, 1), (0.5, 1), (0.15, 3)))
        for kind in [kind for kind in (*ODDS, *BLOWS) if rng.random() < share]:
            if kind in ODDS:
                timeline.odds[kind] = ODDS[kind] * (rng.random() + (weight - 1) / 2)
            else:
                for _ in range(weight * rng.randint(1, 2)):
                    timeline.within(seconds, self._strike, kind)

    def cease(self):
        """Partitions and pauses that have begun run their course."""
        self._timeline.odds = {}
        for node in self._nodes:
            node.lacks_mount = False
            node.gpu_faults.clear()
            node.strangers_mib.clear()

    def _strike(self, name):
        node = self._rng.choice(self._nodes)
        self._timeline.trace(name, node.name)
        if getattr(self, BLOWS[name])(node) is not False:
            self._timeline.reached[name] += 1

    def _kill_daemon(self, _):
        self._head.crash()

    def _pause_daemon(self, _):
        self._head.pause(self._rng.uniform(0.5, 6))

    def _kill_agent(self, node):
        node.crash()

    def _pause_agent(self, node):
        node.truth.given_up.add(node)
        node.pause(self._rng.uniform(0.5, 6))

    def _kill_gateway(self, _):
        self._gateway.crash()

    def _reset(self, node):
        node.uplink.sever(1)

    def _drain(self, node):
        self._users.administer(calls.Maintain("drain", (node.name,)))

    def _jump(self, node):
        machine = self._rng.choice((self._head, node))
        machine.skew_s += self._rng.choice((-1, 1)) * self._rng.choice((5, 3600, 400 * 86_400))

    def _partition(self, node):
        node.truth.given_up.add(node)
        self._cut(self._rng.choice((node, node, self._gateway)), self._rng.uniform(0.5, 7))

    def _cut_off(self, node):
        node.truth.given_up.add(node)
        self._cut(node, self._rng.uniform(10, 50))

    def _hang(self, node):
        node.truth.given_up.add(node)
        node.hang(self._rng.choice((5, 30)) * self._rng.uniform(0.3, 1))

    def _die(self, node):
        node.truth.given_up.add(node)
        node.reboot(self._rng.uniform(10, 50))

    def _set_down(self, node):
        """The administrator powers it off first, unless it answers."""
        node.truth.given_up.add(node)
        head = self._head
        node.spared_power_off = head.listening and node.name in head.service._sessions.by_node
        if not node.spared_power_off:
            node.reboot(10)
        self._users.administer(calls.Maintain("down", (node.name,)))

    def _unmount(self, node):
        node.lacks_mount = node.lacked_mount = True

    def _cut(self, machine, seconds):
        rng, cuts = self._rng, machine.cable.cuts

        def change(directions, by):
            for direction in directions:
                cuts[direction] += by

        directions = rng.choice((["up"], ["down"], ["up", "down"]))
        change(directions, 1)
        self._timeline.after(seconds, change, directions, -1)
        if rng.random() < 0.5:
            machine.uplink.sever(seconds)

    def _kill_supervisor(self, node):
        supervisors = [each for node in self._nodes for each in node.supervisors.values()]
        return bool(supervisors) and self._rng.choice(supervisors).kill()

    def _reboot(self, node):
        down_s = self._rng.choice((0.5, 4)) * self._rng.uniform(0.1, 1)
        node.reboot(down_s)
        if self._rng.random() < 0.3:
            self._timeline.within(down_s, self._remove, node)

    def _remove(self, node):
        """The administrator has seen that it is off."""
        self._timeline.note("node written off", node.name)
        for attempt in node.disk:
            node.truth.mishap(attempt)
        self._users.administer(calls.Maintain("remove", (node.name,)))

    def _spoil_gpu(self, node):
        if not node.hardware.gpus:
            return False
        uuid = self._rng.choice(node.hardware.gpus).uuid
        node.truth.blemished.add(node)
        if self._rng.random() < 0.5:
            node.gpu_faults[uuid] = "it has fallen off the bus"
        else:
            node.strangers_mib[uuid] = 15_000
        return True
