"""Slurm's and PBS's accounting, in the forms that their manuals and sites' logs show."""

import csv
import gzip
import io
import json
import time

import pytest

from cosched.base.errors import BadInputError
from cosched.cli.analysis.simulate import simulate
from cosched.report import page, text
from cosched.report.build import ReportOptions, make
from cosched.simulate import engine
from cosched.simulate.formats import pbs_log, sacct
from cosched.simulate.formats.load import load_files, load_log, load_nodes
from cosched.tables.source import Source

T0 = 1_767_225_600  # 2026-01-01 in UTC
SINFO = """NODELIST|CPUS|MEMORY|GRES
c[1-2]|8|16000|(null)
g1|16|64000|gpu:a100:2(S:0-1),shard:8
g1|16|64000|gpu:a100:2(S:0-1),shard:8
"""
HEADER = "JobID|JobName|User|Account|State|Submit|Start|End|Elapsed|Timelimit|AllocTRES|NodeList"


def at(hours):
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(T0 + hours * 3600))


def row(job="1", name="x", state="COMPLETED", times=(0, 1, 3), tres="cpu=4", nodes="c1", limit=""):
    times = [each if isinstance(each, str) else at(each) for each in times]
    return "|".join([job, name, "ada", "lab", state, *times, "", limit, tres, nodes])


def slurm(*rows, header=HEADER, nodes=SINFO):
    hardware = nodes and load_nodes(Source("sinfo", nodes))
    return sacct.read_past([Source("sacct", "\n".join([header, *rows]))], hardware)


def held(job):
    """Each attempt in hours."""
    return [
        ((a.started_at - T0) / 3600, (a.ended_at - T0) / 3600, *a.holdings) for a in job.attempts
    ]


def test_steps_are_passed_over_and_array_tasks_are_jobs():
    past = slurm(
        row("7_1"),
        row("7_1.batch"),
        row("7_1.0"),
        row("8+1", state="CANCELLED by 1000"),
        row("7_[2-10:2,20%2]", state="PENDING", times=(0, 9, "Unknown"), nodes="None assigned"),
        row("9", state="CANCELLED", times=(0, "None", 1), tres="", nodes="None assigned"),
        row("10", state="CANCELLED", times=(0, 1, 1), tres="", nodes="None assigned"),
    )
    assert [(job.id, job.state, job.tasks, len(job.attempts)) for job in past.jobs] == [
        ("7_1", "completed", 1, 1),
        ("8+1", "cancelled", 1, 1),
        ("7_[2-10:2,20%2]", "pending", 6, 0),
        ("9", "cancelled", 1, 0),
        ("10", "cancelled", 1, 0),
    ]
    assert "Left out: 8 jobs that never started." in load_log(past).notes


@pytest.mark.parametrize(
    ("tres", "gpus", "model"),
    [
        ("billing=4,cpu=4,gres/gpu:a100=2,gres/gpu=2,mem=1.50G,node=1", 2, "a100"),
        ("cpu=4,gres/gpu:a100=1,mem=1536M", 1, "a100"),
        ("cpu=4,gres/gpu:1g.5gb=1,gres/gpu:a100=1,mem=1536", 2, None),
        ("cpu=4,gres/gpu:gone=1,mem=1536M", 1, None),
        ("cpu=4,energy=9,gres/gpumem=80G,gres/gpuutil=95,gres/gpu=1,mem=1536M", 1, None),
    ],
)
def test_gpus_count_once_however_they_are_listed(tres, gpus, model):
    [job] = slurm(row(tres=tres, nodes="g1", limit="1-02:00:00")).jobs
    assert held(job) == [(1, 3, ("g1", 4, 1000 * gpus))]
    assert (job.request.memory_mib, job.request.groups[0].gpu_model) == (1536, model)
    assert job.walltime_s == 26 * 3600


def test_totals_are_split_over_unlike_nodes_by_size():
    [job] = slurm(row(tres="cpu=24,gres/gpu=2,mem=80000M", nodes="c1,g1")).jobs
    assert held(job) == [(1, 3, ("c1", 8, 0), ("g1", 16, 2000))]
    assert [group.memory_mib for group in job.request.groups] == [16000, 64000]


def test_a_requeue_is_another_attempt_and_a_reused_id_another_job():
    again = row(times=(2, 4, 5), nodes="c2")
    past = slurm(
        row(state="NODE_FAIL", times=(0, 1, 2)), again, HEADER, again, row(times=(9, 9, 10))
    )
    first, second = past.jobs
    assert held(first) == [(1, 2, ("c1", 4, 0)), (4, 5, ("c2", 4, 0))]
    assert (first.state, second.id) == ("completed", "1#2")
    assert [(job.submit_s - T0) / 3600 for job in load_log(past).jobs] == [0, 2, 9]


@pytest.mark.parametrize("name", ["a|b", "|||", "a|ada|lab", "two\nlines", '"quoted', "é=1|\n|"])
def test_a_name_may_hold_anything(name):
    first, second = slurm(row(name=name), row("2")).jobs
    assert (first.name, first.user, held(first)) == (name, "ada", held(second))


def test_other_columns_orders_and_delimiters():
    header = "Comment;NCPUS;start;ElapsedRaw;Suspended;JobIDRaw;Submit;TimelimitRaw;JobName;"
    [job] = slurm(f"a;b;3;{T0 + 3600};3600;30:00;5;{T0};90;c;d;", header=header).jobs
    assert held(job) == [(1, 2.5, ("", 3, 0))]
    assert (job.attempts[0].frozen_s, job.walltime_s) == (1800, 5400)


def test_without_a_node_list_stranding_is_unknown(tmp_path):
    (tmp_path / "log").write_text(f"JobID|Submit|Start|End|NCPUS\n1|{T0}|{T0}|{T0 + 60}|16")
    (tmp_path / "nodes").write_text(SINFO)
    report = make(
        ReportOptions(files=[tmp_path / "log"], nodes=tmp_path / "nodes", replays="none"), T0
    )[0]
    assert (report.core_use, report.stranded_gpu_hours) == (0.5, None)
    assert {step.gpus_stranded for step in report.timeline} == {None}


@pytest.mark.parametrize(("delimiter", "quoting"), [(",", csv.QUOTE_MINIMAL), (";", csv.QUOTE_ALL)])
def test_it_may_have_been_through_a_spreadsheet(delimiter, quoting):
    line, saved = row(tres="cpu=4,gres/gpu=1,mem=1G", nodes="g1"), io.StringIO()
    writer = csv.writer(saved, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writerows([HEADER.split("|"), line.split("|")])
    assert slurm(header=saved.getvalue()) == slurm(line)


def test_a_running_job_lasts_to_the_end_of_the_log():
    past = slurm(row(state="RUNNING", times=(0, 1, "Unknown")), row("2", times=(0, 0, 6)))
    assert held(past.jobs[1]) == [(1, 6, ("c1", 4, 0))]


def test_without_a_list_nodes_are_as_large_as_their_peak():
    past = slurm(row(), row("2", times=(0, 2, 4)), row("3", times=(0, 4, 5)), nodes=None)
    assert [(node.name, node.cores) for node in past.nodes] == [("c1", 8)]
    assert "--nodes" in past.notes[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{HEADER}\n2|cut", "line 2: the log has 12 columns, but this row has 2"),
        # Submit, Eligible and Start, which the elapsed time shows not to be Submit, Start and End.
        (f"1|{at(0)}|{at(1)}|{at(2)}|00:10:07|cpu=1", "no column is clearly Submit, Start, End"),
        (f"1|{at(0)}|{at(0)}|{at(0)}|cpu=1\n2|{at(0)}|{at(0)}|{at(1)}|cpu=1", "is clearly Submit"),
        (f"{HEADER}\n{row(times=('46023.5', '46023.6', '46023.7'))}", "Submit is '46023.5'"),
        ("1|x|main|lab|4|COMPLETED|0:0", "no header, and no column is clearly Submit, Start"),
        (f"{HEADER}\n{row(times=(0, 'Ystday 12:00', 3))}", "line 2: Start is 'Ystday 12:00'"),
        (f"{HEADER}\n{row(tres='cpu=1.50K')}", "--noconvert"),
        (f"{HEADER}\n{row(nodes='c[1-')}", "line 2: the host list"),
        ("JobID|JobName|AllocCPUS|State|ExitCode\n1|x|1|FAILED|1:0", "lacks Submit, Start, End"),
        ("JobID  Submit  Start  End\n-----  ------  -----  ---", "--parsable2"),
        (f"Cluster|{HEADER}\na|{row()}\nb|{row()}", "several clusters"),
        (HEADER, "no job that started"),
        ("01/01/2026 00:00:00;E;1.s;start=soon exec_host=a/0", "line 1: start is 'soon'"),
        ("31/01/2026 00:00:00;E;1.s;start=1", "is not a time"),
    ],
)
def test_a_bad_log_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "log").write_text(text)
    with pytest.raises(BadInputError, match=cause.replace("|", r"\|")):
        load_files([tmp_path / "log"], None)


def test_a_bad_row_is_counted_and_named_and_takes_no_neighbour_with_it():
    past = slurm(row("1"), "2|cut", row("3"), row("4", times=(0, "noon", 3)), row("5"))
    assert [job.id for job in past.jobs] == ["1", "3", "5"]
    assert past.notes[:2] == [
        "Left out: 2 rows that cannot be read.",
        "sacct, line 3: the log has 12 columns, but this row has 2.",
    ]
    assert past.notes[2].startswith("sacct, line 5: Start is 'noon'")
    past = pbs(record("E", 2), record("E", 2, "2.head").replace("ctime=", "ctime=x"))
    assert (len(past.jobs), past.notes[0]) == (1, "Left out: 1 row that cannot be read.")


@pytest.mark.parametrize("end", ["", "|"], ids=["-P", "-p"])
def test_headerless_output_in_the_documented_order_is_read_whole(end):
    times = "|".join(str(T0 + hours * 3600) for hours in (0, 1, 2, 3))
    rows = [
        f"{job}|ada|lab|COMPLETED|{times}|01:00:00|00:00:00|04:00:00|cpu=2,gres/gpu=1|g1|0|x{end}"
        for job in ("7", "7.batch", "8")
    ]
    jobs = slurm(*rows, header="").jobs
    assert jobs == slurm(*rows, header=sacct.FORMAT.replace(",", "|")).jobs
    assert [(job.user, job.account, job.name) for job in jobs] == [("ada", "lab", "x")] * 2


@pytest.mark.parametrize("order", [1, -1])
def test_headerless_output_in_another_order_gives_what_cannot_be_mistaken(order):
    rows = row(limit="04:00:00", nodes="c[1-2]"), row("2", times=(1, 1, 2), limit="1-00:00:00")
    past = slurm(*("|".join(each.split("|")[::order]) for each in rows), header="")
    assert [(job.id, job.user, job.walltime_s, held(job)) for job in past.jobs] == [
        ("1", "unknown", 4 * 3600, [(1, 3, ("c1", 2, 0), ("c2", 2, 0))]),
        ("2", "unknown", 86_400, [(1, 2, ("c1", 4, 0))]),
    ]
    assert "users and accounts are unknown" in past.notes[1]


@pytest.mark.parametrize(
    "line",
    [
        # As many columns as the documented order has, with the state and AllocTRES in their places.
        "{id}|x|ada|COMPLETED|{times}|04:00:00|01:00:00|00:59:07|cpu=2|c[1-2]|2|main",
        "{id}|ada|lab|COMPLETED|{times}|01:00:00|02:00:07|04:00:00|cpu=2|c[1-2]|2|x",
        "{other}|{id}|{times}|cpu=2|c[1-2]|04:00:00|01:59:07",
    ],
)
def test_headerless_columns_are_told_by_their_values_and_not_their_places(line):
    times = "|".join(map(at, (0, 1, 2, 3)))
    rows = (line.format(id=n, other=o, times=times) for n, o in zip("789", "391", strict=True))
    past = slurm(*rows, header="")
    assert [(job.id, job.user, job.walltime_s) for job in past.jobs] == [
        (n, "unknown", 4 * 3600) for n in "789"
    ]
    assert [job.runtime_s for job in load_log(past).jobs] == [3600] * 3


@pytest.mark.parametrize(
    ("memory", "total_mib"), [("1000Mc", 4000), ("1.50Gn", 1536), ("2G", 2048), ("0n", None)]
)
def test_an_older_slurms_requests_give_memory_and_gpus(memory, total_mib):
    header = "JobID|Submit|Start|End|NCPUS|NodeList|ReqMem|ReqGRES"
    [job] = slurm(f"1|{at(0)}|{at(1)}|{at(2)}|4|g1|{memory}|gpu:a100:2", header=header).jobs
    assert (job.request.memory_mib, job.request.gpus) == (total_mib, 2)


def test_sinfo_needs_no_header():
    assert load_nodes(Source("n", SINFO.partition("\n")[2])) == load_nodes(Source("n", SINFO))


def test_since_leaves_out_what_the_log_has_of_earlier_times(tmp_path, capsys):
    rows = row("1", times=(0, 0, 1)), row("2", times=(0, 5, 12), tres="cpu=8")
    (tmp_path / "log").write_text("\n".join([HEADER, *rows, row("3", times=(9, 12, 14))]))
    simulate([str(tmp_path / "log"), "--since", at(10), "--json"])
    figures = json.loads(capsys.readouterr().out)
    for each in (figures, figures["recorded"]):
        assert (each["jobs"], each["mean_wait_s"], each["core_use"]) == (2, 3600, 0.75)
    assert figures["recorded"]["comparable"]


def record(kind, hours, job="1.head", start=1, rest="exec_host=c1/0*4 exec_vnode=(c1:ncpus=4)"):
    """From a server five hours behind UTC."""
    stamp = time.strftime("%m/%d/%Y %H:%M:%S", time.gmtime(T0 + (hours - 5) * 3600))
    if kind not in "SER":
        return f"{stamp};{kind};{job};requestor=root@head"
    end = f" end={T0 + hours * 3600} Exit_status=0" * (kind != "S")
    return (
        f'{stamp};{kind};{job};user=ada group="all staff" account="the lab" jobname=a;b '
        f"ctime={T0} qtime={T0} etime={T0 + 1800} start={T0 + start * 3600} {rest}{end}"
    )


def pbs(*lines, nodes=SINFO):
    return pbs_log.read_past([Source("log", "\n".join(lines))], load_nodes(Source("n", nodes)))


@pytest.mark.parametrize(
    ("rest", "holdings", "memory_mib"),
    [
        (
            "exec_host=g1/0*4+g1/1*2 exec_vnode=(g1[0]:ncpus=2:ngpus=1:mem=1048576kb"
            "+g1[1]:ncpus=2)+(g1[1]:ncpus=2:mem=1gb)",
            [("g1", 6, 1000)],
            2048,
        ),
        ("exec_vnode=(c1:ncpus=1) Resource_List.place=scatter:excl", [("c1", 8, 0)], None),
        (
            "exec_host=c1.site.org/0-2,5+c2/0+c2/1 Resource_List.pmem=100mb",
            [("c1", 4, 0), ("c2", 2, 0)],
            600,
        ),
        ("exec_host=g1/0*4 exec_gpus=g1-gpu/0+g1-gpu/1", [("g1", 4, 2000)], None),
        ("exec_host=g1/3 Resource_List.nodes=1:gpus=1 Resource_List.mem=1mw", [("g1", 1, 1000)], 8),
    ],
)
def test_pbs_and_torque_say_where_a_job_ran(rest, holdings, memory_mib):
    [job] = pbs(record("Q", 0), record("S", 1, rest=rest), record("E", 3, rest=rest)).jobs
    assert (held(job), job.request.memory_mib) == ([(1, 3, *holdings)], memory_mib)
    assert (job.name, job.account, job.eligible_at) == ("a;b", "the lab", T0 + 1800)


def test_pbs_reruns_suspensions_arrays_and_unfinished_jobs():
    short = "exec_vnode=(c2:ncpus=1) Resource_List.walltime=02:00:00"
    past = pbs(
        *(record("S", 1), record("R", 2), record("S", 3, start=3)),
        *(record("z", 4), record("r", 5), record("E", 6, start=3), record("E", 6, start=3)),
        *(record("E", 2, "2[].head"), record("E", 2, "2[1].head")),
        *(record("S", 1, "3.head"), record("S", 1, "4.head", rest=short)),
        *(record("S", 1, "5.head"), record("A", 4, "5.head"), record("L", 8, "license")),
    )
    jobs = {job.id: (job.state, [each[:2] for each in held(job)]) for job in past.jobs}
    assert jobs == {
        "1.head": ("completed", [(1, 2), (3, 6)]),
        "2[1].head": ("completed", [(1, 2)]),
        "3.head": ("running", [(1, 6)]),
        "4.head": ("lost", [(1, 3)]),
        "5.head": ("cancelled", [(1, 4)]),
    }
    assert past.jobs[0].frozen == [(T0 + 4 * 3600, T0 + 5 * 3600, 3600)]


def test_a_folder_of_daily_logs_may_be_gzipped_or_empty_and_hold_any_bytes(tmp_path):
    (tmp_path / "20260101.gz").write_bytes(gzip.compress(record("S", 1).encode()))
    (tmp_path / "20260102").touch()
    (tmp_path / "20260103").write_bytes(record("E", 50).encode().replace(b"a;b", b"\x81"))
    [job] = load_files([tmp_path], None).jobs
    assert held(job) == [(1, 50, ("c1", 4, 0))]


@pytest.mark.parametrize(
    "asked", ["Resource_List.gpu_type=a100_80gb", "Resource_List.select=1:gpu_model=a100_80gb:x=1"]
)
def test_a_pbs_job_is_replayed_on_the_type_of_gpu_that_it_asked_for(asked):
    has = "     resources_available."
    nodes = "".join(
        f"{name}\n{has}ncpus = 4\n{has}ngpus = 1\n{has}gpu_type = {labels}\n\n"
        for name, labels in (("f", "a100,a100_40gb"), ("g", "a100,a100_80gb"), ("h", "v100"))
    )
    rest = f"exec_vnode=(g:ncpus=1:ngpus=1) {asked}"
    past = pbs(*(record("E", 2, f"{job}.head", rest=rest) for job in "12"), nodes=nodes)
    assert [each.node for each in engine.run(load_log(past), "cosched").intervals] == ["g", "g"]


def test_pbsnodes_sums_a_hosts_vnodes():
    vnode = "     resources_available.ncpus = 4\n     resources_available.mem = 2gb\n"
    text = f"g1\n     resources_available.ncpus = 0\n\ng1[0]\n{vnode}\ng1[1]\n{vnode}"
    text += (
        "     resources_available.ngpus = 2\n\nt\n     np = 3\n     status = a=b,physmem=1024kb\n"
    )
    nodes = load_nodes(Source("n", text))
    sizes = {name: (len(n.cores), len(n.gpus), n.memory_mib) for name, n in nodes.items()}
    assert sizes == {"g1": (8, 2, 4096), "t": (3, 0, 1)}


def test_what_happened_stands_beside_what_cosched_would_do(tmp_path, capsys):
    """A CPU job takes every core beside two GPUs for four hours, and a GPU job waits three."""
    rows = row(times=(0, 0, 4), tres="cpu=16", nodes="g1")
    rows += "\n" + row(
        "2", times=(1, 4, 4.5), tres="cpu=2,gres/gpu=1", nodes="g1", limit="00:45:00"
    )
    log, nodes = tmp_path / "log", tmp_path / "nodes"
    log.write_text(f"{HEADER}\n{rows}\n")
    nodes.write_text(SINFO)
    for flags, wait_s in (([], 3 * 3600), (["--freezable"], 1800)):
        simulate([str(log), "--nodes", str(nodes), "--json", *flags])
        figures = json.loads(capsys.readouterr().out)
        assert (figures["max_wait_s"], figures["recorded"]["max_wait_s"]) == (wait_s, 3 * 3600)
    options = ReportOptions(files=[log], nodes=nodes, replays="cosched", freezable=True)
    report = make(options, time.time()).report
    assert (report.source, report.core_use, report.gpu_use) == ("slurm", 65 / 144, 0.5 / 9)
    assert [(use.id, use.stranded_gpu_hours) for use in report.leaks] == [("1", 3)]
    assert (report.idle_gpu_hours, report.energy_kwh) == (None, None)
    assert (report.replays[0].gpu_wait_mean_s, report.replays[0].stranded_gpu_hours) == (0, 0)


@pytest.mark.parametrize(
    ("blocker", "share"),
    [
        ({"times": (0, 0, 4), "tres": "cpu=8"}, 0),
        ({"times": (0, 0, 4), "tres": "cpu=1,mem=15000M"}, 0),
        ({"times": (0, 0, 1), "tres": "cpu=8"}, 0.75),
        ({"times": (0, 0, 4), "tres": "cpu=4"}, 1),
    ],
)
def test_a_wait_beside_idle_nodes_is_not_shown_as_a_gain(tmp_path, capsys, blocker, share):
    log, nodes = tmp_path / "log", tmp_path / "nodes"
    log.write_text(
        "\n".join([HEADER, row(**blocker), row("2", times=(0, 4, 5), tres="cpu=4,mem=2G")])
    )
    nodes.write_text("NODELIST|CPUS|MEMORY|GRES\nc1|8|16000|(null)\n")
    simulate([str(log), "--nodes", str(nodes), "--json"])
    recorded = json.loads(capsys.readouterr().out)["recorded"]
    assert (recorded["wait_with_room_share"], recorded["comparable"]) == (share, not share)
    simulate([str(log), "--nodes", str(nodes), "--policy", "cosched"])
    lines = capsys.readouterr().out.splitlines()
    assert (["recorded", "cosched"] in map(str.split, lines)) == (not share)
    assert ("cannot be compared" in " ".join(lines)) == bool(share)
    report = make(ReportOptions(files=[log], nodes=nodes, replays="cosched"), time.time()).report
    assert [each.policy for each in report.compared()] == [None, "cosched"][bool(share) :]
    html, plain = "".join(page._body(report)), "\n".join(text.lines(report))
    assert "cosched (simulated)" in html
    assert ("The first column is real" in html, "beside what was" in plain) == (not share,) * 2
