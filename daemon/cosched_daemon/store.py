"""The daemon's state, in SQLite or PostgreSQL. A commit is on the disk when it returns.

Every write first checks that the stored epoch is still this store's, so a daemon that has been
succeeded changes nothing. Epochs come from the clock, and a state records those that it passed
over. So two copies of a state that have gone their own ways never have an epoch in common.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from cosched.core.effects import Effects
from cosched.core.errors import BadInputError
from cosched.core.fairshare import Usage
from cosched.core.job import Job, JobRecord, State, Task
from cosched.core.node import NodeRecord
from cosched.core.spec import JobId
from cosched.net.calls import decode
from cosched_daemon.database.base import Database, Deposed, Row, StoreError, batches
from cosched_daemon.database.migration import migrate
from cosched_daemon.database.schema import FORMAT
from cosched_daemon.database.sqlite import Sqlite
from cosched_daemon.endings import Endings
from cosched_daemon.notes import Notes
from cosched_daemon.parents import Parents
from cosched_daemon.payloads import NewJob, Payloads
from cosched_daemon.sharing import Sharing

__all__ = ["FORMAT", "DamagedRecordError", "Deposed", "NewJob", "Store", "StoreError"]

log = logging.getLogger(__name__)
T = TypeVar("T")

_PUT_JOB = """INSERT INTO jobs VALUES (?, ?, ?)
    ON CONFLICT (number) DO UPDATE SET ended = excluded.ended, record = excluded.record"""
_PUT_TASK = """INSERT INTO tasks VALUES (?, ?, ?, ?)
    ON CONFLICT (job, position) DO UPDATE SET state = excluded.state, record = excluded.record"""
_PUT_NAMED = (
    "INSERT INTO {} VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET record = excluded.record"
)
_TASKS = """SELECT job, position, state, CASE WHEN state IN ('pending', 'running') THEN record END
    FROM tasks"""

_TASKS_AT_ONCE = 10_000

_JOB = msgspec.msgpack.Decoder(JobRecord)
_TASK = msgspec.msgpack.Decoder(Task)
_NODE = msgspec.msgpack.Decoder(NodeRecord)
_USAGE = msgspec.msgpack.Decoder(Usage)
_encode = msgspec.msgpack.Encoder().encode


class _End(msgspec.Struct, gc=False):
    """Of a task, and a fifth of the cost of decoding it all."""

    ended_at: float | None = None


_END = msgspec.msgpack.Decoder(_End)


class DamagedRecordError(StoreError):
    pass


class Store:
    def __init__(self, path: Path, database: Database | None = None) -> None:
        """Opening begins a new epoch, and deposes whoever had the last.

        The state is in `database`, or else in SQLite at `path`. Safety copies go beside `path`.
        """
        if database is None:
            path.touch(mode=0o600)
        self._db = database or Sqlite(path)
        self.notes = Notes(self._db, self.writing)
        self.endings = Endings(self._db)
        self.payloads = Payloads(self._db)
        self.cluster_id: str
        self.epoch: int
        # The time of the backup that it comes from, until an administrator has accepted that.
        self.restored_from: int | None
        self.accepted_in: int
        # Why it may be older than the cluster, and so must not give out job numbers.
        self.doubt: str | None = None
        # Known once `open_jobs` has been called.
        self.parents: Parents | None = None
        self._changed = False
        try:
            migrate(self._db, path.parent)
            self._begin_epoch()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._db.close()

    def commit(self, effects: Effects, new_jobs: Mapping[tuple[int, str], NewJob]) -> None:
        """`new_jobs` is by uid and submit key. All of it is stored, or none.

        Even with nothing to store, it returns only if this is still the state's writer.
        """
        if not (effects.jobs or effects.tasks or effects.nodes):
            self.confirm()
            return
        if new_jobs and self.doubt:
            raise StoreError(f"no job can be submitted: {self.doubt}")
        try:
            with self.writing():
                self.put(effects, new_jobs)
        except BaseException:
            self.payloads.doubt_count()
            raise
        self._changed = True
        if self.parents:
            self.parents.update(effects.jobs.values())

    def confirm(self) -> None:
        self._check_epoch(self._db.execute("SELECT epoch FROM cluster"))

    @contextmanager
    def writing(self) -> Iterator[Database]:
        """A fenced transaction. A successor's epoch begins before it, or after its end."""
        with self._db.transaction():
            self._check_epoch(self._db.execute(f"SELECT epoch FROM cluster {self._db.row_lock}"))
            yield self._db

    def put(self, effects: Effects, new_jobs: Mapping[tuple[int, str], NewJob]) -> None:
        """Only inside `writing`."""
        write = self._db.execute_many
        if new_jobs:
            keys = ((*key, job.number) for key, job in new_jobs.items())
            write("INSERT INTO submit_keys VALUES (?, ?, ?)", keys)
            self.payloads.add(new_jobs)
            last = effects.jobs[max(job.number for job in new_jobs.values())]
            following = last.number + last.spec.numbers_taken
            self._db.execute("UPDATE cluster SET next_job = ?", following)
        jobs = effects.jobs.items()
        write(_PUT_JOB, ((n, int(job.ended_at is not None), _encode(job)) for n, job in jobs))
        if ended := [job for _, job in jobs if job.ended_at is not None]:
            self.endings.add(ended)
            self.payloads.remove([job.number for job in ended])
        if tasks := effects.tasks.values():
            write(_PUT_TASK, [(t.id.job, t.id.task or 0, t.state.value, _encode(t)) for t in tasks])
        if usage := effects.usage.items():
            write(_PUT_NAMED.format("usage"), [(name, _encode(record)) for name, record in usage])
        if nodes := effects.nodes.items():
            write(_PUT_NAMED.format("nodes"), [(name, _encode(n)) for name, n in nodes if n])
            write("DELETE FROM nodes WHERE name = ?", [(name,) for name, n in nodes if not n])

    def advance_epoch(self) -> None:
        """If anything has changed. Agents that hear of it refuse every earlier snapshot."""
        if self._changed:
            with self.writing() as database:
                database.execute("UPDATE cluster SET epoch = epoch + 1")
            self.epoch += 1
            self._changed = False

    def has_had(self, epoch: int) -> bool:
        """Whether this state has been through that epoch, or was accepted despite it."""
        if not self.accepted_in <= epoch < self.epoch:
            return epoch <= self.epoch
        query = "SELECT 1 FROM gaps WHERE next_epoch > ? AND last_epoch < ?"
        return not self._db.execute(query, epoch, epoch)

    def next_job_number(self) -> int:
        [(number,)] = self._db.execute("SELECT next_job FROM cluster")
        return int(number)

    def nodes(self) -> list[NodeRecord]:
        rows = self._db.execute("SELECT name, record FROM nodes ORDER BY name")
        shared = Sharing().node
        return [shared(self._decode(_NODE, record, f"node {name}")) for name, record in rows]

    def usage(self) -> list[Usage]:
        rows = self._db.execute("SELECT name, record FROM usage")
        return [self._decode(_USAGE, record, f"the usage of {name}") for name, record in rows]

    def open_jobs(self) -> dict[int, Job]:
        """The jobs that have not ended, and their parents. A damaged one is left out and named."""
        query = "SELECT number FROM jobs WHERE NOT ended ORDER BY number"
        jobs = self.jobs([number for (number,) in self._db.execute(query)])
        self.payloads.count()
        self.parents = Parents(job.record for job in jobs.values())
        jobs |= self.jobs(sorted(self.parents.numbers() - jobs.keys()))
        return jobs

    def jobs(self, numbers: Sequence[int]) -> dict[int, Job]:
        """A damaged one is left out and named. Few queries, since each may be a round trip."""
        jobs, sharing = {}, Sharing()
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
                        jobs[number] = self._assemble(sharing.job(record), tasks.get(number, ()))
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
        """Of those that there are. None stands for a damaged one."""
        query = "SELECT number, record FROM jobs WHERE number IN ({})"
        return _by_key(_JOB, self._rows_in(query, numbers))

    def plain_tasks(self, numbers: Sequence[int]) -> dict[JobId, Task]:
        """The first task of each of these jobs, where it has a sound record."""
        query = "SELECT job, record FROM tasks WHERE position = 0 AND job IN ({})"
        return {t.id: t for t in _by_key(_TASK, self._rows_in(query, numbers)).values() if t}

    def tasks_of(self, number: int, first: int, limit: int) -> list[Task]:
        """Those with sound records, by index."""
        query = """SELECT position, record FROM tasks WHERE job = ? AND position >= ?
            ORDER BY position LIMIT ?"""
        return [
            t for t in _by_key(_TASK, self._db.execute(query, number, first, limit)).values() if t
        ]

    def started_tasks(
        self, number: int, first: int, since: float, limit: int
    ) -> tuple[list[Task], int | None]:
        """Those of a stretch that run, or ended since then. With the index to go on from."""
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
        records, plain = self.records(numbers), self.plain_tasks(numbers)
        found: list[tuple[JobRecord, Task]] = []
        for record in filter(None, map(records.get, numbers)):
            if len(found) < limit:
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

    def records_after(
        self, number: int, limit: int, *, ended_too: bool
    ) -> dict[int, JobRecord | None]:
        """None stands for a damaged one."""
        only_open = "" if ended_too else "AND NOT ended"
        query = f"""SELECT number, record FROM jobs WHERE number > ? {only_open}
            ORDER BY number LIMIT ?"""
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
        """By job and position, each decoded when it is asked for. None is a damaged one."""
        query = """SELECT job, position, record FROM tasks WHERE (job, position) >= (?, ?)
            AND job <= ? ORDER BY job, position LIMIT ?"""
        for job, position, record in self._db.execute(query, *first, last_job, limit):
            try:
                yield (job, position), self._decode(_TASK, record, f"job {job}")
            except DamagedRecordError:
                yield (job, position), None

    def payload(self, number: int) -> bytes | None:
        return self.payloads.get(number)

    def job_with_key(self, uid: int, key: str) -> int | None:
        rows = self._db.execute("SELECT job FROM submit_keys WHERE uid = ? AND key = ?", uid, key)
        return rows[0][0] if rows else None

    def _rows_in(self, query: str, values: Sequence[int]) -> Iterator[Row]:
        for marks, some in batches(values):
            yield from self._db.execute(query.format(marks), *some)

    def _begin_epoch(self) -> None:
        with self._db.transaction():
            query = f"SELECT id, epoch, restored_from, accepted_in FROM cluster {self._db.row_lock}"
            [(self.cluster_id, last, self.restored_from, self.accepted_in)] = self._db.execute(
                query
            )
            self.epoch = max(last + 1, time.time_ns() // 1_000_000)
            self._db.execute("INSERT INTO gaps VALUES (?, ?)", self.epoch, last)
            self._db.execute("UPDATE cluster SET epoch = ?", self.epoch)
        if self.restored_from is not None:
            self.doubt = (
                "the state was restored from a backup, and an administrator has yet to run "
                "`cosched state accept`"
            )

    def _check_epoch(self, stored: list[Row]) -> None:
        if stored != [(self.epoch,)]:
            raise Deposed(f"another daemon has taken over {self._db.name}")

    def _large_job(self, record: JobRecord) -> Job:
        """Once it has ended, only its failures are read, if its tally shows any with records."""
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
        try:
            return decode(decoder, data)
        except (BadInputError, TypeError):
            raise self._damaged(what) from None

    def _damaged(self, what: str) -> DamagedRecordError:
        return DamagedRecordError(f"the record of {what} in {self._db.name} is damaged")


def _is_large(record: JobRecord) -> bool:
    return bool(record.tally) and sum(record.tally.values()) > _TASKS_AT_ONCE


def _by_key(decoder: msgspec.msgpack.Decoder[T], rows: Iterable[Row]) -> dict[int, T | None]:
    """None stands for a damaged record."""
    records: dict[int, T | None] = {}
    for key, data in rows:
        try:
            records[key] = decode(decoder, data)
        except (BadInputError, TypeError):
            records[key] = None
    return records
