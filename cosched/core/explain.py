"""Why a job waits: a few words for a list, or a few sentences for `cosched why`."""

from collections import Counter
from itertools import islice

from cosched.core.cluster import Cluster
from cosched.core.job import Job, Task
from cosched.core.placement import place
from cosched.core.pool import Pool
from cosched.core.request import Request
from cosched.core.room import Room
from cosched.core.shortage import never_fits, short_now
from cosched.core.spec import JobId
from cosched.core.submit import is_feasible
from cosched.core.units import plural

_NAMED = 5


class Explainer:
    """Good for one state of the cluster. Jobs with equal requests share an answer."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._by_request: dict[Request, tuple[str, str]] = {}
        self._usable: Pool | None = None

    def waiting(self, job: Job, target: JobId) -> tuple[str, str]:
        """A few words and a sentence, for the waiting tasks that `target` stands for."""
        mask = job.waiting & job.mask(target)
        if is_held(job, target):
            holders = (task.held_by for task in job.live_tasks(mask))
            by_owner = (job.record.held_by or next(holders)) == "owner"
            held = f"held by {'its owner' if by_owner else 'an administrator'}"
            return held, f"it is {held}; `cosched release {target}` lets it start"
        gated = 0
        for tasks in job.gated.values():
            gated |= tasks
        if job.unmet.keys() - job.gated.keys() or not mask & ~gated:
            unmet = [dependency for on_one in job.unmet.values() for dependency in on_one]
            named = _some([f"{dependency.kind}:{dependency.on}" for dependency in unmet])
            return f"waiting for job {unmet[0].on}", f"it waits for its dependencies: {named}"
        if job.throttled:
            limit = plural(job.running, "task")
            return "array throttle", f"the array runs at most {limit} at a time"
        request = job.spec.request
        if request not in self._by_request:
            self._by_request[request] = self._for_resources(request)
        return self._by_request[request]

    def running(self, task: Task) -> str:
        """Empty if there is nothing to remark."""
        nodes = self._cluster.nodes
        silent = _some([name for name in sorted(task.occupied) if not nodes[name].connected])
        remarks = [f"ending: {task.reason or task.verdict}"] if task.verdict else []
        return "; ".join([*remarks, *([f"no word from {silent}"] if silent else [])])

    def context(self, job: Job) -> list[str]:
        """What stands between a job that is able to start and its resources."""
        if job.next_to_start() is None:
            return []
        cluster = self._cluster
        lines = []
        able = [
            cluster.nodes[name]
            for name, room in cluster.installed.rooms.items()
            if any(room.capacity(group) for group in job.spec.request.groups)
        ]
        if holders := sorted({a.task for node in able for a in node.shares}, key=_in_order):
            lines.append(f"Running on the nodes that could hold it: {_some(holders)}.")
        for node in islice((node for node in able if node.state != "up"), _NAMED):
            reason = f" ({node.record.drain_reason})" if node.record.drain_reason else ""
            lines.append(f"Node {node.record.name} is {node.state}{reason}.")
        rank = (-job.spec.priority, job.number)
        ahead = sum(
            (-other.spec.priority, other.number) < rank and other.next_to_start() is not None
            for other in cluster.jobs.values()
        )
        if ahead:
            lines.append(f"Ahead of it in the queue: {plural(ahead, 'job')}.")
        return lines

    def _for_resources(self, request: Request) -> tuple[str, str]:
        cluster = self._cluster
        if not is_feasible(cluster, request):
            cause = never_fits(cluster.installed, request)
            return "no longer fits", f"the nodes have changed, and now {cause}"
        if place(cluster.free, request):
            return "about to start", "it fits, and starts in the next scheduling pass"
        if place(self._usable_nodes(), request) is None:
            states = Counter(node.state for node in cluster.nodes.values() if node.state != "up")
            out = [f"{plural(count, 'node')} {state}" for state, count in states.items()]
            if faults := sum(len(node.gpu_faults) for node in cluster.nodes.values()):
                out.append(f"{plural(faults, 'GPU')} faulty")
            return "nodes out of service", f"it needs what is out of service: {', '.join(out)}"
        resource, sentence = short_now(cluster.free, request)
        return f"waiting for {resource}", sentence

    def _usable_nodes(self) -> Pool:
        """The nodes that take jobs, as they would be if every job ended."""
        if self._usable is None:
            self._usable = Pool()
            for name, free in self._cluster.free.rooms.items():
                room = Room.empty(name, free.hardware)
                room.gpu_milli = {uuid: room.gpu_milli[uuid] for uuid in free.gpu_milli}
                self._usable.put(room)
        return self._usable


def is_held(job: Job, target: JobId) -> bool:
    """Whether every waiting task that `target` stands for is held."""
    return bool(job.record.held_by) or not job.waiting & job.mask(target) & ~job.held


def _in_order(task_id: JobId) -> tuple[int, int]:
    return task_id.job, task_id.task or 0


def _some(things: list[str] | list[JobId]) -> str:
    more = f" and {len(things) - _NAMED} more" if len(things) > _NAMED else ""
    return ", ".join(map(str, things[:_NAMED])) + more
