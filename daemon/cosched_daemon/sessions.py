"""The agents that are connected: their messages go to the core, and its orders go to them."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

from msgspec import Raw

from cosched.config.settings import DaemonSettings
from cosched.core import findings, reconcile
from cosched.core.attempt import AttemptId, Inventory
from cosched.core.cluster import Cluster
from cosched.core.effects import Assign, Forget, Launch, Order, Signal, Stop
from cosched.core.errors import DeniedError, UnreachableError
from cosched.core.job import Caller
from cosched.core.slack import Slack
from cosched.net import link
from cosched.net.calls import PATIENCE_S, Reply, RunStep
from cosched.net.tickets import Asker, Tickets
from cosched.net.views import StepState
from cosched.service import TICK_S
from cosched.usage import JobUsage, NodeUsage
from cosched_daemon.router import Router, Sender
from cosched_daemon.store import Store

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Session:
    sender: Sender
    hello: link.Hello
    usage: NodeUsage
    job_usage: dict[AttemptId, JobUsage]
    # In ticks, not by the clock, so that a pause of the daemon itself counts for nothing.
    silent_ticks: int = 0


class Sessions:
    """Lives as long as its `Cluster`: both are rebuilt after a failed commit."""

    def __init__(
        self, cluster: Cluster, router: Router, store: Store, settings: DaemonSettings
    ) -> None:
        self.by_node: dict[str, Session] = {}
        self._cluster = cluster
        self._router = router
        self._store = store
        self._settings = settings
        self._unwelcomed: list[Session] = []
        self._steps = Tickets(PATIENCE_S, Reply.of(StepState()))

    def receive(
        self,
        sender: Sender,
        message: link.Hello | link.Report | link.News | link.Answer,
        now: float,
    ) -> None:
        name = sender.peer.name
        session = self.by_node.get(name)
        if sender.peer.role != "agent":
            self._refuse(sender, f"the key of {name} was added as a gateway's, not an agent's")
        elif isinstance(message, link.Hello):
            self._greet(sender, message, now)
        elif session is None or session.sender != sender:
            self._router.send(sender.route, link.Identify())
        elif isinstance(message, link.Report):
            self._take_report(session, message, now)
        elif isinstance(message, link.News):
            reconcile.node_updated(self._cluster, self._cluster.nodes[name], message.inventory, now)
        else:
            self._steps.answer(message.ticket, message.reply)

    def connections_closed(self, descriptors: set[int]) -> None:
        if descriptors:
            self._drop(lambda s: s.sender.descriptor in descriptors, "its agent disconnected")

    def tick(self) -> None:
        self._steps.expire()
        self._drop(lambda s: not self._router.admits(s.sender), "its key has been removed")
        for name, session in self.by_node.items():
            session.silent_ticks += 1
            if session.silent_ticks * TICK_S > 3 * link.REPORT_INTERVAL_S:
                session.usage, session.job_usage = NodeUsage(), {}
                node = self._cluster.nodes[name]
                unknown = Slack(foreign_gpu_mib=node.slack.foreign_gpu_mib)
                findings.slack_reported(self._cluster, node, unknown, time.time())
        timeout_s = max(self._settings.node_timeout, 2 * link.REPORT_INTERVAL_S)
        self._drop(lambda s: s.silent_ticks * TICK_S > timeout_s, "its agent has fallen silent")

    def deliver(self, orders: Iterable[Order]) -> None:
        """Call after the commit. An order that cannot be sent is repeated at the next report."""
        for greeted in self._unwelcomed:
            store, rules = self._store, self._cluster.policy.slack
            welcome = link.Welcome(greeted.hello.session, store.cluster_id, store.epoch, rules)
            self._router.send(greeted.sender.route, welcome)
        self._unwelcomed.clear()
        payload_of = cache(self._store.payload)
        for order in orders:
            if session := self.by_node.get(order.node):
                message = self._message(order, session.hello.session, payload_of)
                if message:
                    self._router.send(session.sender.route, message)

    def run_step(self, asker: Asker, caller: Caller, step: RunStep) -> None:
        """It takes the job's owner, a live attempt and a node of its allocation."""
        task_id = step.attempt.task
        job = self._cluster.jobs.get(task_id.job)
        task = job.live.get(task_id) if job else None
        if job and job.record.owner.uid != caller.user.uid:
            raise DeniedError(f"job {task_id} belongs to {job.record.owner.name}")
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

    def _greet(self, sender: Sender, hello: link.Hello, now: float) -> None:
        if objection := self._objection(sender, hello):
            self._refuse(sender, objection)
            return
        name = hello.name
        report = hello.report
        if hello.cluster_id not in (None, self._store.cluster_id):
            report = link.Report(Inventory(), gpu_faults=report.gpu_faults)
        self._drop(
            lambda s: s.sender.route == sender.route and s.sender != sender, "it was replaced"
        )
        if name not in self.by_node:
            log.info("node %s is connected", name)
        session = self.by_node[name] = Session(sender, hello, NodeUsage(), {})
        self._unwelcomed.append(session)
        self._steps.expire(everything=True)
        reconcile.node_connected(
            self._cluster,
            name,
            hello.hardware,
            hello.address,
            hello.incarnation,
            report.inventory,
            now,
        )
        self._take_report(session, report, now)

    def _objection(self, sender: Sender, hello: link.Hello) -> str | None:
        earlier = self.by_node.get(sender.peer.name)
        if hello.protocol != link.PROTOCOL:
            return f"it speaks protocol {hello.protocol}, and the daemon {link.PROTOCOL}"
        if hello.name != sender.peer.name:
            return f"it calls itself {hello.name!r}, but its key was added as {sender.peer.name}"
        if earlier and earlier.hello.incarnation != hello.incarnation:
            return "another agent with the same key is still connected"
        if hello.cluster_id not in (None, self._store.cluster_id):
            return "it still runs jobs of another cluster" if hello.report.inventory.live else None
        if hello.epoch > self._store.epoch:
            return "it has served a later state than the daemon's; was an old database restored?"
        return None

    def _refuse(self, sender: Sender, reason: str) -> None:
        self._router.complain(f"refused {sender.peer.name}: {reason}")
        self._router.send(sender.route, link.Refused(reason))

    def _take_report(self, session: Session, report: link.Report, now: float) -> None:
        session.silent_ticks = 0
        session.usage, session.job_usage = report.usage, dict(report.job_usage)
        node = self._cluster.nodes[session.hello.name]
        reconcile.node_reported(self._cluster, node, report.inventory, report.gpu_faults, now)
        findings.slack_reported(self._cluster, node, report.slack, now)

    def _drop(self, which: Callable[[Session], bool], reason: str) -> None:
        for name in [name for name, session in self.by_node.items() if which(session)]:
            log.warning("node %s is unreachable: %s", name, reason)
            del self.by_node[name]
            reconcile.node_disconnected(self._cluster, self._cluster.nodes[name])

    def _message(
        self, order: Order, session: str, payload_of: Callable[[int], bytes | None]
    ) -> link.Order | None:
        match order:
            case Stop():
                return link.StopOrder(session, order.attempt, order.reason, order.hurry)
            case Assign():
                return link.AssignOrder(
                    session, order.attempt, order.number, order.cores, order.reason, order.filling
                )
            case Forget():
                return link.ForgetOrder(session, order.attempt)
            case Signal():
                return link.SignalOrder(session, order.attempt, order.number, order.target)
            case Launch():
                nodes = self._cluster.nodes
                # A later event of the same turn may have ended the attempt.
                if order.attempt not in nodes[order.node].tenants:
                    return None
                if self._cluster.task_of(order.attempt)[1].verdict is not None:
                    return None
                return link.LaunchOrder(
                    session=session,
                    attempt=order.attempt,
                    owner=order.job.owner,
                    spec=order.job.spec,
                    payload=Raw(payload_of(order.job.number) or b"\xc0"),
                    shares=order.shares,
                    addresses=tuple(nodes[share.node].record.address for share in order.shares),
                    grace_s=int(self._settings.grace),
                    yields=order.yields,
                    gpu_indices=tuple(
                        nodes[share.node].record.hardware.gpu_indices(share.gpu_milli)
                        for share in order.shares
                    ),
                )
