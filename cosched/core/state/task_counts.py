"""Keeps running totals of pending, held and running tasks, so that nobody scans the jobs."""

from cosched.core.state.job import Job
from cosched.core.state.limits.ledger import Ledger

# Most jobs are one pending or running task, and share one of these.
_USUAL = {each: each for each in ((1, 0, 0, 0), (0, 0, 1, 0))}


class TaskCounts:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        # `running` includes the frozen, and `pending` the fillers.
        self.pending = self.held = self.running = self.fillers_pending = 0

    def count(self, job: Job) -> None:
        """Call after any change to the job."""
        if self.ledger.counts_jobs:
            self.ledger.count_job(job)
        held = job.waiting_count if job.record.held_by else job.held_count
        pending = job.waiting_count - held
        counts = pending, held, job.running, pending if job.may_fill else 0
        before, job.counted = job.counted, _USUAL.get(counts, counts)
        self.pending += pending - before[0]
        self.held += held - before[1]
        self.running += counts[2] - before[2]
        self.fillers_pending += counts[3] - before[3]
