"""How many jobs each user has that have not ended, counted by what they cost the daemon."""

from collections import Counter
from collections.abc import Iterable

import msgspec

from cosched.core.errors import BadInputError, CoschedError
from cosched.core.job import JobRecord, User
from cosched.core.spec import JobSpec

# Either takes about as much memory as a plain job does.
INDICES_A_JOB = 10_000
BYTES_A_JOB = 4096


def weight(spec: JobSpec) -> int:
    highest = spec.array.span[-1] if spec.array else 0
    return 1 + highest // INDICES_A_JOB + len(msgspec.msgpack.encode(spec)) // BYTES_A_JOB


class Quota:
    def __init__(self, records: Iterable[JobRecord]) -> None:
        self._counted: dict[int, tuple[JobSpec, int]] = {}
        self._by_uid: Counter[int] = Counter()
        for record in records:
            self.count(record)

    def count(self, record: JobRecord) -> None:
        """Call when a job is new, altered or over. Calling it again is cheap."""
        spec, before = self._counted.pop(record.number, (None, 0))
        after = 0
        if record.ended_at is None:
            after = before if spec is record.spec else weight(record.spec)
            self._counted[record.number] = record.spec, after
        self._by_uid[record.owner.uid] += after - before

    def check(self, user: User, spec: JobSpec, most: int) -> None:
        held, wanted = self._by_uid[user.uid], weight(spec)
        if wanted > most:
            raise BadInputError(
                f"this job counts as {wanted} jobs, and a user may have {most} queued or running "
                "(max_queued_jobs); make it smaller"
            )
        if held + wanted > most:
            this = f", and this one counts as {wanted}" if wanted > 1 else ""
            raise CoschedError(
                f"a user may have {most} jobs queued or running (max_queued_jobs); you have "
                f"{held}{this}. Wait for some to end, or cancel them"
            )
