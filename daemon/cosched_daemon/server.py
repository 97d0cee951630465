"""The daemon's turn: receive a batch, handle it, schedule, commit, and only then send.

If the commit fails, nothing is sent and memory is rebuilt from the store, so it never runs ahead
of the disk. Questions are answered last, from committed state.
"""

import logging
import time
from typing import NamedTuple

from cosched import __version__
from cosched.config.settings import DaemonSettings
from cosched.core.effects import Effects
from cosched.core.errors import CoschedError, DeniedError
from cosched.core.job import Caller, User
from cosched.core.restore import restore
from cosched.core.schedule import schedule
from cosched.net import calls, link
from cosched.net.calls import Reply
from cosched.net.keys import Peer
from cosched.net.local import LocalServer
from cosched.net.tickets import Asker
from cosched.net.views import Pong
from cosched_daemon import access
from cosched_daemon.changes import Changes
from cosched_daemon.job_views import JobViews
from cosched_daemon.node_views import cluster_view
from cosched_daemon.policy import policy_of
from cosched_daemon.router import RemoteAsker, Router
from cosched_daemon.sessions import Sessions
from cosched_daemon.store import Store, StoreError
from cosched_daemon.waiters import Waiters

log = logging.getLogger(__name__)


class _Incoming(NamedTuple):
    asker: Asker
    user: User
    via: Peer | None
    data: bytes


class Server:
    def __init__(
        self, settings: DaemonSettings, store: Store, router: Router, local: LocalServer
    ) -> None:
        self._settings = settings
        self._store = store
        self._router = router
        self._local = local
        self._waiters = Waiters()
        self._load()

    def tick(self) -> None:
        self._router.reload_peers()
        self._sessions.tick()
        self._waiters.tick()

    def turn(self) -> bool:
        """True if scheduling has more to do."""
        now = time.time()
        changes = Changes(self._cluster, self._store, self._settings)
        changed: list[tuple[Asker, Reply]] = []
        questions = []
        for asker, user, via, data in self._receive(now):
            try:
                caller = self._identify(user, via)
                call = calls.decode_call(data)
                if isinstance(call, calls.Change):
                    changed.append((asker, Reply.of(changes.apply(call, caller, now))))
                else:
                    questions.append((asker, caller, call))
            except CoschedError as error:
                self._fail(asker, user, error)
        schedule(self._cluster, now)
        try:
            effects: Effects | None = self._commit(changes)
        except StoreError as error:
            self._router.complain(str(error))
            failure = Reply.failure(StoreError(f"{error}; nothing was changed"))
            changed = [(asker, failure) for asker, _ in changed]
            self._load()
            effects = None
        if effects:
            self._sessions.deliver(effects.orders)
            self._waiters.jobs_changed(self._cluster, effects.jobs)
        for asker, reply in changed:
            asker.reply(reply)
        for asker, caller, question in questions:
            try:
                self._answer(asker, caller, question, now)
            except CoschedError as error:
                self._fail(asker, caller.user, error)
        return effects is not None and self._cluster.queue.restless

    def _load(self) -> None:
        settings, store = self._settings, self._store
        stored = store.next_job_number(), store.nodes(), store.open_jobs(), store.usage()
        self._cluster = restore(policy_of(settings), *stored, time.time())
        self._sessions = Sessions(self._cluster, self._router, store, settings)

    def _commit(self, changes: Changes) -> Effects:
        effects = self._cluster.take_effects()
        self._store.commit(effects, changes.new_jobs)
        for task in effects.tasks.values():
            if task.verdict is None and task.attempts:
                nodes = ",".join(share.node for share in task.shares)
                state = task.state if task.frozen_at is None else "frozen"
                log.info("job %s: %s %s", task.attempt, state, nodes)
        return effects

    def _receive(self, now: float) -> list[_Incoming]:
        """Agents' messages are handled at once. Commands' calls are returned."""
        incoming = [_Incoming(c, c.user, None, data) for c, data in self._local.receive()]
        self._sessions.connections_closed(self._router.closed_connections())
        for sender, message in self._router.receive():
            if isinstance(message, link.Relay):
                asker = RemoteAsker(self._router, sender.route, message.ticket)
                incoming.append(_Incoming(asker, message.user, sender.peer, message.call))
            else:
                self._sessions.receive(sender, message, now)
        return incoming

    def _identify(self, user: User, via: Peer | None) -> Caller:
        if via is None:
            return access.local_caller(self._settings, user)
        return access.relayed_caller(self._settings, self._cluster, via, user)

    def _answer(
        self,
        asker: Asker,
        caller: Caller,
        call: calls.Query | calls.Wait | calls.RunStep,
        now: float,
    ) -> None:
        views = JobViews(self._cluster, self._store, self._sessions, caller, now)
        match call:
            case calls.Ping():
                asker.reply(Reply.of(Pong(__version__, caller)))
            case calls.Status():
                asker.reply(Reply.of(cluster_view(self._cluster, self._sessions.by_node)))
            case calls.ShowJobs():
                asker.reply(Reply.of([views.one(job_id) for job_id in call.ids]))
            case calls.ListJobs():
                asker.reply(Reply.of(views.page(call.after, call.ended_too)))
            case calls.ListTasks():
                asker.reply(Reply.of(views.task_page(call.job, call.first)))
            case calls.Why():
                asker.reply(Reply.of(views.why(call.id)))
            case calls.Wait():
                for job_id in call.ids:
                    views.record(job_id)
                self._waiters.add(self._cluster, asker, call.ids)
            case calls.RunStep():
                self._sessions.run_step(asker, caller, call)

    def _fail(self, asker: Asker, user: User, error: CoschedError) -> None:
        if isinstance(error, DeniedError):
            self._router.complain(f"refused {user.name!r} (uid {user.uid}): {error}")
        asker.reply(Reply.failure(error))
