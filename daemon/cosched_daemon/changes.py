"""Calls that change the state. Their answers are sent only after the turn's commit."""

import logging

import msgspec

from cosched.config.settings import DaemonSettings
from cosched.core.cluster import Cluster
from cosched.core.control import control
from cosched.core.errors import CoschedError
from cosched.core.job import Caller, Job
from cosched.core.maintenance import maintain
from cosched.core.submit import submit
from cosched.net import calls
from cosched.net.views import Submitted
from cosched_daemon.access import check_may_submit
from cosched_daemon.job_views import no_such_job
from cosched_daemon.store import NewJob, Store

log = logging.getLogger(__name__)


class Changes:
    """The changes of one turn."""

    def __init__(self, cluster: Cluster, store: Store, settings: DaemonSettings) -> None:
        self.new_jobs: dict[tuple[int, str], NewJob] = {}
        self._cluster = cluster
        self._store = store
        self._settings = settings
        self._loaded: dict[int, Job | None] = {}

    def apply(self, call: calls.Change, caller: Caller, now: float) -> object:
        match call:
            case calls.Submit():
                return self._submit(call, caller, now)
            case calls.Control():
                return self._control(call, caller, now)
            case calls.Maintain():
                maintain(self._cluster, call.verb, call.nodes, call.reason, caller, now)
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
            numbers = {dependency.on.job for dependency in call.spec.dependencies}
            parents = {number: parent for number in numbers if (parent := self._job(number))}
            job = submit(self._cluster, call.spec, caller, parents, now)
            self.new_jobs[key] = NewJob(job.number, msgspec.msgpack.encode(call.payload))
        return Submitted(str(job.number), job.spec.warnings)

    def _control(self, call: calls.Control, caller: Caller, now: float) -> list[str]:
        problems = []
        for target in call.ids:
            try:
                job = self._job(target.job)
                if job is None or not job.mask(target):
                    raise no_such_job(target)
                control(self._cluster, call.verb, job, target, caller, now)
            except CoschedError as error:
                problems.append(str(error))
        ids = " ".join(map(str, call.ids))
        log.info("%s: %s %s (%d refused)", caller.user.name, call.verb, ids, len(problems))
        return problems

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
