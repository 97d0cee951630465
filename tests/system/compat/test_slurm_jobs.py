"""What Slurm's commands give a job, and what they say when they cannot."""

import re
import time
from datetime import datetime

import pytest

FOREVER = "exec sleep 1000"
OUTAGE = "Unable to contact slurm controller (connect failure)"


def test_test_only_plans_a_job_behind_the_others_and_queues_nothing(sh):
    job = sh.becomes(sh.sbatch(FOREVER, "-N 2 --exclusive -t 60"), "RUNNING")
    waiting = sh.sbatch(FOREVER, "-N 2 --exclusive -t 30")
    line = sh.run("sbatch --test-only -n 2 -w node2 -t 50 -p short --wrap true").stderr
    pattern = (
        r"sbatch: Job \d+ to start at (\S+) using 2 processors on nodes node2 in partition short\n"
    )
    planned = [re.fullmatch(pattern, line)[1], sh("squeue --start -h -o %S").strip()]
    minutes = [(datetime.fromisoformat(at).timestamp() - time.time()) / 60 for at in planned]
    assert minutes == pytest.approx([90, 60], abs=2)
    assert sh.lines("squeue -h -o %i -S i") == [job, waiting]
    cores = sh(f"squeue -h -o %C -j {job}").strip()
    assert (
        f"using {cores} processors" in sh.run("sbatch --test-only -N2 --exclusive --wrap :").stderr
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("-c 99", "Requested node configuration is not available"),
        ("-c 99 --test-only", "Requested node configuration is not available"),
        ("-w nowhere", "Invalid node name specified"),
        ("-d afterok:999999999", "Job dependency problem"),
        ("-A history", "Invalid account or account/partition combination specified"),
        ("-p short -t 90", "Requested time limit is invalid (missing or exceeds some limit)"),
        ("-C nothing", "Invalid feature specification"),
        ("-L nothing", "Invalid license specification"),
        ("--reservation none", "Requested reservation is invalid"),
    ],
)
def test_a_refusal_has_slurms_words_and_then_the_cause(sh, options, words):
    first, cause = sh.error(f"sbatch {options} --wrap true").splitlines()
    assert first == f"sbatch: error: Batch job submission failed: {words}"
    assert cause.startswith("sbatch: ")


@pytest.mark.parametrize(
    ("line", "start"),
    [
        ("squeue -j 1", "slurm_load_jobs error"),
        ("sinfo", "slurm_load_partitions"),
        ("scontrol show job", "slurm_load_jobs error"),
        ("scontrol show node", "slurm_load_node error"),
        ("scontrol show config", "slurm_load_ctl_conf error"),
        ("scancel 7", "scancel: error: Kill job error on job id 7"),
        ("sbatch --wrap true", "sbatch: error: Batch job submission failed"),
    ],
)
def test_an_outage_has_slurms_words(sh, monkeypatch, tmp_path, line, start):
    with monkeypatch.context() as patch:
        patch.setenv("COSCHED_HOME", str(tmp_path))
        status = 8 if line.startswith("scancel") else 1
        assert sh.error(line, status=status).splitlines()[0] == f"{start}: {OUTAGE}"


@pytest.mark.parametrize(
    ("line", "status", "first"),
    [
        ("sbatch --colour=red --wrap true", 255, "sbatch: unrecognized option '--colour'"),
        ("srun -t soon true", 255, "srun: error: Invalid --time specification"),
        ("sbatch --mem lots --wrap true", 255, "sbatch: error: Invalid --mem specification"),
        ("sbatch -a 5-1 --wrap true", 1, "failed: Invalid job array specification"),
        ("sbatch -d afterok:9999 --wrap true", 1, "failed: Job dependency problem"),
        ("sbatch -M other --wrap true", 1, "error: No cluster 'other' known by database."),
        ("sinfo -M other", 1, "sinfo: error: No cluster 'other' known by database."),
        ("srun --gres=foo:1 true", 1, "error: Invalid generic resource (gres) specification"),
        ("sbatch -n x --wrap true", 1, 'error: Invalid numeric value "x" for --ntasks.'),
        ("sbatch --signal=FOO --wrap true", 255, "error: Invalid --signal specification"),
        ("sbatch --mem=1 --mem-per-cpu=1 --wrap true", 1, "are mutually exclusive."),
        ("sbatch -J", 255, "sbatch: option requires an argument -- 'J'"),
        ("sbatch none.sh", 1, "sbatch: error: Unable to open file none.sh"),
        ("srun --jobid 9999 true", 1, "allocation for job 9999: Invalid job id specified"),
    ],
)
def test_a_mistake_has_slurms_words_and_status_and_then_its_cause(sh, line, status, first):
    slurms, _cause = sh.error(line, status=status).splitlines()
    assert slurms.endswith(first)


def test_an_unknown_field_is_reported_and_the_rest_are_printed(sh):
    job = sh.sbatch("true", "-H --mem 2G")
    done = sh.run("squeue -h --noconvert -O", " ,colour,jobid:0|,minmemory:0")
    assert done.stdout == f"{job}|2048M\n"
    assert done.stderr.startswith("squeue: error: Invalid job format specification: colour")
    assert sh("squeue -h -o '%i %^'") == f"{job} %^\n"


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ("--exclusive -C emulated", 2),
        ("--exclusive --gres gpu:1", 2),
        ("--exclusive --gpus 0", 0),
        ("--mem 0", 0),
        ("--mem 0 --gres gpu:1", 1),
    ],
)
def test_an_exclusive_job_gets_the_nodes_gpus_unless_it_declines(sh, options, gpus):
    job = sh.becomes(sh.sbatch(FOREVER, options), "RUNNING")
    held = sh(f"sacct -nXP -o alloctres -j {job}")
    assert ("cpu=4" in held, re.findall(r"gpu=(\d)", held)) == (True, [str(gpus)] * bool(gpus))


def test_sacct_filters_by_size_and_limit(sh):
    small, large = sh.sbatch("true", "-H -t 5"), sh.sbatch("true", "-H -N 2 -c 2 -t 50")
    for options, expected in {
        "-i 2": [large],
        "-I 1-3": [small],
        "-k 5": [small],
        "-k 6 -K 60": [large],
        "-R JobHeldUser": [small, large],
        "-q high": [],
    }.items():
        assert sh.lines(f"sacct -nXP -o jobid -j {small},{large} {options}") == expected, options


def test_a_job_is_suspended_lengthened_and_run_again(sh):
    job = sh.becomes(sh.sbatch(FOREVER, "-t 10"), "RUNNING")
    assert "Job is not suspended" in sh.error(f"scontrol resume {job}")
    sh(f"scontrol suspend {job}")
    for change in ("TimeLimit=+10", "TimeLimit+=1:00:00", "TimeLimit-=5"):
        sh(f"scontrol update JobId={job} {change}")
    assert sh("squeue -h -o %t,%l") == "S,1:15:00\n"
    assert "SuspendTime=None" not in sh(f"scontrol show job {job}")
    sh(f"scontrol resume {job}")
    sh(f"scancel {job}")
    sh.becomes(job, "CANCELLED")
    assert "already finished" in sh.error(f"scontrol requeue Incomplete {job}")
    sh(f"scontrol requeuehold {job}")
    assert sh("squeue -h -o %t,%r") == "PD,JobHeldUser\n"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("sbatch -p nosuch --wrap true", "sbatch: error: invalid partition specified: nosuch"),
        ("sbatch --mem 1T --wrap true", "error: Memory specification can not be satisfied"),
        ("sacct -u nosuch", "sacct: error: Invalid user id: nosuch"),
        ("scancel -u nosuch", "scancel: error: Invalid user name: nosuch"),
        ("squeue -w nosuch", "squeue: error: Invalid node name nosuch"),
        ("sacct -S 2030-01-02 -E 2030-01-01", "is after end time (2030-01-01T00:00:00)."),
    ],
)
def test_what_does_not_exist_is_named_in_the_first_line(sh, line, words):
    assert sh.error(line).splitlines()[0].endswith(words)
