"""What the kernel holds a job to."""

import os
from pathlib import Path

from jobs import Job
from shell import CGROUP_VERSION, ENFORCED, expect, expect_in, node, run, show, until


def check_cosched_check_passes_and_status_shows_full_enforcement() -> None:
    report = run("cosched check")
    # The checks in `ssh` put logins into jobs later.
    assert all(line.startswith(("ok", "warn  ssh")) for line in report.splitlines()), report
    expect_in("8 cores on 4 physical, 2 NUMA nodes", report)
    expect(report.count(f"cgroup v{CGROUP_VERSION}"), 5)
    expect_in("not checked: run this as", run("cosched check", "ada", status=None))
    status = run("cosched status", "ada")
    for resource in ("cores", "memory", "gpus"):
        expect_in(ENFORCED[resource], status)


def check_jobs_run_as_their_owners_without_privilege() -> None:
    ada, bob = Job(user="ada"), Job(user="bob")
    for job, user in ((ada, "ada"), (bob, "bob")):
        expect(job.ask("id"), run(f"id {user}"))
        expect_in("0" * 16, job.ask("grep CapEff /proc/self/status"))
        expect(job.ask("cat /proc/self/oom_score_adj"), "0")
    expect_in("belongs to ada", run(f"cosched cancel {ada.id}", "bob", status=None))
    expect((ada.finish(), bob.finish()), ("completed", "completed"))


def check_jobs_get_disjoint_whole_cores_in_one_numa_node_and_cannot_leave() -> None:
    taken: set[int] = set()
    for size in (2, 4, 2):
        # The last two cores are kept for the GPUs, and only lent.
        cpus = Job(f"--cores {size} --freezable").reachable_cpus()
        expect((len(cpus), cpus & taken), (size, set()))
        taken |= cpus
        folders = [Path(f"/sys/devices/system/cpu/cpu{cpu}") for cpu in cpus]
        expect(len({link.name for folder in folders for link in folder.glob("node*")}), 1)
        physical = {(folder / "topology/thread_siblings").read_text() for folder in folders}
        expect(len(physical), size // 2)


def check_a_job_over_its_memory_ends_and_harms_nothing_else() -> None:
    agent = show("cosched-agent", "MainPID")
    neighbour = Job(user="bob")
    expect(Job().overrun_memory(), "out_of_memory")
    expect(neighbour.finish(), "completed")
    expect((node()["state"], show("cosched-agent", "MainPID")), ("up", agent))


def check_a_script_outlives_a_child_killed_for_memory_and_the_kill_is_recorded() -> None:
    job = Job()
    expect_in("status 137", job.ask("head -c 256M /dev/zero | tail; echo status $?"))
    expect(job.finish(), "completed")
    expect_in("1 process was killed for running out of memory (limit 64 MiB", job.why())


def check_a_job_cannot_pass_its_process_limit() -> None:
    job = Job()
    group = job.ask("grep -E '^0::|:pids:' /proc/self/cgroup").splitlines()[0].split(":")[2]
    top = "/sys/fs/cgroup" if CGROUP_VERSION == 2 else "/sys/fs/cgroup/pids"
    limit = Path(f"{top}{group}/pids.max")
    expect(limit.read_text(), "4608\n")
    limit.write_text("16")  # Emulation is too slow to reach the real one.
    forker = "sh -c 'for i in $(seq 40); do sleep 1000 >&- 2>&- & done'"
    expect_in("Cannot fork", job.ask(forker))
    until(lambda: int(limit.with_name("pids.current").read_text()) in range(12, 17))
    expect(job.finish(), "completed")
    expect_in("(max_job_processes), and could start no more", job.why())


def check_soft_limits_and_the_group_from_sg_reach_a_job() -> None:
    run("groupadd --force lab; usermod --append --groups lab bob")
    limits = "ulimit -Ss 16384; ulimit -Sn 2000; ulimit -Sl 32"
    # After sg, since the kernel lowers the stack limit of a set-user-ID program to 8 MiB.
    job = Job(user="bob", around=f"sg lab <<'END'\n{limits}\n{{}}\nEND")
    found = job.ask("ulimit -Ss; ulimit -Sn; ulimit -Sl; id -un; id -gn")
    expect(found.split(), ["16384", "2000", "32", "bob", "lab"])
    expect(Job(user="bob").ask("id -gn"), "bob")


def check_a_job_opens_only_its_own_named_device() -> None:
    owner, other = Job("--device fpga"), Job()
    expect(owner.ask("head -c 3 /dev/full | wc -c"), "3")
    assert other.is_denied("/dev/full")
    assert not other.is_denied("/dev/zero")


def check_a_job_opens_only_its_own_standin_gpu() -> None:
    for options, denied in (
        ("--gpus 1", [False, True]),
        ("--gpus 1", [True, False]),
        ("", [True, True]),
    ):
        # The next checks need cores to be lent, which they are only while GPU jobs are short.
        job = Job(f"{options} --time 30m")
        expect([job.is_denied(f"/dev/nvidia{minor}") for minor in (0, 1)], denied)


def check_a_borrower_is_frozen_and_thaws_elsewhere_with_its_pins_remapped() -> None:
    neighbour, borrower = Job("--cores 6"), Job("--cores 2 --freezable")
    old = borrower.reachable_cpus()
    pinned = [
        int(borrower.ask(f"taskset -c {cpu} sleep infinity >&- 2>&- & echo $!")) for cpu in old
    ]
    until(lambda: {cpu for pid in pinned for cpu in os.sched_getaffinity(pid)} == old)
    until(lambda: all(len(os.sched_getaffinity(pid)) == 1 for pid in pinned))
    gpu_job = Job("--gpus 1 --cores 2 --time 30m")
    expect((gpu_job.reachable_cpus(), borrower.state()), (old, "frozen"))
    if CGROUP_VERSION == 2:
        group = Path(f"/proc/{pinned[0]}/cgroup").read_text().strip().removeprefix("0::")
        expect_in("frozen 1", Path(f"/sys/fs/cgroup{group}/cgroup.events").read_text())
    expect(neighbour.finish(), "completed")
    new = borrower.reachable_cpus()
    expect((len(new), new & old), (2, set()))
    expect(sorted(cpu for pid in pinned for cpu in os.sched_getaffinity(pid)), sorted(new))


def check_a_frozen_job_runs_its_handler_when_cancelled() -> None:
    Job("--cores 6")
    borrower = Job("--cores 2 --freezable")
    handled = borrower.handle_term()
    gpu_job = Job("--gpus 1 --cores 2 --time 30m")
    expect(borrower.state(), "frozen")
    run(f"cosched cancel {borrower.id}", "ada")
    expect(borrower.ending(), "cancelled")
    until(handled.exists)
    expect(gpu_job.finish(), "completed")


def check_a_filler_yields_to_a_wide_owner_and_gets_its_cores_when_that_ends() -> None:
    spin = "sh -c 'while :; do :; done' >&- 2>&- & echo $!"
    owner = Job("--cores 8 --no-freeze")
    filler = Job("--filler", user="bob")
    [cpu] = filler.reachable_cpus()
    guest = int(filler.ask(spin))
    until(lambda: _ticks(guest) > 50)
    # All eight are busy, since the kernel spreads the owner's weight over them.
    hosts = [int(owner.ask(f"taskset -c {each} {spin}")) for each in range(8)]
    before = _ticks(hosts[cpu]), _ticks(guest)
    until(lambda: _ticks(hosts[cpu]) > before[0] + 1000)
    assert _ticks(guest) - before[1] < 0.03 * (_ticks(hosts[cpu]) - before[0])
    expect(owner.finish(), "completed")
    until(lambda: "moved to cores of its own" in run(f"cosched why {filler.id}"))


def _ticks(pid: int) -> int:
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15]))
