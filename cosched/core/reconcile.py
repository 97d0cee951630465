"""What agents say, against what the daemon believes.

Orders are repeated until a node's inventory agrees, so any message may be lost or repeated. A
silent node keeps its jobs: they end only on the agent's word, a new incarnation or an
administrator's.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from cosched.core import lifecycle, orders
from cosched.core.attempt import Ending, Inventory
from cosched.core.cluster import Cluster
from cosched.core.effects import Forget, Stop
from cosched.core.hardware import Hardware
from cosched.core.job import State
from cosched.core.node import Node, NodeRecord
from cosched.core.slack import Slack

LAUNCH_FAULTS_BEFORE_DRAIN = 3


def node_connected(
    cluster: Cluster,
    name: str,
    hardware: Hardware,
    address: str,
    incarnation: str,
    inventory: Inventory,
    now: float,
) -> Node:
    """Follow with `node_reported`, on the same inventory."""
    node = cluster.nodes.get(name) or Node(NodeRecord(name, hardware, address, ""))
    record = node.record
    if record.incarnation != incarnation:
        known = {attempt for attempt, _ in (*inventory.live, *inventory.ended)}
        ending = Ending("lost", message="the node restarted under the job")
        for attempt in [attempt for attempt in node.tenants if attempt not in known]:
            lifecycle.vacate(cluster, node, attempt, ending, now)
    current = replace(record, hardware=hardware, address=address, incarnation=incarnation)
    if current != record:
        with cluster.changing(list(node.tenants.values()), now):
            node.record = current
            node.recount()
        cluster.install(node)
        cluster.save_node(node)
        for tenant in list(node.tenants.values()):
            filling = tenant.share.filling
            if (tenant.frozen or filling) and len(tenant.share.cores) > len(node.cores):
                verdict = State.PENDING if filling or tenant.job.spec.requeue else State.LOST
                reason = f"{name} no longer has the cores to thaw it on"
                lifecycle.stop(cluster, tenant.task, verdict, reason, now)
    node.connected = True
    cluster.refresh(node)
    return node


def node_disconnected(cluster: Cluster, node: Node) -> None:
    node.connected, node.slack = False, Slack()
    cluster.refresh(node)


def node_reported(
    cluster: Cluster, node: Node, inventory: Inventory, gpu_faults: Mapping[str, str], now: float
) -> None:
    """The node's whole inventory."""
    if inventory == node.agreed and gpu_faults == node.gpu_faults:
        return
    name, given = node.record.name, len(cluster.effects.orders)
    live = {attempt for attempt, _ in inventory.live}
    strays = live - node.tenants.keys()
    if (strays, gpu_faults) != (node.strays, node.gpu_faults):
        node.strays, node.gpu_faults = strays, dict(gpu_faults)
        cluster.refresh(node)
    for attempt in sorted(strays, key=str):
        cluster.effects.orders.append(Stop(name, attempt, "the daemon has written this job off"))
    node_updated(cluster, node, inventory, now)
    for attempt, tenant in node.tenants.items():
        orders.send(cluster, tenant, launched=attempt in live)
    node.agreed = inventory if len(cluster.effects.orders) == given else None


def node_updated(cluster: Cluster, node: Node, news: Inventory, now: float) -> None:
    """Part of the node's inventory: an attempt that is not listed may still be there."""
    name = node.record.name
    assigned = dict(news.assigned)
    for attempt, phase in news.live:
        if phase == "running" and attempt in node.tenants:
            orders.confirm(cluster, node, node.tenants[attempt], assigned.get(attempt, 0))
            lifecycle.node_ready(cluster, attempt, name)
        elif phase == "stuck":
            _drain(cluster, node, f"a process of job {attempt.task} cannot be killed")
    for attempt, ending in news.ended:
        if attempt in node.strays:
            node.strays.remove(attempt)
            cluster.refresh(node)
        if attempt in node.tenants:
            lifecycle.vacate(cluster, node, attempt, ending, now)
            _count_fault(cluster, node, ending)
        cluster.effects.orders.append(Forget(name, attempt))


def _count_fault(cluster: Cluster, node: Node, ending: Ending) -> None:
    """A node that fails every launch would otherwise eat the whole queue."""
    if ending.fault:
        _drain(cluster, node, ending.fault)
    if ending.cause != "node_fault":
        node.launch_faults_in_a_row = 0
        return
    node.launch_faults_in_a_row += 1
    if node.launch_faults_in_a_row >= LAUNCH_FAULTS_BEFORE_DRAIN:
        _drain(cluster, node, f"jobs fail to start: {ending.message}")


def _drain(cluster: Cluster, node: Node, reason: str) -> None:
    if node.record.drain_reason is None:
        node.record.drain_reason = reason
        cluster.save_node(node)
        cluster.refresh(node)
