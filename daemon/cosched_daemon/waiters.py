"""Commands that wait for jobs to end."""

from collections import defaultdict
from collections.abc import Iterable

from cosched.core.cluster import Cluster
from cosched.core.job import bit_of
from cosched.core.spec import JobId
from cosched.net.calls import PATIENCE_S, Reply
from cosched.net.tickets import Asker, Tickets


class Waiters:
    """A waiter watches one job at a time, so a job's end costs nothing for the others."""

    def __init__(self) -> None:
        self._tickets = Tickets(PATIENCE_S, Reply.of(False))
        self._by_job: dict[int, dict[str, list[JobId]]] = defaultdict(dict)

    def add(self, cluster: Cluster, asker: Asker, ids: Iterable[JobId]) -> None:
        self._advance(cluster, self._tickets.issue(asker), list(ids))

    def jobs_changed(self, cluster: Cluster, numbers: Iterable[int]) -> None:
        for number in numbers:
            for ticket, ids in self._by_job.pop(number, {}).items():
                self._advance(cluster, ticket, ids)

    def tick(self) -> None:
        if expired := self._tickets.expire():
            for waiters in self._by_job.values():
                for ticket in expired & waiters.keys():
                    del waiters[ticket]

    def _advance(self, cluster: Cluster, ticket: str, ids: list[JobId]) -> None:
        while ids and _has_ended(cluster, ids[-1]):
            ids.pop()
        if ids:
            self._by_job[ids[-1].job][ticket] = ids
        else:
            self._tickets.answer(ticket, Reply.of(True))


def _has_ended(cluster: Cluster, job_id: JobId) -> bool:
    job = cluster.jobs.get(job_id.job)
    if job is None:
        return True
    return job_id.task is not None and bool((job.succeeded | job.failed) & bit_of(job_id))
