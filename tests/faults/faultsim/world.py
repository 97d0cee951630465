"""One run: a small cluster, a storm of work and faults, and then calm until all has drained."""

import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from msgspec.structs import replace

from cosched.config.settings import DaemonSettings
from cosched.model.spec import JobId
from cosched.protocol import calls
from cosched_daemon.agents import silence
from cosched_daemon.heap import gc_paused
from cosched_daemon.plugins import node_health
from faults.faultsim.edges import simulated_edges
from faults.faultsim.faults import DELAYING, Faults
from faults.faultsim.fencer import Fencer
from faults.faultsim.head import Disk, Gateway, Head
from faults.faultsim.node import Node
from faults.faultsim.rules import Rules
from faults.faultsim.timeline import Timeline, Violation
from faults.faultsim.truth import Truth, require
from faults.faultsim.users import ADMIN, FIRST_JOBS, USERS, Users

_STORM_S = 7
_MOST_CALM_S = 200
_SETTINGS = DaemonSettings(
    admins=(ADMIN.name,),
    gateway_admins=(ADMIN.name,),
    # Short, so that a few seconds hold what takes a real cluster hours.
    grace=1,
    node_timeout=4,
    max_frozen=4,
    idle_window=1,
    gpu_idle_window=1,
    interference_guard=False,
)


class World:
    def __init__(self, seed, disk):
        self.seed, self.violation, self.staged = seed, None, None
        timeline = self.timeline = Timeline(seed)
        bounds_s = int(_SETTINGS.max_frozen), int(_SETTINGS.grace)
        truth = self._truth = Truth(timeline, *bounds_s, DELAYING)
        settings = replace(_SETTINGS, fence_command=Path("/fence") if seed % 3 == 0 else None)
        # Heartbeats are as rare as `node_timeout` lets them be: see `simulation`.
        if seed % 5 == 4:
            settings = replace(settings, node_timeout=12)
        if seed % 4 == 2:
            truth.rules = Rules(timeline, USERS)
            settings = truth.rules.added_to(settings)
        self.head = Head(timeline, truth, settings, disk)
        self._gateway = Gateway(timeline, self.head)
        gpus = timeline.rng.choice(((2, 0), (1, 1), (2, 1), (1, 0), (2, 1, 0)))
        self.nodes = [Node(timeline, truth, self.head, f"n{i}", n) for i, n in enumerate(gpus)]
        truth.nodes = {node.name: node for node in self.nodes}
        self.users = Users(timeline, truth, self.head, self._gateway)
        self._faults = Faults(timeline, self.head, self._gateway, self.nodes, self.users)
        disk.wipe(timeline.token_hex(8))

    def run(self, script):
        try:
            for process in (self.head, self._gateway, *self.nodes):
                process.start()
                self.timeline.run_for(0.02)
            (script or World._storm)(self)
            self._calm()
        except Violation as violation:
            self.violation = violation
        except Exception:
            self.violation = Violation("bug", traceback.format_exc())
        finally:
            self.head.end()

    def report(self, steps=40):
        history = self.timeline.steps
        lines = [
            f"{at:8.3f}  {what} {' '.join(map(str, about))}"[:400]
            for at, what, about in history[max(0, len(history) - steps) :]
        ]
        if self.violation is None:
            return "\n".join([*lines, f"seed {self.seed} passed"])
        replay = f'make test-faults ARGS="--seed {self.seed}"'
        if self.staged:
            replay = f"this test, which stages {self.staged}"
        return "\n".join([*lines, f"seed {self.seed}: {self.violation}", f"replay: {replay}"])

    def _storm(self):
        timeline, users, rng = self.timeline, self.users, self.timeline.rng
        self._faults.unleash(_STORM_S)
        for _ in range(FIRST_JOBS):
            timeline.within(0.2, users.submit)
        for _ in range(rng.randint(3, 6)):
            timeline.after(0.2 + 4 * rng.random(), users.submit)
        for _ in range(rng.choice((0, 3, 8))):
            timeline.within(_STORM_S, users.meddle)
        for _ in range(8 * (self.seed % 4 == 2)):
            timeline.within(_STORM_S, users.intervene)
        timeline.within(_STORM_S, users.look)
        timeline.run_for(_STORM_S + rng.choice((0, 2)))

    def _calm(self):
        self._faults.cease()
        self.timeline.trace("faults cease")
        for second in range(_MOST_CALM_S):
            if self.head.store:
                waiting = self.head.store.numbers_after(0, calls.PAGE, ended_too=False)
                if not waiting and not any(n.disk or n.supervisors for n in self.nodes):
                    break
                if second % 3 == 0:
                    self._let_go(waiting)
                if second % 3 == 2 and self._truth.rules:
                    keys = (self._truth.rules.lift_budget(),)
                    self.users.administer(calls.ChangeRule("set", "account", "lab", keys))
            self.timeline.run_for(1)
        else:
            left = {node.name: list(map(str, node.disk)) for node in self.nodes}
            raise Violation("progress", f"jobs {waiting} never end, or {left} are never removed")
        require(not any(node.processes for node in self.nodes), 5, "processes are left")
        self._truth.check_nothing_is_lost(self.head.store)

    def _let_go(self, numbers):
        """Only what is held up, since these calls also wake a queue that overslept."""
        for record in self.head.store.nodes():
            if record.drain_reason or record.start_faults:
                self.users.administer(calls.Maintain("resume", (record.name,)))
        for job in self._truth.jobs.values():
            verbs = {verb for verb, _ in job.asked}
            if job.number in numbers and (job.spec.hold or verbs & {"hold", "suspend"}):
                stored = self.head.store.job(job.number)
                if any(task.suspended for task in stored.live.values()):
                    self.users.administer(calls.Control("resume", (JobId(job.number),)))
                if stored.held or stored.record.held_by:
                    self.users.administer(calls.Control("release", (JobId(job.number),)))


@contextmanager
def simulation():
    """Yields a function that runs a seed to its `World`.

    A test may add faults that are `planned` by commit number, or replace the storm by a `script`.
    """
    with ExitStack() as stack:
        follow = stack.enter_context(simulated_edges())
        stack.enter_context(patch.object(silence, "_HEARTBEATS_PER_S", 0.01))
        stack.callback((disk := Disk()).discard)

        def run(seed, planned=(), script=None):
            world = World(seed, disk)
            world.head.planned, world.staged = dict(planned), planned or script
            follow(world.timeline)
            with patch.object(node_health, "Fencer", lambda: Fencer(world)), gc_paused():
                world.run(script)
            return world

        yield run
