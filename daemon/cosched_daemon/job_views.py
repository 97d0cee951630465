"""Jobs as commands see them. Good for one committed state."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from statistics import fmean
from typing import Any

import msgspec

from cosched.core.cluster import Cluster
from cosched.core.control import may_touch
from cosched.core.errors import CoschedError
from cosched.core.explain import Explainer, is_held
from cosched.core.job import Caller, Job, JobRecord, State, Task, bit_of, set_bits
from cosched.core.shortage import describe
from cosched.core.spec import JobId
from cosched.log_paths import expand_path
from cosched.net.array_view import ArrayView
from cosched.net.calls import MAX_MESSAGE_BYTES, PAGE
from cosched.net.views import Explanation, JobView
from cosched.usage import JobUsage
from cosched_daemon.sessions import Sessions
from cosched_daemon.store import DamagedRecordError, Store


def no_such_job(job_id: JobId) -> CoschedError:
    return CoschedError(f"there is no job {job_id}")


def waiting_counts(job: Job) -> tuple[int, int]:
    """How many tasks are pending, and how many held."""
    held = (job.waiting if job.record.held_by else job.waiting & job.held).bit_count()
    return job.waiting.bit_count() - held, held


def _as_bytes(bitset: int) -> bytes:
    return bitset.to_bytes((bitset.bit_length() + 7) // 8, "little")


def fitting(views: Iterable[JobView]) -> list[JobView]:
    """The first ones, as many as one answer may hold."""
    kept: list[JobView] = []
    size = 0
    for view in views:
        size += len(msgspec.msgpack.encode(view))
        if kept and size > MAX_MESSAGE_BYTES:
            break
        kept.append(view)
    return kept


class JobViews:
    def __init__(
        self, cluster: Cluster, store: Store, sessions: Sessions, caller: Caller, now: float
    ) -> None:
        self._cluster = cluster
        self._store = store
        self._sessions = sessions
        self._caller = caller
        self._now = now
        self._explainer = Explainer(cluster, now)

    def one(self, job_id: JobId) -> JobView:
        record = self.record(job_id)
        whole_array = record.spec.array and job_id.task is None
        return self._array(record) if whole_array else self._task(record, job_id)

    def page(self, after: int, ended_too: bool) -> list[JobView]:
        views: list[JobView] = []
        while not views and (
            numbers := self._store.numbers_after(after, PAGE, ended_too=ended_too)
        ):
            views, after = fitting(self.sound(numbers)), numbers[-1]
        return views

    def sound(self, numbers: Iterable[int]) -> Iterator[JobView]:
        """A job whose record is damaged is left out."""
        for number in numbers:
            with suppress(DamagedRecordError):
                yield self.one(JobId(number))

    def found(self, numbers: list[int], after: int | None) -> tuple[list[JobView], int | None]:
        """With the number to go on after, which is earlier if not all of them fit."""
        kept = fitting(self.sound(numbers))
        cut_short = kept and int(kept[-1].id) != numbers[-1]
        return kept, int(kept[-1].id) if cut_short else after

    def each(self, ids: list[JobId]) -> list[JobView]:
        if len(views := fitting(map(self.one, ids))) < len(ids):
            most = MAX_MESSAGE_BYTES >> 20
            raise CoschedError(f"the answer would be over {most} MiB; ask for fewer jobs at a time")
        return views

    def task_page(self, number: int, first: int) -> list[JobView]:
        record = self.record(JobId(number))
        indices = record.spec.array.indices() if record.spec.array else 0
        offsets = islice(set_bits(indices >> first), PAGE)
        return fitting(self._task(record, JobId(number, first + offset)) for offset in offsets)

    def array_sets(self, number: int) -> ArrayView:
        record = self.record(JobId(number))
        if not (array := record.spec.array):
            raise CoschedError(f"job {number} is not an array")
        job = self._cluster.jobs.get(number)
        indices = job.indices if job else array.indices()
        waiting, over = (job.waiting, job.succeeded | job.failed) if job else (0, indices)
        held = waiting & job.held if job and not record.held_by else waiting
        dropped = int.from_bytes(record.dropped, "little")
        return ArrayView(
            throttle=array.throttle,
            pending=_as_bytes(waiting & ~held),
            held=_as_bytes(held),
            running=_as_bytes(indices & ~(waiting | over)),
            ended=_as_bytes(over & ~dropped),
            dropped=_as_bytes(dropped),
        )

    def why(self, job_id: JobId) -> Explanation:
        view = self.one(job_id)
        job = self._cluster.jobs.get(job_id.job)
        if job and view.state is State.FROZEN and job_id in job.live:
            return Explanation(view, tuple(self._explainer.about_frozen(job.live[job_id])))
        if job is None or not job.waiting & job.mask(job_id):
            task = job.live.get(job_id) if job else None
            return Explanation(view, tuple(self._explainer.about_running(task) if task else ()))
        _, sentence = self._explainer.waiting(job, job_id)
        lines = [
            f"{sentence[0].upper()}{sentence[1:]}.",
            f"It asks for {describe(job.spec.request)}.",
            *self._explainer.about_start(job),
        ]
        task = job.live.get(job_id)
        if task and task.reason:
            lines.append(f"It was {task.reason}.")
        return Explanation(view, tuple(lines))

    def record(self, job_id: JobId) -> JobRecord:
        """Raises if there is no such job or task."""
        job = self._cluster.jobs.get(job_id.job)
        record = job.record if job else self._store.record(job_id.job)
        if not record or (job_id.task is not None and job_id.task not in (record.spec.array or ())):
            raise no_such_job(job_id)
        if job is None and record.ended_at is None:
            raise DamagedRecordError(f"job {job_id} was set aside, since its record is damaged")
        return record

    @cached_property
    def _emulated(self) -> bool:
        return any(node.record.hardware.emulated for node in self._cluster.nodes.values())

    def _array(self, record: JobRecord) -> JobView:
        job_id = JobId(record.number)
        job = self._cluster.jobs.get(record.number)
        counts = dict(record.tally)
        nodes: set[str] = set()
        if job:
            counts[State.FROZEN] = sum(tenant.job is job for tenant in self._cluster.frozen)
            counts[State.RUNNING] = job.running - counts[State.FROZEN]
            counts[State.PENDING], counts[State.HELD] = waiting_counts(job)
            nodes = nodes.union(*(task.occupied for task in job.live.values()))
        tasks = {state: counts[state] for state in State if counts.get(state)}
        # Whatever is still going on, else the first kind of failure.
        telling = [
            State.RUNNING,
            State.FROZEN,
            *(state for state in State if state is not State.COMPLETED),
        ]
        state = next((state for state in telling if state in tasks), State.COMPLETED)
        reason = record.drop_reason
        if job and not job.running:
            reason, _ = self._explainer.waiting(job, job_id)
        return self._view(
            record,
            job_id,
            record.started_at,
            record.ended_at,
            state=state,
            reason=reason,
            exit_code=None if job else record.exit_code,
            nodes=tuple(sorted(nodes)),
            tasks=tasks,
        )

    def _task(self, record: JobRecord, task_id: JobId) -> JobView:
        job = self._cluster.jobs.get(record.number)
        task = job.live.get(task_id) if job else None
        if job and job.waiting & bit_of(task_id):
            return self._view(
                record,
                task_id,
                None,
                None,
                state=State.HELD if is_held(job, task_id) else State.PENDING,
                reason=self._explainer.waiting(job, task_id)[0],
                attempts=task.attempts if task else 0,
                events=task.events if task else (),
            )
        dropped = Task(
            task_id, State.CANCELLED, reason=record.drop_reason, ended_at=record.ended_at
        )
        task = task or self._store.task(task_id) or dropped
        measured = task.state.final and task.exit_code is not None
        return self._view(
            record,
            task_id,
            task.started_at,
            task.ended_at,
            state=task.state if task.frozen_at is None else State.FROZEN,
            frozen_s=round(task.frozen_for(self._now), 3),
            freezes=task.freezes,
            stranded_gpu_hours=task.stranded_gpu_s / 3600,
            reason=task.reason if task.state.final else self._explainer.running(task),
            exit_code=task.exit_code if task.state.final else None,
            nodes=tuple(share.node for share in task.shares),
            attempts=task.attempts,
            allocation=task.shares,
            usage=self._usage(task),
            cpu_s=round(task.cpu_s, 3) if measured else None,
            peak_memory_mib=task.peak_memory_mib if measured else None,
            measured=task.measured if measured else None,
            filling=task.state is State.RUNNING and task.shares[0].filling,
            filled_s=round(task.filled_s, 3),
            events=task.events,
        )

    def _view(
        self,
        record: JobRecord,
        job_id: JobId,
        started_at: float | None,
        ended_at: float | None,
        **fields: Any,
    ) -> JobView:
        spec = record.spec
        if may_touch(self._caller, record.owner.uid):
            fields |= {"command": spec.command, "workdir": spec.workdir, "warnings": spec.warnings}
            if "tasks" not in fields:
                head = next(iter(fields.get("nodes", ())), "")
                fields["stdout"] = expand_path(spec.stdout, spec, job_id, head)
                fields["stderr"] = expand_path(spec.stderr or spec.stdout, spec, job_id, head)
        if started_at is not None:
            fields["elapsed_s"] = round(max(0.0, (ended_at or self._now) - started_at), 3)
        return JobView(
            id=str(job_id),
            number=spec.number_of(job_id),
            name=spec.name,
            user=record.owner.name,
            uid=record.owner.uid,
            ranks=spec.request.ranks,
            cores=spec.request.cores,
            gpus=spec.request.gpus,
            memory_mib=spec.request.memory_mib,
            walltime_s=spec.walltime_s,
            request=spec.request,
            no_freeze=spec.no_freeze,
            preemptible=spec.preemptible,
            filler=spec.filler,
            requeue=spec.requeue,
            objective=spec.objective,
            max_slowdown=spec.max_slowdown,
            comment=spec.comment,
            dependencies=spec.dependencies,
            begin_at=spec.begin_at,
            priority=spec.priority,
            queue=spec.queue,
            account=spec.account,
            submitted_at=record.submitted_at,
            started_at=started_at,
            ended_at=ended_at,
            emulated=self._emulated,
            **fields,
        )

    def _usage(self, task: Task) -> JobUsage | None:
        """A total is unknown if any node's part of it is."""
        parts = []
        for share in task.shares if task.state is State.RUNNING else ():
            session = self._sessions.by_node.get(share.node)
            usage = session.job_usage.get(task.attempt) if session else None
            if usage is None:
                return None
            parts.append((usage, bool(share.gpu_milli)))
        totals: dict[str, Any] = {}
        for field in JobUsage.__struct_fields__:
            values = [getattr(u, field) for u, gpus in parts if gpus or not field.startswith("gpu")]
            if values and None not in values:
                totals[field] = round(fmean(values) if "percent" in field else sum(values), 2)
        return JobUsage(**totals) if parts else None
