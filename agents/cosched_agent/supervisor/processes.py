"""Finds, measures and signals a job's processes through /proc."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from cosched_agent.supervisor import kernel

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_PIDFDS_AT_ONCE = 256
_PF_FORKNOEXEC = 0x40
_APPTAINER = (b"starter", b"starter-suid")
_IMAGE_SERVERS = (b"squashfuse", b"squashfuse_ll", b"fuse-overlayfs", b"fuse2fs", b"gocryptfs")


class Status(NamedTuple):
    parent: int
    session: int
    # In ticks since boot. With the pid, it identifies a process uniquely.
    started: int
    zombie: bool


def status(pid: int) -> Status | None:
    if not (fields := _stat(pid)):
        return None
    # A process whose first thread has exited also shows as Z.
    zombie = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
    return Status(int(fields[1]), int(fields[3]), int(fields[19]), zombie)


def table() -> dict[int, Status]:
    return {pid: found for pid in _all_pids() if (found := status(pid))}


def real_uid(pid: int) -> int | None:
    fields = _read(f"{pid}/status").partition(b"\nUid:")[2].split()
    return int(fields[0]) if fields else None


def boot_id() -> str:
    return _read("sys/kernel/random/boot_id").decode().strip()


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def child_was_stopped() -> bool:
    """Whether a signal has stopped or continued a child since the last call, or there is none."""
    changed = False
    try:
        while os.waitid(os.P_ALL, 0, os.WSTOPPED | os.WCONTINUED | os.WNOHANG):
            changed = True
    except ChildProcessError:
        return True
    return changed


def descendants(root: int) -> set[int]:
    children_of = _listed_children if LISTS_CHILDREN else _scanned_children()
    found: set[int] = set()
    frontier = [root]
    while frontier:
        children = set(children_of(frontier.pop())) - found
        found |= children
        frontier += children
    return found


def children_of_thread(pid: int, thread: int) -> set[int]:
    return set(map(int, _read(f"{pid}/task/{thread}/children").split()))


def awaits_exec(pid: int) -> bool:
    """Whether the process has been forked and has not yet called exec."""
    return any(int(flags) & _PF_FORKNOEXEC for flags in _stat(pid)[6:7])


def carrying(variable: bytes) -> set[int]:
    """Returns the processes that started with this `NAME=value` in their environment."""
    return {pid for pid in _all_pids() if variable in _read(f"{pid}/environ").split(b"\0")}


def signal_all(members: Callable[[], set[int]], *numbers: int) -> None:
    """Signals each member through a pidfd that it checks again, so a reused pid is never hit."""
    pids = sorted(members())
    for start in range(0, len(pids), _PIDFDS_AT_ONCE):
        pinned: dict[int, int | None] = {}
        for pid in pids[start : start + _PIDFDS_AT_ONCE]:
            try:
                pinned[pid] = kernel.pidfd_open(pid)
            except ProcessLookupError:
                pass
            except OSError:
                pinned[pid] = None  # Linux before 5.3 has no pidfds.
        confirmed = members()
        for pid, pidfd in pinned.items():
            for number in numbers if pid in confirmed else ():
                with suppress(OSError):
                    if pidfd is None:
                        os.kill(pid, number)
                    else:
                        kernel.pidfd_send_signal(pidfd, number)
            if pidfd is not None:
                os.close(pidfd)


def without_container_helpers(pids: set[int]) -> set[int]:
    """Leaves out the processes that must not get a signal which is meant for a job's programs.

    Apptainer's parent process would pass on a second copy. A FUSE server would exit, and take the
    image from under a program that is saving its work.
    """
    names = {pid: name(pid) for pid in pids}
    helpers = {pid for pid in pids if names[pid] in _IMAGE_SERVERS}
    if parents := {pid for pid in pids if names[pid] in _APPTAINER}:
        # One whose container has not started yet is still to be stopped.
        started = {found.parent for pid in pids - helpers - parents if (found := status(pid))}
        helpers |= {p for p in parents & started if b"runtime parent" in _read(f"{p}/cmdline")}
    return pids - helpers


def resident_bytes(pids: Iterable[int]) -> int:
    """Sums resident memory. It is quick, but counts a shared page once for each process."""
    fields = (_read(f"{pid}/statm").split() for pid in pids)
    return sum(int(statm[1]) for statm in fields if statm) * _PAGE_BYTES


def unreclaimable_bytes(pids: Iterable[int]) -> int:
    """Sums memory more slowly: shared pages once, and no mapped files, which a cgroup evicts."""
    total = 0
    for pid in pids:
        lines = (line.split() for line in _read(f"{pid}/smaps_rollup").splitlines()[1:])
        kib = {key: int(value) for key, value, *_ in lines}
        known = b"Pss:" in kib
        total += (kib[b"Pss:"] - kib.get(b"Pss_File:", 0)) << 10 if known else resident_bytes([pid])
    return total


def confine(pids: Iterable[int], cpus: set[int]) -> None:
    """Moves back any thread that has left these CPUs."""
    for thread, affinity in affinities(pids).items():
        if not affinity <= cpus:
            with suppress(OSError):
                os.sched_setaffinity(thread, affinity & cpus or cpus)


def affinities(pids: Iterable[int]) -> dict[int, set[int]]:
    """Returns each thread's CPU affinity."""
    found = {}
    for pid in pids:
        for thread in _threads(pid):
            with suppress(OSError):
                found[thread] = os.sched_getaffinity(thread)
    return found


def is_stopped(pid: int) -> bool:
    """Whether the process is stopped or dead, either of which counts as frozen."""
    return _read(f"{pid}/stat").rpartition(b")")[2][1:2] in b"TtZX"


def is_suspended_child(pid: int) -> bool:
    return _stat(pid)[:2] == [b"T", b"%d" % os.getpid()]


def name(pid: int) -> bytes:
    return _read(f"{pid}/comm").removesuffix(b"\n")


def cpu_seconds(pids: Iterable[int]) -> float:
    """Sums the CPU time of these processes and of the children that they have reaped."""
    return sum(int(ticks) for pid in pids for ticks in _stat(pid)[11:15]) / _TICKS_A_SECOND


def reaped_cpu_seconds(pid: int) -> float:
    return sum(map(int, _stat(pid)[13:15])) / _TICKS_A_SECOND


def thread_count(pids: Iterable[int]) -> int:
    return sum(int(count) for pid in pids for count in _stat(pid)[17:18])


def runnable_threads(pids: Iterable[int]) -> int:
    """Counts the threads that are on a CPU or waiting for one."""
    states = (_stat(f"{pid}/task/{thread}")[:1] for pid in pids for thread in _threads(pid))
    return sum(state == [b"R"] for state in states)


def _stat(process: int | str) -> list[bytes]:
    """Returns the fields of /proc/PID/stat that follow the name."""
    return _read(f"{process}/stat").rpartition(b")")[2].split()


def _listed_children(pid: int) -> list[int]:
    return [child for thread in _threads(pid) for child in children_of_thread(pid, thread)]


def _scanned_children() -> Callable[[int], list[int]]:
    children: dict[int, list[int]] = {}
    for pid, found in table().items():
        children.setdefault(found.parent, []).append(pid)
    return lambda parent: children.get(parent, [])


def _all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _threads(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def _read(path: str) -> bytes:
    try:
        return kernel.read_file(f"/proc/{path}")
    except OSError:
        return b""
