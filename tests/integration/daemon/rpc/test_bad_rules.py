"""A bad rule in any kind of table is refused with its file and line, and changes nothing."""

import pytest

from cosched.base.errors import BadInputError
from cosched.cli.admin.reload import reload
from cosched.config.settings import Reloaded
from cosched.protocol import calls
from support.daemon.bench import Bench
from support.model import ADMIN

GOOD = """default_time = "1h"
licenses = { matlab = 2 }
nodes = [
    { names = "n1", features = ["ib"] },
]
[[queues]]
name = "first"
[queues.per_user]
jobs = 4
[[qos]]
name = "long"
[[accounts]]
name = "physics"
[[users]]
name = "ada"
[[reservations]]
name = "course"
nodes = "n1"
start = "2090-01-01T08:00"
duration = "1h"
"""
QUEUE, QOS = '[[queues]]\nname = "q"\n', '[[qos]]\nname = "q"\n'
ACCOUNT, USER = '[[accounts]]\nname = "a"\n', '[[users]]\nname = "u"\n'
WINDOW = 'name = "w"\nstart = "2090-01-01T08:30"\nduration = "1h"\n'
# The line to blame has a `!`.
ADDED = {
    QUEUE + '!nodes = "n[1-"': "is not like n[01-16]",
    QUEUE + '!nodes = "n[3-1]"': "rising ranges",
    QUEUE + '!nodes = ""': "is not like n[01-16]",
    QUEUE + '!nodes = ["n1"]': "write it in quotes",
    QUEUE + '!node = "n1"': "did you mean nodes?",
    QUEUE + '!users = "ada"': "expected `array`",
    QUEUE + '!groups = ["a,b"]': "groups: ",
    QUEUE + '!accounts = ["phisics"]': "did you mean physics?",
    QUEUE + '!qos = ["short"]': "there is no QOS 'short'",
    QUEUE + "!default_gpus = -1": "default_gpus: ",
    QUEUE + "!max_time = 60": "write it in quotes",
    QUEUE + "!per_job = { cpus = 1 }": "did you mean cores?",
    QUEUE + "!per_job = { jobs = 1 }": "unknown key 'jobs'",
    QUEUE + "per_user.cores = 1\n!per_user.jobs = -1": "jobs: ",
    QUEUE + '[queues.per_user]\ncores = 1\n!memory = "lots"': "is not a size",
    QUEUE + "!rates = { gpu_models = { h100 = -1 } }": "gpu_models: ",
    '[[queues]]\n!name = "first"': "is there twice",
    "![[queues]]\npriority = 1": "the key name is missing",
    QUEUE + "!users = []\ngroups = []": "would admit everyone",
    QOS + "!accounts = []": "would admit everyone",
    "[[reservations]]\n" + WINDOW + 'nodes = "n2"\n!groups = []': "would admit everyone",
    QOS + "!require_account = true": "move it above the first table",
    QOS + "!priority = 5000": "priority: ",
    QOS + '!accounts = ["none"]': "there is no account 'none'",
    QOS + '!nodes = "n1"': "unknown key 'nodes'",
    ACCOUNT + '!parent = "none"': "there is no account 'none'",
    ACCOUNT + '!parent = "a"': "form a circle",
    ACCOUNT + '!users = ["ada,bob"]': "is not one user's name",
    ACCOUNT + "!weight = 0": "weight: ",
    ACCOUNT + "!budget = nan": "budget: ",
    ACCOUNT + '!budget_period = "week"': "budget_period: 'week' is not one of month, quarter, year",
    ACCOUNT + '!default_qos = "none"': "there is no QOS 'none'",
    USER + '!default_account = "none"': "there is no account 'none'",
    USER + "!max_gpus = 1.5": "max_gpus: ",
    "![[reservations]]\n" + WINDOW: "it keeps nothing",
    "![[reservations]]\n" + WINDOW + 'nodes = "all"': "reservation course keeps some of the same",
    "![[reservations]]\n" + WINDOW + "licenses = { matlab = 3 }": "`licenses` has 2",
    "[[reservations]]\n" + WINDOW + 'nodes = "n2"\n!repeat = "often"': "not a way to repeat",
    "[[reservations]]\n" + WINDOW + 'nodes = "n2"\n!max_time = "1h"': "unknown key 'max_time'",
    '[[reservations]]\nname = "w"\nduration = "1h"\n!start = "noon"': "is not a date",
    "![[reservations]]\n" + WINDOW + 'nodes = "gpu*"': "'gpu*' is a pattern",
    '[[reservations]]\nname = "w"\nduration = "1h"\n!start = 2090-01-01': "2090-01-01 is not text",
    "[rates]\ncore = 1\n!gpu = -1": "gpu: ",
    '![[partitions]]\nname = "p"': "unknown key 'partitions'",
}
CASES = {GOOD + text: problem for text, problem in ADDED.items()} | {
    '!default_queue = "frist"\n' + GOOD: "did you mean first?",
    '!submit_hook = "absent"\n' + GOOD: "sees no executable file",
    GOOD.replace("licenses = { matlab", '!licenses = { "mat lab"'): "a character that is not",
    'default_queue = "first"\n' + GOOD + '[[queues]]\n!name = "default"': "rename it",
    GOOD.replace("licenses = { matlab = 2", "!licenses = { matlab = -2"): "licenses: ",
    GOOD.replace("},\n]", '},\n!{ names = "n2", features = ["a,b"] },\n]'): "is not one feature",
    GOOD.replace("},\n]", '},\n!{ features = ["a"] },\n]'): "the key names is missing",
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("rules"), GOOD)
    bench.user = ADMIN.user
    yield bench
    bench.close()


@pytest.mark.parametrize(("text", "problem"), CASES.items(), ids=range(len(CASES)))
def test_a_bad_rule_is_refused_at_its_line(daemon, text, problem):
    before = daemon.cluster.policy, daemon.server.settings
    daemon.config.write_text(text.replace("!", "").replace('time = "1h"', 'time = "2h"'))
    with pytest.raises(BadInputError) as refusal:
        daemon.call(calls.Reload(), Reloaded)
    line = text[: text.index("!")].count("\n") + 1
    assert str(refusal.value).startswith(f"{daemon.config}, line {line}: ")
    assert problem in str(refusal.value)
    assert (daemon.cluster.policy, daemon.server.settings) == before


def test_a_check_warns_of_each_unix_group_that_the_host_lacks(tmp_path, capsys):
    config = tmp_path / "daemon.toml"
    queue = '[[queues]]\nname = "lab"\ngroups = ["root", "cosched-fysics"]\n'
    config.write_text(f'{GOOD}groups = ["cosched-corse"]\n{queue}')
    reload(["--check", str(config)])
    *warnings, verdict = capsys.readouterr().err.splitlines()
    assert [line.split("'")[1] for line in warnings] == ["cosched-corse", "cosched-fysics"]
    assert verdict.endswith("is valid for the daemon")
