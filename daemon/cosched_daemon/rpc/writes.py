"""Applies the calls that change the state. Their replies are sent only after the turn's commit."""

import zlib
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from cosched.base.errors import BadInputError, CoschedError
from cosched.config.settings import DaemonSettings
from cosched.core.execution import dependencies, singleton
from cosched.core.operations.alter import alter, repairs
from cosched.core.operations.control import check_may_touch, control, signal
from cosched.core.operations.maintenance import maintain
from cosched.core.operations.rerun import ended_tasks
from cosched.core.operations.submit import submit
from cosched.core.state.cluster import Cluster
from cosched.core.state.job import Job
from cosched.model.access import GroupsUnknownError
from cosched.model.alteration import Alteration
from cosched.model.job import Caller, State, User
from cosched.model.payload import Payload, program_of
from cosched.model.spec import Dependency, JobId, JobSpec
from cosched.protocol import calls
from cosched.protocol.link import MOST_RANKS
from cosched.protocol.views import Submitted
from cosched_daemon.access import check_may_submit
from cosched_daemon.agents.sessions import Sessions
from cosched_daemon.log import audit
from cosched_daemon.plugins.submit_hook.runs import FOR_A_USER, HookPendingError
from cosched_daemon.plugins.submit_hook.verdicts import SubmitHook
from cosched_daemon.queries.lookup import TaskNumbers, no_such_job
from cosched_daemon.queries.paging import time_sliced
from cosched_daemon.queries.privacy import confined_to, is_hidden
from cosched_daemon.rpc.notices import with_valid_mail
from cosched_daemon.rpc.quota import DiskQuota, Quota
from cosched_daemon.rpc.reruns import Left, Reruns
from cosched_daemon.store.sharing import share_job
from cosched_daemon.store.store import NewJob, Store

_MAX_RANKS_PER_CORE = 1024
_SUBMIT = msgspec.msgpack.Decoder(calls.Submit)
# One turn's work, in tasks. It is counted and not timed, so that a page of plain jobs is always
# one transaction, and no pass starts a job between the cancel of its parent and its own.
TASKS_AT_ONCE = 1000
_INDICES_PER_TASK = 100_000
_REQUEUES = ("requeue", "requeuehold")
# Ended jobs' scripts and environments may take this part of a user's `max_queued_size`.
_KEPT_PART = 0.1


@dataclass(slots=True)
class BulkCall:
    """A call that may take several turns, because it acts on many jobs or running tasks."""

    call: calls.Control | calls.SignalJobs | calls.Alter
    ids: deque[JobId]
    # The running tasks still to be handled, of the last array taken from `ids`.
    tasks: list[JobId] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    reruns: Left = field(default_factory=Left)

    @property
    def finished(self) -> bool:
        return not (self.ids or self.tasks or self.reruns)


def _acts_task_by_task(call: calls.Control | calls.SignalJobs) -> bool:
    return isinstance(call, calls.SignalJobs) or call.verb in ("cancel", *_REQUEUES)


def _check_size(description: JobSpec | Alteration) -> None:
    groups = description.request.groups if description.request else ()
    # An agent writes a line of the host file for each rank.
    if any(group.ranks > _MAX_RANKS_PER_CORE * group.cores for group in groups):
        raise BadInputError(f"a job may have {_MAX_RANKS_PER_CORE} ranks for each core at most")
    if sum(group.count * group.ranks for group in groups) > MOST_RANKS:
        raise BadInputError(f"a job may have {MOST_RANKS} ranks at most")
    if len(msgspec.msgpack.encode(description)) > calls.MAX_SPEC_BYTES:
        most = calls.MAX_SPEC_BYTES >> 20
        raise BadInputError(f"a job's options, such as its lists of hosts, may take {most} MiB")


class Writes:
    """Applies the writes of one turn."""

    def __init__(
        self,
        cluster: Cluster,
        store: Store,
        settings: DaemonSettings,
        quota: Quota,
        sessions: Sessions,
        hook: SubmitHook | None,
    ) -> None:
        self._hook = hook
        # For the present call: see `confined_to`.
        self._viewer: User | None = None
        self.adds_work = False
        self._quota = quota
        self._disk = DiskQuota(store.payloads, settings.max_queued_size)
        self._sessions = sessions
        self.new_jobs: dict[tuple[int, str], NewJob] = {}
        self._cluster = cluster
        self._store = store
        self._settings = settings
        self._loaded: dict[int, Job | None] = {}
        self._numbers = TaskNumbers(cluster, store)
        store.payloads.keep_below_bytes = int(_KEPT_PART * (settings.max_queued_size << 20))

    @property
    def _reruns(self) -> Reruns:
        return Reruns(self._cluster, self._store, self._settings, self._quota, self._job)

    def apply(
        self, call: calls.Change | BulkCall, caller: Caller, now: float, entry: audit.Entry
    ) -> object:
        """Apply a call, and fill in `entry`. Return the answer, or a `BulkCall` to resume."""
        self.adds_work |= isinstance(call, calls.Submit | calls.SubmitMany | calls.Alter)
        self._viewer = confined_to(self._settings, caller)
        match call:
            case calls.Submit():
                return self._submit(call, caller, now, entry)
            case calls.SubmitMany():
                return self._submit_many(call, caller, now, entry)
            case calls.Control() | calls.SignalJobs():
                return self._continue_bulk(BulkCall(call, deque(call.ids)), caller, now, entry)
            case BulkCall():
                return self._continue_bulk(call, caller, now, entry)
            case calls.Alter():
                return self._alter(call, caller, now, entry)
            case calls.Maintain():
                maintain(
                    self._cluster,
                    call.verb,
                    call.nodes,
                    call.reason,
                    caller,
                    now,
                    then_resume=call.then_resume,
                )
                return None

    def _submit_many(
        self, call: calls.SubmitMany, caller: Caller, now: float, entry: audit.Entry
    ) -> tuple[list[Submitted], calls.Reply | None]:
        taken = []
        for encoded in time_sliced(call.jobs):
            own = None
            try:
                own = entry.add(each := calls.decode(_SUBMIT, bytes(encoded)))
                taken.append(self._submit(each, caller, now, own))
            except (GroupsUnknownError, HookPendingError) as error:
                if not taken:
                    raise self._for_batch(error, call, caller) from None
                entry.take_back()
                return taken, None
            except CoschedError as error:
                (own or entry.add(call)).refusal = str(error)
                return taken, calls.Reply.failure(error)
        return taken, None

    def _for_batch(self, error: CoschedError, call: calls.SubmitMany, caller: Caller) -> Exception:
        """Has the hook asked about a batch's next jobs too, so that it runs for several at once."""
        if self._hook and isinstance(error, HookPendingError):
            with suppress(BadInputError):
                ahead = [calls.decode(_SUBMIT, bytes(each)) for each in call.jobs[: 2 * FOR_A_USER]]
                return self._hook.unanswered(ahead, caller)
        return error

    def _submit(
        self, call: calls.Submit, caller: Caller, now: float, entry: audit.Entry
    ) -> Submitted:
        key = (caller.user.uid, call.key)
        earlier = (
            self.new_jobs[key].number if key in self.new_jobs else self._store.job_with_key(*key)
        )
        job = None if earlier is None else self._job(earlier)
        if job is None:
            check_may_submit(self._settings, caller)
            _check_size(call.spec)
            self._quota.check(caller.user, call.spec, self._settings.max_queued_jobs)
            new = NewJob.of(self._cluster.next_number, caller.user.uid, call.payload)
            size = self._disk.check(caller.user.uid, new)
            spec = call.spec
            if self._hook:
                spec, amended = self._hook.submitted(call.key, spec, call.payload, caller)
                entry.facts["amended"] = amended or None
            spec = self._prepared(spec, call.payload, caller)
            job = submit(self._cluster, spec, caller, self._parents(spec.dependencies), now)
            job.record.checksum = zlib.crc32(call.payload.script or b"\0".join(call.payload.argv))
            share_job(job.record)
            self.new_jobs[key] = new
            self._disk.count(caller.user.uid, new, size)
            self._quota.add(job.record)
            entry.facts["job"] = job.number
        else:
            entry.is_repeat = True
        return Submitted(str(job.number), (*job.spec.warnings, *job.spec.hints))

    def _prepared(self, spec: JobSpec, payload: Payload, caller: Caller) -> JobSpec:
        spec = with_valid_mail(spec, site_sends=self._settings.notify_command is not None)
        program = program_of(spec.name, payload)
        spec = replace(spec, dependencies=self._resolved(spec.dependencies), program=program)
        return singleton.linked(self._cluster, spec, caller.user.uid, self._cluster.next_number)

    def _alter(self, call: calls.Alter, caller: Caller, now: float, entry: audit.Entry) -> object:
        job, target = self._target(call.id)
        _check_size(call.alteration)
        check_may_touch(caller, job, target, "alter")
        alteration = call.alteration
        told: list[str] = []
        if self._hook:
            policy = self._cluster.policy
            alteration, amended, told = self._hook.altered(job, alteration, caller, policy)
            entry.facts["amended"] = amended or None
        if alteration.dependencies:
            alteration = replace(alteration, dependencies=self._resolved(alteration.dependencies))
        parents = self._parents(alteration.dependencies or ())
        if self._viewer and alteration.dependencies:
            # Before the core, which knows of hidden jobs too.
            dependencies.check(replace(job.spec, dependencies=alteration.dependencies), parents)
        if not repairs(job, alteration):
            warnings = alter(self._cluster, job, target, alteration, caller, parents, now)
            return told + warnings if call.warns else None
        bulk, reruns = BulkCall(call, deque(), problems=told), self._reruns
        with_quota, cancelled = reruns.check(job), reruns.tasks(job, job.never_ready)
        alter(self._cluster, job, target, alteration, caller, parents, now, cancelled)
        reruns.reopened(bulk.reruns, job, with_quota=with_quota)
        return bulk

    def _continue_bulk(
        self, bulk: BulkCall, caller: Caller, now: float, entry: audit.Entry
    ) -> list[str] | BulkCall | None:
        call, refused, known, work = bulk.call, [], len(bulk.problems), 0
        done: list[JobId] = []
        while not bulk.finished and work < TASKS_AT_ONCE:
            job_id = bulk.ids.popleft() if bulk.ids and not bulk.tasks else None
            work += 1
            try:
                if isinstance(call, calls.Alter) or not (job_id or bulk.tasks):
                    self.adds_work = True
                    work += self._reruns.advance(bulk.reruns, caller, now, done)
                elif job_id is None:
                    self._act_if_running(call, bulk.tasks.pop(), caller, now)
                else:
                    work += self._begin(bulk, call, job_id, caller, now) - 1
                    done.append(job_id)
            except CoschedError as error:
                if job_id and isinstance(error, GroupsUnknownError):
                    bulk.ids.appendleft(job_id)
                    if work == 1:
                        raise
                    break
                refused += [job_id] if job_id else []
                bulk.problems.append(str(error))
        entry.split(done, refused, bulk.problems[known] if refused else "")
        if not bulk.finished:
            return bulk
        return None if isinstance(call, calls.Alter) and not call.warns else bulk.problems

    def _begin(
        self,
        bulk: BulkCall,
        call: calls.Control | calls.SignalJobs,
        job_id: JobId,
        caller: Caller,
        now: float,
    ) -> int:
        """Act on one job, or queue a large array's running tasks. Return the work, in tasks."""
        job, target = self._target(job_id)
        verb = call.verb if isinstance(call, calls.Control) else "signal"
        ended_too = isinstance(call, calls.Control) and call.ended_too
        if verb in _REQUEUES and ended_too and (ended := ended_tasks(job, target)):
            check_may_touch(caller, job, target, "requeue")
            self.adds_work = True
            work = self._reruns.begin(bulk.reruns, job, ended, caller, now)
            if verb == "requeuehold" and job.waiting & ended:
                control(self._cluster, "hold", job, target, caller, now)
            return work
        running = job.running if target.task is None else 0
        work = max(1, running) + job.indices.bit_length() // _INDICES_PER_TASK
        if not (_acts_task_by_task(call) and running > TASKS_AT_ONCE):
            self._act(call, job, target, caller, now)
            return work
        check_may_touch(caller, job, target, verb)
        if isinstance(call, calls.Control) and verb == "cancel":
            self._act(replace(call, verb="drop"), job, target, caller, now)
        bulk.tasks = [task.id for task in job.live.values() if task.state is State.RUNNING]
        return work

    def _act_if_running(
        self, call: calls.Control | calls.SignalJobs, task_id: JobId, caller: Caller, now: float
    ) -> None:
        """Act on a task that still runs. A cancel also applies to one requeued meanwhile."""
        job = self._cluster.jobs.get(task_id.job)
        if job and (task := job.live.get(task_id)):
            cancels = isinstance(call, calls.Control) and call.verb == "cancel"
            if cancels or task.state is State.RUNNING:
                self._act(call, job, task_id, caller, now)

    def _act(
        self,
        call: calls.Control | calls.SignalJobs,
        job: Job,
        target: JobId,
        caller: Caller,
        now: float,
    ) -> None:
        if isinstance(call, calls.SignalJobs):
            signal(self._cluster, job, target, call.number, call.target, caller)
        elif call.verb == "release" and (node := self._sessions.runs_unlisted(job.number)):
            raise CoschedError(
                f"job {target} began on {node} after the restored backup, and still runs there"
            )
        else:
            control(self._cluster, call.verb, job, target, caller, now, call.reason)

    def _target(self, job_id: JobId) -> tuple[Job, JobId]:
        target = self._resolve(job_id)
        job = self._visible(target.job)
        if job is None or not job.mask(target):
            raise no_such_job(job_id)
        return job, target

    def _resolved(self, dependencies: Sequence[Dependency]) -> tuple[Dependency, ...]:
        self._load({each.on.job for each in dependencies})
        return tuple(Dependency(each.kind, self._resolve(each.on)) for each in dependencies)

    def _resolve(self, job_id: JobId) -> JobId:
        return job_id if self._loaded.get(job_id.job) else self._numbers.resolve(job_id)

    def _load(self, numbers: set[int]) -> None:
        """Load these jobs in one query, which costs far less than one query each."""
        known = self._cluster.jobs, self._cluster.progressed, self._loaded
        if len(unread := [n for n in numbers if not any(n in each for each in known)]) > 1:
            self._loaded |= self._store.jobs(sorted(unread))

    def _parents(self, dependencies: Iterable[Dependency]) -> dict[int, Job]:
        numbers = {dependency.on.job for dependency in dependencies}
        return {number: parent for number in numbers if (parent := self._visible(number))}

    def _visible(self, number: int) -> Job | None:
        job = self._job(number)
        return None if job and is_hidden(job.record.owner, self._viewer) else job

    def _job(self, number: int) -> Job | None:
        """Find a job, in memory first: one that ended in this turn is not in the store yet."""
        cluster = self._cluster
        in_memory = cluster.jobs.get(number) or cluster.progressed.get(number)
        if in_memory:
            return in_memory
        if number not in self._loaded:
            self._loaded[number] = self._store.job(number)
        stored = self._loaded[number]
        # One that is open in the store but not in memory was set aside as damaged.
        return stored if stored and stored.ended else None
