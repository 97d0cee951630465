"""What went wrong in a soak, as sentences."""

import json
import os
from collections import Counter, defaultdict
from pathlib import Path

import psutil

from cosched.model.spec import JobId
from faults.soak.workload import ACCOUNT, RESERVED_NODE, STEPS
from support.cluster import alive
from support.hosts.testbed import NODES

# Less than any billed job runs for.
_ROUNDING_S = 0.01


def wrongs_in_diary(text, owners):
    """`owners` has each order's user. Only a filler may need more attempts, after an eviction."""
    notes = defaultdict(list)
    for line in text.splitlines():
        event, task, attempt, *detail = line.split()
        notes[task].append((event, int(attempt), *detail))
    for order, user in owners.items():
        for task in order.tasks:
            seen = notes.pop(task, [])
            if not _is_one_run(order, user, seen):
                yield f"{task} wrote {seen}"
    for task, seen in notes.items():
        yield f"{task}, which nobody submitted, wrote {seen}"


def _is_one_run(order, user, seen):
    if order.kind == "filler":
        # One that is evicted just after its last note is rightly run again.
        attempts = [attempt for _, attempt, *_ in seen]
        return (
            {event for event, *_ in seen} == {"start", "end"}
            and attempts == sorted(attempts)
            and len(set(seen)) == len(seen)
            and seen[-2:] == [("start", attempts[-1], user), ("end", attempts[-1])]
        )
    steps = [note for note in seen if note[:2] == ("step", 1)]
    hosts = order.group.count if order.kind in ("wide", "stepping") else 0
    return (
        seen == [("start", 1, user), *steps, ("end", 1)] and len(set(steps)) == len(steps) == hosts
    )


def wrongs_in_history(jobs, owners, acknowledged):
    stored = Counter(job.name for job in jobs)
    by_id = {job.id: job for job in jobs}
    for order, user in owners.items():
        job = by_id.get(acknowledged.get(order.name))
        wanted = (order.name, user, "failed" if order.exit_code else "completed", order.exit_code)
        if stored[order.name] != 1 or not job:
            yield f"{order.name} is stored {stored[order.name]} times"
        elif (job.name, job.user, job.state, job.exit_code) != wanted:
            yield f"job {job.id} should be {wanted}: {job.state}, {job.exit_code}, {job.reason}"


def wrongs_in_steps(jobs, records):
    """`records` has each job's, as `list_steps` gives them."""
    for job in (job for job in jobs if job.name.startswith("stepping")):
        steps = (step for _, step in records.get(JobId.parse(job.id), ()))
        found = [(step.number, step.name, step.state, step.exit_code) for step in steps]
        if found != STEPS:
            yield f"job {job.id} has the steps {found}"


def wrongs_in_bill(jobs, account):
    """Each job is billed once, and nothing stays set aside."""
    billed = [job for job in jobs if job.account == ACCOUNT]
    due_s = sum(job.cores * (job.elapsed_s - job.frozen_s) for job in billed if job.elapsed_s)
    billed_s, held_s = 3600 * account.billed_h, 3600 * account.budget.running_h
    if abs(billed_s - due_s) > _ROUNDING_S or held_s > _ROUNDING_S:
        yield f"{ACCOUNT} used {due_s} s, is billed {billed_s} s, and has {held_s} s set aside"


def wrongs_in_reservations(jobs, confirmed_at, stored):
    """`confirmed_at` says when each maintenance window was acknowledged."""
    for job in jobs:
        if job.name.startswith("reserved") and job.nodes != (RESERVED_NODE,):
            yield f"job {job.id} ran on {job.nodes}, outside its reservation"
    for name, since in confirmed_at.items():
        windows = [each for each in stored if each.name == name]
        if len(windows) != 1:
            yield f"reservation {name} is stored {len(windows)} times"
        for window in windows:
            for job in (job for job in jobs if window.nodes in job.nodes):
                if since < (job.started_at or 0) < window.end and not job.tasks:
                    yield f"job {job.id} started on {window.nodes} during {name}"


def holdings(site):
    """What an idle cluster holds. It must be the same before and after."""
    held = {}
    for name, service in site.services.items():
        process = psutil.Process(service.pid)
        held[f"descriptors of {name}"] = process.num_fds()
        held[f"descriptors of {name}'s children"] = [each.num_fds() for each in process.children()]
        held[f"mounts of {name}"] = Path(f"/proc/{service.pid}/mountinfo").read_text().count("\n")
    ours = [
        process.info["name"]
        for process in psutil.process_iter(["name", "environ"])
        if (process.info["environ"] or {}).get("XDG_STATE_HOME") == str(site.root)
        and alive(process.pid)
    ]
    held["processes"] = sorted(ours)
    tags = [json.loads(path.read_text())["spool_id"] for path in site.root.glob("*/*/identity")]
    groups = (folder for folder, _, _ in os.walk("/sys/fs/cgroup"))
    held["cgroups"] = sorted(group for group in groups if any(tag in group for tag in tags))
    for name in NODES:
        [attempts] = (site.root / name).glob("*/attempts")
        held[f"the spool of {name}"] = os.listdir(attempts)
        held[f"the scratch folder of {name}"] = len(os.listdir(attempts.with_name("scratch")))
        held[f"the TMPDIRs of {name}"] = os.listdir(site.root / f"{name}-tmp")
    for node in site.client.status().nodes:
        allocated = node.cores_allocated, node.gpus_allocated, node.memory_allocated_mib
        held[f"node {node.name}"] = node.state, allocated
    return held


def leaks(site, before):
    after = holdings(site)
    return [
        f"{key}: {before[key]}, then {after[key]}" for key in before if before[key] != after[key]
    ]
