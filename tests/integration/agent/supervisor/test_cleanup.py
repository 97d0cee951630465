import os
import subprocess

import pytest

from cosched_agent.supervisor import owner
from cosched_agent.supervisor.cgroups.job_cgroups import JobCgroups
from cosched_agent.supervisor.cleanup import remove_traces
from cosched_agent.supervisor.owner import Owner

NOBODY = 65_534


@pytest.fixture
def tmpdir(open_folder):
    path = open_folder / "tmp"
    path.mkdir()
    yield path
    subprocess.run(["rm", "-rf", path], check=True)


def remove(tmpdir, user=None):
    claim = {"partition": "none", "tmpdir": str(tmpdir)}
    remove_traces(claim, JobCgroups({}, "none"), user or Owner.of(os.geteuid()))


def test_a_tmpdir_is_removed_at_any_depth_and_links_are_not_followed(tmpdir, capfd):
    user = Owner.of(os.geteuid() or NOBODY)
    kept = tmpdir.parent / "kept"
    kept.mkdir()
    (kept / "file").touch()

    def litter():
        here = os.open(tmpdir, os.O_RDONLY)
        for _ in range(2500):
            os.symlink(kept, "link", dir_fd=here)
            os.mkdir("closed", 0, dir_fd=here)
            os.mkdir("deeper", dir_fd=here)
            os.chmod(here, 0o500)
            above, here = here, os.open("deeper", os.O_RDONLY, dir_fd=here)
            os.close(above)

    user.give(tmpdir)
    user.give(kept)
    user.run(litter, timeout_s=60)
    assert (tmpdir / ("deeper/" * 500)).exists()
    remove(tmpdir, user)
    assert (tmpdir.exists(), (kept / "file").exists(), capfd.readouterr().err) == (False, True, "")


def test_emptying_a_tree_leaves_no_descriptor_open(tmpdir):
    (tmpdir / "a/b/c").mkdir(parents=True)
    before = os.listdir("/proc/self/fd")
    owner.empty_tree(str(tmpdir))
    assert (os.listdir(tmpdir), os.listdir("/proc/self/fd")) == ([], before)


def test_a_link_in_place_of_a_tmpdir_is_removed(tmpdir):
    tmpdir.rmdir()
    tmpdir.symlink_to(tmpdir.parent)
    remove(tmpdir)
    assert not list(tmpdir.parent.iterdir())


def test_what_cannot_be_removed_is_logged(tmpdir, monkeypatch, capfd):
    (tmpdir / "file").touch()
    monkeypatch.setattr(owner, "empty_tree", lambda _: None)
    remove(tmpdir)
    assert f"could not remove {tmpdir}" in capfd.readouterr().err
