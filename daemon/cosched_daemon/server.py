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
from cosched_daemon.history import History
from cosched_daemon.job_views import JobViews
from cosched_daemon.mailer import Mailer
from cosched_daemon.node_views import cluster_view
from cosched_daemon.notices import Notices
from cosched_daemon.policy import policy_of
from cosched_daemon.router import RemoteAsker, Router
from cosched_daemon.sessions import Sessions
from cosched_daemon.site_view import site_view
from cosched_daemon.store import Store, StoreError
from cosched_daemon.task_numbers import Numbers
from cosched_daemon.waiters import Waiters

log = logging.getLogger(__name__)

_Question = calls.Query | calls.Wait | calls.RunStep
_BUG = "the daemon has hit a bug, which its log describes"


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
        self._history = History(store)
        self._mailer = Mailer(settings.notify_command) if settings.notify_command else None
        self._load()

    def tick(self) -> None:
        self._router.reload_peers()
        self._sessions.tick()
        self._waiters.tick()
        if self._mailer:
            self._mailer.tick()

    def close(self) -> None:
        if self._mailer:
            self._mailer.close()

    def turn(self) -> bool:
        """True if scheduling has more to do."""
        now = time.time()
        changes = Changes(self._cluster, self._store, self._settings)
        incoming = [_Incoming(c, c.user, None, data) for c, data in self._local.receive()]
        # Replies by position in `incoming`, to send after the commit.
        replies: dict[int, Reply] = {}
        questions: dict[int, tuple[Caller, _Question]] = {}
        try:
            self._hear_peers(incoming, now)
            for position, (_, user, via, data) in enumerate(incoming):
                try:
                    caller, call = self._identify(user, via), calls.decode_call(data)
                    if isinstance(call, calls.Change):
                        replies[position] = Reply.of(changes.apply(call, caller, now))
                    else:
                        questions[position] = caller, call
                except CoschedError as error:
                    replies[position] = self._failure(user, error)
            schedule(self._cluster, now)
            effects = self._commit(changes)
        except Exception as error:
            failure = self._abandon_turn(error)
            replies = dict.fromkeys(set(range(len(incoming))) - questions.keys(), failure)
            restless = False
        else:
            self._sessions.deliver(effects.orders)
            self._waiters.jobs_changed(self._cluster, effects.jobs)
            self._notify(effects, now)
            restless = self._cluster.queue.restless
        for position, reply in replies.items():
            incoming[position].asker.reply(reply)
        for position, (caller, question) in questions.items():
            asker = incoming[position].asker
            try:
                self._answer(asker, caller, question, now)
            except Exception as error:
                asker.reply(self._failure(caller.user, error))
        return restless

    def _abandon_turn(self, error: Exception) -> Reply:
        """Also after a bug, so that one request which trips it cannot stop the whole cluster."""
        if isinstance(error, StoreError):
            self._router.complain(str(error))
        else:
            log.error("a turn failed, and was undone", exc_info=error)
        self._load()
        cause = str(error) if isinstance(error, StoreError) else _BUG
        return Reply.failure(CoschedError(f"{cause}; nothing was changed"))

    def _load(self) -> None:
        settings, store = self._settings, self._store
        stored = store.next_job_number(), store.nodes(), store.open_jobs(), store.usage()
        self._cluster = restore(policy_of(settings), *stored, time.time())
        self._sessions = Sessions(self._cluster, self._router, store, settings)
        self._notices = Notices(self._cluster)

    def _commit(self, changes: Changes) -> Effects:
        effects = self._cluster.take_effects()
        self._store.commit(effects, changes.new_jobs)
        for task in effects.tasks.values():
            if task.verdict is None and task.attempts:
                nodes = ",".join(share.node for share in task.shares)
                state = task.state if task.frozen_at is None else "frozen"
                log.info("job %s: %s %s", task.attempt, state, nodes)
        return effects

    def _notify(self, effects: Effects, now: float) -> None:
        if not self._mailer:
            return
        try:
            for event, job_id, record in self._notices.after(effects, now):
                owner = Caller(record.owner)
                job = JobViews(self._cluster, self._store, self._sessions, owner, now).one(job_id)
                self._mailer.post(
                    event, job, record.spec.mail.addresses if record.spec.mail else ()
                )
        except Exception:
            log.exception("some of a turn's mail was not sent")

    def _hear_peers(self, incoming: list[_Incoming], now: float) -> None:
        """Agents' messages are handled at once. Relayed calls are added to `incoming`."""
        self._sessions.connections_closed(self._router.closed_connections())
        for sender, message in self._router.receive():
            if isinstance(message, link.Relay):
                asker = RemoteAsker(self._router, sender.route, message.ticket)
                incoming.append(_Incoming(asker, message.user, sender.peer, message.call))
            else:
                self._sessions.receive(sender, message, now)

    def _identify(self, user: User, via: Peer | None) -> Caller:
        if via is None:
            return access.local_caller(self._settings, user)
        return access.relayed_caller(self._settings, self._cluster, via, user)

    def _answer(
        self,
        asker: Asker,
        caller: Caller,
        call: _Question,
        now: float,
    ) -> None:
        views = JobViews(self._cluster, self._store, self._sessions, caller, now)
        resolve = Numbers(self._cluster, self._store).resolve
        match call:
            case calls.Ping():
                asker.reply(Reply.of(Pong(__version__, caller)))
            case calls.Status():
                asker.reply(Reply.of(cluster_view(self._cluster, self._sessions.by_node)))
            case calls.Site():
                asker.reply(Reply.of(site_view(self._cluster, self._settings)))
            case calls.ShowJobs():
                asker.reply(Reply.of([views.one(resolve(job_id)) for job_id in call.ids]))
            case calls.ListJobs():
                asker.reply(Reply.of(views.page(call.after, call.ended_too)))
            case calls.FindJobs():
                numbers, after = self._history.find(call)
                asker.reply(Reply.of((views.sound(numbers), after)))
            case calls.ListTasks():
                asker.reply(Reply.of(views.task_page(call.job, call.first)))
            case calls.ShowArray():
                asker.reply(Reply.of(views.array_sets(call.job)))
            case calls.Why():
                asker.reply(Reply.of(views.why(resolve(call.id))))
            case calls.Wait():
                ids = [resolve(job_id) for job_id in call.ids]
                for job_id in ids:
                    views.record(job_id)
                self._waiters.add(self._cluster, asker, ids)
            case calls.RunStep():
                self._sessions.run_step(asker, caller, call)

    def _failure(self, user: User, error: Exception) -> Reply:
        if isinstance(error, DeniedError):
            self._router.complain(f"refused {user.name!r} (uid {user.uid}): {error}")
        elif not isinstance(error, CoschedError):
            log.error("a call from %r failed", user.name, exc_info=error)
            return Reply.failure(CoschedError(_BUG))
        return Reply.failure(error)
