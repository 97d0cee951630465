"""What a job starts with: limits, group and warnings. And launches that fail or hang."""

import fcntl
import grp
import json
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from cosched.model.attempt import AttemptId, Ending
from cosched_agent.launch import owners
from cosched_agent.spool import Spool
from cosched_agent.supervisor import kernel, users
from cosched_agent.supervisor.owner import Owner
from cosched_agent.supervisor.plan import EXIT, read_record
from cosched_agent.supervisor.spawn import fast_spawn, rlimits
from support.paths import FIXTURES
from support.standins.shared_library import build_library
from support.supervised import ME, NOBODY, either_owner

LIMITS = "echo $(ulimit -Ss) $(ulimit -Sn) $(ulimit -St)"
SOFT = {"STACK": 4000 << 10, "NOFILE": 777}


@either_owner
def test_soft_limits_reach_the_job_and_not_the_next(node, uid):
    before = node.run(LIMITS, uid=uid)
    limited = node.run(LIMITS, uid=uid, soft_limits=SOFT)
    timed = node.run(LIMITS, uid=uid, soft_limits={"CPU": 1000})
    after = node.run(LIMITS, uid=uid)
    assert limited["log"].split()[:2] == ["4000", "777"]
    assert timed["log"].split() == [*before["log"].split()[:2], "1000"]
    assert (after["pid"], after["log"]) == (before["pid"], before["log"])


def test_a_job_with_the_usual_limits_and_a_tmpdir_still_starts_without_a_fork(node):
    if not (fast_spawn.AVAILABLE and node.parents.get("memory", (2,))[0] == 1):
        pytest.skip("needs cgroup v1")
    # The supervisor's second thread calls posix_spawn, and its first one forks.
    script = "wc -w < /proc/$PPID/task/$PPID/children; echo $TMPDIR"
    job = node.run(script, soft_limits=SOFT, gid=os.getegid(), environment={"TMPDIR": "/tmp"})
    assert job["log"] == "0\n/tmp\n"


@either_owner
def test_warnings_and_a_capped_limit_open_the_log_as_plain_text(node, uid):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    (log := node.work / "1.1.log").write_text("an earlier job's output\n")
    log.chmod(0o666)
    warnings = ["no mail is sent to \x1b[31mcafé\n"]
    job = node.run("ulimit -Sn", uid=uid, soft_limits={"NOFILE": -1}, warnings=warnings)
    assert job["log"].splitlines() == [
        "cosched: job 1.1: no mail is sent to \\x1b[31mcafé\\n",
        f"cosched: job 1.1: its NOFILE limit is {hard}, the node's hard limit, and not unlimited "
        "as submitted",
        str(hard),
    ]


@pytest.mark.parametrize(
    ("soft_limits", "bearable"),
    [({"CORE": 0, "STACK": 2 << 20}, True), ({"NOFILE": 8}, False), ({"AS": 1 << 40}, False)],
)
def test_a_supervisor_takes_on_no_limit_that_could_break_it(soft_limits, bearable):
    assert rlimits.supervisor_can_apply(rlimits.for_job(soft_limits)[0]) == bearable


def test_a_step_has_its_callers_limits_or_the_jobs_and_never_the_supervisors(node):
    ordinary = node.run(LIMITS)["log"]
    attempt = node.start("", head=False, soft_limits=SOFT)
    for key, limits in (("none", {}), ("own", {"NOFILE": 555})):
        caller = json.dumps({"limits": limits, "umask": 0o077})
        node.step(attempt, key, f"({LIMITS}; umask) > {key}", COSCHED_STEP_CALLER=caller)
    node.step(attempt, "jobs", f"{LIMITS} > jobs")
    assert [node.answer(attempt, key)["exit_code"] for key in ("none", "own", "jobs")] == [0] * 3
    assert node.read("none") == f"{ordinary}0077\n"
    assert node.read("own").split()[1] == "555"
    assert node.read("jobs").split()[:2] == ["4000", "777"]
    node.send(attempt, stop="done")
    node.finish(attempt)
    assert node.run(LIMITS)["log"] == ordinary


@pytest.mark.root
def test_the_submitters_group_owns_the_log_and_tmpdir_only_if_the_owner_may_take_it(node):
    gid = grp.getgrnam("daemon").gr_gid
    assert node.run("id -g; stat -c %g 1.1.log 1.1.tmp", gid=gid)["log"] == f"{gid}\n" * 3
    usual = Owner.of(NOBODY).gid
    assert node.run("id -g", uid=NOBODY, gid=gid)["log"] == (
        f"cosched: job 2.1: it runs with group {usual}, not {gid} as submitted, since nobody is "
        f"not a member of that group on this node\n{usual}\n"
    )
    member = Owner(1234, 100, [100, 200], "ada", "/", "/bin/sh")
    assert users.in_group(member, 200) == (member._replace(gid=200), [])


@either_owner
def test_an_exported_tmpdir_that_the_node_lacks_is_replaced_with_a_word(node, uid):
    private = node.work / "1.1.tmp"
    assert node.run("echo $TMPDIR", uid=uid, environment={"TMPDIR": "/absent"})["log"] == (
        "cosched: job 1.1: TMPDIR=/absent is not a writable folder on this node; "
        f"using {private}\n{private}\n"
    )


def test_a_running_jobs_tmpdir_is_locked_against_tmpfiles(node):
    script = "while flock -n 1.1.tmp true; do sleep 0.02; done"
    assert node.run(script)["exit_code"] == 0


def test_a_failed_launch_names_its_stage(node):
    prolog = {"path": "/bin/false", "timeout_s": 60, "environment": {}}
    for changes, cause, stage in (
        ({"workdir": "/absent"}, "user_fault", "workdir"),
        ({"stdout": "/absent/log"}, "user_fault", "log"),
        ({"argv": ["/absent"]}, "user_fault", ""),
        ({"uid": NOBODY, "user": "somebody"}, "user_fault", "owner"),
        ({"prolog": prolog}, "node_fault", "prolog"),
    ):
        attempt = node.start("touch ran", **changes)
        node.step(attempt, "early", "touch ran")
        node.send(attempt, assign=1, cpus=None, reason="")
        job = node.finish(attempt)
        assert (job["cause"], job["stage"]) == (cause, stage)
    assert not (node.work / "ran").exists()


def test_a_launch_that_hangs_ends_as_a_fault_and_not_as_a_timeout(either_node):
    """An exec waits for a lease on its file, as it would for a dead server."""
    node = either_node
    program = shutil.copy("/bin/true", node.work / "program")
    with open(program, "rb") as leased:
        fcntl.fcntl(leased, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        attempt = node.start("", argv=[str(program)], launch_timeout_s=1.5, walltime_s=1)
        node.step(attempt, "early", "touch ran")
        job = node.finish(attempt)
    assert job["cause"] == "user_fault"
    assert job["message"] == f"cannot run {program}: no answer in 1.5 s"
    assert not (node.work / "ran").exists()


@pytest.mark.root
def test_a_user_lookup_that_hangs_ends_as_a_fault_and_holds_up_no_other_user(node, monkeypatch):
    answer, look_up = threading.Event(), Owner.of
    monkeypatch.setattr(Owner, "of", lambda uid: look_up(uid) if uid == ME else answer.wait())
    attempt = node.order("touch ran", uid=NOBODY, launch_timeout_s=0.1)
    assert node.run("true")["exit_code"] == 0
    job = node.finish(attempt)
    answer.set()
    assert (job["cause"], job["stage"]) == ("user_fault", "owner")
    assert job["message"] == "cannot look up the user nobody: no answer in 0.1 s"
    assert not (node.work / "ran").exists()


def test_a_user_lookup_that_fails_is_the_nodes_fault(node, monkeypatch):
    monkeypatch.setattr(Owner, "of", lambda _: os.stat("/absent"))
    job = node.run("true")
    assert job["cause"] == "node_fault"
    assert job["message"].startswith("cannot look up the user ")


def test_orders_wait_for_a_slow_lookup_and_its_answer_wakes_the_agent(node, monkeypatch):
    answer, me = threading.Event(), Owner.of(ME)
    monkeypatch.setattr(Owner, "of", lambda _: answer.wait() and me)
    attempt = node.order("", head=False)
    node.step(attempt, "early", "exit 3")
    assert not node.supervisors.receive()
    answer.set()
    assert select.select([node.supervisors], [], [], 60)[0]
    assert node.answer(attempt, "early")["exit_code"] == 3
    node.send(attempt, stop="done")
    node.finish(attempt)


def test_the_name_service_is_asked_again_only_once_its_answer_is_old(monkeypatch):
    answer, ada = threading.Event(), Owner(7, 7, [7], "ada", "/", "/bin/sh")
    monkeypatch.setattr(Owner, "of", lambda _: answer.wait() and ada)
    monkeypatch.setattr(owners, "_REMEMBERED_S", 0)
    with closing(owners.Owners()) as known:
        assert known.ask(7) is (first := known.ask(7))
        answer.set()
        assert first.result(60) == ada
        assert (second := known.ask(7)) is not first
        assert second.result(60) == ada
        monkeypatch.setattr(owners, "_REMEMBERED_S", 1000)
        assert known.ask(7) is second


def test_a_users_groups_are_listed_however_many(monkeypatch):
    monkeypatch.setattr(kernel, "_USUAL_GROUPS", 0)
    assert kernel.group_list("nobody", 2**32 - 2) == [2**32 - 2, *os.getgrouplist("nobody", 1)[1:]]


def test_other_threads_run_while_the_name_service_stalls(tmp_path):
    library = tmp_path / "stalled_directory.so"
    build_library(Path(__file__).with_name("stalled_directory.c"), library)
    script = """if True:
        import os, socket, threading
        from cosched_agent.supervisor import kernel
        ours, theirs = socket.socketpair()
        os.dup2(theirs.fileno(), 100)
        threading.Thread(target=lambda: ours.send(ours.recv(1))).start()
        print(kernel.group_list("ada", 7))
    """
    environment = os.environ | {"LD_PRELOAD": str(library)}
    listed = subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=60)
    assert listed == b"[7]\n"


def test_a_spool_of_release_0_3_0_opens_and_its_attempt_can_be_swept(node, tmp_path):
    """The files were written by that release's agent and supervisor."""
    spool = Spool(shutil.copytree(FIXTURES / "spool/format1", tmp_path / "spool"))
    assert (spool.identity.cluster_id, spool.identity.epoch) == ("c0ffee", 3)
    [attempt] = spool.attempts()
    assert attempt == AttemptId.parse("7.1")
    record = spool.folder(attempt) / EXIT
    ending = msgspec.convert(read_record(str(record)), Ending)
    assert (ending.cause, ending.exit_code, ending.peak_memory_mib) == ("exited", 3, 12)
    record.unlink()
    node.supervisors.start(attempt, spool.folder(attempt), {"sweep": True})
    assert node.hear(attempt, "exit")["exit"]["cause"] == "lost"
    node.supervisors.abandon(attempt)
