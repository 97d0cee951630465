"""Follows the launch of a process that the supervisor has started.

Before each stage that depends on the job's own paths, a forked child writes to a pipe: a NUL, the
stage's name, a space and the path. After a failure it adds two NULs and the reason. Its exec closes
the pipe.
"""

import os
import select
import signal
from functools import partial

from cosched_agent.supervisor.kernel import Call
from cosched_agent.supervisor.owner import LaunchError

_MOST_BYTES = 900
_TMPDIR_REPLACED = "\0tmpdir-replaced"
_STAGES = {
    "workdir": "cannot enter the directory",
    "log": "cannot open the log",
    "input": "cannot open the input",
    "tmpdir": "cannot reach TMPDIR",
    "program": "cannot run",
}


def reporting_stage(report: int, stage: bytes, path: bytes) -> Call:
    return partial(
        os.write, report, b"\0%s %s" % (stage, path.replace(b"\0", b"\\0")[:_MOST_BYTES])
    )


def report_replaced_tmpdir(report: int) -> None:
    os.write(report, _TMPDIR_REPLACED.encode())


def report_failure(report: int, reason: str) -> None:
    os.write(report, b"\0\0" + reason.encode(errors="replace")[:_MOST_BYTES])


class Child:
    def __init__(self, pid: int, report: int | None) -> None:
        """`report` is the pipe, or None if the child is past its exec."""
        self.pid = pid
        self.report = report
        # Known once `failure` has been called.
        self.tmpdir_replaced = False
        self._failure: LaunchError | None = None

    def is_launched(self, within_s: float = 0) -> bool:
        """Whether it has reached its exec, or has exited."""
        if self.report is None:
            return True
        poller = select.poll()
        poller.register(self.report, select.POLLHUP)
        return bool(poller.poll(within_s * 1000))

    def abort_launch(self, reason: str) -> LaunchError | None:
        """Kills the child unless it has reached its exec, which a pending SIGSTOP holds off."""
        os.kill(self.pid, signal.SIGSTOP)
        if self.is_launched():
            os.kill(self.pid, signal.SIGCONT)
            return None
        os.kill(self.pid, signal.SIGKILL)
        return self.failure(reason)

    def failure(self, reason: str = "") -> LaunchError | None:
        """Returns why the launch failed, or else `reason`. Call once it is launched or killed."""
        if self.report is not None:
            try:
                text = os.read(self.report, 1 << 16).decode(errors="backslashreplace")
            except BlockingIOError:
                text = ""
            os.close(self.report)
            self.report = None
            self.tmpdir_replaced = _TMPDIR_REPLACED in text
            stages, _, reported = text.replace(_TMPDIR_REPLACED, "").partition("\0\0")
            if reason := reported or reason:
                self._failure = _failure(stages.rpartition("\0")[2], reason)
        return self._failure


def _failure(last_stage: str, reason: str) -> LaunchError:
    if not last_stage:
        return LaunchError("node_fault", f"cannot enter the job's cgroups: {reason}")
    stage, _, path = last_stage.partition(" ")
    if stage == "namespaces":
        return LaunchError("node_fault", f"cannot enter the job's private folders: {reason}")
    message = f"{_STAGES[stage]} {path}: {reason}"
    return LaunchError("user_fault", message, stage if stage in ("workdir", "log") else "")
