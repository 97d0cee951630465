"""Like jobs share their equal values in the daemon's memory, and stay jobs of their own."""

from contextlib import closing

import pytest

from cosched.model.alteration import Alteration
from support.daemon.bench import Bench
from support.model import request


@pytest.fixture
def bench(tmp_path):
    with closing(Bench(tmp_path)) as bench:
        yield bench


@pytest.mark.parametrize("restarts", [False, True])
def test_like_jobs_share_values_until_one_is_altered(bench, restarts):
    bench.connect("n")
    like = {"request": request(cores=3), "workdir": b"/home/ada", "walltime_s": 7200, "hold": True}
    ids = [bench.add(name=name, **like) for name in ("first", "second")]
    if restarts:
        bench.restart()
    first, second = (bench.cluster.jobs[each.job] for each in ids)
    for field in ("request", "workdir", "walltime_s"):
        assert getattr(first.spec, field) is getattr(second.spec, field)
    assert first.record.owner is second.record.owner
    bench.alter(ids[0], Alteration(request=request(cores=2), walltime_s=60))
    shown = [(job.name, job.request.cores, job.walltime_s) for job in bench.show(ids)]
    assert shown == [("first", 2, 60), ("second", 3, 7200)]
