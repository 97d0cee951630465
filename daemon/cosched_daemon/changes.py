"""Calls that change the state. Their answers are sent only after the turn's commit."""

import logging
from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import replace

from cosched.config.settings import DaemonSettings
from cosched.core import singleton
from cosched.core.alter import alter
from cosched.core.cluster import Cluster
from cosched.core.control import control, signal
from cosched.core.errors import CoschedError
from cosched.core.job import Caller, Job
from cosched.core.maintenance import maintain
from cosched.core.spec import Dependency, JobId, JobSpec
from cosched.core.submit import submit
from cosched.net import calls
from cosched.net.views import Submitted
from cosched_daemon.access import check_may_submit
from cosched_daemon.job_views import no_such_job
from cosched_daemon.notices import with_sound_mail
from cosched_daemon.store import NewJob, Store
from cosched_daemon.task_numbers import Numbers

log = logging.getLogger(__name__)


class Changes:
    """The changes of one turn."""

    def __init__(self, cluster: Cluster, store: Store, settings: DaemonSettings) -> None:
        self.new_jobs: dict[tuple[int, str], NewJob] = {}
        self._cluster = cluster
        self._store = store
        self._settings = settings
        self._loaded: dict[int, Job | None] = {}
        self._numbers = Numbers(cluster, store)

    def apply(self, call: calls.Change, caller: Caller, now: float) -> object:
        cluster = self._cluster
        match call:
            case calls.Submit():
                return self._submit(call, caller, now)
            case calls.Control():
                return self._each(
                    call.ids,
                    f"{caller.user.name}: {call.verb}",
                    lambda job, target: control(
                        cluster, call.verb, job, target, caller, now, call.reason
                    ),
                )
            case calls.SignalJobs():
                return self._each(
                    call.ids,
                    f"{caller.user.name}: signal {call.number} to",
                    lambda job, id_: signal(cluster, job, id_, call.number, call.target, caller),
                )
            case calls.Alter():
                self._alter(call, caller, now)
                return None
            case calls.Maintain():
                maintain(cluster, call.verb, call.nodes, call.reason, caller, now)
                log.info("%s: %s %s", caller.user.name, call.verb, ", ".join(call.nodes))
                return None

    def _submit(self, call: calls.Submit, caller: Caller, now: float) -> Submitted:
        key = (caller.user.uid, call.key)
        earlier = (
            self.new_jobs[key].number if key in self.new_jobs else self._store.job_with_key(*key)
        )
        job = None if earlier is None else self._job(earlier)
        if job is None:
            check_may_submit(self._settings, caller)
            spec = self._prepared(call.spec, caller)
            job = submit(self._cluster, spec, caller, self._parents(spec.dependencies), now)
            self.new_jobs[key] = NewJob(job.number, msgspec.msgpack.encode(call.payload))
        return Submitted(str(job.number), job.spec.warnings)

    def _prepared(self, spec: JobSpec, caller: Caller) -> JobSpec:
        spec = with_sound_mail(spec, site_sends=self._settings.notify_command is not None)
        spec = replace(spec, dependencies=self._resolved(spec.dependencies))
        return singleton.linked(self._cluster, spec, caller.user.uid, self._cluster.next_number)

    def _alter(self, call: calls.Alter, caller: Caller, now: float) -> None:
        job, target = self._target(call.id)
        alteration = call.alteration
        if alteration.dependencies:
            alteration = replace(alteration, dependencies=self._resolved(alteration.dependencies))
        parents = self._parents(alteration.dependencies or ())
        alter(self._cluster, job, target, alteration, caller, parents, now)
        log.info("%s: alter %s: %.1000r", caller.user.name, target, alteration)

    def _each(
        self, ids: tuple[JobId, ...], what: str, act: Callable[[Job, JobId], None]
    ) -> list[str]:
        problems = []
        for job_id in ids:
            try:
                act(*self._target(job_id))
            except CoschedError as error:
                problems.append(str(error))
        log.info("%s %s (%d refused)", what, " ".join(map(str, ids)), len(problems))
        return problems

    def _target(self, job_id: JobId) -> tuple[Job, JobId]:
        target = self._numbers.resolve(job_id)
        job = self._job(target.job)
        if job is None or not job.mask(target):
            raise no_such_job(job_id)
        return job, target

    def _resolved(self, dependencies: Iterable[Dependency]) -> tuple[Dependency, ...]:
        return tuple(Dependency(each.kind, self._numbers.resolve(each.on)) for each in dependencies)

    def _parents(self, dependencies: Iterable[Dependency]) -> dict[int, Job]:
        numbers = {dependency.on.job for dependency in dependencies}
        return {number: parent for number in numbers if (parent := self._job(number))}

    def _job(self, number: int) -> Job | None:
        """A job that ended in this turn is not in the store yet."""
        in_memory = self._cluster.jobs.get(number) or self._cluster.progressed.get(number)
        if in_memory:
            return in_memory
        if number not in self._loaded:
            self._loaded[number] = self._store.job(number)
        stored = self._loaded[number]
        # One that is open in the store but not in memory was set aside as damaged.
        return stored if stored and stored.ended else None
