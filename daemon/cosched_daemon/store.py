"""The daemon's state in SQLite. One transaction a turn; a commit is on the disk when it returns.

Format 1 is the schema below, with MessagePack records of the core's structs.
"""

import logging
import secrets
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from cosched.core.effects import Effects
from cosched.core.errors import BadInputError, CoschedError
from cosched.core.fairshare import Usage
from cosched.core.job import Job, JobRecord, State, Task
from cosched.core.node import NodeRecord
from cosched.core.spec import JobId
from cosched.net.calls import decode

log = logging.getLogger(__name__)
T = TypeVar("T")

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"cosc")
_SCHEMA = (
    "CREATE TABLE cluster (id TEXT NOT NULL, epoch INTEGER NOT NULL, next_job INTEGER NOT NULL)",
    "CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL)",
    "CREATE TABLE jobs (number INTEGER PRIMARY KEY, ended INTEGER NOT NULL, record BLOB NOT NULL)",
    "CREATE INDEX open_jobs ON jobs (number) WHERE NOT ended",
    # A plain job's one task has position 0.
    """CREATE TABLE tasks (job INTEGER, position INTEGER, state TEXT NOT NULL, record BLOB NOT NULL,
        PRIMARY KEY (job, position)) WITHOUT ROWID""",
    "CREATE TABLE usage (name TEXT PRIMARY KEY, record BLOB NOT NULL)",
    # Deleted when the job ends, since environments hold secrets and are most of a job's size.
    "CREATE TABLE payloads (job INTEGER PRIMARY KEY, payload BLOB NOT NULL)",
    """CREATE TABLE submit_keys (uid INTEGER, key TEXT, job INTEGER NOT NULL,
        PRIMARY KEY (uid, key)) WITHOUT ROWID""",
)

_JOB = msgspec.msgpack.Decoder(JobRecord)
_TASK = msgspec.msgpack.Decoder(Task)
_NODE = msgspec.msgpack.Decoder(NodeRecord)
_USAGE = msgspec.msgpack.Decoder(Usage)
_encode = msgspec.msgpack.Encoder().encode


class StoreError(CoschedError):
    pass


class DamagedRecordError(StoreError):
    pass


class NewJob(NamedTuple):
    number: int
    payload: bytes


class Store:
    def __init__(self, path: Path) -> None:
        """Opening begins a new epoch. The caller makes sure that there is one writer."""
        self._path = path
        path.touch(mode=0o600)
        with self._errors():
            self._db = sqlite3.connect(path, isolation_level=None)
            self._check_format()
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = FULL")
        with self._transaction():
            if not self._pragma("user_version"):
                self._create()
            self._db.execute("UPDATE cluster SET epoch = epoch + 1")
        self.cluster_id: str
        self.epoch: int
        [(self.cluster_id, self.epoch)] = self._rows("SELECT id, epoch FROM cluster")

    def close(self) -> None:
        self._db.close()

    def commit(self, effects: Effects, new_jobs: Mapping[tuple[int, str], NewJob]) -> None:
        """`new_jobs` is by uid and submit key. All of it is stored, or none."""
        if not (effects.jobs or effects.tasks or effects.nodes):
            return
        with self._transaction():
            write = self._db.executemany
            if new_jobs:
                keys = ((*key, job.number) for key, job in new_jobs.items())
                write("INSERT INTO submit_keys VALUES (?, ?, ?)", keys)
                write("INSERT INTO payloads VALUES (?, ?)", new_jobs.values())
                last = effects.jobs[max(job.number for job in new_jobs.values())]
                following = last.number + last.spec.numbers_taken
                self._db.execute("UPDATE cluster SET next_job = ?", (following,))
            for number, job in effects.jobs.items():
                row = (number, job.ended_at is not None, _encode(job))
                self._db.execute("REPLACE INTO jobs VALUES (?, ?, ?)", row)
                if job.ended_at is not None:
                    self._db.execute("DELETE FROM payloads WHERE job = ?", (number,))
            tasks = effects.tasks.values()
            rows = ((t.id.job, t.id.task or 0, t.state.value, _encode(t)) for t in tasks)
            write("REPLACE INTO tasks VALUES (?, ?, ?, ?)", rows)
            usage = ((name, _encode(record)) for name, record in effects.usage.items())
            write("REPLACE INTO usage VALUES (?, ?)", usage)
            for name, node in effects.nodes.items():
                if node is None:
                    self._db.execute("DELETE FROM nodes WHERE name = ?", (name,))
                else:
                    self._db.execute("REPLACE INTO nodes VALUES (?, ?)", (name, _encode(node)))

    def next_job_number(self) -> int:
        [(number,)] = self._rows("SELECT next_job FROM cluster")
        return int(number)

    def nodes(self) -> list[NodeRecord]:
        rows = self._rows("SELECT name, record FROM nodes ORDER BY name")
        return [self._decode(_NODE, record, f"node {name}") for name, record in rows]

    def usage(self) -> list[Usage]:
        rows = self._rows("SELECT name, record FROM usage")
        return [self._decode(_USAGE, record, f"the usage of {name}") for name, record in rows]

    def open_jobs(self) -> dict[int, Job]:
        """The jobs that have not ended, and their parents. A damaged one is left out and named."""
        rows = self._rows("SELECT number FROM jobs WHERE NOT ended")
        jobs = self._sound_jobs(number for (number,) in rows)
        parents = {dependency.on.job for j in jobs.values() for dependency in j.spec.dependencies}
        return jobs | self._sound_jobs(parents - jobs.keys())

    def job(self, number: int) -> Job | None:
        record = self.record(number)
        if record is None:
            return None
        live = []
        succeeded: list[int] = []
        failed: list[int] = []
        query = """SELECT position, state, CASE WHEN state IN ('pending', 'running') THEN record END
            FROM tasks WHERE job = ?"""
        for position, state, task in self._rows(query, number):
            if task is not None:
                live.append(self._decode(_TASK, task, f"job {number}"))
            else:
                (succeeded if state == State.COMPLETED else failed).append(position)
        return Job(record, live, succeeded, failed)

    def record(self, number: int) -> JobRecord | None:
        rows = self._rows("SELECT record FROM jobs WHERE number = ?", number)
        return self._decode(_JOB, rows[0][0], f"job {number}") if rows else None

    def numbers_after(self, number: int, limit: int, *, ended_too: bool) -> list[int]:
        only_open = "" if ended_too else "AND NOT ended"
        query = f"SELECT number FROM jobs WHERE number > ? {only_open} ORDER BY number LIMIT ?"
        return [found for (found,) in self._rows(query, number, limit)]

    def records_after(
        self, number: int, limit: int, *, ended_too: bool
    ) -> dict[int, JobRecord | None]:
        """None stands for a damaged one."""
        only_open = "" if ended_too else "AND NOT ended"
        query = f"""SELECT number, record FROM jobs WHERE number > ? {only_open}
            ORDER BY number LIMIT ?"""
        records: dict[int, JobRecord | None] = {}
        for found, record in self._rows(query, number, limit):
            try:
                records[found] = self._decode(_JOB, record, f"job {found}")
            except DamagedRecordError:
                records[found] = None
        return records

    def number_up_to(self, number: int) -> int:
        """The highest number of a job that is at most this, or 0."""
        [(found,)] = self._rows("SELECT max(number) FROM jobs WHERE number <= ?", number)
        return found or 0

    def task(self, task_id: JobId) -> Task | None:
        query = "SELECT record FROM tasks WHERE job = ? AND position = ?"
        rows = self._rows(query, task_id.job, task_id.task or 0)
        return self._decode(_TASK, rows[0][0], f"job {task_id}") if rows else None

    def payload(self, number: int) -> bytes | None:
        rows = self._rows("SELECT payload FROM payloads WHERE job = ?", number)
        return rows[0][0] if rows else None

    def job_with_key(self, uid: int, key: str) -> int | None:
        rows = self._rows("SELECT job FROM submit_keys WHERE uid = ? AND key = ?", uid, key)
        return rows[0][0] if rows else None

    def _sound_jobs(self, numbers: Iterable[int]) -> dict[int, Job]:
        jobs = {}
        for number in numbers:
            try:
                if job := self.job(number):
                    jobs[number] = job
            except DamagedRecordError as error:
                log.error("%s; it is set aside", error)
        return jobs

    def _check_format(self) -> None:
        found = self._pragma("user_version")
        if self._pragma("schema_version") and self._pragma("application_id") != _APPLICATION_ID:
            raise StoreError(f"{self._path} is not cosched's database")
        if found > FORMAT:
            raise StoreError(
                f"{self._path} has format {found}, and this cosched reads up to {FORMAT}; "
                "upgrade cosched"
            )

    def _create(self) -> None:
        for statement in _SCHEMA:
            self._db.execute(statement)
        self._db.execute("INSERT INTO cluster VALUES (?, 0, 1)", (secrets.token_hex(8),))
        self._db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        self._db.execute(f"PRAGMA user_version = {FORMAT}")

    def _pragma(self, name: str) -> int:
        return int(self._db.execute(f"PRAGMA {name}").fetchone()[0])

    def _rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        with self._errors():
            return self._db.execute(query, values).fetchall()

    def _decode(self, decoder: msgspec.msgpack.Decoder[T], data: bytes, what: str) -> T:
        try:
            return decode(decoder, data)
        except (BadInputError, TypeError):
            raise DamagedRecordError(f"the record of {what} in {self._path} is damaged") from None

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._errors():
            self._db.execute("BEGIN IMMEDIATE")
            try:
                yield
                self._db.execute("COMMIT")
            finally:
                self._db.rollback()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise StoreError(f"the daemon cannot use {self._path}: {error}") from None
