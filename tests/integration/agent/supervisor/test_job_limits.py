"""A job that hits its limit on memory or on processes."""

import os
from pathlib import Path

import pytest

from cosched_agent.supervisor.cgroups import job_cgroups
from cosched_agent.supervisor.cgroups.job_cgroups import JobCgroups
from cosched_agent.supervisor.cgroups.oom import OomKills
from support.cluster import eventually
from support.supervised import AWAIT_GO, MIB

# It holds 200 MiB until it is killed, since nobody reads its output.
HOG = "mkfifo -m 666 full$$; dd if=/dev/zero bs=200M count=1 status=none 1<>full$$"
SMALL = {"memory_bytes": 64 * MIB}
KILLED = "1 process was killed for running out of memory (limit 64 MiB, peak "


def test_a_script_goes_on_after_its_child_is_killed_for_memory(either_node):
    job = either_node.run(f"{HOG} || echo fell back", limits=SMALL, memory_option="-l mem=")
    assert (job["cause"], job["exit_code"]) == ("exited", 0)
    assert job["message"].startswith(KILLED)
    assert "fell back\n" in job["log"]
    assert job["log"].count(f"{job['message']}; ask for more with -l mem=\n") == 1


def test_a_script_that_fails_after_a_kill_has_run_out_of_memory(either_node):
    job = either_node.run(f"{HOG} || exit 5", limits=SMALL)
    assert (job["cause"], job["exit_code"]) == ("out_of_memory", 5)
    assert job["log"].endswith(f"{job['message']}; ask for more memory\n")


def test_a_kill_on_another_node_is_logged_at_once_and_reported_at_the_end(either_node):
    node = either_node
    attempt = node.start("", head=False, limits=SMALL, node_variables={"COSCHED_NODE": "n2"})
    node.step(attempt, "rank", HOG, PATH=os.defpath)
    assert node.answer(attempt, "rank")["exit_code"] == 137
    eventually(lambda: f"on n2, {KILLED}" in node.read("1.1.log"))
    node.send(attempt, stop="the script has ended")
    job = node.finish(attempt)
    assert job["cause"] == "out_of_memory"
    assert [note.startswith(f"On n2, {KILLED}") for note in job["notes"]] == [True]


def test_a_kill_for_a_limit_above_the_jobs_is_not_blamed_on_the_job(node):
    """A small group around the job's stands in for a host that is out of memory."""
    version, parent = node.parents.get("memory", (2, ""))
    if version != 1:
        pytest.skip("needs the memory controller of cgroup v1")
    host = JobCgroups({"memory": (1, parent)}, f"cosched-test-{os.getpid()}")
    host.create({"memory_bytes": 64 * MIB, "cpus": [], "filling": False})
    try:
        node.parents = {"memory": host.group("memory")}
        # A warning forces a fork. The thread that calls posix_spawn would stay in the group.
        job = node.run(HOG, warnings=["forked"])
    finally:
        host.remove()
    assert (job["cause"], job["exit_code"]) == ("exited", 137)
    assert "the node itself was short of memory, and its kernel killed 1 process" in job["message"]
    assert "ask for more" not in job["log"]


def test_on_cgroup_v2_a_kill_is_the_jobs_only_with_a_failure_at_its_limit(tmp_path):
    """The group is a folder of plain files."""
    kills = OomKills(JobCgroups({"memory": (2, str(tmp_path.parent))}, tmp_path.name), 64 * MIB)
    for oom, oom_kill, expected in ((0, 1, (0, 1)), (1, 1, (0, 1)), (1, 2, (1, 1)), (1, 3, (1, 2))):
        (tmp_path / "memory.events").write_text(f"max 90\noom {oom}\noom_kill {oom_kill}\n")
        kills.count()
        assert (kills.at_limit, kills.by_host) == expected


def test_on_cgroup_v2_the_kernel_is_not_told_to_kill_the_whole_group(monkeypatch, tmp_path):
    written = {}
    monkeypatch.setattr(job_cgroups, "write", lambda path, v: written.update({Path(path).name: v}))
    group = JobCgroups(dict.fromkeys(("memory", "pids"), (2, str(tmp_path))), "job")
    group.create({"memory_bytes": MIB, "cpus": [0, 1], "filling": False, "max_processes": 99})
    assert written == {"memory.max": MIB, "memory.swap.max": 0, "pids.max": 99}


@pytest.mark.parametrize(("cpus", "most"), [(1, 4608), (8, 8192), (128, 16_384)])
def test_the_default_process_limit_grows_with_the_cores_and_leaves_half_the_nodes(
    monkeypatch, cpus, most
):
    monkeypatch.setattr(job_cgroups, "_kernel_process_limit", lambda: 32_768)
    assert job_cgroups.process_limit({"cpus": range(cpus), "max_processes": None}) == most


def test_a_job_cannot_pass_its_process_limit_and_the_next_is_not_blamed(either_node):
    node = either_node
    forker = f"for i in $(seq 40); do sleep 1000 & done; {AWAIT_GO}"
    job = node.run(forker, limits={"max_processes": 16})
    assert job["exit_code"] != 0
    assert "it reached the node's limit of 16 processes and threads" in job["message"]
    assert job["log"].count("limit of 16 processes") == 1
    assert [node.run("echo ran")[key] for key in ("message", "log")] == ["", "ran\n"]
