"""What to tell a node about each of its tenants. Saying it again is always harmless.

No core is in use twice, even for a moment. When a task's cores change it gets a new revision R, and
its agent first `Assign` 2R - 1: let go. Only when no tenant of the node has cores to let go of do
launches follow, and `Assign` 2R: run on these. The agent reports the highest that it has obeyed.
"""

from cosched.core.cluster import Cluster
from cosched.core.effects import Assign, Launch, Stop
from cosched.core.node import Node, Tenant


def send(cluster: Cluster, tenant: Tenant, *, launched: bool = False) -> None:
    """`launched` if the agent is known to have the attempt.

    The head goes last, so a script never starts while one of its nodes may still fail to.
    """
    task, name = tenant.task, tenant.share.node
    attempt, node = task.attempt, cluster.nodes[name]
    orders = cluster.effects.orders
    if attempt in node.yielding:
        orders.append(Assign(name, attempt, 2 * task.revision - 1, None, task.reason))
    if task.verdict is not None:
        orders.append(Stop(name, attempt, task.reason))
    elif node.yielding or tenant.frozen:
        pass
    elif task.revision:
        if tenant.confirmed < 2 * task.revision:
            orders.append(Assign(name, attempt, 2 * task.revision, tenant.share.cores, ""))
    elif not launched and (name != task.shares[0].node or attempt not in cluster.unready):
        orders.append(Launch(name, attempt, tenant.job.record, task.shares))


def revise(cluster: Cluster, tenant: Tenant, *, was_frozen: bool) -> None:
    """The tenant's cores have changed. A thaw completes the revision that its freeze began."""
    task = tenant.task
    if not was_frozen:
        task.revision += 1
        cluster.nodes[tenant.share.node].yielding.add(task.attempt)
    send(cluster, tenant)


def confirm(cluster: Cluster, node: Node, tenant: Tenant, assignment: int) -> None:
    if assignment > tenant.confirmed:
        if tenant.confirmed < 0 and tenant.freezable:
            cluster.queue.wake(first=True)
        tenant.confirmed = assignment
        if assignment >= 2 * tenant.task.revision - 1:
            let_go(cluster, node, tenant)


def let_go(cluster: Cluster, node: Node, tenant: Tenant) -> None:
    if tenant.task.attempt in node.yielding:
        node.yielding.remove(tenant.task.attempt)
        for other in () if node.yielding else node.tenants.values():
            send(cluster, other, launched=other.confirmed >= 0)
