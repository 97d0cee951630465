"""Starts a job of the agent's own user by posix_spawn, which is much cheaper than a fork.

A child of posix_spawn can do little but open files, so it must be born in the job's cgroups. On v1
a thread of the supervisor steps into them for that moment. The thread lives on, since a job may
ask for a signal at its parent's death.

Whenever this fails or stalls, nothing of the job has run, and the caller forks instead.
"""

import _thread
import ctypes
import os
import signal
import sys
import time
from _queue import Empty, SimpleQueue
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache

from cosched_agent.supervisor import kernel, processes
from cosched_agent.supervisor.cgroups.job_cgroups import write
from cosched_agent.supervisor.owner import LOG_FLAGS
from cosched_agent.supervisor.spawn import rlimits
from cosched_agent.supervisor.spawn.pre_exec import Start

_STALLED_S = 0.2
_DEAD_WITHIN_S = 5
_NULL = os.fsencode(os.devnull)

_SETSIGDEF, _SETSIGMASK, _SETSID, _SETCGROUP = 0x04, 0x08, 0x80, 0x100
# More than any C library's structures take.
_Opaque = ctypes.c_uint64 * 64
_ALL_SIGNALS, _NO_SIGNALS = _Opaque(*[-1] * 64), _Opaque()

_libc = ctypes.CDLL(None)
# The first needs glibc 2.29, and the second 2.39.
AVAILABLE = hasattr(_libc, "posix_spawn_file_actions_addchdir_np")
_STARTS_IN_CGROUP = hasattr(_libc, "posix_spawnattr_setcgroup_np")

_requests: SimpleQueue[Start] = SimpleQueue()
_results: SimpleQueue[int | None] = SimpleQueue()
# The thread still waits for a child that a file system does not let die.
_thread_stuck = False


def can_start(start: Start) -> bool:
    return (
        AVAILABLE
        and (_STARTS_IN_CGROUP or not start.cgroups.v2_group)
        and processes.LISTS_CHILDREN
        and not _thread_stuck
        and start.owner.is_agent
        and not start.namespaces
        and rlimits.supervisor_can_apply(start.soft_limits)
        and not start.warnings
        # Without cgroups, the child must write down who it is before the job runs.
        and not start.leader_folder
        and not start.wrapped
        and all(map(_is_plain, (start.stdout, start.stderr, start.stdin or _NULL)))
        and (not start.tmpdir or _is_plain(start.tmpdir.path))
        and not _is_shielded()
    )


def _is_plain(path: bytes) -> bool:
    """Whether the path cannot name a supervisor's descriptor, which the child has until exec."""
    return path[:1] == b"/" and not path.startswith((b"/dev/fd/", b"/proc/"))


def try_start(start: Start) -> int | None:
    """Starts a job's first process and returns its pid, or None if the caller must fork."""
    if (thread := _thread_id()) is None:
        return None
    # The child inherits both from the whole process.
    umask = os.umask(start.umask)
    try:
        try:
            rlimits.apply(start.soft_limits)
        except (OSError, ValueError):
            return None
        _requests.put(start)
        return _await_pid(thread, start)
    finally:
        rlimits.restore(start.soft_limits)
        os.umask(umask)


def _await_pid(thread: int, start: Start) -> int | None:
    global _thread_stuck
    killed, killed_at = None, 0.0
    while True:
        with suppress(Empty):
            pid = _results.get(timeout=_STALLED_S)
            break
        if not killed:
            killed, killed_at = _kill_before_exec(thread), time.monotonic()
        elif time.monotonic() - killed_at > _DEAD_WITHIN_S:
            _thread_stuck = True
            for folder in start.cgroups.v1_groups:
                write(f"{os.path.dirname(folder)}/tasks", thread)
            return None
    if pid and pid == killed:
        os.waitpid(pid, 0)
        return None
    return pid


def _kill_before_exec(thread: int) -> int | None:
    """Kills a child that hangs on a file system or FIFO. A pending SIGSTOP holds off its exec."""
    born = processes.children_of_thread(os.getpid(), thread)

    def child() -> set[int]:
        return born & processes.children_of_thread(os.getpid(), thread)

    if not any(map(processes.awaits_exec, born)):
        return None
    processes.signal_all(child, signal.SIGSTOP)
    stalled = next(filter(processes.awaits_exec, child()), None)
    processes.signal_all(child, signal.SIGKILL if stalled else signal.SIGCONT)
    return stalled


def has_thread() -> bool:
    return bool(_thread_id.cache_info().currsize)


@cache
def _is_shielded() -> bool:
    """Whether the OOM killer spares this process. Only a forked child can undo that."""
    return kernel.read_file("/proc/self/oom_score_adj").startswith(b"-")


@cache
def _thread_id() -> int | None:
    try:
        _thread.start_new_thread(_serve, ())
    except RuntimeError:
        return None
    return _results.get()


def _serve() -> None:
    _results.put(_thread.get_native_id())
    try:
        while True:
            _results.put(_spawn_inside(_requests.get()))
    except BaseException as error:
        # It may be stranded in the job's cgroups. The next supervisor cleans up.
        sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)


def _spawn_inside(start: Start) -> int | None:
    cgroups, group = start.cgroups, None
    try:
        parent_files = [_parent_tasks_file(os.path.dirname(folder)) for folder in cgroups.v1_groups]
    except OSError:
        return None
    try:
        for call in cgroups.entering(in_v2_group=True):
            call()
        os.sched_setaffinity(0, start.cpus)
        if cgroups.v2_group:
            group = os.open(cgroups.v2_group, os.O_PATH)
        return _posix_spawn(start, group)
    except (OSError, ValueError):
        return None
    finally:
        for parent_file in parent_files:
            os.write(parent_file, b"0")
        if group is not None:
            os.close(group)


@cache
def _parent_tasks_file(parent: str) -> int:
    return os.open(f"{parent}/tasks", os.O_WRONLY)


def _files(start: Start) -> list[tuple[int, bytes, int]]:
    flags = LOG_FLAGS | (os.O_TRUNC if start.truncate else 0)
    # /dev/null comes first, or a log at /dev/stdout would be the agent's log.
    files = [(1, _NULL, os.O_WRONLY), (2, start.stderr, flags), (1, start.stdout, flags)]
    if start.tmpdir:
        # Tests that TMPDIR is writable. The file has no name, and the next action closes it.
        files.insert(0, (1, start.tmpdir.path, os.O_TMPFILE | os.O_WRONLY))
    return [*files, (0, start.stdin, os.O_RDONLY | os.O_NOCTTY)] if start.stdin else files


def _posix_spawn(start: Start, cgroup: int | None) -> int:
    """Calls the C library, since `os.posix_spawn` cannot change directory, and holds the GIL."""
    argv, environment, files = start.argv, start.environment, _files(start)
    variables = list(map(b"=".join, environment.items()))
    texts = [*argv, *variables, *(path for _, path, _ in files), start.workdir]
    if b"\0" in b"".join(texts) or b"=" in b"".join(environment) or b"" in environment:
        raise ValueError("C cannot take this text")
    # This is where the search for the program looks.
    os.putenv(b"PATH", environment[b"PATH"])
    pid, actions, attributes = ctypes.c_int(), _Opaque(), _attributes(cgroup)
    _check(_libc.posix_spawn_file_actions_init(actions))
    try:
        _check(_libc.posix_spawn_file_actions_addchdir_np(actions, start.workdir))
        for file in files:
            _check(_libc.posix_spawn_file_actions_addopen(actions, *file, 0o666))
        arrays = _array(argv), _array(variables)
        _check(_libc.posix_spawnp(ctypes.byref(pid), argv[0], actions, attributes, *arrays))
    finally:
        _libc.posix_spawn_file_actions_destroy(actions)
    return pid.value


@lru_cache(maxsize=1)
def _attributes(cgroup: int | None) -> "ctypes.Array[ctypes.c_uint64]":
    attributes, flags = _Opaque(), _SETSIGDEF | _SETSIGMASK | _SETSID
    _check(_libc.posix_spawnattr_init(attributes))
    _check(_libc.posix_spawnattr_setsigdefault(attributes, _ALL_SIGNALS))
    _check(_libc.posix_spawnattr_setsigmask(attributes, _NO_SIGNALS))
    if cgroup is not None:
        _check(_libc.posix_spawnattr_setcgroup_np(attributes, cgroup))
        flags |= _SETCGROUP
    _check(_libc.posix_spawnattr_setflags(attributes, flags))
    return attributes


def _array(texts: Sequence[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    """Builds a C array. Lengths are rounded up, since each makes a new type, which is slow."""
    array = (ctypes.c_char_p * (1 << len(texts).bit_length()))()
    array[: len(texts)] = list(texts)
    return array


def _check(number: int) -> None:
    if number:
        raise OSError(number, os.strerror(number))
