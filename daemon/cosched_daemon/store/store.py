"""Writes the daemon's state to SQLite or PostgreSQL. A commit is on disk when it returns.

Every write first checks that the stored epoch is still this store's, so a daemon that has been
succeeded changes nothing. Epochs come from the clock, and a state records those that it passed
over. So two copies of a state that have gone their own ways never have an epoch in common.
"""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, KeysView, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

from cosched.core.state.effects import Effects
from cosched.core.state.job import Job
from cosched.model.job import JobRecord
from cosched_daemon.store.database.base import Database, Deposed, Row, StoreError
from cosched_daemon.store.database.migration import migrate
from cosched_daemon.store.database.schema import FORMAT
from cosched_daemon.store.database.sqlite import Sqlite
from cosched_daemon.store.endings import Endings
from cosched_daemon.store.notes import Notes
from cosched_daemon.store.payloads import NewJob, Payloads
from cosched_daemon.store.reader import DamagedRecordError, Reader

__all__ = ["FORMAT", "DamagedRecordError", "Deposed", "NewJob", "Store", "StoreError"]

_PUT_JOB = """INSERT INTO jobs VALUES (?, ?, ?)
    ON CONFLICT (number) DO UPDATE SET ended = excluded.ended, record = excluded.record"""
_PUT_TASK = """INSERT INTO tasks VALUES (?, ?, ?, ?)
    ON CONFLICT (job, position) DO UPDATE SET state = excluded.state, record = excluded.record"""
_PUT_NAMED = (
    "INSERT INTO {} VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET record = excluded.record"
)
_encode = msgspec.msgpack.Encoder().encode


class Parents:
    """Tracks the jobs that unfinished jobs depend on. Their records must be kept, however old."""

    def __init__(self, records: Iterable[JobRecord]) -> None:
        self._of: dict[int, set[int]] = {}
        self._children: Counter[int] = Counter()
        self.update(records)

    def update(self, records: Iterable[JobRecord]) -> None:
        for record in records:
            for parent in self._of.pop(record.number, ()):
                self._children[parent] -= 1
                if not self._children[parent]:
                    del self._children[parent]
            if record.ended_at is None and record.spec.dependencies:
                self._of[record.number] = {each.on.job for each in record.spec.dependencies}
                self._children.update(self._of[record.number])

    def children(self, parent: int) -> list[int]:
        every = self._of.items() if parent in self._children else ()
        return [child for child, parents in every if parent in parents]

    def numbers(self) -> KeysView[int]:
        return self._children.keys()


class Store(Reader):
    def __init__(self, path: Path, database: Database | None = None) -> None:
        """Open the state and begin a new epoch, which deposes the previous writer.

        The state is in `database`, or else in SQLite at `path`. Safety copies go beside `path`.
        """
        if database is None:
            path.touch(mode=0o600)
        super().__init__(database or Sqlite(path))
        self.notes = Notes(self._db, self.writing)
        self.endings = Endings(self._db)
        self.payloads = Payloads(self._db)
        self.cluster_id: str
        self.epoch: int
        # The time of the backup that the state was restored from, until that is accepted.
        self.restored_from: int | None
        self.accepted_in: int
        # Why the state may be older than the cluster. While this is set, no job is accepted.
        self.stale_reason: str | None = None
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
        """Store a turn's effects, all or nothing. `new_jobs` is by uid and submit key.

        Even with nothing to store, it returns only if this is still the state's writer.
        """
        if not (effects.jobs or effects.amended or effects.tasks or effects.nodes or effects.usage):
            self.confirm()
            return
        if new_jobs and self.stale_reason:
            raise StoreError(f"no job can be submitted: {self.stale_reason}")
        with self.writing():
            self.put(effects, new_jobs)
        self._changed = True
        if self.parents:
            self.parents.update(effects.jobs.values())

    def confirm(self) -> None:
        """Raise `Deposed` if another daemon has taken over."""
        self._check_epoch(self._db.execute("SELECT epoch FROM cluster"))

    @contextmanager
    def writing(self) -> Iterator[Database]:
        """Open a transaction that checks the epoch. No successor can take over during it."""
        try:
            with self._db.transaction():
                query = f"SELECT epoch FROM cluster {self._db.row_lock}"
                self._check_epoch(self._db.execute(query))
                yield self._db
        except BaseException:
            self.payloads.forget_totals()
            raise

    def put(self, effects: Effects, new_jobs: Mapping[tuple[int, str], NewJob]) -> None:
        """Write effects. Call it only inside `writing`."""
        write = self._db.execute_many
        if new_jobs:
            keys = ((*key, job.number) for key, job in new_jobs.items())
            write("INSERT INTO submit_keys VALUES (?, ?, ?)", keys)
            self.payloads.add(new_jobs)
            last = effects.jobs[max(job.number for job in new_jobs.values())]
            following = last.number + last.spec.numbers_taken
            self._db.execute("UPDATE cluster SET next_job = ?", following)
        if amended := effects.amended.items():
            write(_PUT_JOB, ((n, 1, _encode(job)) for n, job in amended if n not in effects.jobs))
        jobs = effects.jobs.items()
        write(_PUT_JOB, ((n, int(job.ended_at is not None), _encode(job)) for n, job in jobs))
        if reopened := [job for _, job in jobs if job.reopened]:
            self.endings.remove(reopened)
        if cancelled := [job for _, job in jobs if job.never_ready]:
            self.payloads.link(cancelled)
        if ended := [job for _, job in jobs if job.ended_at is not None]:
            self.endings.add(ended)
            self.payloads.retire(ended)
        if tasks := effects.tasks.values():
            write(_PUT_TASK, [(t.id.job, t.id.task or 0, t.state.value, _encode(t)) for t in tasks])
        if usage := effects.usage.items():
            write(_PUT_NAMED.format("usage"), [(name, _encode(record)) for name, record in usage])
        if nodes := effects.nodes.items():
            write(_PUT_NAMED.format("nodes"), [(name, _encode(n)) for name, n in nodes if n])
            write("DELETE FROM nodes WHERE name = ?", [(name,) for name, n in nodes if not n])

    def advance_epoch(self) -> None:
        """Advance the epoch if anything has changed. Agents then refuse every earlier snapshot."""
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

    def open_jobs(self) -> dict[int, Job]:
        """Load unfinished jobs and their dependencies. A damaged one is logged and left out."""
        query = "SELECT number FROM jobs WHERE NOT ended ORDER BY number"
        jobs = self.jobs([number for (number,) in self._db.execute(query)])
        self.payloads.count()
        self.parents = Parents(job.record for job in jobs.values())
        jobs |= self.jobs(sorted(self.parents.numbers() - jobs.keys()))
        return jobs

    def payload(self, number: int) -> bytes | None:
        return self.payloads.get(number)

    def _begin_epoch(self) -> None:
        with self._db.transaction():
            query = f"SELECT id, epoch, restored_from, accepted_in FROM cluster {self._db.row_lock}"
            [row] = self._db.execute(query)
            self.cluster_id, last, self.restored_from, self.accepted_in = row
            self.epoch = max(last + 1, time.time_ns() // 1_000_000)
            self._db.execute("INSERT INTO gaps VALUES (?, ?)", self.epoch, last)
            self._db.execute("UPDATE cluster SET epoch = ?", self.epoch)
        if self.restored_from is not None:
            self.stale_reason = (
                "the state was restored from a backup, and an administrator has yet to run "
                "`cosched state accept`"
            )

    def _check_epoch(self, stored: list[Row]) -> None:
        if stored != [(self.epoch,)]:
            raise Deposed(f"another daemon has taken over {self._db.name}")
