"""Starts a process in a job's cgroups, as the job's owner."""

import os
import signal
from contextlib import suppress
from typing import NamedTuple

from cosched_agent.supervisor import job_log
from cosched_agent.supervisor.kernel import Call, fork, raw_signal
from cosched_agent.supervisor.owner import Owner
from cosched_agent.supervisor.plan import SCRIPT, Plan, as_bytes, as_environment
from cosched_agent.supervisor.spawn import fast_spawn
from cosched_agent.supervisor.spawn.child import Child
from cosched_agent.supervisor.spawn.context import Context
from cosched_agent.supervisor.spawn.pre_exec import Start, Tmpdir, become, calls_for

_DEFAULT_PATH = b"/usr/local/bin:/usr/bin:/bin"
_BOURNE_SHELLS = (b"sh", b"bash", b"dash", b"ksh", b"zsh")
# A job that came through a shim may call the others, and a profile may have reset its PATH.
_AFTER_PROFILE = (
    b'[ -z "${COSCHED_SHIMS-}" ] || case ":$PATH:" in *:"$COSCHED_SHIMS":*) ;; '
    b'*) PATH=$COSCHED_SHIMS:$PATH ;; esac; exec "$@"'
)
_START_INSIDE_BYTES = 64 << 20


class Command(NamedTuple):
    argv: list[bytes]
    environment: dict[bytes, bytes]
    # The job's own script or command, and not a step.
    main: bool
    # The attempt's folder, for the main command.
    folder: str | None = None
    # What a login shell in `argv` goes on to run.
    wrapped: bytes | None = None


def main_command(plan: Plan, owner: Owner, folder: str) -> Command:
    """Builds the job's command. It names the interpreter, so a noexec spool does no harm."""
    argv = [as_bytes(word) for word in plan["argv"]]
    shell = as_bytes(plan["shell"]) if plan["shell"] else _usable_shell(owner)
    if plan["script"] is not None:
        first_line = as_bytes(plan["script"].partition("\n")[0])
        interpreter = first_line[2:].split(None, 1) if first_line.startswith(b"#!") else []
        interpreter = [word.strip() for word in interpreter]
        argv = [*(interpreter or [shell]), os.fsencode(f"{folder}/{SCRIPT}"), *argv]
    argv[:0] = map(as_bytes, plan.get("container", ()))
    wrapped = argv[0] if plan["login"] and argv else None
    if plan["login"]:
        login_shell = shell if os.path.basename(shell) in _BOURNE_SHELLS else b"/bin/sh"
        argv = [login_shell, b"-l", b"-c", _AFTER_PROFILE, b"cosched", *argv]
    defaults = {"HOME": owner.home, "USER": owner.name, "LOGNAME": owner.name, "SHELL": owner.shell}
    environment = {name.encode(): os.fsencode(value) for name, value in defaults.items()}
    environment[b"PATH"] = _DEFAULT_PATH
    environment |= as_environment(plan["environment"])
    shims = environment.get(b"COSCHED_SHIMS")
    if shims and shims not in environment[b"PATH"].split(b":"):
        environment[b"PATH"] = shims + b":" + environment[b"PATH"]
    return Command(argv, environment, main=True, folder=folder, wrapped=wrapped)


def step_command(command: str, environment: dict[str, str]) -> Command:
    return Command([b"/bin/sh", b"-c", as_bytes(command)], as_environment(environment), main=False)


def prepare_signals() -> None:
    """Resets signals, since an exec keeps ignored and blocked ones. Call before any `spawn`."""
    for number in signal.valid_signals():
        with suppress(OSError):
            signal.signal(number, signal.SIG_DFL)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def spawn(command: Command, plan: Plan, context: Context, rest: Call | None = None) -> Child:
    """Starts the command, and calls `rest` as soon as it has forked.

    Until the child's exec, each page that the supervisor writes is copied. So the less it does
    meanwhile, the less a start costs.
    """
    start, limits = _start_of(command, plan, context), plan["limits"]
    # Until it is under way it holds the supervisor's descriptors, or its thread. So it must not be
    # born frozen, as a step might be, nor where it could be starved or killed.
    born_inside = (
        command.main and not limits["filling"] and limits["memory_bytes"] >= _START_INSIDE_BYTES
    )
    if born_inside and fast_spawn.can_start(start) and (pid := fast_spawn.try_start(start)):
        return Child(pid, None)
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        pid = None
        if born_inside and start.cgroups.v2_group and not fast_spawn.has_thread():
            with suppress(OSError):
                pid = _fork(start, writer, start.cgroups.v2_group)
        pid = pid or _fork(start, writer, None)
    except OSError:
        os.close(reader)
        raise
    finally:
        os.close(writer)
    if rest:
        rest()
    return Child(pid, reader)


def _fork(start: Start, report: int, v2_group: str | None) -> int:
    calls = list(calls_for(start, report, in_v2_group=bool(v2_group)))
    # Until the child has dropped the supervisor's handler, a signal for it must wait.
    raw_signal.pthread_sigmask(raw_signal.SIG_BLOCK, (raw_signal.SIGTERM,))
    try:
        return (os.fork() if fast_spawn.has_thread() else fork(v2_group)) or become(calls, report)
    finally:
        raw_signal.pthread_sigmask(raw_signal.SIG_SETMASK, ())


def _start_of(command: Command, plan: Plan, context: Context) -> Start:
    workdir, main = as_bytes(plan["workdir"]), command.main
    return Start(
        cgroups=context.cgroups,
        namespaces=context.namespaces,
        leader_folder=command.folder if main and not plan["claim"]["parents"] else None,
        cpus=plan["limits"]["cpus"],
        owner=context.owner,
        soft_limits=context.soft_limits,
        warnings=context.warnings,
        umask=context.umask,
        workdir=workdir,
        needs_workdir=main,
        make_log_folders=plan["make_log_folders"],
        truncate=main and plan["truncate"],
        stderr=as_bytes(plan["stderr"]),
        stdout=as_bytes(plan["stdout"]),
        stdin=as_bytes(plan["stdin"]) if main and plan["stdin"] else None,
        tmpdir=_exported_tmpdir(command, plan),
        # The shell would report only 126 or 127. Other names depend on what its profile does.
        wrapped=command.wrapped if command.wrapped and os.path.isabs(command.wrapped) else None,
        candidates=_candidates(command.argv[0], command.environment),
        argv=command.argv,
        environment=command.environment | {b"PWD": workdir},
    )


def _exported_tmpdir(command: Command, plan: Plan) -> Tmpdir | None:
    if not (path := command.environment.get(b"TMPDIR")):
        return None
    if path == (private := os.fsencode(plan.get("tmpdir", plan["claim"]["tmpdir"]))):
        return None
    node = plan["node_variables"].get("COSCHED_NODE", "this node")
    note = f"TMPDIR={os.fsdecode(path)} is not a writable folder on {node}"
    return Tmpdir(path, private, job_log.lines(plan, [f"{note}; using {os.fsdecode(private)}"]))


def _candidates(program: bytes, environment: dict[bytes, bytes]) -> list[bytes]:
    if b"/" in program:
        return [program]
    folders = environment.get(b"PATH", _DEFAULT_PATH).split(b":")
    return [(folder or b".") + b"/" + program for folder in folders]


def _usable_shell(owner: Owner) -> bytes:
    refuses_logins = os.path.basename(owner.shell) in ("", "nologin", "false")
    return b"/bin/sh" if refuses_logins else os.fsencode(owner.shell)
