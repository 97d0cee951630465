"""System calls that `os` lacks, or lacks in builds made on old systems, such as conda's."""

import _signal  # type: ignore[import-not-found]
import ctypes
import errno
import os
from collections.abc import Callable

# A call with its arguments, for a child to make. See `spawn.pre_exec`.
Call = Callable[[], object]

# `signal` turns each result into an enum, at ten times the cost of the call.
raw_signal = _signal

_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434
_CLONE3, _CLONE_INTO_CGROUP = 435, 1 << 33
_BPF = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361, "s390x": 351}
_IOPRIO_GET = {"x86_64": 252, "aarch64": 31, "riscv64": 31, "ppc64le": 274, "s390x": 283}
_IOPRIO_WHO_PROCESS = 1
_OPEN_TREE, _OPEN_TREE_CLONE, _AT_RECURSIVE = 428, 1, 0x8000
_MOVE_MOUNT, _MOVE_MOUNT_F_EMPTY_PATH = 429, 4
_AT_FDCWD = -100
_USUAL_GROUPS = 256
CLONE_NEWNS, CLONE_NEWIPC = 0x20000, 0x8000000
MS_NOSUID, MS_NODEV, MS_BIND, MS_REC, MS_SLAVE, MS_SHARED = 2, 4, 1 << 12, 1 << 14, 1 << 19, 1 << 20

# PyDLL keeps the GIL, so a child of `fork` is born with it.
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
_libc_without_gil = ctypes.CDLL(None)
_CloneArguments = ctypes.c_uint64 * 11


def _checked(result: int, subject: str | None = None) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), *filter(None, [subject]))
    return result


def _syscall(*arguments: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, arguments)))


def read_file(path: str) -> bytes:
    """Reads a whole file, with four fewer system calls and fewer objects than `open`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = b""
        while more := os.read(descriptor, 8192):
            data += more
        return data
    finally:
        os.close(descriptor)


def set_subreaper(wanted: bool) -> None:
    """Makes orphaned descendants this process's children instead of init's, or stops that."""
    _checked(_libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (wanted, 0, 0, 0))))


def set_process_name(name: bytes) -> None:
    _libc.prctl(_PR_SET_NAME, ctypes.c_char_p(name), *map(ctypes.c_ulong, (0, 0, 0)))


def group_list(user: str, gid: int) -> list[int]:
    """Is `os.getgrouplist`, which would hold the GIL for as long as the name service stalls."""
    name, group, count = os.fsencode(user), ctypes.c_uint32(gid), ctypes.c_int(_USUAL_GROUPS)
    while True:
        groups = (ctypes.c_uint32 * count.value)()
        if _libc_without_gil.getgrouplist(name, group, groups, ctypes.byref(count)) >= 0:
            return groups[: count.value]
        if count.value <= len(groups):
            raise OSError(errno.EIO, f"cannot list the groups of {user}")


def fork(cgroup: str | None = None) -> int:
    """Forks, perhaps into a v2 cgroup (Linux 5.7 and later). The process must have one thread.

    Unlike `os.fork`, it leaves the child's interpreter as it is, which spares 30 page faults.
    """
    if cgroup is None:
        return _checked(_libc.fork())
    group = os.open(cgroup, os.O_PATH)
    try:
        arguments = _CloneArguments(_CLONE_INTO_CGROUP, 0, 0, 0, _signal.SIGCHLD, *[0] * 5, group)
        return _syscall(_CLONE3, ctypes.addressof(arguments), ctypes.sizeof(arguments))
    finally:
        os.close(group)


def unshare(flags: int) -> None:
    _checked(_libc.unshare(flags), "unshare")


def setns(namespace: int) -> None:
    """Enters the namespace of this descriptor. A mount namespace is entered at its root folder."""
    _checked(_libc.setns(namespace, 0), "setns")


def mount(
    source: str | None, target: str, flags: int, kind: str | None = None, options: str | None = None
) -> None:
    texts = [text and os.fsencode(text) for text in (source, target, kind, options)]
    _checked(_libc.mount(*texts[:3], ctypes.c_ulong(flags), texts[3]), target)


def copy_mounts(folder: str) -> int:
    """Returns a descriptor of a copy of the mounts at and beneath a folder (Linux 5.2)."""
    path = ctypes.create_string_buffer(os.fsencode(folder))
    flags = _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC
    return _syscall(_OPEN_TREE, _AT_FDCWD, ctypes.addressof(path), flags)


def attach_mounts(copy: int, folder: str) -> None:
    """Mounts what `copy_mounts` returned, perhaps in another namespace."""
    paths = ctypes.create_string_buffer(b""), ctypes.create_string_buffer(os.fsencode(folder))
    empty, target = map(ctypes.addressof, paths)
    _syscall(_MOVE_MOUNT, copy, empty, _AT_FDCWD, target, _MOVE_MOUNT_F_EMPTY_PATH)


def pidfd_open(pid: int) -> int:
    return _syscall(_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _syscall(_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def io_priority(thread: int) -> int:
    """Returns what `ionice` sets, or a negative number where that cannot be known."""
    number = _IOPRIO_GET.get(os.uname().machine, -1)
    return int(_libc.syscall(*map(ctypes.c_long, (number, _IOPRIO_WHO_PROCESS, thread))))


def bpf(command: int, attributes: bytes) -> int:
    number = _BPF.get(os.uname().machine)
    if number is None:
        raise OSError(errno.ENOSYS, "bpf is not known on this architecture")
    buffer = ctypes.create_string_buffer(attributes, len(attributes))
    return _syscall(number, command, ctypes.addressof(buffer), len(attributes))
