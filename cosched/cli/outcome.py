"""A job's state in a phrase."""

from cosched.core.job import State
from cosched.net.views import JobView

_PHRASES = {
    State.COMPLETED: "completed",
    State.FAILED: "failed",
    State.OUT_OF_MEMORY: "ended as out_of_memory",
    State.TIMEOUT: "timed out",
    State.LOST: "was lost",
    State.CANCELLED: "was cancelled",
}


def outcome(job: JobView) -> str:
    phrase = _PHRASES.get(job.state, f"is {job.state}")
    remarks = detail(job)
    if job.state is State.CANCELLED and remarks.startswith("cancelled by"):
        return f"job {job.id} was {remarks}"
    return f"job {job.id} {phrase}" + (f": {remarks}" if remarks else "")


def detail(job: JobView) -> str:
    if job.tasks is not None:
        counts = ", ".join(f"{count} {state}" for state, count in job.tasks.items())
        return f"{counts} ({job.reason})" if job.reason else counts
    return job.reason or (f"exit status {job.exit_code}" if job.exit_code else "")
