import sqlite3
from contextlib import closing

import pytest

from cosched.core.effects import Effects
from cosched_daemon.store import FORMAT, NewJob, Store, StoreError
from support.model import Model, after, hardware


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.db"


def execute(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


def test_each_opening_is_a_new_epoch_of_the_same_cluster(path):
    with closing(Store(path)) as first:
        pass
    with closing(Store(path)) as second:
        assert (second.cluster_id, second.epoch) == (first.cluster_id, first.epoch + 1)
    assert execute(path, "PRAGMA user_version") == [(FORMAT,)]
    assert path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        (f"PRAGMA user_version = {FORMAT + 1}", "upgrade cosched"),
        ("PRAGMA application_id = 0", "not cosched's database"),
    ],
)
def test_a_newer_or_foreign_database_is_refused_untouched(path, statement, cause):
    Store(path).close()
    execute(path, statement)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=cause):
        Store(path)
    assert path.read_bytes() == before


def test_a_failed_commit_stores_none_of_it(path):
    model = Model(path)
    model.connect("n", hardware())
    record = model.job(model.submit()).record
    with pytest.raises(StoreError):
        model.store.commit(Effects({1: record}), {(0, "new"): NewJob(1, b"a second payload")})
    assert model.store.job_with_key(0, "new") is None


def test_a_jobs_script_and_environment_go_when_it_ends(path):
    model = Model(path)
    model.connect("n", hardware())
    job = model.submit()
    assert model.store.payload(job) is not None
    model.finish(job)
    assert model.store.payload(job) is None


def test_a_damaged_record_is_set_aside_and_named(path, caplog):
    model = Model(path)
    model.connect("n", hardware())
    damaged, sound = model.submit(hold=True), model.submit(hold=True)
    dependent = model.submit(dependencies=after("afterok", damaged))
    execute(path, f"UPDATE jobs SET record = x'c1' WHERE number = {damaged}")
    model.restart()
    model.settle()
    assert list(model.cluster.jobs) == [sound]
    assert model.state(dependent) == "cancelled"
    assert f"job {damaged}" in caplog.text
    assert model.submit() == dependent + 1
