"""Cleans up after an attempt, and records its exit once none of its processes is left."""

import json
import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from cosched_agent.supervisor import hooks, mps_clients, private_dirs, processes
from cosched_agent.supervisor.cgroups.job_cgroups import JobCgroups
from cosched_agent.supervisor.control import Control
from cosched_agent.supervisor.orphans import Orphans
from cosched_agent.supervisor.owner import Owner
from cosched_agent.supervisor.plan import (
    CLAIM,
    EXIT,
    Claim,
    Exit,
    create_file,
    read_record,
)

STUCK_AFTER_S = 60


def kill_all(
    control: Control,
    cgroups: JobCgroups,
    members: Callable[[], set[int]],
    reap: Callable[[], bool] = lambda: False,
    timeout_s: float = math.inf,
) -> None:
    """Kills the job and waits until it is gone, or `timeout_s`. `reap` says if children remain."""
    started, pause_s = time.monotonic(), 0.001
    while (reap() or members()) and time.monotonic() - started < timeout_s:
        # Dying takes cycles too, which a filler might not get for a long time.
        with suppress(OSError):
            cgroups.set_priority(1, "normal")
        # Frozen, even a fork bomb cannot outrun the kill. On v1 it takes effect at the thaw.
        cgroups.set_frozen(True)
        processes.signal_all(members, signal.SIGKILL)
        cgroups.set_frozen(False)
        control.wait(pause_s := min(1.0, 2 * pause_s))
        if time.monotonic() - started > STUCK_AFTER_S:
            control.announce(phase="stuck")


def remove_traces(
    claim: Claim, cgroups: JobCgroups, owner: Owner, *, keep_groups: bool = False
) -> None:
    # A cgroup stays busy for a moment after its last process has gone.
    for pause_s in (0.001, 0.01, 0.1, 1, 5):
        with suppress(OSError):
            cgroups.remove(keep_reusable=keep_groups)
            break
        time.sleep(pause_s)
    else:
        _log(f"could not remove the cgroup {claim['partition']}")
    if channel := claim.get("imex_channel"):
        with suppress(OSError):
            os.unlink(channel[0])
    try:
        if "private_root" in claim:
            private_dirs.remove(claim["private_root"])
    except OSError as error:
        _log(f"could not remove {claim['private_root']}: {error.strerror}")
    try:
        owner.remove_tree(claim["tmpdir"])
    except OSError as error:
        _log(f"could not remove {claim['tmpdir']}: {error.strerror}")


def _log(message: str) -> None:
    """Writes to the agent's log. A failure must not hold back the exit record."""
    with suppress(OSError):
        os.write(2, os.fsencode(f"supervisor: {message}\n"))


def record_exit(control: Control, folder: str, record: Exit, *, spare: bool = False) -> None:
    """Writes the exit record and sends it to the agent. Follow with `sync_exit`.

    If the disk is full, the supervisor keeps announcing the record until the agent discards the
    attempt. A record that a crash of the machine has cut short counts as none.
    """
    while True:
        try:
            create_file(f"{folder}/{EXIT}", json.dumps(record), 0o600, replace=True)
        except OSError:
            if not os.path.isdir(folder):
                return
            control.announce(exit=record)
            control.wait(1)
            spare = False
        else:
            control.announce(exit=record, spare=spare)
            return


def sync_exit(folder: str) -> None:
    """Syncs the exit record, unless the daemon has stored the ending and the folder is gone."""
    try:
        with open(f"{folder}/{EXIT}", "rb", buffering=0) as file:
            os.fsync(file.fileno())
    except FileNotFoundError:
        pass
    except OSError as error:
        _log(f"could not sync {folder}/{EXIT}: {error.strerror}")


def sweep(control: Control, folder: str) -> None:
    """Cleans up after a supervisor that died. The attempt is never started again."""
    control.announce()
    claim: Claim | None = read_record(f"{folder}/{CLAIM}")
    if claim:
        cgroups = JobCgroups(claim["parents"], claim["partition"])
        if claim["parents"]:
            mps_clients.terminate(claim, cgroups.pids)
            kill_all(control, cgroups, cgroups.pids)
        else:
            orphans = Orphans(claim, folder)
            mps_clients.terminate(claim, orphans.pids)
            orphans.halt()
            kill_all(control, cgroups, orphans.pids)
        owner = Owner(*claim["owner"]) if "owner" in claim else Owner.unnamed(claim["uid"])
        remove_traces(claim, cgroups, owner)
    record = Exit(
        cause="lost",
        exit_code=None,
        message="the job's supervisor died, or the node restarted",
        cpu_s=0,
        peak_memory_mib=0,
        ended_at=time.time(),
        fault=hooks.run_epilog(claim, control.wait, "lost", None) if claim else "",
    )
    record_exit(control, folder, record)
    sync_exit(folder)
