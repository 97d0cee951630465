"""The whole scheduling state. The modules beside this one are the verbs that change it.

A driver calls verbs with the time, then `schedule`, and then carries out `take_effects()`.
A verb that raises has changed nothing.
"""

from dataclasses import dataclass

from cosched.core.attempt import AttemptId
from cosched.core.effects import Effects
from cosched.core.job import Job, Task
from cosched.core.node import Node
from cosched.core.pool import Pool
from cosched.core.queue import Queue
from cosched.core.request import Request
from cosched.core.room import Room


@dataclass(frozen=True)
class Defaults:
    """For jobs that do not say."""

    # None: 2 GiB, or less if some node has less than that for each of its cores.
    memory_per_core_mib: int | None = None
    walltime_s: int | None = None


class Cluster:
    def __init__(self, defaults: Defaults, next_number: int = 1) -> None:
        self.defaults = defaults
        self.next_number = next_number
        # Only the jobs that have not ended.
        self.jobs: dict[int, Job] = {}
        self.nodes: dict[str, Node] = {}
        self.queue = Queue()
        # What is free now on the nodes that take jobs, and every node as if it were empty.
        self.free = Pool()
        self.installed = Pool()
        # Requests known to fit `installed`.
        self.feasible: set[Request] = set()
        self.least_memory_per_core_mib: int | None = None
        # The jobs that wait on each job, and the jobs whose dependents need another look.
        self.dependents: dict[int, set[int]] = {}
        self.progressed: dict[int, Job] = {}
        # For a multi-node attempt, the nodes that must be ready before its script starts.
        self.unready: dict[AttemptId, set[str]] = {}
        self.effects = Effects()

    def take_effects(self) -> Effects:
        effects, self.effects = self.effects, Effects()
        return effects

    def save_job(self, job: Job) -> None:
        self.effects.jobs[job.number] = job.record

    def save_task(self, task: Task) -> None:
        self.effects.tasks[task.id] = task

    def save_node(self, node: Node) -> None:
        self.effects.nodes[node.record.name] = node.record

    def task_of(self, attempt: AttemptId) -> tuple[Job, Task]:
        job = self.jobs[attempt.task.job]
        return job, job.live[attempt.task]

    def refresh(self, node: Node) -> None:
        """Call when a node's state changes, or it may have more room."""
        if node.state == "up":
            self.free.put(node.room())
            self.queue.wake()
        else:
            self.free.remove(node.record.name)

    def install(self, node: Node) -> None:
        """Call when a node is new or its hardware changes."""
        name = node.record.name
        self.nodes[name] = node
        self.installed.put(Room.empty(name, node.record.hardware))
        self._hardware_changed()

    def uninstall(self, name: str) -> None:
        del self.nodes[name]
        self.installed.remove(name)
        self.free.remove(name)
        self.effects.nodes[name] = None
        self._hardware_changed()

    def _hardware_changed(self) -> None:
        self.feasible.clear()
        self.least_memory_per_core_mib = None
