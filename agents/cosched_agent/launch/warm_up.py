"""Plans the empty job that a supervisor runs before it is needed, for whoever's job comes next.

A new supervisor takes some 800 page faults in its first job, which more than doubles the time to
that job's start. This job has no cgroups, nothing of any user's, and all its files in one folder.
It has no process either, since a fork would make each page fault again: it waits for steps, as on
a job's second node, until the agent stops it or dies.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from cosched_agent.supervisor.owner import Owner
from cosched_agent.supervisor.plan import IN_MEMORY, Claim, Limits, Plan, PrivateDirsPlan


def warm_up_plan(folder: Path, private_dirs: Iterable[str]) -> Plan:
    """`private_dirs` are the folders that this node can give each job to itself."""
    plan = Plan(
        claim=Claim(partition=folder.name, parents={}, tmpdir=f"{folder}/tmp", uid=os.geteuid()),
        limits=Limits(
            cpus=sorted(os.sched_getaffinity(0)),
            memory_bytes=1 << 30,
            max_processes=None,
            denied_devices=[],
            filling=False,
        ),
        label="warm-up",
        user="",
        owner=list(Owner.unnamed(os.geteuid())),
        brief={},
        prolog=None,
        head=False,
        script=None,
        argv=[],
        shell=None,
        login=False,
        environment={},
        node_variables={},
        files={},
        links={},
        umask=0o077,
        soft_limits={},
        gid=None,
        warnings=[],
        workdir="/",
        stdin=None,
        stdout=os.devnull,
        stderr=os.devnull,
        truncate=False,
        make_log_folders=False,
        walltime_s=60,
        warning=None,
        grace_s=1,
        ends_with_agent=True,
    )
    if folders := [each for each in private_dirs if each in IN_MEMORY]:
        plan["claim"]["private_root"] = f"{folder}/private"
        plan["private_dirs"] = PrivateDirsPlan(folders=folders, needed=[], named=[])
    return plan
