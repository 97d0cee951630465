"""System calls that `os` lacks, or lacks in builds made on old systems, such as conda's."""

import ctypes
import errno
import os

_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434
_BPF = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361, "s390x": 351}

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def _syscall(*arguments: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, arguments)))


def become_subreaper() -> None:
    """Orphans among this process's descendants become its children, instead of init's."""
    _checked(_libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))))


def set_process_name(name: bytes) -> None:
    _libc.prctl(_PR_SET_NAME, ctypes.c_char_p(name), *map(ctypes.c_ulong, (0, 0, 0)))


def pidfd_open(pid: int) -> int:
    return _syscall(_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _syscall(_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def bpf(command: int, attributes: bytes) -> int:
    number = _BPF.get(os.uname().machine)
    if number is None:
        raise OSError(errno.ENOSYS, "bpf is not known on this architecture")
    buffer = ctypes.create_string_buffer(attributes, len(attributes))
    return _syscall(number, command, ctypes.addressof(buffer), len(attributes))
