"""Forks supervisors. It is small, warm and single-threaded, which the agent is not.

Its arguments are its socket, and the soft limit on open files for jobs that bring none.
Each request is an attempt's folder and its listening socket. It ends when the agent does.

Each module that it imports scatters the objects that a supervisor touches over more pages, which
are then copied. So it does without `dataclasses` and `traceback`.
"""

import gc
import os
import resource
import signal
import socket
import sys
from contextlib import suppress

from cosched_agent.supervisor import cleanup, kernel, processes
from cosched_agent.supervisor.attempt import Attempt
from cosched_agent.supervisor.control import Control
from cosched_agent.supervisor.spawn.spawn import prepare_signals

_STORED_WITHIN_S = 0.2
_INHERITED_FILES = ("limits", "oom_score_adj", "cgroup")


def supervise(folder: str, listener: socket.socket) -> None:
    """Runs one attempt, and then any more that the agent has for the same owner."""
    os.setsid()
    listener.set_inheritable(False)
    kernel.set_process_name(b"cosched-super")
    control = Control(listener)
    if not (messages := control.first_messages()):
        return
    if "plan" not in messages[0]:
        cleanup.sweep(control, folder)
        return
    cgroups, at_birth = None, _inherited_state()
    while messages:
        folder = messages[0].get("folder", folder)
        attempt = Attempt(control, folder, messages[0]["plan"], cgroups)
        record, cgroups = attempt.run(messages[1:]), attempt.cgroups
        # Whatever a hook has left running would be taken for the next job's.
        spare = (
            not (control.terminated or processes.has_children()) and _inherited_state() == at_birth
        )
        cleanup.record_exit(control, folder, record, spare=spare)
        # Another attempt comes only after the daemon has stored this one's ending.
        if not (spare and (messages := control.first_messages(_STORED_WITHIN_S))):
            cleanup.sync_exit(folder)
            messages = control.first_messages() if spare else []
    with suppress(OSError):
        attempt.cgroups.remove()


def _inherited_state() -> object:
    """Returns the priorities, limits and cgroups that a job would inherit, for comparison.

    An administrator who renices or limits a job's whole tree, or a script that does so to its
    parent, means that job alone. So a supervisor whose state has changed, or cannot be read, takes
    no other job.
    """
    try:
        # Either thread may start a job, and a new one is like the thread that made it.
        threads = {_priorities(int(thread)) for thread in os.listdir("/proc/self/task")}
        files = [kernel.read_file(f"/proc/self/{name}") for name in _INHERITED_FILES]
        return threads, files, os.sched_getaffinity(0)
    except OSError:
        return object()


def _priorities(thread: int) -> tuple[int, int, int]:
    nice = os.getpriority(os.PRIO_PROCESS, thread)
    return nice, os.sched_getscheduler(thread), kernel.io_priority(thread)


def main() -> None:
    requests = socket.socket(fileno=int(sys.argv[1]))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(int(sys.argv[2]), most_files), most_files))
    os.chdir("/")
    os.umask(0o022)
    prepare_signals()
    # The kernel then reaps the supervisors.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # A collection would write to every object's page, and so copy it for each supervisor.
    gc.freeze()
    while True:
        folder, descriptors, _, _ = socket.recv_fds(requests, 8192, 1)
        if not folder:
            return
        if not os.fork():
            try:
                requests.close()
                supervise(os.fsdecode(folder), socket.socket(fileno=descriptors[0]))
            except BaseException as error:
                sys.excepthook(type(error), error, error.__traceback__)
            finally:
                os._exit(0)
        os.close(descriptors[0])


if __name__ == "__main__":
    main()
