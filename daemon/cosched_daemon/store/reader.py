"""Reads stored records. A damaged record never keeps the others from being read."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec

from cosched.base.errors import BadInputError
from cosched.core.state.fairshare import Usage
from cosched.core.state.job import Job
from cosched.core.state.node import NodeRecord
from cosched.model.job import JobRecord, State, Task
from cosched.model.spec import JobId
from cosched.protocol.calls import decode
from cosched_daemon.store.database.base import Database, Row, StoreError, batches
from cosched_daemon.store.sharing import share_job, share_node

log = logging.getLogger(__name__)
T = TypeVar("T")

_TASKS = """SELECT job, position, state, CASE WHEN state IN ('pending', 'running') THEN record END
    FROM tasks"""

_TASKS_AT_ONCE = 10_000

_JOB = msgspec.msgpack.Decoder(JobRecord)
_TASK = msgspec.msgpack.Decoder(Task)
_NODE = msgspec.msgpack.Decoder(NodeRecord)
_USAGE = msgspec.msgpack.Decoder(Usage)


class _End(msgspec.Struct, gc=False):
    """Only a task's end time, which decodes in a fifth of the time."""

    ended_at: float | None = None


_END = msgspec.msgpack.Decoder(_End)


class DamagedRecordError(StoreError):
    pass


class Reader:
    def __init__(self, database: Database) -> None:
        self._db = database

    def next_job_number(self) -> int:
        [(number,)] = self._db.execute("SELECT next_job FROM cluster")
        return int(number)

    def nodes(self) -> list[NodeRecord]:
        rows = self._db.execute("SELECT name, record FROM nodes ORDER BY name")
        return [share_node(self._decode(_NODE, record, f"node {name}")) for name, record in rows]

    def usage(self) -> list[Usage]:
        rows = self._db.execute("SELECT name, record FROM usage")
        return [self._decode(_USAGE, record, f"the usage of {name}") for name, record in rows]

    def jobs(self, numbers: Sequence[int]) -> dict[int, Job]:
        """Load jobs in few queries, as each may be a round trip. Logs and skips damaged ones."""
        jobs = {}
        for _, some in batches(numbers):
            records = self.records(some)
            small = [n for n, record in records.items() if record and not _is_large(record)]
            tasks: defaultdict[int, list[Row]] = defaultdict(list)
            for row in self._rows_in(_TASKS + " WHERE job IN ({})", small):
                tasks[row[0]].append(row)
            for number, record in sorted(records.items()):
                try:
                    if record is None:
                        raise self._damaged(f"job {number}")
                    if _is_large(record):
                        jobs[number] = self._large_job(record)
                    else:
                        jobs[number] = self._assemble(share_job(record), tasks.get(number, ()))
                except DamagedRecordError as error:
                    log.error("%s; it is set aside", error)
        return jobs

    def job(self, number: int) -> Job | None:
        record = self.record(number)
        if record and _is_large(record):
            return self._large_job(record)
        return self._assemble(record, self._task_rows(number)) if record else None

    def record(self, number: int) -> JobRecord | None:
        rows = self._db.execute("SELECT record FROM jobs WHERE number = ?", number)
        return self._decode(_JOB, rows[0][0], f"job {number}") if rows else None

    def records(self, numbers: Sequence[int]) -> dict[int, JobRecord | None]:
        """Return the records that exist, with None for a damaged one."""
        query = "SELECT number, record FROM jobs WHERE number IN ({})"
        return _by_key(_JOB, self._rows_in(query, numbers))

    def plain_tasks(self, numbers: Sequence[int]) -> dict[JobId, Task]:
        """Return the first task of each of these jobs, skipping damaged records."""
        query = "SELECT job, record FROM tasks WHERE position = 0 AND job IN ({})"
        return {t.id: t for t in _by_key(_TASK, self._rows_in(query, numbers)).values() if t}

    def tasks_of(self, number: int, first: int, limit: int) -> list[Task]:
        """Return a job's tasks by index, skipping damaged records."""
        query = """SELECT position, record FROM tasks WHERE job = ? AND position >= ?
            ORDER BY position LIMIT ?"""
        rows = self._db.execute(query, number, first, limit)
        return [task for task in _by_key(_TASK, rows).values() if task]

    def started_tasks(
        self, number: int, first: int, since: float, limit: int
    ) -> tuple[list[Task], int | None]:
        """Return a page of the tasks that run or ended after `since`, and the next page's index."""
        query = """SELECT position, record FROM tasks WHERE job = ? AND position >= ?
            AND state != 'pending' ORDER BY position LIMIT ?"""
        rows = self._db.execute(query, number, first, _TASKS_AT_ONCE if since else limit)
        following = rows[-1][0] + 1 if len(rows) == (_TASKS_AT_ONCE if since else limit) else None
        if since:
            ends = _by_key(_END, rows)
            rows = [r for r in rows if (end := ends[r[0]]) and (end.ended_at or since) >= since]
        tasks = [task for task in _by_key(_TASK, rows[:limit]).values() if task]
        return tasks, rows[limit][0] if len(rows) > limit else following

    def recently_ended(self, limit: int, tasks_a_job: int = 20) -> list[tuple[JobRecord, Task]]:
        """Tasks of the jobs that ended last, the oldest first."""
        query = "SELECT job FROM endings ORDER BY ended_at DESC, job DESC LIMIT ?"
        numbers = [number for (number,) in self._db.execute(query, limit)]
        found: list[tuple[JobRecord, Task]] = []
        for _, some in batches(numbers):
            records, plain = self.records(some), self.plain_tasks(some)
            for record in map(share_job, filter(None, map(records.get, some))):
                if len(found) >= limit:
                    return found[:limit][::-1]
                number, array = record.number, record.spec.array
                tasks = (
                    self.tasks_of(number, 0, tasks_a_job) if array else [plain.get(JobId(number))]
                )
                found += [(record, task) for task in reversed(tasks) if task]
        return found[:limit][::-1]

    def numbers_after(self, number: int, limit: int, *, ended_too: bool) -> list[int]:
        only_open = "" if ended_too else "AND NOT ended"
        query = f"SELECT number FROM jobs WHERE number > ? {only_open} ORDER BY number LIMIT ?"
        return [found for (found,) in self._db.execute(query, number, limit)]

    def open_span(self, number: int, limit: int) -> tuple[range, int]:
        """Return the span of the next open jobs' numbers, and how many they are."""
        page = "SELECT number FROM jobs WHERE number > ? AND NOT ended ORDER BY number LIMIT ?"
        query = f"SELECT min(number), max(number), count(*) FROM ({page}) AS page"
        [(first, last, count)] = self._db.execute(query, number, limit)
        return range(first, last + 1) if count else range(0), count

    def records_after(self, number: int, limit: int) -> dict[int, JobRecord | None]:
        """Return a page of records by number, with None for a damaged one."""
        query = "SELECT number, record FROM jobs WHERE number > ? ORDER BY number LIMIT ?"
        return _by_key(_JOB, self._db.execute(query, number, limit))

    def number_up_to(self, number: int) -> int:
        """The highest number of a job that is at most this, or 0."""
        [(found,)] = self._db.execute("SELECT max(number) FROM jobs WHERE number <= ?", number)
        return found or 0

    def task(self, task_id: JobId) -> Task | None:
        query = "SELECT record FROM tasks WHERE job = ? AND position = ?"
        rows = self._db.execute(query, task_id.job, task_id.task or 0)
        return self._decode(_TASK, rows[0][0], f"job {task_id}") if rows else None

    def tasks_from(
        self, first: tuple[int, int], last_job: int, limit: int
    ) -> Iterator[tuple[tuple[int, int], Task | None]]:
        """Yield tasks by job and position, decoding each on demand. None is a damaged one."""
        query = """SELECT job, position, record FROM tasks WHERE (job, position) >= (?, ?)
            AND job <= ? ORDER BY job, position LIMIT ?"""
        for job, position, record in self._db.execute(query, *first, last_job, limit):
            yield (job, position), _or_none(_TASK, record)

    def job_with_key(self, uid: int, key: str) -> int | None:
        rows = self._db.execute("SELECT job FROM submit_keys WHERE uid = ? AND key = ?", uid, key)
        return rows[0][0] if rows else None

    def _rows_in(self, query: str, values: Sequence[int]) -> Iterator[Row]:
        for marks, some in batches(values):
            yield from self._db.execute(query.format(marks), *some)

    def _large_job(self, record: JobRecord) -> Job:
        """Load a large array. If it has ended, read only its failed tasks, if it has any."""
        if record.ended_at is None:
            return self._assemble(record, self._task_rows(record.number))
        known = record.tally.get(State.COMPLETED, 0) + int.from_bytes(record.dropped).bit_count()
        query = "SELECT position FROM tasks WHERE job = ? AND state != 'completed'"
        rows = self._db.execute(query, record.number) if known < sum(record.tally.values()) else []
        return Job(record, (), None, [position for (position,) in rows])

    def _task_rows(self, number: int) -> Iterator[Row]:
        query, first = f"{_TASKS} WHERE job = ? AND position >= ? ORDER BY position LIMIT ?", 0
        while len(rows := self._db.execute(query, number, first, _TASKS_AT_ONCE)) == _TASKS_AT_ONCE:
            yield from rows
            first = rows[-1][1] + 1
        yield from rows

    def _assemble(self, record: JobRecord, tasks: Iterable[Row]) -> Job:
        live = []
        succeeded: list[int] = []
        failed: list[int] = []
        for _, position, state, task in tasks:
            if task is not None:
                live.append(self._decode(_TASK, task, f"job {record.number}"))
            else:
                (succeeded if state == State.COMPLETED else failed).append(position)
        return Job(record, live, succeeded, failed)

    def _decode(self, decoder: msgspec.msgpack.Decoder[T], data: bytes, what: str) -> T:
        if (record := _or_none(decoder, data)) is None:
            raise self._damaged(what)
        return record

    def _damaged(self, what: str) -> DamagedRecordError:
        return DamagedRecordError(f"the record of {what} in {self._db.name} is damaged")


def _is_large(record: JobRecord) -> bool:
    return bool(record.tally) and sum(record.tally.values()) > _TASKS_AT_ONCE


def _by_key(decoder: msgspec.msgpack.Decoder[T], rows: Iterable[Row]) -> dict[int, T | None]:
    """Decode (key, record) rows, with None for a damaged record."""
    return {key: _or_none(decoder, data) for key, data in rows}


def _or_none(decoder: msgspec.msgpack.Decoder[T], data: bytes) -> T | None:
    try:
        return decode(decoder, data)
    except (BadInputError, TypeError):
        return None
