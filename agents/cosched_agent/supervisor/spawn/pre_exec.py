"""Sets up a job's process between its fork and its exec.

Each page of Python's that the child touches is copied, and a reference count is enough to touch
one. So the supervisor decides everything before the fork, and lists the calls. The child only makes
them, in order, and the first that fails ends it.
"""

import errno
import os
import resource
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple, NoReturn

from cosched_agent.supervisor.cgroups.job_cgroups import JobCgroups
from cosched_agent.supervisor.kernel import Call, raw_signal, setns
from cosched_agent.supervisor.orphans import record_leader
from cosched_agent.supervisor.owner import Owner, leaving_supervisor, open_log
from cosched_agent.supervisor.plan import write_file
from cosched_agent.supervisor.spawn import rlimits
from cosched_agent.supervisor.spawn.child import (
    report_failure,
    report_replaced_tmpdir,
    reporting_stage,
)

_AS_A_SHELL_WOULD = [b"sh", b"-c", b'exec "$@"', b"cosched"]
_EVERY_CPU = range(os.sysconf("SC_NPROCESSORS_CONF"))


class Tmpdir(NamedTuple):
    """A TMPDIR that the user has exported, which may not exist on this node."""

    path: bytes
    # The job's private folder, and the line for the log if that is used instead.
    fallback: bytes
    warning: bytes


class Start(NamedTuple):
    cgroups: JobCgroups
    # Descriptors of the namespaces that hold the job's private folders.
    namespaces: list[int]
    # The attempt's folder, if no cgroup will find the job's processes.
    leader_folder: str | None
    cpus: list[int]
    owner: Owner
    umask: int
    soft_limits: rlimits.Rlimits
    # For the log, before any output of its own.
    warnings: bytes
    workdir: bytes
    needs_workdir: bool
    make_log_folders: bool
    truncate: bool
    stderr: bytes
    stdout: bytes
    stdin: bytes | None
    tmpdir: Tmpdir | None
    # A program that `argv` goes on to run.
    wrapped: bytes | None
    # Each path that the program may have, in order.
    candidates: list[bytes]
    argv: list[bytes]
    environment: dict[bytes, bytes]


def calls_for(start: Start, report: int, *, in_v2_group: bool) -> Iterator[Call]:
    """Yields the calls that turn a child into the job. `report`: see `child`."""
    stage = partial(reporting_stage, report)
    yield from leaving_supervisor(report, *start.namespaces)
    yield os.setsid
    yield partial(raw_signal.signal, raw_signal.SIGTERM, raw_signal.SIG_DFL)
    yield partial(raw_signal.pthread_sigmask, raw_signal.SIG_SETMASK, ())
    yield from start.cgroups.entering(in_v2_group=in_v2_group)
    if start.leader_folder:
        yield partial(record_leader, start.leader_folder)
    # A cpuset is always current. `cpus` is not, if the job has been moved since the fork.
    if not start.cgroups.enforces("cpuset"):
        yield partial(os.sched_setaffinity, 0, start.cpus)
    elif in_v2_group:
        # Linux before 6.3 may have left it its parent's CPUs.
        yield partial(os.sched_setaffinity, 0, _EVERY_CPU)
    # The logs and the input are opened among the node's folders, where their user looks.
    yield from start.owner.becoming(for_now=bool(start.namespaces))
    yield partial(os.umask, start.umask)

    # Making the logs' folders could otherwise create it.
    if start.needs_workdir and start.make_log_folders:
        yield stage(b"workdir", start.workdir)
        yield partial(os.chdir, start.workdir)
    for stream, path in ((2, start.stderr), (1, start.stdout)):
        yield stage(b"log", path)
        if start.make_log_folders:
            yield partial(_make_folder_of, path)
        yield partial(_open_log, stream, path, start.truncate)
    if start.warnings:
        yield partial(_warn, start.warnings)
    if start.stdin:
        yield stage(b"input", start.stdin)
        yield partial(_open_input, start.stdin)
    if start.namespaces:
        yield stage(b"namespaces", b"")
        yield partial(os.seteuid, 0)
        for namespace in start.namespaces:
            yield partial(setns, namespace)
        yield from start.owner.becoming()
    yield stage(b"workdir", start.workdir)
    yield partial(os.chdir if start.needs_workdir else _enter_if_possible, start.workdir)
    if start.tmpdir:
        yield stage(b"tmpdir", start.tmpdir.path)
        yield partial(_check_tmpdir, start.tmpdir, start.environment, report)
    if start.wrapped:
        yield stage(b"program", start.wrapped)
        yield partial(_check_executable, start.wrapped)
    yield stage(b"program", start.argv[0])
    # Last, since they may leave Python too little memory to work.
    for kind, pair in start.soft_limits.items():
        yield partial(resource.setrlimit, kind, pair)
    yield partial(_execute, start.candidates, start.argv, start.environment)


def become(calls: list[Call], report: int) -> NoReturn:
    """Makes the calls of `calls_for`. Call in the child, with SIGTERM blocked."""
    try:
        for call in calls:
            call()
    except (OSError, ValueError, MemoryError) as error:
        report_failure(report, getattr(error, "strerror", None) or str(error) or "out of memory")
    finally:
        os._exit(127)


def _make_folder_of(path: bytes) -> None:
    if not os.access(path[: path.rfind(b"/") + 1], os.F_OK):
        os.makedirs(os.path.dirname(path), exist_ok=True)


def _open_log(stream: int, path: bytes, truncate: bool) -> None:
    os.dup2(open_log(path, truncate=truncate), stream)


def _open_input(path: bytes) -> None:
    os.dup2(os.open(path, os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK), 0)
    os.set_blocking(0, True)


def _warn(lines: bytes) -> None:
    with suppress(OSError):
        write_file(2, lines)


def _enter_if_possible(folder: bytes) -> None:
    with suppress(OSError, ValueError):
        os.chdir(folder)


def _check_tmpdir(tmpdir: Tmpdir, environment: dict[bytes, bytes], report: int) -> None:
    if not os.access(tmpdir.path + b"/.", os.W_OK | os.X_OK):
        environment[b"TMPDIR"] = environment[b"COSCHED_DEFAULT_TMPDIR"] = tmpdir.fallback
        report_replaced_tmpdir(report)
        _warn(tmpdir.warning)


def _check_executable(path: bytes) -> None:
    if not stat.S_ISREG(os.stat(path).st_mode) or not os.access(path, os.X_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def _execute(
    candidates: list[bytes], argv: list[bytes], environment: dict[bytes, bytes]
) -> NoReturn:
    """Executes the program. `os.execvpe` would convert the environment for each folder of PATH."""
    failure = None
    for path in candidates:
        if os.access(path, os.F_OK):
            try:
                os.execve(path, argv, environment)
            except OSError as error:
                failure = failure or error
    if failure is None:
        # This fails, with the kernel's own error.
        os.execvpe(argv[0], argv, environment)
    if failure.errno != errno.ENOEXEC:
        raise failure
    # It is a script with no `#!` line.
    os.execve("/bin/sh", _AS_A_SHELL_WOULD + argv, environment)
