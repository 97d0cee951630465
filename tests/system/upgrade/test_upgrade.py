"""A busy cluster of a past release is upgraded in place, one service at a time."""

import json
import subprocess
from collections import Counter

import pytest
import tomli_w

from cosched.base import __version__
from support.cluster import Personal, alive, eventually, until
from support.mpis import build
from support.release import RELEASES, Installation

# Each run of a job adds a line, so that one which is lost or repeated shows.
STARTED = "echo $COSCHED_JOB_ID >> starts"


@pytest.fixture(params=RELEASES)
def installation(request, open_folder):
    return Installation(open_folder / "venv", RELEASES[request.param])


@pytest.fixture
def old(open_folder, installation):
    """The release's cluster, with its shims on the PATH."""
    cluster = Personal(open_folder)
    cluster.program = installation.bin / "cosched"
    path = f"{open_folder}/shims:{installation.bin}:{cluster.environment['PATH']}"
    cluster.environment["PATH"] = path
    cluster.run("shims", open_folder / "shims")
    assert "--container" not in cluster.run("submit", "--help").stdout
    yield cluster.up("nodes=2,cores=16,gpus=1,mem=16G")
    cluster.close()


def shell(cluster, line, stdin=""):
    options = {"cwd": cluster.work, "env": cluster.environment, "input": stdin, "text": True}
    return subprocess.check_output(line, shell=True, timeout=120, **options).strip()


def queue_a_workflow(cluster):
    tasks = [
        {"name": "make", "command": f"{until('go')}; seq 3 > {{output}}", "outputs": "numbers"},
        {
            "name": "turn",
            "command": "tac {input} > {output}",
            "inputs": "numbers",
            "outputs": "out",
        },
    ]
    for task in tasks:
        task["command"] = f"echo {task['name']} >> tasks; {task['command']}"
    (cluster.work / "flow.toml").write_text(tomli_w.dumps({"task": tasks}))
    command = ["workflow", "run", "flow.toml", "--algorithm=heft", "--scratch=scratch"]
    cluster.run(*command, "--detach")
    assert cluster.read("tasks") == "make\n"
    return command


def start_the_dead(cluster, installation):
    """As `cosched up` does, but the older services stay, as they may at a site."""
    script = (
        "from cosched.personal import lifecycle; lifecycle._stop_outdated = lambda *_: False; "
        "from cosched.cli.personal import up; up([])"
    )
    shell(cluster, f"{installation.bin}/python -c '{script}'")


def test_up_restarts_the_services_of_an_older_release_and_jobs_run_on(old, installation):
    job, pid = old.running(f"{STARTED}; {until('go')}")
    installation.upgrade()
    assert f"as release {__version__}: daemon, agent-node1, agent-node2" in old.run("up").stderr
    status = json.loads(old.run("status", "--json").stdout)
    assert {each["version"] for each in (status, *status["nodes"])} == {__version__}
    assert "restarting" not in old.run("up").stderr
    assert alive(pid)
    old.open("go")
    assert (old.ended(job)["state"], old.read("starts")) == ("completed", f"{job}\n")


def test_a_busy_cluster_loses_nothing(old, installation):
    cluster, mpirun = old, build("mpich-pypi", old)
    done, failed = cluster.submit(f"{STARTED}; echo kept"), cluster.submit(f"{STARTED}; exit 3")
    history = [cluster.ended(done), cluster.ended(failed)]
    # Its first mpirun and first step span the upgrade. The later ones are new code in an old job.
    wide = shell(
        cluster,
        "sbatch --parsable -N2 -n4 --mem=1G",
        f"""#!/bin/sh -e
        {STARTED}
        srun --overlap -n4 sh -c 'echo > step.$SLURM_PROCID; {until("go")}; echo first' & step=$!
        {mpirun} go
        wait $step
        srun -n4 echo second
        rm rank.*
        {mpirun}
        """,
    )
    eventually((cluster.work / "world-is-up").exists, "the MPI job's start")
    assert [cluster.read(f"step.{rank}") for rank in range(4)] == ["\n"] * 4
    consent = ["--freezable"] * ("--freezable" in cluster.run("submit", "--help").stdout)
    borrower, borrower_pid = cluster.running(
        f"{STARTED}; {until('go')}", "-l", "nodes=node2:ppn=13", *consent
    )
    gpu, gpu_pid = cluster.running(
        f"{STARTED}; {until('gpu-ends')}; exit 7", "-l", "nodes=node2:ppn=4:gpus=1"
    )
    cluster.job_becomes(borrower, "frozen")
    array = cluster.submit(f"{STARTED}; {until('go')}", "--array", "1-3%1")
    cluster.job_becomes(f"{array}_1", "running")
    held = shell(cluster, "qsub -h -v WORD=caf", f"echo $WORD > {cluster.work}/word")
    dependent = cluster.submit(STARTED, "--after", wide)
    workflow = queue_a_workflow(cluster)

    installation.upgrade()
    newer = []
    for service in ("agent-node1", "daemon", "agent-node2"):
        assert cluster.job(borrower)["state"] == "frozen"
        cluster.kill(service)
        if service == "agent-node2":
            # It ends while its node has no agent, so only the old supervisor's record tells.
            cluster.open("gpu-ends")
            eventually(lambda: not alive(gpu_pid), "the GPU job's end")
        start_the_dead(cluster, installation)
        newer.append(shell(cluster, f"sbatch --parsable -w node1 --wrap '{STARTED}; srun true'"))
        cluster.run("wait", newer[-1])

    assert cluster.ended(gpu)["exit_code"] == 7
    cluster.job_becomes(borrower, "running")
    assert alive(borrower_pid)
    # It never agreed to be frozen, or no walltime gives it a return. So a GPU job now waits for it.
    waiting = cluster.submit(STARTED, "-l", "nodes=node2:ppn=4:gpus=1")
    assert [cluster.job(job)["state"] for job in (borrower, waiting)] == ["running", "pending"]
    assert wide in shell(cluster, "squeue -h -o %i").split()
    shell(cluster, f"qrls {held}")
    cluster.open("go")
    eventually(lambda: cluster.run("jobs", "--json").stdout.strip() == "[]", "every job's end")
    everything = json.loads(cluster.run("jobs", "--all", "--json").stdout)
    unsuccessful = {job["id"]: job["reason"] for job in everything if job["state"] != "completed"}
    assert unsuccessful == {failed: "", gpu: ""}

    once = [done, failed, wide, borrower, gpu, dependent, waiting, *newer]
    once += [f"{array}_{index}" for index in (1, 2, 3)]
    assert Counter(cluster.read("starts").split()) == Counter(once)
    assert Counter(cluster.log(wide).split()) >= Counter(first=4, second=4)
    sizes = [path.read_text().split()[1] for path in cluster.work.glob("rank.*")]
    assert (sizes, cluster.read("word")) == (["4"] * 4, "caf\n")
    assert cluster.read("out") == "3\n2\n1\n"
    cluster.run(*workflow)
    assert cluster.read("tasks") == "make\nturn\n"
    for before in history:
        after = cluster.job(before["id"])
        assert {field: after[field] for field in before} == before
    assert cluster.log(done) == "kept\n"
    assert {job["attempts"] for job in json.loads(cluster.run("jobs", *once, "--json").stdout)} == {
        1
    }
