"""The daemon's main loop. One turn receives a batch, applies it, schedules, commits, and sends.

Nothing is sent before the commit. If the commit fails, memory is rebuilt from the store, so it
never runs ahead of the disk, and agents stay connected. Reads are answered last, from committed
state. The methods below follow the order of `Server.turn`.
"""

import logging
import time
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from cosched.base.errors import CoschedError, DeniedError
from cosched.config.reloading import check_new_hook, reread
from cosched.config.settings import DaemonSettings, Reloaded
from cosched.core.operations.recheck import Recheck
from cosched.core.operations.restore import adopt, restore
from cosched.core.operations.several_queues import QueueMoves
from cosched.core.scheduling.schedule import schedule
from cosched.core.state.effects import Effects
from cosched.model.access import GroupsUnknownError
from cosched.model.job import Caller, User
from cosched.model.policy import Policy
from cosched.net.keys import Peer
from cosched.net.local_server import LocalServer
from cosched.net.tickets import Asker
from cosched.protocol import calls, link
from cosched.protocol.calls import Reply
from cosched.protocol.tokens import CreateToken, ListTokens, RevokeTokens
from cosched_daemon import access
from cosched_daemon.agents.router import RemoteAsker, Router
from cosched_daemon.agents.sessions import Sessions
from cosched_daemon.elastic.plugin import Elastic
from cosched_daemon.heap import gc_paused
from cosched_daemon.log import audit
from cosched_daemon.log.rate_limit import LogRateLimit
from cosched_daemon.pacing import Pacing
from cosched_daemon.plugins.energy import EnergyForecasts
from cosched_daemon.plugins.feed import Feed
from cosched_daemon.plugins.key_use import KeyUse
from cosched_daemon.plugins.loader import Plugins
from cosched_daemon.plugins.metrics.plugin import Metrics
from cosched_daemon.plugins.node_health import NodeHealth
from cosched_daemon.plugins.overview import Overviews
from cosched_daemon.plugins.plugin import Host
from cosched_daemon.plugins.prediction import RuntimePrediction
from cosched_daemon.plugins.records.plugin import Recorder
from cosched_daemon.plugins.reservations import Reservations, with_stored_reservations
from cosched_daemon.plugins.scripts import Scripts
from cosched_daemon.plugins.standings import Standings
from cosched_daemon.plugins.step_records import StepRecords
from cosched_daemon.plugins.submit_hook.runs import BUSY, HookPendingError, HookRuns
from cosched_daemon.plugins.trials import Trials
from cosched_daemon.policy import policy_of
from cosched_daemon.queries.paging import Work
from cosched_daemon.queries.site_view import unmatched_host_lists
from cosched_daemon.rpc import reads
from cosched_daemon.rpc.admission import FairQueue, RateLimits
from cosched_daemon.rpc.group_lookups import GroupLookups
from cosched_daemon.rpc.mailer import Mailer
from cosched_daemon.rpc.notices import Notices
from cosched_daemon.rpc.quota import Quota
from cosched_daemon.rpc.rule_changes import RuleChanges
from cosched_daemon.rpc.tokens import Tokens, wraps_a_call
from cosched_daemon.rpc.waiters import Waiters
from cosched_daemon.rpc.writes import BulkCall, Writes
from cosched_daemon.store.store import Store, StoreError

log = logging.getLogger(__name__)

# Plugins are called in this order.
PLUGINS = (
    Elastic,
    EnergyForecasts,
    Feed,
    KeyUse,
    Trials,
    Standings,
    Scripts,
    Metrics,
    NodeHealth,
    Overviews,
    Reservations,
    RuntimePrediction,
    StepRecords,
    Recorder,
)

_AboutRules = calls.Reload | calls.ChangeRule | calls.ListRules
_Read = calls.Query | calls.Wait | calls.RunStep | calls.PluginCall | _AboutRules
_BUG = "the daemon has hit a bug, which its log describes"
# Scheduling pauses this long after a failed turn. Retrying at once would rebuild the state without
# end, and leave no turn in which to cancel a job that trips a bug.
_PAUSE_TICKS = 4
_UNANSWERED = Reply()


class _Incoming(NamedTuple):
    asker: Asker
    caller: Caller
    via: audit.Via
    # The encoded call, or a bulk call that is partly done.
    call: bytes | BulkCall


class _Handled(NamedTuple):
    incoming: _Incoming
    entry: audit.Entry
    outcome: Reply | BulkCall


class Server:
    def __init__(
        self,
        settings: DaemonSettings,
        store: Store,
        router: Router,
        local: LocalServer,
        config: Path | None = None,
    ) -> None:
        """`config` is the file that a reload reads."""
        self.settings = settings
        self.rebuilds = 0
        self.pacing = Pacing()
        self._config = config
        self._store = store
        self._router = router
        self._local = local
        self._waiters = Waiters()
        self._mailer = Mailer(settings.notify_command) if settings.notify_command else None
        self._rates = RateLimits()
        self._calls: FairQueue[_Incoming] = FairQueue()
        self._reads: FairQueue[tuple[_Incoming, _Read, Work | None]] = FairQueue()
        self._lookups: GroupLookups[_Incoming] = GroupLookups()
        self._hook_runs: HookRuns[_Incoming] = HookRuns()
        self._refusals = audit.Refusals()
        self._steps = audit.Steps()
        self._bugs = LogRateLimit("bugs")
        self._paused_ticks = 0
        self._rules = RuleChanges(store)
        self._tokens = Tokens(store.notes)
        self._load(settings)
        self._sessions = Sessions(self._cluster, router, store, settings)
        self._host = Host(settings, self._cluster, store, self._sessions, router)
        self._host.apply_rules, self._host.hook_runs = self._apply_rules, self._hook_runs
        self._plugins = Plugins(PLUGINS, self._host, self._log_fault)

    def fileno(self) -> int:
        """Becomes readable when a turn is due, although no message has come."""
        return self._hook_runs.fileno()

    def turn(self) -> bool:
        """Run one turn. Return True if more work is waiting."""
        now = time.time()
        writes = Writes(
            self._cluster, self._store, self.settings, self._quota, self._sessions, self._host.hook
        )
        handled: list[_Handled] = []
        try:
            received = self._receive_from_peers(now), self._receive_from_commands()
            self.pacing.received(*received, len(self._sessions.by_node), now)
            self._receive_groups()
            self._receive_from_hooks()
            for incoming in self._calls.take():
                self._handle(incoming, writes, handled, now)
            self._schedule(writes, now)
            effects = self._commit(writes, will_reply=bool(handled or self._reads))
        except Exception as error:
            self._abandon_turn(handled, error)
        else:
            # Orders and replies go first, so that the follow-up delays nobody.
            self._sessions.deliver(effects.orders)
            self._reply(handled)
            self._follow_up(effects, now)
        self._answer_reads(now)
        self._lookups.ask_for_wanted()
        has_work = self._cluster.queue.needs_pass or not (self._recheck.done and self._moves.done)
        needs_pass = has_work and not self._paused_ticks
        return needs_pass or bool(self._calls or self._reads)

    def _receive_from_peers(self, now: float) -> list[link.Upward]:
        """Take messages from agents and gateways, and return them.

        Relayed calls are queued first, so that a bug in an agent's message loses none of them.
        """
        self._sessions.connections_closed(self._router.closed_connections())
        messages = self._router.receive()
        for sender, message in messages:
            if isinstance(message, link.Relay):
                asker = RemoteAsker(self._router, sender.route, message.ticket)
                self._admit(asker, message.user, sender.peer, message.call)
        for sender, message in messages:
            if not isinstance(message, link.Relay):
                self._sessions.receive(sender, message, now)
        return [message for _, message in messages]

    def _receive_from_commands(self) -> int:
        """Queue the calls from the daemon's own socket, and return how many there were."""
        received = self._local.receive()
        for connection, data in received:
            self._admit(connection, connection.user, None, data)
        return len(received)

    def _receive_groups(self) -> None:
        """Take users' groups from the name service, and repeat the calls that waited for them."""
        if self._lookups.collect():
            self._recheck.repeat()
        for user, incoming in self._lookups.released():
            if user in self._lookups.groups.known:
                self._calls.resume(incoming.caller.user.uid, incoming)
            else:
                entry = audit.Entry(incoming.caller.user, incoming.via)
                self._reject(incoming.asker, entry, GroupsUnknownError(user))

    def _receive_from_hooks(self) -> None:
        """Repeat the calls that the submit hook has answered. Other commands ask again."""
        for incoming, is_answered in self._hook_runs.released():
            if is_answered:
                self._calls.resume(incoming.caller.user.uid, incoming)
            else:
                incoming.asker.reply(Reply.failure(calls.BusyError(BUSY)))

    def _put_aside(self, incoming: _Incoming, error: GroupsUnknownError | HookPendingError) -> None:
        """Keep a call, which has changed nothing, until what it waits for is there."""
        program, timeout_s = self.settings.submit_hook, int(self.settings.submit_hook_timeout)
        uid = incoming.caller.user.uid
        if isinstance(error, GroupsUnknownError):
            self._lookups.wait(error.user, incoming)
        elif not (
            program and self._hook_runs.wait(error.questions, incoming, uid, program, timeout_s)
        ):
            incoming.asker.reply(Reply.failure(calls.BusyError(BUSY)))

    def _admit(self, asker: Asker, user: User, peer: Peer | None, data: bytes) -> None:
        """Identify the caller, apply their rate limit, and queue the call."""
        via: audit.Via = peer
        try:
            if peer is None:
                caller = access.local_caller(self.settings, user)
            else:
                caller = access.relayed_caller(self.settings, self._cluster, peer, user)
            if wraps_a_call(data):
                caller, via, data = self._tokens.unwrap(data, time.time())
                user = caller.user
            self._rates.charge(caller, self.settings.max_requests_per_second)
            self._calls.put(user.uid, _Incoming(asker, caller, via, data), len(data))
        except CoschedError as error:
            self._reject(asker, audit.Entry(user, via), error)

    def _reject(self, asker: Asker, entry: audit.Entry, error: CoschedError) -> None:
        entry.refused(self._refusals, str(error))
        asker.reply(Reply.failure(error))

    def _handle(
        self, incoming: _Incoming, writes: Writes, handled: list[_Handled], now: float
    ) -> None:
        """Apply a write, or queue a read for the end of the turn.

        A write joins `handled` before it is applied, so that it is answered even if it trips a bug.
        """
        asker, caller, via, data = incoming
        try:
            call = data if isinstance(data, BulkCall) else self._plugins.decode_call(data)
            if not isinstance(call, calls.Change | BulkCall):
                assert isinstance(data, bytes)
                self._reads.put(caller.user.uid, (incoming, call, None), len(data))
                return
        except CoschedError as error:
            self._reject(asker, audit.Entry(caller.user, via), error)
            return
        entry = audit.Entry(caller.user, via, call.call if isinstance(call, BulkCall) else call)
        handled.append(_Handled(incoming, entry, _UNANSWERED))
        try:
            result = writes.apply(call, caller, now, entry)
            outcome = result if isinstance(result, BulkCall) else Reply.of(result)
        except (GroupsUnknownError, HookPendingError) as error:
            self._put_aside(handled.pop().incoming, error)
            return
        except CoschedError as error:
            outcome = Reply.failure(error)
        handled[-1] = _Handled(incoming, entry, outcome)

    def _schedule(self, writes: Writes, now: float) -> None:
        # Even during a pause, a new job gets a pass before it is stored, in case it trips a bug.
        if not self._paused_ticks or writes.adds_work:
            self._recheck.advance(now)
            self._plugins.tell("before_pass", now)
            changed = self._cluster.queue.needs_pass
            schedule(self._cluster, now)
            self._moves.advance(now, changed=changed)

    def _commit(self, writes: Writes, *, will_reply: bool) -> Effects:
        """Store the turn's effects. A turn with nothing to store or send skips the database."""
        node = next(iter(self._cluster.nodes.values()), None)
        if self._host.store_fault and node and not self._paused_ticks:
            self._cluster.save_node(node)  # Only a write shows that the store works again.
        effects = self._cluster.take_effects()
        stores = effects.jobs or effects.amended or effects.tasks or effects.nodes
        if self._host.store_fault and not stores:
            effects.usage.clear()  # Or each rebuild's fair-share records would force another.
        if will_reply or stores or effects.usage or effects.orders or self._sessions.welcomes_due:
            self._store.commit(effects, writes.new_jobs)
        if self._host.store_fault and not self._paused_ticks:
            self._host.store_fault = None
            log.info("changes can be stored again")
        return effects

    def _abandon_turn(self, handled: list[_Handled], error: Exception) -> None:
        """Undo a failed turn by reloading the state, and fail the turn's writes.

        This covers bugs too, so that one request which trips a bug cannot stop the whole cluster.
        """
        if not isinstance(error, StoreError):
            self._log_bug("a turn failed, and was undone", error)
        elif self._host.store_fault != str(error):
            self._host.store_fault = str(error)
            log.error("%s; no job can be submitted, start or end until that is fixed", error)
        self._paused_ticks = _PAUSE_TICKS
        self._rebuild(self.settings)
        cause, failed = error if isinstance(error, StoreError) else _BUG, []
        for each in handled:
            begun = isinstance(each.incoming.call, BulkCall)
            result = "only part of it was done" if begun else "nothing was changed"
            failed.append(each._replace(outcome=Reply.failure(CoschedError(f"{cause}; {result}"))))
        self._reply(failed)

    def _reply(self, handled: list[_Handled]) -> None:
        for incoming, entry, outcome in handled:
            if isinstance(outcome, BulkCall):
                entry.succeeded(self._refusals)
                self._calls.resume(incoming.caller.user.uid, incoming._replace(call=outcome))
                continue
            if outcome.error:
                entry.refused(self._refusals, outcome.message)
            else:
                entry.succeeded(self._refusals)
            incoming.asker.reply(outcome)
            if entry.action == "submit" and incoming.via is None:
                self.pacing.submitted()

    def _follow_up(self, effects: Effects, now: float) -> None:
        """Pass the committed changes to waiters, plugins, mail, quotas and the log."""
        if not (effects.jobs or effects.tasks or effects.nodes):
            return
        self._waiters.committed(self._cluster, effects)
        self._plugins.tell("committed", effects, now)
        self._send_mail(effects, now)
        for record in effects.jobs.values():
            self._quota.update(record)
        for task in effects.tasks.values():
            if task.verdict is None and task.attempts:
                nodes = ",".join(share.node for share in task.shares)
                state = task.state if task.frozen_at is None else "frozen"
                log.info("job %s: %s %s", task.attempt, state, nodes)

    def _send_mail(self, effects: Effects, now: float) -> None:
        if not self._mailer:
            return
        try:
            for event, job_id, record in self._notices.after(effects, now):
                job = self._host.views(Caller(record.owner), now).one(job_id)
                mail = record.spec.mail
                self._mailer.post(event, job, mail.addresses if mail else ())
        except Exception:
            log.exception("some of a turn's mail was not sent")

    def _answer_reads(self, now: float) -> None:
        """Advance each waiting read by one step. A long one goes back in the queue."""
        for incoming, read, begun in self._reads.take():
            work = begun or self._answer(incoming, read, now)
            try:
                for _ in islice(work, 1):
                    self._reads.resume(incoming.caller.user.uid, (incoming, read, work))
            except (GroupsUnknownError, HookPendingError) as error:
                self._put_aside(incoming, error)
            except Exception as error:
                self._refuse(incoming, read, error)

    def _answer(self, incoming: _Incoming, call: _Read, now: float) -> Work:
        asker, caller, via, _ = incoming
        match call:
            case calls.Wait():
                lookup = self._host.lookup(caller)
                ids = list(lookup.resolved(call.ids))
                for job_id in ids:
                    lookup.record(job_id)
                self._waiters.add(self._cluster, asker, ids)
            case calls.RunStep():
                self._sessions.run_step(asker, caller, call)
                if self._steps.is_new(call):
                    audit.Entry(caller.user, via, call).succeeded(self._refusals)
            case calls.Reload():
                access.check_may_reload(caller, call)
                asker.reply(Reply.of(self._reload(audit.Entry(caller.user, via).facts)))
            case calls.ChangeRule():
                self._adopt(self.settings, self._rules.change(self.settings, call, caller))
                audit.Entry(caller.user, via, call).succeeded(self._refusals)
                asker.reply(Reply.of(None))
            case calls.ListRules():
                asker.reply(Reply.of(self._rules.views()))
            case CreateToken() | ListTokens() | RevokeTokens():
                asker.reply(Reply.of(self._tokens.answer(call, caller, via, self.settings, now)))
            case calls.PluginCall():
                self._plugins.answer(call, caller, asker, now)
                if call.audited:
                    audit.Entry(caller.user, via, call).succeeded(self._refusals)
            case _:
                yield from reads.answer(self._host, call, caller, asker)

    def _refuse(self, incoming: _Incoming, call: _Read, error: Exception) -> None:
        if not isinstance(error, CoschedError):
            self._log_bug(f"a call from {incoming.caller.user.name} failed", error)
            error = CoschedError(_BUG)
        elif isinstance(error, DeniedError) or isinstance(call, calls.Reload | calls.ChangeRule):
            try:
                entry = audit.Entry(incoming.caller.user, incoming.via, call)
                entry.refused(self._refusals, str(error))
            except Exception as bug:
                # The call has not been checked, and nothing in it may end the daemon.
                self._log_bug(f"a refusal of {incoming.caller.user.name} is not audited", bug)
        incoming.asker.reply(Reply.failure(error))

    def tick(self) -> None:
        self._router.reload_peers()
        for each in (self._sessions, self._waiters, self._rates, self._refusals, self._bugs):
            each.tick()
        if self._mailer:
            self._mailer.tick()
        self._host.reason_cache.tick()
        self._paused_ticks = max(0, self._paused_ticks - 1)
        self._plugins.tell("tick", time.time())

    def reload(self) -> None:
        """Reload the configuration, on SIGHUP."""
        try:
            self._reload({"via": "signal"})
        except CoschedError as error:
            self._refusals.record("reload", str(error), via="signal")

    def _reload(self, who: dict[str, object]) -> Reloaded:
        """Reread the settings. Uncommitted changes may be lost: agents report them again."""
        switches = self._cluster.policy.switches
        try:
            if self._config is None:
                raise CoschedError("this daemon has no configuration file")
            settings, outcome = reread(self._config, self.settings)
            check_new_hook(self._config, settings, self.settings)
            self._adopt(settings, self._rules.in_force(settings))
        except CoschedError as error:
            log.error("not reloaded, so the settings are as before: %s", error)
            raise
        named = {"switches", "topology_file"}.intersection(outcome.applied)
        if switches != self._cluster.policy.switches and not named:
            outcome = replace(outcome, applied=(*outcome.applied, "topology_file"))
        if settings.notify_command != self.settings.notify_command:
            if self._mailer:
                self._mailer.close()
            self._mailer = Mailer(settings.notify_command) if settings.notify_command else None
            self._notices = Notices(self._cluster)
        self.settings = self._sessions.settings = settings
        self._plugins.reconfigure(settings)
        self._lookups.refresh()
        audit.record("reload", **who, changed=outcome.applied)
        if outcome.need_restart:
            log.warning("only a restart changes %s", ", ".join(outcome.need_restart))
        return replace(outcome, warnings=unmatched_host_lists(self._cluster))

    def _adopt(self, settings: DaemonSettings, in_force: DaemonSettings) -> None:
        """`in_force` is the file's settings with the rules that were set by command."""
        if (policy := self._policy(in_force)) != self._cluster.policy:
            if adopt(self._cluster, policy, time.time()):
                self._recheck = Recheck(self._cluster)
            else:
                self._rebuild(settings)

    def _apply_rules(self) -> None:
        self._adopt(self.settings, self._rules.in_force(self.settings, strict=False))

    def _policy(self, settings: DaemonSettings) -> Policy:
        return with_stored_reservations(policy_of(settings), self._store.notes, time.time())

    @gc_paused()
    def _load(self, settings: DaemonSettings) -> None:
        store = self._store
        jobs = store.open_jobs()
        next_number = max(store.next_job_number(), settings.first_job_id)
        stored = next_number, store.nodes(), jobs, store.usage()
        # Counted before the restore, which may end jobs. The next commit subtracts those.
        quota = Quota(job.record for job in jobs.values() if job.record.ended_at is None)
        policy = self._policy(self._rules.in_force(settings, strict=False))
        self._cluster = restore(policy, *stored, time.time())
        self._cluster.groups = self._lookups.groups
        self._notices, self._quota = Notices(self._cluster), quota
        self._recheck, self._moves = Recheck(self._cluster), QueueMoves(self._cluster)

    def _rebuild(self, settings: DaemonSettings) -> None:
        self._load(settings)
        self.rebuilds += 1
        self._sessions.rebind(self._cluster)
        self._host.cluster = self._cluster
        self._plugins.tell("rebuilt", time.time())

    def close(self) -> None:
        self._plugins.close()
        self._lookups.close()
        self._hook_runs.close()
        if self._mailer:
            self._mailer.close()

    def _log_fault(self, what: str, error: Exception) -> None:
        if not isinstance(error, CoschedError):
            self._log_bug(what, error)
        elif self._bugs.allows("", line := f"{what}: {error}"):
            log.error("%s", line)

    def _log_bug(self, what: str, error: Exception) -> None:
        if self._bugs.allows("", f"{what}: {error!r}"):
            log.error("%s", what, exc_info=error)
