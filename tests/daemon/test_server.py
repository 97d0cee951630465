"""The daemon's turn, in this process, with a stand-in for its sockets."""

from contextlib import closing
from types import SimpleNamespace

import msgspec
import pytest

from cosched.config.settings import DaemonSettings
from cosched.core.spec import JobId, JobSpec
from cosched.net import calls
from cosched.net.views import JobView, Submitted
from cosched.payload import Payload
from cosched_daemon import server
from cosched_daemon.store import Store
from support.model import ADA, Model, array, hardware


@pytest.fixture
def ask(tmp_path):
    model = Model(tmp_path / "state.db")
    model.connect("n", hardware())
    model.store.close()
    waiting = []
    router = SimpleNamespace(closed_connections=set, receive=list, complain=print)
    local = SimpleNamespace(receive=lambda: [waiting.pop()])
    with closing(Store(tmp_path / "state.db")) as store:
        daemon = server.Server(DaemonSettings(), store, router, local)

        def ask(call):
            replies = []
            asker = SimpleNamespace(user=ADA.user, reply=replies.append)
            waiting.append((asker, msgspec.msgpack.encode(call)))
            daemon.turn()
            [reply] = replies
            return reply

        ask.store = store
        yield ask


def submit(key, **fields):
    return calls.Submit(key, JobSpec(name="job", **fields), Payload(argv=(b"true",)))


def test_a_bug_fails_one_turn_and_leaves_no_trace_of_it(ask, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(server, "schedule", lambda *_: 1 / 0)
        assert "nothing was changed" in ask(submit("a")).message
    assert "ZeroDivisionError" in caplog.text
    assert ask(calls.ListJobs()).unwrap(list[JobView]) == []
    assert ask(submit("a")).unwrap(Submitted).id == "1"


def test_many_ids_of_one_ended_array_read_it_once(ask, monkeypatch):
    ask(submit("a", array=array(1, 500)))
    ask(calls.Control("cancel", (JobId(1),)))
    reads, read = [], ask.store.job
    monkeypatch.setattr(ask.store, "job", lambda number: reads.append(number) or read(number))
    problems = ask(calls.Control("cancel", tuple(JobId(1, i) for i in range(1, 501))))
    assert (problems.unwrap(list[str]), reads) == ([], [1])
