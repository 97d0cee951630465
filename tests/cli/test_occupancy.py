import random
import sys

import pytest

from cosched.cli.occupancy import occupancy
from cosched.cli.table import fold_names
from cosched.core import reconcile
from cosched_daemon.node_views import cluster_view
from support.model import Model, hardware, request


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path / "state.db")


def draw(model, **options):
    return occupancy(cluster_view(model.cluster, {}), 80, **options)


def test_a_row_shows_whose_each_core_and_gpu_is(model):
    model.connect("n1", hardware(cores=8, gpus=3))
    model.submit(request(cores=3))
    model.submit(request(cores=2, gpus=1))
    model.submit(request(gpus=1, gpu_milli=250))
    row = draw(model)[3].split()
    assert row[:8] == ["n1", "up", "CLLGGGrr", "6/8", "?", "Gg.", "1.25/3", "?"]


def test_a_gpu_with_no_core_left_is_marked_stranded(model):
    model.connect("n1", hardware(cores=4, gpus=2))
    model.submit(request(cores=4), no_freeze=True)
    lines = draw(model)
    assert (lines[3].split()[5], "s stranded" in lines[5]) == ("ss", True)


def test_one_gpu_core_among_hundreds_stays_visible(model):
    model.connect("n1", hardware(cores=384, gpus=8))
    model.submit(request(cores=382))
    model.submit(request(gpus=1))
    assert draw(model)[3].split()[2].endswith("CLGr")


@pytest.mark.parametrize("every_node", [False, True])
def test_five_hundred_nodes_fit_eighty_columns(model, every_node):
    model.check = lambda: None
    rng = random.Random(1)
    for i in range(500):
        model.connect(f"node{i:03}", hardware(128, 8 * (i < 200), memory_mib=1 << 20))
    for _ in range(900):
        model.submit(request(cores=rng.randint(1, 90), gpus=rng.choice([0, 0, 2]), memory_mib=9999))
    reconcile.node_disconnected(model.cluster, model.cluster.nodes["node007"])
    lines = draw(model, every_node=every_node)
    assert max(map(len, lines)) <= 80
    assert any("node007" in line and "unreachable" in line for line in lines)
    if every_node:
        assert sum(line.startswith("node") for line in lines) == 500
    else:
        assert len(lines) <= 24


@pytest.mark.parametrize(
    ("terminal", "no_color", "coloured"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_colour_needs_a_terminal_and_no_objection(model, monkeypatch, terminal, no_color, coloured):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    model.connect("n1", hardware())
    assert ("\x1b" in "".join(draw(model))) == coloured


def test_names_fold_into_ranges():
    assert fold_names(["n01", "n02", "n03", "n07", "head", "gpu1"]) == "n[01-03,07],head,gpu1"
