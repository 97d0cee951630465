"""Tracks the connected agents. Passes their messages to the core, and its orders to them."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from msgspec.structs import replace

from cosched.base.errors import DeniedError, UnreachableError
from cosched.config.settings import DaemonSettings
from cosched.core.execution import orders
from cosched.core.health import node_checks
from cosched.core.operations import measurements, reboots, reconcile
from cosched.core.state.cluster import Cluster
from cosched.core.state.effects import Adjust, Assign, Extend, Forget, Launch, Order, Signal, Stop
from cosched.core.state.node import NodeRecord
from cosched.model.attempt import AttemptId, Inventory
from cosched.model.findings import NodeFindings, Rules
from cosched.model.hardware import shared_cores
from cosched.model.job import Caller
from cosched.model.usage import JobUsage, NodeUsage
from cosched.net.tickets import Asker, Tickets
from cosched.protocol import link
from cosched.protocol.calls import PATIENCE_S, PROTOCOL, Reply, RunStep
from cosched.protocol.releases import OLDEST_RELEASE, is_older
from cosched.protocol.views import StepState
from cosched.service.runtime import TICK_S
from cosched_daemon.agents import late_endings, silence, staleness, validate
from cosched_daemon.agents.launches import Launches, Places
from cosched_daemon.agents.router import Router, Sender
from cosched_daemon.log import audit
from cosched_daemon.store.store import Store

log = logging.getLogger(__name__)

# How long an ended session is remembered, to spot late messages from before it. A dead agent's
# connection is closed sooner.
_REMEMBERED_S = 60
# No node times out before its heartbeat is this late, whatever `node_timeout` says.
_LATE_S = link.REPORT_INTERVAL_S
# Once it is this late, the node's measurements count as unknown.
_STALE_S = 2 * link.REPORT_INTERVAL_S
# A new epoch is news to every agent, and telling thousands at once would hold up a turn.
_RENEWALS_PER_TURN = 100
_BLANK = link.Report(Inventory())


@dataclass(slots=True, weakref_slot=True)
class Session:
    sender: Sender
    hello: link.Hello
    # The latest, which a heartbeat repeats. Its jobs' use is kept apart.
    report: link.Report = _BLANK
    _job_usage: dict[AttemptId, JobUsage] = field(default_factory=dict)
    is_stale: bool = False
    # The tick of its last report or heartbeat, and how soon after that the next was due.
    heard_tick: int = 0
    heartbeat_s: float = link.REPORT_INTERVAL_S

    @property
    def protocol(self) -> int:
        return min(PROTOCOL, self.hello.newest_protocol)

    @property
    def usage(self) -> NodeUsage:
        return (_BLANK if self.is_stale else self.report).usage

    @property
    def job_usage(self) -> dict[AttemptId, JobUsage]:
        return {} if self.is_stale else self._job_usage

    def keep(self, report: link.Report) -> None:
        """Keep a report. Equal ids stay one object, which spares memory and the collector."""
        report, inventory = validate.without_bad_measurements(report), self.report.inventory
        if report.inventory != inventory:
            inventory = report.inventory
            live = dict(report.job_usage)
            self._job_usage = {each: live[each] for each, _ in inventory.live if each in live}
        self._job_usage.update(report.job_usage)
        if len(self._job_usage) != len(report.job_usage):
            self._job_usage = dict(report.job_usage)
        self.report = replace(report, inventory=inventory, job_usage=())


def _report_of(hello: link.Hello) -> link.Report:
    """Return a hello's report, with the evictions that release 0.3.0 lists apart put back."""
    inventory, evicted = hello.report.inventory, set(hello.evicted)
    ended = tuple(
        (attempt, replace(ending, cause="evicted") if attempt in evicted else ending)
        for attempt, ending in inventory.ended
    )
    return replace(hello.report, inventory=replace(inventory, ended=ended))


def _is_stored(hello: link.Hello, record: NodeRecord) -> bool:
    said = hello.incarnation, hello.address, hello.hardware
    return said == (record.incarnation, record.address, record.hardware)


class Sessions:
    def __init__(
        self, cluster: Cluster, router: Router, store: Store, settings: DaemonSettings
    ) -> None:
        self.by_node: dict[str, Session] = {}
        # For each node whose agent was refused: the reason, and its jobs that the state lacks.
        self.refusals: dict[str, str] = {}
        self._unlisted_jobs: dict[str, set[int]] = {}
        self._cluster = cluster
        self._router = router
        self._keys_version = 0
        self._store = store
        self.settings = settings
        self._heartbeat_s = silence.heartbeat_s(len(cluster.nodes), settings.node_timeout)
        self._announced = self._terms
        self._alarms: silence.Alarms[Session] = silence.Alarms()
        self._refusals = audit.Refusals()
        # For how many more ticks each refused agent counts as alive.
        self._refused_ticks: dict[str, float] = {}
        self._unwelcomed: list[Session] = []
        # Those that have yet to hear of the latest terms.
        self._to_renew: list[Session] = []
        # Each node's latest session, kept for a while after it ends.
        self._latest: dict[str, Session] = {}
        self._by_route: WeakValueDictionary[bytes, Session] = WeakValueDictionary()
        self._by_descriptor: dict[int, list[Session]] = {}
        self._places: dict[AttemptId, Places] = {}
        self._steps = Tickets(PATIENCE_S, Reply.of(StepState()))

    def rebind(self, cluster: Cluster) -> None:
        """Adopt a cluster rebuilt from the store, copying over what only agents report."""
        before, self._cluster = self._cluster, cluster
        for name in before.nodes.keys() & cluster.nodes.keys():
            cluster.nodes[name].heard_at = before.nodes[name].heard_at
        for name, session in list(self.by_node.items()):
            old, node, hello = before.nodes.get(name), cluster.nodes.get(name), session.hello
            if not (old and node and _is_stored(hello, node.record)):
                del self.by_node[name]  # It will be asked to say hello again.
                continue
            node.connected, node.findings = True, old.findings
            node.written_off, node.gpu_faults = old.written_off - node.allocs.keys(), old.gpu_faults
            node.faults_in_a_row, node.failed_users = old.faults_in_a_row, old.failed_users
            node.obeys_permits, node.health = old.obeys_permits, old.health
            node.obeys_adjustments, node.reboot_status = old.obeys_adjustments, old.reboot_status
            cluster.refresh(node)
            for attempt, alloc in node.allocs.items():
                if attempt in old.allocs:
                    orders.confirm(cluster, node, alloc, old.allocs[attempt].confirmed)

    @property
    def welcomes_due(self) -> bool:
        return bool(self._unwelcomed or self._to_renew) or self._terms != self._announced

    @property
    def _terms(self) -> tuple[int, Rules, float]:
        return self._store.epoch, self._cluster.policy.slack, self._heartbeat_s

    def receive(self, sender: Sender, message: link.FromAgent, now: float) -> None:
        name = sender.peer.name
        session = self.by_node.get(name)
        if sender.peer.role != "agent":
            self._refuse(sender, f"the key of {name} was added as a gateway's, not an agent's")
        elif problem := validate.problem_with(message):
            self._refuse(sender, problem)
        elif isinstance(message, link.Hello):
            self._handle_hello(sender, message, now)
        elif session is None or session.sender != sender:
            self._router.send(sender.route, link.Identify())
        elif isinstance(message, link.Report):
            if message.number >= session.report.number:
                session.keep(message)
                self._apply_report(session, now)
        elif isinstance(message, link.Heartbeat):
            if message.report == session.report.number:
                self._apply_report(session, now)
            elif message.report > session.report.number:
                self._router.send(sender.route, link.Identify())  # A report has been lost.
        elif isinstance(message, link.News):
            self._cluster.nodes[name].heard_at = now
            late_endings.correct(self._cluster, self._store, name, message.inventory)
            reconcile.node_updated(self._cluster, self._cluster.nodes[name], message.inventory, now)
        else:
            self._steps.answer(message.ticket, message.reply)

    def recently_refused(self) -> set[str]:
        """Return the nodes that are alive but whose agents are refused."""
        return set(self._refused_ticks)

    def runs_unlisted(self, job: int) -> str | None:
        """Return the node, if any, that runs this job without the state knowing it."""
        nodes = (name for name, jobs in self._unlisted_jobs.items() if job in jobs)
        return next((name for name in nodes if name in self._cluster.nodes), None)

    def connections_closed(self, descriptors: set[int]) -> None:
        closed = (s for each in sorted(descriptors) for s in self._by_descriptor.pop(each, ()))
        self._drop(filter(self._is_current, closed), "its agent disconnected")

    def tick(self) -> None:
        self._steps.expire()
        self._places.clear()
        self._refusals.tick()
        self._refused_ticks = {n: left - 1 for n, left in self._refused_ticks.items() if left > 0}
        self._heartbeat_s = silence.heartbeat_s(
            len(self._cluster.nodes), self.settings.node_timeout
        )
        if self._keys_version != self._router.keys_version:
            self._keys_version, admits = self._router.keys_version, self._router.admits
            self._drop((s for s in self.by_node.values() if not admits(s.sender)), link.REVOKED)
        for session in self._alarms.tick():
            self._check_silence(session)

    def _check_silence(self, session: Session) -> None:
        """Act on the session's silence so far, and set an alarm for when more may be due."""
        name, silent_s = session.hello.name, self._alarms.seconds_since(session.heard_tick)
        timeout_s = max(self.settings.node_timeout, session.heartbeat_s + _LATE_S)
        stale_s = session.heartbeat_s + _STALE_S
        if self._is_current(session):
            if silent_s > timeout_s:
                self._drop([session], "its agent has fallen silent")
            elif silent_s > stale_s:
                session.is_stale = True
                node = self._cluster.nodes[name]
                unknown = NodeFindings(foreign_gpu_mib=node.findings.foreign_gpu_mib)
                measurements.findings_reported(self._cluster, node, unknown, time.time())
            self._alarms.set(session, min(stale_s, timeout_s) - silent_s)
        elif self._latest.get(name) is session and silent_s <= timeout_s + _REMEMBERED_S:
            self._alarms.set(session, timeout_s + _REMEMBERED_S - silent_s)
        elif self._latest.get(name) is session:
            del self._latest[name]

    def _is_current(self, session: Session) -> bool:
        return self.by_node.get(session.hello.name) is session

    def deliver(self, due: Iterable[Order]) -> None:
        """Send orders, after the commit. A lost one is repeated when its node is next heard."""
        if self._terms != self._announced:
            self._announced, self._to_renew = self._terms, list(self.by_node.values())
        self._unwelcomed += self._to_renew[:_RENEWALS_PER_TURN]
        del self._to_renew[:_RENEWALS_PER_TURN]
        for each in filter(self._is_current, self._unwelcomed):
            self._router.send(each.sender.route, self._welcome(each))
        self._unwelcomed.clear()
        launches = Launches(self._cluster, self._store, int(self.settings.grace), self._places)
        for order in due:
            session = self.by_node.get(order.node)
            if session and (message := self._message(order, session.hello, launches)):
                self._router.send(session.sender.route, message)

    def run_step(self, asker: Asker, caller: Caller, step: RunStep) -> None:
        """Forward a step to its node, if the caller owns the job and the attempt runs there."""
        task_id = step.attempt.task
        job = self._cluster.jobs.get(task_id.job)
        task = job.live.get(task_id) if job else None
        if job and job.record.owner.uid != caller.user.uid:
            hidden = self.settings.hide_other_jobs and not caller.admin
            owner = "another user" if hidden else job.record.owner.name
            raise DeniedError(f"job {task_id} belongs to {owner}")
        if not task or not task.occupied or task.attempt != step.attempt:
            raise DeniedError(f"attempt {step.attempt.number} of job {task_id} is not running")
        nodes = (self._cluster.nodes[name].record for name in task.occupied)
        name = next((node.name for node in nodes if step.host in (node.name, node.address)), None)
        if name is None:
            raise DeniedError(f"{step.host!r} is not one of job {task_id}'s nodes")
        if name not in self.by_node:
            raise UnreachableError(f"{name} is unreachable")
        session = self.by_node[name]
        ticket = self._steps.issue(asker)
        self._router.send(session.sender.route, link.StepOrder(session.hello.session, ticket, step))

    def _handle_hello(self, sender: Sender, hello: link.Hello, now: float) -> None:
        name = sender.peer.name
        if reason := self._refusal_reason(sender, hello):
            self._refuse(sender, reason)
            node = self._cluster.nodes.get(name)
            if node and not node.connected:
                ours = hello.cluster_id == self._store.cluster_id
                live = (attempt for attempt, _ in hello.report.inventory.live if ours)
                unlisted = {attempt.task.job for attempt in live if attempt not in node.allocs}
                self.refusals[name], self._unlisted_jobs[name] = reason, unlisted
                self._refused_ticks[name] = (self.settings.node_timeout + 2 * _LATE_S) / TICK_S
            return
        self.refusals.pop(name, None)
        self._unlisted_jobs.pop(name, None)
        if name in self._latest and sender.serial < self._latest[name].sender.serial:
            return  # This hello is from an older connection, so its inventory is stale.
        report = _report_of(hello)
        if hello.cluster_id not in (None, self._store.cluster_id):
            report = link.Report(Inventory(), gpu_faults=report.gpu_faults, health=report.health)
        old = self._by_route.get(sender.route)
        if old and old.sender != sender and self._is_current(old):
            self._drop([old], "it was replaced")
        session = Session(sender, hello, heard_tick=self._alarms.ticks)
        session.keep(report)
        if name not in self.by_node:
            about = f"version {hello.version}, protocol {session.protocol}"
            log.info("node %s is connected (%s)", name, about)
        self.by_node[name] = self._latest[name] = self._by_route[sender.route] = session
        sharing = filter(self._is_current, self._by_descriptor.get(sender.descriptor, ()))
        self._by_descriptor[sender.descriptor] = [*sharing, session]
        self._alarms.set(session, 0)
        self._unwelcomed.append(session)
        self._steps.expire(everything=True)
        self._places.clear()  # Its address may have changed.
        # A personal cluster's nodes are whatever its owner was given this time.
        if name in self._cluster.nodes and not self.settings.personal:
            node_checks.hardware_reported(self._cluster, self._cluster.nodes[name], hello.hardware)
        whole_cores = self.settings.gives_whole_cores and hello.hardware.threads_per_core > 1
        reconcile.node_connected(
            self._cluster,
            name,
            replace(
                hello.hardware, cores=shared_cores(hello.hardware.cores)[0], whole_cores=whole_cores
            ),
            hello.address,
            hello.incarnation,
            report.inventory,
            now,
        )
        hardware = self._cluster.nodes[name].record.hardware
        session.hello = replace(hello, hardware=hardware, report=_BLANK)
        self._apply_report(session, now)

    def _welcome(self, session: Session) -> link.Welcome:
        node, (epoch, rules, heartbeat_s) = self._cluster.nodes[session.hello.name], self._terms
        return link.Welcome(
            session=session.hello.session,
            cluster_id=self._store.cluster_id,
            epoch=epoch,
            rules=rules,
            protocol=session.protocol,
            resumes=node.record.resumes,
            reboot=reboots.due(node),
            heartbeat_s=heartbeat_s,
        )

    def _refusal_reason(self, sender: Sender, hello: link.Hello) -> str | None:
        earlier = self.by_node.get(sender.peer.name)
        if is_older(hello.version, OLDEST_RELEASE):
            return (
                f"it is release {hello.version}, and the daemon needs {OLDEST_RELEASE} or later; "
                "upgrade cosched on that node and restart its agent"
            )
        if not hello.protocol <= PROTOCOL <= hello.newest_protocol:
            return (
                f"it speaks protocols {hello.protocol} to {hello.newest_protocol}, and the daemon "
                f"{PROTOCOL}; install the same release of cosched on both"
            )
        if hello.name != sender.peer.name:
            return f"it calls itself {hello.name!r}, but its key was added as {sender.peer.name}"
        if earlier and earlier.hello.incarnation != hello.incarnation:
            return "another agent with the same key is still connected"
        if hello.cluster_id not in (None, self._store.cluster_id):
            return "it still runs jobs of another cluster" if hello.report.inventory.live else None
        return staleness.objection(self._store, self._cluster, hello)

    def _refuse(self, sender: Sender, reason: str) -> None:
        self._refusals.record("connect", reason, via=audit.via(sender.peer))
        self._router.send(sender.route, link.Refused(reason))

    def _apply_report(self, session: Session, now: float) -> None:
        report, session.heard_tick, session.is_stale = session.report, self._alarms.ticks, False
        session.heartbeat_s = self._heartbeat_s if report.number else link.REPORT_INTERVAL_S
        node = self._cluster.nodes[session.hello.name]
        node.heard_at = now
        late_endings.correct(self._cluster, self._store, session.hello.name, report.inventory)
        node_checks.health_reported(self._cluster, node, report.health)
        if report.health and report.health.resumes not in (None, node.record.resumes):
            self._unwelcomed.append(session)
        reconcile.node_reported(self._cluster, node, report.inventory, report.gpu_faults, now)
        measurements.findings_reported(self._cluster, node, report.slack, now)
        reboots.reported(self._cluster, node, report.reboot)
        if reboots.due(node) is not None:
            self._unwelcomed.append(session)

    def _drop(self, sessions: Iterable[Session], reason: str) -> None:
        for name in [session.hello.name for session in sessions]:
            expected = self._cluster.nodes[name].state in ("drained", "stopping", "off")
            level = logging.INFO if expected else logging.WARNING
            log.log(level, "node %s is unreachable: %s", name, reason)
            del self.by_node[name]
            reconcile.node_disconnected(self._cluster, self._cluster.nodes[name])

    def _message(self, order: Order, hello: link.Hello, launches: Launches) -> link.Order | None:
        session = hello.session
        match order:
            case Stop():
                return link.StopOrder(
                    session, order.attempt, order.reason, order.hurry, order.at_once
                )
            case Extend():
                return link.ExtendOrder(session, order.attempt, order.until)
            case Assign():
                return link.AssignOrder(
                    session, order.attempt, order.number, order.cores, order.reason, order.filling
                )
            case Adjust():
                return link.AdjustOrder(session, order.attempt, order.adjustment, order.stretch)
            case Forget():
                return link.ForgetOrder(session, order.attempt)
            case Signal():
                return link.SignalOrder(session, order.attempt, order.number, order.target)
            case Launch():
                return launches.message(order, hello)
