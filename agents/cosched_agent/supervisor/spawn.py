"""Starts a process in a job's partition, as the job's owner."""

import errno
import os
import signal
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple, NoReturn

from cosched_agent.supervisor.owner import (
    LaunchError,
    Owner,
    discard_output,
    drop_oom_shield,
    open_log,
)
from cosched_agent.supervisor.partition import Partition
from cosched_agent.supervisor.plan import SCRIPT, THREADS, Plan, as_bytes
from cosched_agent.supervisor.remains import record_leader

_DEFAULT_PATH = b"/usr/local/bin:/usr/bin:/bin"
_BOURNE_SHELLS = (b"sh", b"bash", b"dash", b"ksh", b"zsh")
# A job that came through a shim may call the others, and a profile may have reset its PATH.
_AFTER_PROFILE = (
    b'[ -z "${COSCHED_SHIMS-}" ] || case ":$PATH:" in *:"$COSCHED_SHIMS":*) ;; '
    b'*) PATH=$COSCHED_SHIMS:$PATH ;; esac; exec "$@"'
)
_CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


class Command(NamedTuple):
    argv: list[bytes]
    environment: dict[bytes, bytes]
    # The job's own script or command, and not a step.
    main: bool
    # The attempt's folder, for the main command.
    folder: str | None = None
    # What a login shell in `argv` goes on to run.
    wrapped: bytes | None = None


class Child(NamedTuple):
    pid: int
    # If the child fails before its exec, it writes the cause, a space and a message here.
    report: int

    def failure(self) -> LaunchError | None:
        """Call once, after the child has been reaped."""
        try:
            text = os.read(self.report, 4096).decode(errors="replace")
        except BlockingIOError:
            text = ""
        os.close(self.report)
        return LaunchError(*text.split(" ", 1)) if text else None


def main_command(plan: Plan, owner: Owner, folder: str) -> Command:
    """The interpreter is named here, so a script runs even from a noexec spool."""
    argv = [as_bytes(word) for word in plan["argv"]]
    shell = as_bytes(plan["shell"]) if plan["shell"] else _usable_shell(owner)
    if plan["script"] is not None:
        first_line = as_bytes(plan["script"].partition("\n")[0])
        interpreter = first_line[2:].split(None, 1) if first_line.startswith(b"#!") else []
        interpreter = [word.strip() for word in interpreter]
        argv = [*(interpreter or [shell]), os.fsencode(f"{folder}/{SCRIPT}"), *argv]
    wrapped = argv[0] if plan["login"] and argv else None
    if plan["login"]:
        login_shell = shell if os.path.basename(shell) in _BOURNE_SHELLS else b"/bin/sh"
        argv = [login_shell, b"-l", b"-c", _AFTER_PROFILE, b"cosched", *argv]
    defaults = {"HOME": owner.home, "USER": owner.name, "LOGNAME": owner.name, "SHELL": owner.shell}
    environment = {name.encode(): os.fsencode(value) for name, value in defaults.items()}
    environment[b"PATH"] = _DEFAULT_PATH
    environment |= _encode(plan["environment"])
    if (shims := environment.get(b"COSCHED_SHIMS")) and shims not in environment[b"PATH"].split(
        b":"
    ):
        environment[b"PATH"] = shims + b":" + environment[b"PATH"]
    return Command(argv, environment, main=True, folder=folder, wrapped=wrapped)


def step_command(plan: Plan, command: str, caller_environment: dict[str, str]) -> Command:
    """The caller's environment, which has its modules loaded, with this node's own variables."""
    environment = caller_environment | plan["node_variables"]
    if caller_environment.get("OMP_NUM_THREADS") == caller_environment.get(THREADS):
        environment["OMP_NUM_THREADS"] = environment[THREADS]
    return Command([b"/bin/sh", b"-c", as_bytes(command)], _encode(environment), main=False)


def spawn(command: Command, plan: Plan, owner: Owner, partition: Partition) -> Child:
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    # Until the child has dropped the supervisor's handlers, a signal for it must wait.
    signal.pthread_sigmask(signal.SIG_BLOCK, _CATCHABLE)
    try:
        if not (pid := os.fork()):
            _in_child(command, plan, owner, partition, writer)
    except OSError:
        os.close(reader)
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.close(writer)
    return Child(pid, reader)


def _in_child(
    command: Command, plan: Plan, owner: Owner, partition: Partition, report: int
) -> NoReturn:
    try:
        with _blame("node_fault", "cannot enter the job's partition"):
            _leave_supervisor(report)
            partition.enter()
            if command.folder and not plan["claim"]["parents"]:
                record_leader(command.folder)
            # A cpuset is always current. The plan is not, if the job was moved since this fork.
            if not partition.enforces("cpuset"):
                os.sched_setaffinity(0, plan["limits"]["cpus"])
            owner.become()
        os.umask(plan["umask"])
        workdir = as_bytes(plan["workdir"])
        # Making the logs' folders could otherwise create it.
        if command.main and plan["make_log_folders"]:
            _enter(workdir)
        _open_logs(plan, truncate=command.main and plan["truncate"])
        if command.main and plan["stdin"]:
            _open_input(as_bytes(plan["stdin"]))
        try:
            _enter(workdir)
        except LaunchError:
            if command.main:
                raise
        environment = command.environment | {b"PWD": workdir}
        # The shell would report only 126 or 127. Other names depend on what its profile does.
        if command.wrapped and os.path.isabs(command.wrapped):
            with _blame("user_fault", f"cannot run {_show(command.wrapped)}"):
                _check_executable(command.wrapped)
        with _blame("user_fault", f"cannot run {_show(command.argv[0])}"):
            _execute(command.argv, environment)
    except LaunchError as error:
        os.write(report, f"{error.cause} {error}".encode(errors="replace")[:1000])
    finally:
        os._exit(127)


def _leave_supervisor(report: int) -> None:
    signal.set_wakeup_fd(-1)
    os.closerange(3, report)
    os.closerange(report + 1, os.sysconf("SC_OPEN_MAX"))
    discard_output()
    os.setsid()
    for number in _CATCHABLE:
        with suppress(OSError):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    drop_oom_shield()


def _enter(workdir: bytes) -> None:
    with _blame("user_fault", f"cannot enter the directory {_show(workdir)}"):
        os.chdir(workdir)


def _open_logs(plan: Plan, *, truncate: bool) -> None:
    for stream, path in ((2, as_bytes(plan["stderr"])), (1, as_bytes(plan["stdout"]))):
        with _blame("user_fault", f"cannot open the log {_show(path)}"):
            if plan["make_log_folders"]:
                os.makedirs(os.path.dirname(path), exist_ok=True)
            os.dup2(open_log(path, truncate=truncate), stream)


def _open_input(path: bytes) -> None:
    with _blame("user_fault", f"cannot open the input {_show(path)}"):
        os.dup2(os.open(path, os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK), 0)
        os.set_blocking(0, True)


def _check_executable(path: bytes) -> None:
    if not stat.S_ISREG(os.stat(path).st_mode) or not os.access(path, os.X_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def _execute(argv: list[bytes], environment: dict[bytes, bytes]) -> None:
    try:
        os.execvpe(argv[0], argv, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # As a shell would, for a script with no `#!` line.
    os.execve("/bin/sh", [b"sh", b"-c", b'exec "$@"', b"cosched", *argv], environment)


@contextmanager
def _blame(cause: str, doing: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise LaunchError(cause, f"{doing}: {getattr(error, 'strerror', error)}") from None


def _usable_shell(owner: Owner) -> bytes:
    refuses_logins = os.path.basename(owner.shell) in ("", "nologin", "false")
    return b"/bin/sh" if refuses_logins else os.fsencode(owner.shell)


def _encode(environment: Mapping[str, str]) -> dict[bytes, bytes]:
    return {as_bytes(name): as_bytes(value) for name, value in environment.items()}


def _show(path: bytes) -> str:
    return path.decode(errors="backslashreplace")
