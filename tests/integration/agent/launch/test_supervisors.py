"""Real supervisors, with no daemon: their reuse, and the ways in which they start a job."""

import os
import signal

import psutil
import pytest

from cosched.model.attempt import AttemptId
from cosched_agent.hardware.cgroup_mounts import UNIFIED, own_positions
from cosched_agent.launch import spares
from cosched_agent.launch.supervisors import Supervisors
from cosched_agent.supervisor import cleanup
from cosched_agent.supervisor.plan import EXIT, read_record
from support.cluster import alive, eventually, kill
from support.supervised import AWAIT_GO, CPUS, ME, MIB, NOBODY, either_owner


@pytest.mark.root
def test_a_supervisor_serves_its_owners_next_job_and_nobody_elses(node):
    mine, theirs = node.run("id -u"), node.run("id -u", uid=NOBODY)
    again = [node.run("id -u", uid=uid) for uid in (ME, NOBODY)]
    assert mine["pid"] != theirs["pid"]
    assert [(job["pid"], job["log"]) for job in again] == [
        (mine["pid"], f"{ME}\n"),
        (theirs["pid"], f"{NOBODY}\n"),
    ]


def _warmed_up(node):
    """Returns the pid of the supervisor that waits for anyone's job."""
    forker = psutil.Process(node.supervisors._forker.pid)
    before = set(forker.children())

    def is_ready():
        node.supervisors.warm_up(["/dev/shm"] if ME == 0 else [])
        assert not node.supervisors.receive()
        return node.supervisors._spares.has_unused()

    eventually(is_ready, "a warm supervisor")
    [new] = set(forker.children()) - before
    return new.pid


@pytest.mark.root
def test_a_warm_supervisor_takes_anyones_job_and_then_only_that_owners(node):
    pid = _warmed_up(node)
    theirs = node.run("id -u; readlink /proc/self/ns/mnt", uid=NOBODY)
    assert theirs["pid"] == pid
    assert theirs["log"].split() == [str(NOBODY), os.readlink("/proc/self/ns/mnt")]
    assert node.run("true")["pid"] != pid
    assert _warmed_up(node) != pid
    assert node.run("true", uid=NOBODY)["pid"] == pid


def test_a_warm_supervisor_that_died_costs_no_job_and_is_replaced(node):
    kill(pid := _warmed_up(node))
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    assert node.run("true")["exit_code"] == 0
    assert _warmed_up(node) != pid


def test_a_warm_up_ends_when_its_agent_hangs_up(node):
    supervisors = node.supervisors
    eventually(lambda: supervisors.warm_up([]) or supervisors._channels)
    [(attempt, channel)] = supervisors._channels.items()
    pid = eventually(channel.receive)[0]["pid"]
    supervisors.abandon(attempt)
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))


def test_a_supervisor_takes_no_job_until_the_daemon_has_stored_its_last(node):
    unstored = node.start("exit 3")
    pid = node.hear(unstored, "exit")["pid"]
    assert node.run("true")["pid"] != pid
    assert read_record(str(node.spool.folder(unstored) / EXIT))["exit_code"] == 3


def test_an_ending_that_the_daemon_has_not_stored_is_synced(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_ino))
    cleanup.sync_exit(str(tmp_path))
    (tmp_path / EXIT).write_text("{}")
    cleanup.sync_exit(str(tmp_path))
    assert synced == [(tmp_path / EXIT).stat().st_ino]


@either_owner
def test_nothing_of_a_job_carries_over_to_the_next(node, uid):
    hog = "dd if=/dev/zero of=/dev/null bs=100M count=2 status=none"
    first = node.run(hog, uid=uid, environment={"SECRET": "1"}, umask=0o077)
    node.supervisors.send(AttemptId.parse("1.1"), {"stop": "too late"})
    script = (
        'echo "[$SECRET]"; umask; pwd; ls /proc/$$/fd; grep -E "^Sig(Blk|Ign)" /proc/self/status'
    )
    second = node.run(script, uid=uid)
    assert second["pid"] == first["pid"]
    *words, ignored = second["log"].split()
    assert words == f"[] 0027 {node.work} 0 1 2 SigBlk: {'0' * 16} SigIgn:".split()
    # glibc's own two signals are ignored in all that descends from a posix_spawn, as under make.
    assert not int(ignored, 16) & ~(0b11 << 31)
    assert second["peak_memory_mib"] < 50 < first["peak_memory_mib"]
    assert second["cpu_s"] < first["cpu_s"]


@either_owner
def test_each_job_of_a_supervisor_has_its_own_cores_weight_and_groups(node, uid):
    if node.parents.get("cpu", (2,))[0] != 1:
        pytest.skip("needs the cpu controller of cgroup v1")
    group = f"{node.parents['cpu'][1]}/$NAME"
    script = f"grep Cpus_allowed_list /proc/self/status; cat {group}/cpu.shares; "
    script += "grep -c $NAME /proc/self/cgroup; cat /proc/$PPID/task/*/cgroup | grep -c $NAME"
    groups = len({parent for _, parent in node.parents.values()})
    for number, cpus in enumerate((CPUS[:2], CPUS[-1:], CPUS[:1]), 1):
        name = {"NAME": f"{node.prefix}{number}.1"}
        attempt = node.start(f"{AWAIT_GO}; {script}", uid, {"cpus": cpus}, environment=name)
        node.hear(attempt, "phase")
        (node.work / "go").touch()
        _, allowed, *counts = node.finish(attempt)["log"].split()
        (node.work / "go").unlink()
        assert allowed.replace("-", ",") == ",".join(map(str, cpus))
        assert counts == [str(1024 * len(cpus)), str(groups), "0"]


@pytest.mark.parametrize(
    "change",
    [
        "renice -n 19 -p $PPID",
        "renice -n 19 -p $(ls /proc/$PPID/task | grep -vx $PPID || echo $PPID)",
        "ionice -c 3 -p $(ls /proc/$PPID/task)",
        "chrt --all-tasks --batch -p 0 $PPID",
        "prlimit --nofile=100 --pid $PPID",
        "echo 999 > /proc/$PPID/oom_score_adj",
    ],
)
def test_what_is_done_to_a_jobs_supervisor_does_not_reach_the_next_job(node, change):
    probe = "nice; ionice; chrt -p $$ | cut -d: -f2; ulimit -n; cat /proc/self/oom_score_adj"
    before = node.run(probe)["log"]
    # Once it has spoken, the supervisor is past starting the job.
    changed = node.start(f"{AWAIT_GO}; {change}")
    node.hear(changed, "phase")
    (node.work / "go").touch()
    assert node.finish(changed)["exit_code"] == 0
    assert node.run(probe)["log"] == before
    assert node.run(probe, limits={"memory_bytes": 48 * MIB})["log"] == before


def test_a_group_that_was_tuned_by_hand_is_not_the_next_jobs(node):
    if node.parents.get("cpu", (2,))[0] != 1:
        pytest.skip("needs the cpu controller of cgroup v1")
    shares = f"{node.parents['cpu'][1]}/{node.prefix}%d.1/cpu.shares"
    first = node.run(f"echo 512 > {shares % 1} && sleep 0.2")
    second = node.run(f"cat {shares % 2}")
    assert (first["exit_code"], second["pid"], second["log"]) == (0, first["pid"], "1024\n")


def test_a_log_cannot_be_one_of_the_supervisors_descriptors(node):
    # The child of a fork has a few of its own: the log, and the pipe for its failure.
    jobs = [node.run("true", stdout=f"/dev/fd/{number}") for number in range(3, 14)]
    assert sum(job["cause"] == "exited" for job in jobs) <= 2


def test_a_job_that_ended_frozen_leaves_no_frozen_group_for_the_next(node):
    idle = node.start("", head=False)
    node.supervisors.send(idle, {"assign": 1, "cpus": None, "reason": ""})
    node.supervisors.send(idle, {"stop": "cancelled"})
    pid = node.finish(idle)["pid"]
    assert [node.run("echo ran")[key] for key in ("pid", "log")] == [pid, "ran\n"]


def test_a_supervisor_whose_epilog_left_a_process_takes_no_other_job(node):
    epilog = node.work / "epilog"
    epilog.write_text(f"#!/bin/sh\nsleep 1000 & echo $! > {node.work}/left\n")
    epilog.chmod(0o755)
    claim = {"partition": f"{node.prefix}x", "parents": node.parents, "uid": ME}
    claim |= {"tmpdir": str(node.work / "tmp")}
    claim["epilog"] = {"path": str(epilog), "timeout_s": 60, "environment": {}}
    first = node.run("true", claim=claim)
    left = int((node.work / "left").read_text())
    try:
        assert node.run("true")["pid"] != first["pid"]
        assert alive(left)
    finally:
        kill(left)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_end_of_a_spare_costs_no_job_and_leaves_no_cgroup(node, isolation, number):
    pid = node.run("true")["pid"]
    os.kill(pid, number)
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    assert node.run("true")["exit_code"] == 0
    isolation.remove_leftovers(node.prefix, {"2.1"})
    assert all(group.name.endswith("2.1") for group in node.groups())


def test_a_spare_that_is_not_needed_leaves(node, monkeypatch):
    pid = node.run("true")["pid"]
    monkeypatch.setattr(spares, "KEPT_S", 0)
    node.supervisors.receive()
    eventually(lambda: not alive(pid))
    assert not node.groups()


def test_the_next_agent_adopts_a_supervisors_second_job(node):
    pid = node.run("true")["pid"]
    attempt = node.start(f"{AWAIT_GO}; exit 7")
    node.hear(attempt, "phase")
    node.supervisors.abandon(attempt)
    node.supervisors.close()
    node.supervisors = Supervisors(lambda pid: None, node.spool.scratch)
    assert node.supervisors.adopt(attempt, node.spool.folder(attempt))
    (node.work / "go").touch()
    assert [node.finish(attempt)[key] for key in ("pid", "exit_code")] == [pid, 7]


@either_owner
def test_a_start_that_is_held_up_or_fails_runs_the_job_once_or_says_why(node, uid):
    os.mkfifo(fifo := node.work / "fifo")
    fifo.chmod(0o666)
    assert node.run("cat; echo once", uid=uid, stdin=str(fifo))["log"] == "once\n"
    (plain := node.work / "plain").write_text("echo no first line\n")
    plain.chmod(0o755)
    assert node.run("", uid=uid, argv=[str(plain)])["log"] == "no first line\n"
    for changes, message in (
        ({"stdout": str(fifo)}, f"cannot open the log {fifo}: No such device or address"),
        ({"argv": ["absent"]}, "cannot run absent: No such file or directory"),
        ({"workdir": "/absent"}, "cannot enter the directory /absent: No such file or directory"),
        ({"environment": {"A": "\0"}}, "cannot run sh: embedded null byte"),
    ):
        job = node.run("true", uid=uid, **changes)
        assert (job["cause"], job["message"]) == ("user_fault", message)


@either_owner
def test_a_job_is_born_in_its_group_of_cgroup_v2(node, uid):
    position = own_positions().get(UNIFIED)
    if position is None or not os.access(position.folder, os.W_OK):
        pytest.skip("needs a writable cgroup v2 hierarchy")
    node.parents = {"freezer": (2, str(position.folder))}
    for number in (1, 2):
        log = node.run("grep ^0:: /proc/self/cgroup; id -u", uid=uid)["log"]
        assert log.endswith(f"/{node.prefix}{number}.1\n{uid}\n")
