"""Looks a job's owner up in the node's user database, which may be a server that never answers."""

import json
import os
import signal
import time
from collections.abc import Callable
from functools import partial

from cosched_agent.supervisor.owner import LaunchError, Owner, leaving_supervisor
from cosched_agent.supervisor.plan import Plan, write_file

# Waits for up to these seconds, or until this descriptor has something to read.
Wait = Callable[[float, int], object]


def verified(plan: Plan, wait: Wait, timeout_s: float) -> Owner:
    """Looks up and checks the owner. An unknown user is the job's fault, or nodes would drain."""
    uid, name = plan["claim"]["uid"], plan["user"]
    fault = partial(LaunchError, "user_fault", stage="owner")
    if os.geteuid() not in (0, uid):
        raise fault(f"the agent is not root, so cannot run jobs as {name}")
    try:
        owner = Owner(*plan["owner"]) if "owner" in plan else look_up(uid, wait, timeout_s)
    except TimeoutError as error:
        raise fault(f"cannot look up the user {name}: {error}") from None
    except OSError as error:
        raise LaunchError("node_fault", f"cannot look up the user {name}: {error}") from None
    if uid != os.geteuid() and (owner.name != name or not owner.groups):
        here = f"is {owner.name}" if owner.groups else "is unknown"
        raise fault(f"the job's owner is {name}, but uid {uid} {here} here")
    return owner


def in_group(owner: Owner, gid: int | None) -> tuple[Owner, list[str]]:
    """Returns the owner with `gid` as primary group, or unchanged with a warning that says why."""
    if gid is None or gid == owner.gid:
        return owner, []
    if os.geteuid() != 0:
        why = "the agent is not root; start it after `newgrp` to use that group"
    elif gid not in owner.groups and owner.uid != 0:
        why = f"{owner.name} is not a member of that group on this node"
    else:
        return owner._replace(gid=gid), []
    return owner, [f"it runs with group {owner.gid}, not {gid} as submitted, since {why}"]


def look_up(uid: int, wait: Wait, timeout_s: float) -> Owner:
    """Looks the user up in a child, since nothing can interrupt the C library's lookup."""
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as pipe:
        try:
            if not (child := os.fork()):
                try:
                    for call in leaving_supervisor(writer):
                        call()
                    write_file(writer, json.dumps(Owner.of(uid)).encode())
                finally:
                    os._exit(0)
        finally:
            os.close(writer)
        os.set_blocking(reader, False)
        answer, deadline = b"", time.monotonic() + timeout_s
        while (more := pipe.read(1 << 16)) != b"":
            if more:
                answer += more
            elif (left_s := deadline - time.monotonic()) > 0:
                wait(left_s, reader)
            else:
                os.kill(child, signal.SIGKILL)
                raise TimeoutError(f"no answer in {timeout_s:g} s")
    os.waitpid(child, 0)
    try:
        return Owner(*json.loads(answer))
    except ValueError:
        raise OSError("the lookup crashed") from None
