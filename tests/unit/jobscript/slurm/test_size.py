"""Where Slurm 22.05 takes a case, the totals are those that it allocates on ample nodes."""

import pytest

from cosched.model.request import ChunkGroup
from support.submitting import refusal, slurm, submit, totals, warnings


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-J plain", (None, None, None, 0, None)),
        ("-N2", (2, 2, 2, 0, None)),
        ("-n5", (None, 5, 5, 0, None)),
        ("-N3 -n8 -c2", (3, 8, 16, 0, None)),
        ("-N4 -n2", (2, 2, 2, 0, None)),
        ("--ntasks-per-node=4", (1, 4, 4, 0, None)),
        ("-N3 --tasks-per-node 2 -c3 --mem-per-cpu=500", (3, 6, 18, 0, 9000)),
        ("-N2 --mem=3g --gres=gpu:v100:4", (2, 2, 2, 8, 6144)),
        ("-n4 --gpus-per-task=1 --mem-per-gpu=1G", (None, 4, 4, 4, 4096)),
        ("-N2 --gpus=3", (2, 2, 2, 3, None)),
        ("-n4 --gpus=3", (None, 4, 4, 3, None)),
        ("--gpus=4 --gpus-per-node=2", (2, 2, 2, 4, None)),
        ("--gpus=4 --gpus-per-task=2", (None, 2, 2, 4, None)),
        ("--gpus=2 --ntasks-per-gpu=2", (None, 4, 4, 2, None)),
        ("-n4 --ntasks-per-gpu=2", (None, 4, 4, 2, None)),
        ("-N1 -n4 --gres=gpu:2 --cpus-per-gpu=3", (1, 4, 6, 2, None)),
        ("-N1 -n4 --gres=gpu --cpus-per-gpu=3", (1, 4, 4, 1, None)),
        ("-N1 --gres=gpu:1 --gres=gpu:2", (1, 1, 1, 2, None)),
        ("-N1 --gres=gpu:1 --gres=none", (1, 1, 1, 0, None)),
        ("-N1 --gpus-per-node=4 --gres=gpu:2", (1, 1, 1, 2, None)),
        ("-N1 --gpus-per-socket=2 --sockets-per-node=1", (1, 1, 1, 2, None)),
        ("-N2 --mincpus=6", (2, 2, 12, 0, None)),
        ("-N2 --gpus-per-task=1 --gpus-per-node=2", (2, 4, 4, 4, None)),
        ("-O -N2 -n8 -c2", (2, 8, 4, 0, None)),
        ("-w n[2-3] --ntasks-per-node=2", (2, 4, 4, 0, None)),
        ("-c1 --mem=1500K", (1, 1, 1, 0, 2)),
    ],
)
def test_totals_are_slurms(options, expected):
    assert totals("", slurm(options)) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-N2 -n4 --ntasks-per-node=4", (2, 4, 4, 0, None)),
        ("-n10 --ntasks-per-node=4", (3, 10, 10, 0, None)),
        ("-n2 --tres-per-task=cpu=3,gres/gpu:a100=1", (None, 2, 6, 2, None)),
        ("-n4 --gpus-per-task=1 --gres=gpu:2", (2, 4, 4, 4, None)),
        ("-N1-4 --gpus=4 --gpus-per-node=2", (2, 2, 2, 4, None)),
        ("-c2 --gres=mps:25", (1, 1, 2, 0.25, None)),
    ],
)
def test_totals_follow_the_manual(options, expected):
    assert totals("", slurm(options)) == expected


def test_tasks_flow_unless_something_is_for_each_node():
    assert submit("", slurm("-n8 -c2 --mem-per-cpu=1G")).spec.request.groups == (
        ChunkGroup(count=8, cores=2, memory_mib=2048),
    )
    job = submit("", slurm("-n5 --mem=1G --gres=gpu:2"))
    chunk = {"gpus": 2, "memory_mib": 1024, "own_node": True}
    assert job.spec.request.groups == (ChunkGroup(ranks=5, cores=5, **chunk),)
    assert job.size.node_choices == range(1, 6)
    assert job.on_nodes(2).groups == (
        ChunkGroup(ranks=3, cores=3, **chunk),
        ChunkGroup(ranks=2, cores=2, default_cores=True, **chunk),
    )
    assert totals("", slurm("-n5 --mem=1G"))[4] is None


def test_a_total_of_gpus_stays_the_total_on_more_nodes():
    job = submit("", slurm("--gpus=12"))
    assert {job.on_nodes(nodes).gpus for nodes in job.size.node_choices} == {12}


def test_a_range_of_nodes_gives_the_fewest_and_says_so():
    assert totals("", slurm("-N2-4 --ntasks-per-node=3"))[:2] == (2, 6)
    assert "range" in warnings("", slurm("-N2-4"))
    assert submit("", slurm("-N2-4 -n8")).size.node_choices == range(2, 5)


@pytest.mark.parametrize("options", ["--mem=0", "--mem-per-cpu=0", "--exclusive"])
def test_all_of_a_node_is_an_exclusive_job(options):
    request = submit("", slurm(options)).spec.request
    assert (request.exclusive, request.memory_mib) == (True, None)
    assert request.for_memory == ("mem" in options)
    assert not submit("", slurm(f"{options} --exclusive")).spec.request.for_memory


def test_nodes_can_be_named_and_avoided(tmp_path):
    (tmp_path / "hosts").write_text("n2\nn3 # spare\n")
    for option in ("-w n[2-3]", "-w ./hosts", "-F hosts"):
        job = submit("", slurm(f"-N4 {option} -x m[1-2]"), cwd=bytes(tmp_path))
        groups = job.spec.request.groups
        assert [(g.count, g.host) for g in groups] == [(1, "n2"), (1, "n3"), (2, None)]
        assert {g.excluded_hosts for g in groups} == {frozenset({"m1", "m2"})}


def test_other_generic_resources_are_devices_gpu_memory_or_named_in_a_warning():
    job = submit("", slurm("--gres=gpu:a100:2,gpumem:20g,fpga:1,lscratch:100"))
    [group] = job.spec.request.groups
    assert (group.gpu_model, group.gpu_memory_mib) == ("a100", 20480)
    assert group.devices == (("fpga", 1),)
    assert "lscratch" in job.spec.warnings[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--mem=1G --mem-per-cpu=1G", "--mem"),
        ("--gpus=2 -c2 --cpus-per-gpu=2", "--cpus-per-task"),
        ("-N2 --gpus=1", "--gpus-per-node=1"),
        ("-N1 --gpus=4 --gres=gpu:2", "for each node"),
        ("--gpus=4 --gpus-per-task=1 -n2", "--gpus-per-task"),
        ("--gpus-per-socket=1", "--sockets-per-node"),
        ("--gres=gpu=2", "gpu:2"),
        ("--gres=gpus:2", "gpu:2"),
        ("--gres=gpu:$N", "do not expand"),
        ("--mem=16B", "4G"),
        ("--mem=4 G", "space"),
        ("-N 4-2", "from 4"),
        ("-n 0", "from 1"),
        ("--ntask=4", "ambiguous"),
        ("--cpu-per-task=4", "--cpus-per-task"),
        ("--num-gpus=4", "not an option"),
        ("-gres=gpu:1", "--gres"),
        ("-exclusive", "--exclusive"),
        ("mem=4G", "follows no option"),
    ],
)
def test_a_doubtful_size_is_refused_with_its_line(options, cause):
    message = refusal("", slurm("-J x", options))
    assert "line 3" in message
    assert cause in message


def test_the_command_line_replaces_a_rival_option():
    job = submit("--mem-per-cpu=1G", slurm("-c4 --mem=64G"), command="sbatch")
    assert job.spec.request.memory_mib == 4096
    assert b"SLURM_MEM_PER_NODE" not in job.payload.environment


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--cores 3", (2, 4, 12, 2, 12288)),
        ("--nodes 3", (3, 6, 6, 3, 6144)),
        ("--gpus 1 --mem 2G", (2, 4, 4, 4, 8192)),
        ("--gpus 0", (2, 4, 4, 0, 4096)),
        ("-l mem=8gb", (2, 4, 4, 2, 8192)),
        ("-l nodes=1:ppn=3", (1, 3, 3, 0, None)),
    ],
)
def test_coscheds_options_beat_a_slurm_script(line, expected):
    assert totals(line, slurm("-N2 --ntasks-per-node=2 --gres=gpu:1 --mem-per-cpu=1G")) == expected
