"""Jobs on real GPUs. As root, the other devices are denied too."""

import json
import sys

import pytest

from support.cluster import eventually

pytestmark = pytest.mark.gpu

KERNEL = f"{sys.executable} -m cosched.demo.kernel"
VISIBLE = f"{sys.executable} -c 'from cosched.demo import cuda; print(*cuda.visible_uuids())'"


@pytest.fixture
def node(personal):
    [node] = personal.up().nodes().values()
    assert node["gpus"]
    return node


def test_each_job_sees_exactly_the_gpu_that_it_was_given(personal, node):
    gpus = min(node["gpus"], node["cores"])
    hold = f"echo > up.$COSCHED_JOB_ID; while [ $(ls up.* | wc -l) -lt {gpus} ]; do sleep 0.1; done"
    jobs = [personal.submit(f"{VISIBLE}\n{hold}", "--gpus", "1") for _ in range(gpus)]
    personal.run("wait", *jobs)
    for job in jobs:
        assert personal.log(job).split() == list(personal.job(job)["allocation"][0]["gpu_milli"])


def test_a_cpu_job_sees_no_gpu(personal, node):
    assert personal.output(VISIBLE) == "\n"


def test_a_cpu_job_that_overwrites_the_variable_still_cannot_use_a_gpu(personal, node):
    if node["enforcement"]["gpus"] != "device rules":
        pytest.skip("needs device rules, and so root")
    job = personal.submit(f"CUDA_VISIBLE_DEVICES=0 {KERNEL} --seconds 0")
    assert personal.ended(job)["state"] == "failed"


def test_a_kernel_runs_beside_a_cpu_job_and_its_use_is_measured(personal, node):
    personal.submit(f"{sys.executable} -m cosched.demo.threads --seconds 20")
    job = personal.submit(f"{KERNEL} --seconds 20", "--gpus", "1")
    if not any(gpu["mig_parent"] for gpu in node["gpu_devices"]):
        eventually(lambda: (personal.job(job)["usage"] or {}).get("gpu_utilisation_percent"))
    personal.run("wait", job)
    result = json.loads(personal.log(job).splitlines()[-1])
    assert (result["emulated"], result["mismatches"]) == (False, 0)


def test_the_demo_uses_the_real_gpu(personal):
    shown = personal.run("demo", "--seconds", "10").stdout
    assert ("All checks passed" in shown, "GPU is emulated" in shown) == (True, False)
