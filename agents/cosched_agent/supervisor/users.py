"""Checks a job's owner and group against what the node's user database says."""

import os
from functools import partial

from cosched_agent.supervisor.owner import LaunchError, Owner
from cosched_agent.supervisor.plan import Plan


def verified(plan: Plan) -> Owner:
    """Returns the owner. An unknown user is the job's fault, or nodes would drain."""
    uid, name = plan["claim"]["uid"], plan["user"]
    fault = partial(LaunchError, "user_fault", stage="owner")
    if os.geteuid() not in (0, uid):
        raise fault(f"the agent is not root, so cannot run jobs as {name}")
    if "owner" not in plan:
        cause, why = plan.get("lookup_failure", ("node_fault", "restart the upgraded agent"))
        stage = "owner" if cause == "user_fault" else ""
        raise LaunchError(cause, f"cannot look up the user {name}: {why}", stage)
    owner = Owner(*plan["owner"])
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
