"""The measurements of a job's nodes, added up as each reports its ending."""

import pytest

from cosched.core.operations import reconcile
from cosched.model.attempt import Ending, Inventory, Measured
from cosched.model.request import ChunkGroup, Request
from support.model import hardware


@pytest.mark.parametrize("restarts", [False, True])
def test_each_node_counts_by_its_gpus(model, restarts):
    gpus, percents = {"a": 1, "b": 0, "c": 3, "d": 2, "e": 4}, [100, None, 20, 50, 10]
    for name in gpus:
        model.connect(name, hardware(cores=1, gpus=gpus[name]))
    groups = (ChunkGroup(host=name, gpus=count, memory_mib=1) for name, count in gpus.items())
    job = model.submit(Request(groups=tuple(groups)))
    for name, percent in zip(gpus, percents, strict=True):
        ending = Ending("exited", 0, measured=Measured(gpu_utilisation_percent=percent))
        news = Inventory(ended=((model.task(job).attempt, ending),))
        reconcile.node_updated(model.cluster, model.cluster.nodes[name], news, model.now)
        model.settle()
        if restarts:
            model.restart()
    assert model.task(job).measured.gpu_utilisation_percent == pytest.approx(30)
    assert model.task(job).trail is None
