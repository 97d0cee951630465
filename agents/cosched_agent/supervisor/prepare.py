"""Prepares an attempt before any of the job's code runs: its claim, prolog and files."""

import json
import os
import stat
from contextlib import suppress
from typing import Any

from cosched_agent.supervisor import hooks, kernel
from cosched_agent.supervisor.control import Control
from cosched_agent.supervisor.owner import LaunchError, Owner
from cosched_agent.supervisor.permit import Permit
from cosched_agent.supervisor.plan import CLAIM, PROGRESS, SCRIPT, Plan, create_file
from cosched_agent.supervisor.private_dirs import PrivateDirs


def write_claim(plan: Plan, folder: str) -> None:
    """Creates the claim exclusively, so that an attempt starts at most once."""
    claim = plan["claim"] | ({"owner": plan["owner"]} if "owner" in plan else {})
    try:
        create_file(f"{folder}/{CLAIM}", json.dumps(claim), 0o600)
    except FileExistsError:
        raise  # Another supervisor has the attempt, and this one must end.
    except OSError as error:
        raise LaunchError("node_fault", f"cannot write to the spool: {error}") from None


def run_prolog(
    plan: Plan, control: Control, permit: Permit, needed_s: float, messages: list[dict[str, Any]]
) -> str:
    """Runs the prolog, if any, and returns its failure. Adds the agent's orders to `messages`.

    It waits for a valid permit before and after, since the launch may have lain in a hung node.
    """
    failure = ""
    if plan["prolog"] and _await_permit(control, permit, needed_s, messages):
        control.announce()
        # Otherwise a service that the prolog starts would be taken for part of the job.
        kernel.set_subreaper(False)
        failure = hooks.run("prolog", plan["prolog"], lambda s: messages.extend(control.wait(s)))
    if not failure:
        _await_permit(control, permit, needed_s, messages)
    return failure


def make_files(plan: Plan, owner: Owner, folder: str, private_dirs: PrivateDirs) -> None:
    """Writes the job's files into the attempt's folder, and makes its temporary folders."""
    for name, text in plan["files"].items():
        create_file(f"{folder}/{name}", text, 0o644)
    if plan["script"] is not None:
        owner.give(create_file(f"{folder}/{SCRIPT}", plan["script"], 0o500))
    owner.give(create_file(f"{folder}/{PROGRESS}", "", 0o600))
    claim = plan["claim"]
    if channel := claim.get("imex_channel"):
        _make_device(*channel, claim["uid"])
    if private := plan.get("private_dirs"):
        private_dirs.make_folders(claim["private_root"], private["folders"])
    owner.make_folder(claim["tmpdir"], plan["links"])
    if private:
        # A /dev/shm that is larger than the job's memory could never be filled.
        shm_bytes = plan["limits"]["memory_bytes"]
        private_dirs.make_namespaces(claim["private_root"], private, claim["uid"], shm_bytes)


def _make_device(path: str, major: int, minor: int, uid: int) -> None:
    """Makes a character device that only this user may open."""
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.chmod(os.path.dirname(path), 0o755)
        with suppress(FileNotFoundError):
            os.unlink(path)
        os.mknod(path, stat.S_IFCHR | 0o600, os.makedev(major, minor))
        os.chown(path, uid, -1)
    except OSError as error:
        raise LaunchError("node_fault", f"cannot make {path}: {error.strerror}") from None


def _await_permit(
    control: Control, permit: Permit, needed_s: float, messages: list[dict[str, Any]]
) -> bool:
    """Returns False if the attempt is stopped before it has a valid permit."""
    while not (control.terminated or any("stop" in message for message in messages)):
        for message in messages:
            if "permit_until" in message:
                permit.extend(message["permit_until"])
        if permit.left_s > 0:
            return True
        permit.need(needed_s)
        messages += control.wait(60)
    return False
