"""Finding jobs by user, name and time, at a bounded cost for each call.

Workflow tools ask every few seconds for the last day or two. So it remembers each page of jobs that
have all ended, with the latest of their ends, and passes over it unread when that is too early.
"""

import math
from typing import NamedTuple

from cosched.core.job import JobRecord
from cosched.net.calls import PAGE, FindJobs
from cosched_daemon.store import Store

PAGES_READ = 4


class _Page(NamedTuple):
    last_number: int
    # Infinite while one of its jobs has not ended.
    latest_end: float


class History:
    def __init__(self, store: Store) -> None:
        self._store = store
        # Full pages, by the number that they follow. Pruning only thins one, so none shifts.
        self._pages: dict[int, _Page] = {}
        self._page_starts = {0}

    def find(self, call: FindJobs) -> tuple[list[int], int | None]:
        """At most a page of matches, and the number to go on after, or None at the end."""
        after = call.after
        for _ in range(PAGES_READ):
            if call.ended_too and call.since is not None:
                while (page := self._pages.get(after)) and page.latest_end < call.since:
                    after = page.last_number
            records = self._store.records_after(after, PAGE, ended_too=call.ended_too)
            sound = [record for record in records.values() if record]
            found = [record.number for record in sound if _matches(record, call)]
            if len(records) < PAGE:
                return found, None
            if call.ended_too and after in self._page_starts:
                self._pages[after] = _Page(max(records), max(map(_end, sound), default=-math.inf))
                self._page_starts.add(max(records))
            after = max(records)
            if found:
                return found, after
        return [], after


def _matches(record: JobRecord, call: FindJobs) -> bool:
    return (
        call.user in (None, record.owner.name)
        and call.name in (None, record.spec.name)
        and (call.since is None or _end(record) >= call.since)
    )


def _end(record: JobRecord) -> float:
    return math.inf if record.ended_at is None else record.ended_at
