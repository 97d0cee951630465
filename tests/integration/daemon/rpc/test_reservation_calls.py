"""`cosched reservation`, and reservations in daemon.toml, against the daemon's own turn."""

import json

import pytest

from cosched.base.errors import BadInputError, DeniedError
from cosched.cli.admin import reservation as command
from cosched.config.reader import parse_settings
from cosched.config.settings import DaemonSettings, Reloaded
from cosched.display.reservations import report_notes, status_notes
from cosched.model.job import State
from cosched.model.reservation import AdvanceReservation
from cosched.protocol import calls
from cosched.protocol.reservations import Created, CreateReservation, ListReservations
from cosched.protocol.views import ReservationView
from support.model import ADA, ADMIN

COURSE = "create course --nodes n1 --start now --duration 1h --users ada"
MONTHLY = """licenses = { matlab = 2 }
[[reservations]]
name = "patching"
nodes = "all"
start = "2020-01-07T08:00"
duration = "1s"
repeat = "First Tuesday"
maintenance = true
"""


def job(bench, job_id):
    return bench.show([job_id])[0]


@pytest.fixture
def run(monkeypatch, capsys):
    def run(bench, line, user=ADMIN.user):
        monkeypatch.setattr(command, "Client", lambda: bench)
        bench.user = user
        try:
            command.reservation(line.split())
        finally:
            bench.user = ADA.user
        return capsys.readouterr()

    return run


def test_a_reservation_is_audited_kills_nothing_and_outlives_the_daemon(start, run, caplog):
    bench = start()
    running = bench.add()
    assert f"1 running job may overlap it, and will run on: {running}" in run(bench, COURSE).err
    assert "action=create-reservation result=ok user=root" in caplog.text
    assert job(bench, running).state is State.RUNNING
    bench.server._rebuild(bench.server.settings)
    [listed] = json.loads(run(bench, "list --json", ADA.user).out)
    assert (listed["name"], listed["state"], listed["users"]) == ("course", "active", ["ada"])
    outside, inside = bench.add(), bench.add(reservation="course")
    assert job(bench, outside).reason == "reservation course"
    assert job(bench, inside).state is State.RUNNING
    assert "Reservation course keeps n1 for user ada until" in next(status_notes(bench.status()))
    assert str(inside) in run(bench, "delete course").err
    assert [job(bench, each).state for each in (outside, inside)] == [State.RUNNING] * 2
    assert run(bench, "list --json").out.strip() == "[]"
    [note] = report_notes(bench.call(ListReservations((0, 1e11)), list[ReservationView]))
    assert note.startswith("Reservation course kept n1")


def test_only_an_administrator_changes_them(bench, run):
    for line in (COURSE, "delete course"):
        with pytest.raises(DeniedError):
            run(bench, line, ADA.user)


def test_a_users_request_with_a_bad_host_list_is_refused_and_audited(bench, caplog):
    caplog.set_level("INFO")
    new = AdvanceReservation(name="r", start=0, duration_s=60, nodes="n[1")
    with pytest.raises(DeniedError):
        bench.call(CreateReservation(new), Created)
    assert "action=create-reservation result=refused" in caplog.text


def test_a_reservation_that_cannot_be_kept_is_refused(start, run):
    bench = start(MONTHLY)
    run(bench, COURSE)
    for line, said in {
        COURSE: "already a reservation course",
        COURSE.replace("course", "other"): "course keeps some of the same nodes",
        "create x --nodes n9 --start now --duration 1h": "no node n9",
        "create x --start now --duration 1h": "keeps nothing",
        "create x --nodes n1 --start 2020-01-01 --duration 1h": "would have ended",
        "create x --nodes n1 --start +2h --duration 1h --gpus 3": "2 of its GPUs",
        "create x --licenses matlab:3 --start now --duration 1h": "the cluster has matlab:2",
        "create x --nodes n1 --start now --duration 2d --repeat daily": "shorter than 1 day",
        "delete patching": "is in daemon.toml",
        "delete curse": "did you mean course",
    }.items():
        with pytest.raises(BadInputError, match=said):
            run(bench, line)
    assert bench.cluster.policy.reservations.keys() == {"course", "patching"}


def test_a_bad_one_in_the_file_is_refused_with_its_line_and_changes_nothing(start):
    bench = start(MONTHLY)
    bench.user = ADMIN.user
    bench.config.write_text(MONTHLY.replace("First Tuesday", "sometimes"))
    with pytest.raises(BadInputError, match="line 7: repeat: 'sometimes' is not"):
        bench.call(calls.Reload(), Reloaded)
    assert bench.cluster.policy.reservations["patching"].repeat == "first tuesday"


@pytest.mark.parametrize(
    ("nodes", "keeps"), [("ALL", "all nodes"), ("n1, n2", "n1, n2 (no such node: n2)")]
)
def test_nodes_in_the_file_are_read_as_people_write_them(start, nodes, keeps):
    [view] = start(MONTHLY.replace('"all"', f'"{nodes}"')).status().reservations
    assert view.keeps == keeps


def test_a_reload_that_adds_licenses_starts_the_jobs_that_wait_for_them(start):
    bench = start("licenses = { matlab = 1 }")
    _, second = (bench.add(licenses=(("matlab", 1),)) for _ in range(2))
    assert job(bench, second).reason_code == "licenses"
    assert list(status_notes(bench.status())) == ["Licenses in use: matlab 1 of 1."]
    bench.user = ADMIN.user
    bench.config.write_text("licenses = { matlab = 2 }")
    bench.call(calls.Reload(), Reloaded)
    bench.settle()
    assert job(bench, second).state is State.RUNNING


def test_a_slurm_pools_node_takes_no_job_that_outlasts_its_lifetime(start):
    bench = start()
    pool = (
        'name = "n"\nprovider = "slurm"\nmax_nodes = 1\ncores = 8\nmemory = "1G"\nlifetime = "1h"'
    )
    personal = parse_settings(f"personal = true\n[[pools]]\n{pool}", bench.config, DaemonSettings)
    bench.server._plugins.reconfigure(personal)
    long, short = bench.add(walltime_s=3600, requeue=True), bench.add(walltime_s=3000)
    assert job(bench, long).reason_code == "time_left"
    assert job(bench, short).state is State.RUNNING


def test_a_job_that_ends_with_its_reservation_is_priced_until_then(start, run):
    bench = start('default_time = "1d"\naccounts = [{ name = "a", users = ["ada"], budget = 15 }]')
    run(bench, COURSE.replace("1h", "10h"))
    first, second = (bench.add(reservation="course", walltime_s=None) for _ in range(2))
    assert bench.states(first) == ["running"]
    assert job(bench, second).reason == "budget of a"
    run(bench, "delete course")
    assert job(bench, first).walltime_s == pytest.approx(36_000, abs=600)


def test_a_reload_warns_of_a_reserved_node_that_has_not_joined(start):
    bench = start(MONTHLY.replace('"all"', '"n[1-3]"'))
    with bench.acting_as(ADMIN):
        [warning] = bench.call(calls.Reload(), Reloaded).warnings
    assert warning == "reservation patching names n[2-3], and no such node has joined"


def test_a_job_whose_reservation_has_left_the_file_says_so(start):
    bench = start(MONTHLY.replace("maintenance = true", 'users = ["ada"]').replace("1s", "2h"))
    waiting = bench.add(reservation="patching", begin_at=4e9)
    bench.config.write_text("")
    with bench.acting_as(ADMIN):
        bench.call(calls.Reload(), Reloaded)
    bench.settle()
    assert job(bench, waiting).reason_code == "reservation_ended"
