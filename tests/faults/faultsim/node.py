"""A compute node: the real agent, over a modelled disk, supervisors and measurements."""

from pathlib import Path

from cosched.config.settings import AgentSettings
from cosched.model.hardware import Core, Gpu, Hardware
from cosched.model.usage import GpuUsage, NodeUsage
from cosched.net.keys import Peer
from cosched.net.relay import Relay
from cosched.protocol.views import Enforcement
from cosched_agent.agent import Agent
from cosched_agent.controllers import NodeController
from cosched_agent.hardware.machine import Machine
from cosched_agent.launch.planning import Planner
from cosched_agent.launch.runner import Runner
from cosched_agent.monitor.readings import GpuReading, JobReading, Reading
from cosched_agent.spool import FORMAT, Identity
from cosched_agent.supervisor.plan import CLAIM, EXIT
from faults.faultsim.network import Cable, Uplink
from faults.faultsim.process import Process
from faults.faultsim.supervisor import Supervisors
from faults.faultsim.timeline import Crash

CORES = 4
MEMORY_MIB = 8192
GPU_MEMORY_MIB = 40_000
_ENFORCEMENT = Enforcement("cpuset", "cgroup", "device rules", "idle priority")


class Node(Process):
    def __init__(self, timeline, truth, head, name, gpus):
        super().__init__(timeline, name)
        self.truth = truth
        self.cable = Cable(timeline, head, Peer(name=name, role="agent"))
        self.hardware = Hardware(
            cores=tuple(Core(cpu, cpu, cpu // 2) for cpu in range(CORES)),
            memory_mib=MEMORY_MIB,
            gpus=tuple(
                Gpu(
                    uuid=f"{name}-gpu{i}",
                    model="A",
                    memory_mib=GPU_MEMORY_MIB,
                    near_cores=(2 * i, 2 * i + 1),
                )
                for i in range(gpus)
            ),
            emulated=True,
        )
        self.boots = 0
        # For each attempt's folder in the spool, its files.
        self.disk = {}
        self.identity = Identity(FORMAT, "first")
        self.supervisors, self.processes = {}, {}
        # By UUID: GPUs that are broken, and memory that is held outside any job.
        self.gpu_faults, self.strangers_mib = {}, {}
        self.uplink = None
        self.lacks_mount = self.lacked_mount = False
        # It answered when it was last set down, so the administrator left it on.
        self.spared_power_off = False
        self._hangs = 0

    def begin(self):
        settings = AgentSettings(name=self.name, daemon="head:7470", daemon_key=b"")
        machine = Machine(self.hardware, {cpu: cpu for cpu in range(CORES)})
        spool, telemetry = Spool(self), Telemetry(self)
        uplink = self.uplink = Uplink(self.cable, self.wake)
        relay = Relay(None, uplink)
        self.commands = relay._server
        controller = NodeController(
            self.name, self.hardware, takes_fillers=True, foreign_tolerance_mib=1024
        )
        planner = Planner(settings, machine, {"cpu": (2, "/")}, spool)
        runner = Runner(spool, Supervisors(self), planner, telemetry, controller, uplink.send)
        return Agent(settings, machine, _ENFORCEMENT, spool, uplink, relay, runner, telemetry)

    def end(self):
        self.uplink.close(0.01)
        for supervisor in list(self.supervisors.values()):
            supervisor.agent_died()

    def may_crash(self, point):
        if self.timeline.strikes(point, self.name):
            raise Crash

    def wall_time(self):
        return self.timeline.time() - self.timeline.skew_s + self.skew_s

    def hang(self, seconds):
        """All of it stands still, as a paused virtual machine does."""
        self.pause(seconds)
        self._hangs += 1
        for supervisor in self.supervisors.values():
            supervisor.hang()
        self.timeline.after(seconds, self._wake)

    def _wake(self):
        self._hangs -= 1
        for supervisor in [] if self._hangs else list(self.supervisors.values()):
            supervisor.wake()

    def reboot(self, down_s):
        """The power fails, so nobody is told, and what was not synced may be lost."""
        rng = self.timeline.rng
        self.uplink.close(8)
        self.uplink.connected = False
        self.crash(down_s)
        self.boots += 1
        self.truth.blemished.add(self)
        for supervisor in list(self.supervisors.values()):
            supervisor.vanish()
        for processes in list(self.processes.values()):
            self.truth.ended(processes, "lost", None)
        for attempt, files in list(self.disk.items()):
            if EXIT not in files or rng.random() < 0.5:
                self.truth.mishap(attempt)
                files.pop(EXIT, None)
                if rng.random() < 0.5:
                    files.pop(CLAIM, None)
                    if rng.random() < 0.5:
                        del self.disk[attempt]


class _Path(str):
    """In an attempt's folder."""

    def __truediv__(self, name):
        path = _Path(f"{self}/{name}")
        path.files, path.name = self.files, name
        return path

    def __str__(self):
        return self

    def exists(self):
        return self.name in self.files

    def read(self):
        return self.files.get(self.name)


class Spool:
    launcher = Path("/spool/bin/cosched-launch")

    def __init__(self, node):
        self._node = node

    @property
    def identity(self):
        return self._node.identity

    @property
    def incarnation(self):
        return f"boot{self._node.boots}/{self.identity.spool_id}"

    def serve(self, cluster_id, epoch):
        self._node.identity = Identity(FORMAT, self.identity.spool_id, cluster_id, epoch)

    def folder(self, attempt):
        path = _Path(f"/spool/attempts/{attempt}")
        path.files = self._node.disk.get(attempt, {})
        return path

    def make_folder(self, attempt):
        node = self._node
        node.may_crash("agent killed before making a folder")
        if attempt in node.disk:
            raise FileExistsError(str(attempt))
        if node.timeline.strikes("spool full", attempt):
            node.truth.mishap(attempt)
            raise OSError("no space left on device")
        node.disk[attempt] = {}

    def attempts(self):
        return list(self._node.disk)

    def discard(self, attempt):
        self._node.may_crash("agent killed before discarding a folder")
        self._node.disk.pop(attempt, None)


class Telemetry:
    def __init__(self, node):
        self.live_attempts = {}
        self._node, self._timeline = node, node.timeline
        self._due_at = node.timeline.now + 0.9

    def take(self):
        if self._timeline.now < self._due_at:
            return None
        self._due_at = self._timeline.now + 0.9
        jobs = {
            attempt: JobReading(len(processes.cpus) * self._is_busy(processes), 1)
            for attempt, processes in self._node.processes.items()
            if attempt in self.live_attempts
        }
        return self._reading(jobs)

    def read_gpus(self):
        return self._reading({})

    def gpu_faults(self):
        return dict(self._node.gpu_faults)

    def usage(self):
        return NodeUsage(), {}

    def _is_busy(self, processes):
        return self._timeline.now - processes.started_at >= processes.job.idle_s

    def _reading(self, jobs):
        node, gpus = self._node, {}
        for gpu in node.hardware.gpus:
            memory_mib, percent = {}, {}
            for attempt, processes in node.processes.items():
                if gpu.uuid in processes.gpu_milli and attempt in self.live_attempts:
                    memory_mib[attempt] = processes.job.gpu_memory_mib
                    percent[attempt] = 50 * self._is_busy(processes)
            if gpu.uuid in node.strangers_mib:
                memory_mib["stranger"] = node.strangers_mib[gpu.uuid]
            usage = GpuUsage(
                utilisation_percent=min(100, sum(percent.values())),
                memory_mib=sum(memory_mib.values()),
            )
            gpus[gpu.uuid] = GpuReading(usage, memory_mib, percent)
        timeline = self._timeline
        return Reading(timeline.now, timeline.time(), dict(self.live_attempts), jobs, {}, gpus)
