import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from cosched_agent.hardware.cgroup_mounts import own_positions
from support.cluster import Personal, alive
from support.model import Model
from support.site import Site


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root")


def pytest_sessionfinish(session):
    """Removes the test cgroups of agents that were killed as they started."""
    positions = () if hasattr(session.config, "workerinput") else own_positions().values()
    for position in positions:
        for group in position.folder.glob("cosched-probe-*"):
            if not alive(int(group.name.rpartition("-")[2])):
                with suppress(OSError):
                    group.rmdir()


@pytest.fixture
def open_folder():
    """Unlike `tmp_path`, other users can reach it."""
    folder = Path(tempfile.mkdtemp(prefix="cosched-test-")).resolve()
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def personal(open_folder):
    """Not yet up."""
    cluster = Personal(open_folder)
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(personal):
    return personal.up("nodes=2,cores=4,gpus=2,mem=8G")


@pytest.fixture
def site(open_folder):
    """Not yet initialised."""
    cluster = Site(open_folder)
    yield cluster
    cluster.close()


@pytest.fixture
def model(tmp_path):
    model = Model(tmp_path / "state.db")
    yield model
    model.store.close()
