"""Jobs as Slurm lists them: a row for each task of an array, and one for those that wait."""

import argparse
import grp
import math
import os
import pwd
import time
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from cosched.client import Client
from cosched.compat.arrays import format_indices, indices
from cosched.compat.common import current_queues, items, node_count
from cosched.compat.slurm import words
from cosched.core.job import State
from cosched.core.spec import JobId
from cosched.jobscript import hostlist
from cosched.net.views import JobView


class Row(NamedTuple):
    # With a `bunch`, its first task.
    job: JobView
    # A bitset of the tasks that share the row.
    bunch: bytes = b""
    throttle: int | None = None

    @property
    def job_id(self) -> JobId:
        return JobId.parse(self.job.id)

    @property
    def id(self) -> str:
        return f"{self.job_id.job}_[{self.tasks}]" if self.bunch else self.job.id

    @property
    def number(self) -> int:
        return self.job_id.job if self.bunch else self.job.number

    @property
    def tasks(self) -> str | None:
        if self.bunch:
            return format_indices(self.bunch) + (f"%{self.throttle}" if self.throttle else "")
        return None if self.job_id.task is None else str(self.job_id.task)

    @property
    def hosts(self) -> str:
        return hostlist.compress(self.job.nodes)

    @property
    def group(self) -> tuple[str, int | str]:
        return _primary_group(self.job.user)

    @property
    def time_used_s(self) -> float:
        return (self.job.elapsed_s or 0) - self.job.frozen_s

    @property
    def time_left_s(self) -> float | None:
        return self.job.walltime_s and self.job.walltime_s - int(self.time_used_s)

    @property
    def starts_at(self) -> float | None:
        return self.job.started_at or (None if self.job.state.final else self.job.begin_at)

    @property
    def ends_at(self) -> float | None:
        job = self.job
        if job.state.final or not (job.started_at and job.walltime_s):
            return job.ended_at
        return job.started_at + job.walltime_s + job.frozen_s

    @property
    def dependency(self) -> str:
        shown = () if self.job.started_at else self.job.dependencies
        return ",".join(f"{d.kind}:{d.on}" for d in shown) or words.NULL

    @property
    def tres(self) -> str:
        return words.tres(self.job.cores, self.job.memory_mib, self.job.gpus, node_count(self.job))

    @property
    def cores_per_task(self) -> int:
        return max(1, self.job.cores // self.job.ranks)

    @property
    def cores_per_node(self) -> int:
        return self.job.cores // node_count(self.job)

    @property
    def memory_per_node(self) -> str:
        return words.size((self.job.memory_mib or 0) // node_count(self.job))

    @property
    def gres(self) -> str | None:
        model = next((f"{g.gpu_model}:" for g in self.job.request.groups if g.gpu_model), "")
        count = math.ceil(self.job.gpus / node_count(self.job))
        return f"gres:gpu:{model}{count}" if count else None

    @property
    def oversubscribe(self) -> str:
        return "NO" if self.job.request.exclusive else "OK"

    @property
    def restarts(self) -> int:
        return max(0, (self.job.attempts or 0) - (self.job.started_at is not None))

    @property
    def required_hosts(self) -> str:
        return hostlist.compress(sorted({g.host for g in self.job.request.groups if g.host}))

    @property
    def excluded_hosts(self) -> str:
        return hostlist.compress(sorted(self.job.request.groups[0].excluded_hosts))


def path(stored: bytes | None) -> str:
    """Only a job's owner and administrators are told its paths."""
    return os.fsdecode(stored) if stored else words.NULL


@cache
def _primary_group(user: str) -> tuple[str, int | str]:
    try:
        group = grp.getgrgid(pwd.getpwnam(user).pw_gid)
    except KeyError:
        return words.NULL, "N/A"
    return group.gr_name, group.gr_gid


class Filter(NamedTuple):
    """An empty list lets every job through."""

    users: list[str]
    names: list[str]
    queues: list[str]
    accounts: list[str]
    hosts: list[str]

    @classmethod
    def of(cls, arguments: argparse.Namespace, client: Client) -> "Filter":
        me = [client.ping().caller.user.name] if arguments.me else []
        return cls(
            me or items(arguments.user),
            # A name may itself hold a comma.
            list(dict.fromkeys([*(arguments.name or ()), *items(arguments.name)])),
            items(arguments.partition),
            items(arguments.account),
            hostlist.expand(",".join(arguments.nodelist or ())),
        )

    def with_current_queues(self, client: Client) -> "Filter":
        """For listing only: a mistyped queue must not make scancel end the default one's jobs."""
        return self._replace(queues=current_queues(client, self.queues)) if self.queues else self

    def jobs(self, client: Client, ids: list[JobId], since: float | None) -> Iterator[JobView]:
        """The named jobs that exist; or else those that go on, and those that ended `since`."""
        user = self.users[0] if len(self.users) == 1 and not self.users[0].isdigit() else None
        name = self.names[0] if len(self.names) == 1 else None
        found: Iterable[JobView] = (
            client.show_known(ids)[0]
            if ids
            else client.jobs(ended_too=since is not None, user=user, name=name, since=since)
        )
        return filter(self._admits, found)

    def on_hosts(self, row: Row) -> bool:
        return not self.hosts or not set(row.job.nodes).isdisjoint(self.hosts)

    def _admits(self, job: JobView) -> bool:
        wanted = ((self.names, job.name), (self.queues, job.queue), (self.accounts, job.account))
        if self.users and job.user not in self.users and str(job.uid) not in self.users:
            return False
        return all(not allowed or value in allowed for allowed, value in wanted)


def is_recent(job: JobView) -> bool:
    return (job.ended_at or math.inf) > time.time() - words.MIN_JOB_AGE_S


def rows(
    client: Client, jobs: Iterable[JobView], *, ended_too: bool, each_task: bool = False
) -> list[Row]:
    found: list[Row] = []
    for job in jobs:
        if job.tasks is None:
            found.append(Row(job))
        elif ended_too or not job.state.final:
            found += _array_rows(client, job, ended_too, each_task)
    # An array and one of its tasks may both have been named.
    return list({(row.job.id, bool(row.bunch)): row for row in found}.values())


def _array_rows(client: Client, job: JobView, ended_too: bool, each_task: bool) -> Iterator[Row]:
    number = int(job.id)
    array = client.array(number)
    apart = [array.running, array.ended] if ended_too else [array.running]
    bunches = {State.PENDING: array.pending, State.HELD: array.held}
    bunches |= {State.CANCELLED: array.dropped} if ended_too else {}
    if each_task:
        apart, bunches = [*apart, *bunches.values()], {}
    ids = [JobId(number, task) for task in sorted(chain(*map(indices, apart)))]
    yield from (Row(task, throttle=array.throttle) for task in client.show(ids))
    for state, bunch in bunches.items():
        if any(bunch):
            [first] = client.show([JobId(number, next(indices(bunch)))])
            if first.state is not state:
                # It has moved on since the bunch was read, and must not speak for the rest.
                unstarted = dict.fromkeys(("started_at", "ended_at", "elapsed_s", "exit_code"))
                first = replace(first, state=state, nodes=(), allocation=(), **unstarted)
            yield Row(first, bunch, array.throttle)
