"""Drains, resumes, reboots, sets down and removes nodes, for an administrator."""

from collections.abc import Sequence

from cosched.base.errors import BadInputError, CoschedError, DeniedError
from cosched.core.execution import lifecycle
from cosched.core.health import dead_nodes, node_checks, sick_gpus, sick_nodes
from cosched.core.operations import reboots
from cosched.core.state.cluster import Cluster
from cosched.core.state.node import Node, Reboot
from cosched.model.alteration import NodeVerb
from cosched.model.job import Caller, DrainOrder

_ACTIONS = {"down": "set a node down", "cancel_reboot": "cancel a reboot"}


def maintain(
    cluster: Cluster,
    verb: NodeVerb,
    names: Sequence[str],
    reason: str,
    caller: Caller,
    now: float,
    *,
    then_resume: bool = False,
) -> None:
    """Acts on all of the nodes or on none."""
    if not caller.admin:
        action = _ACTIONS.get(verb, f"{verb} a node")
        raise DeniedError(f"only an administrator can {action}")
    for name in names:
        if name not in cluster.nodes:
            raise BadInputError(f"there is no node {name!r}; `cosched status` lists them")
        if verb == "reboot":
            reboots.check_possible(cluster.nodes[name])
        if verb == "remove" and cluster.nodes[name].state in ("starting", "stopping"):
            raise CoschedError(f"{name} is {cluster.nodes[name].state}; drain it, and wait")
        if verb == "remove" and cluster.nodes[name].connected:
            raise CoschedError(f"{name} is still connected; drain it and stop its agent first")
    for node in [cluster.nodes[name] for name in dict.fromkeys(names)]:
        if verb == "remove":
            _remove(cluster, node, caller, now)
            continue
        if verb == "resume":
            node.record.drain_reason, node.record.down, node.record.reboot = None, False, None
            node.record.drain_order = None
            sick_nodes.clear_faults(cluster, node, now)
            node_checks.resumed(cluster, node)
        elif verb == "reboot":
            why = reason or f"requested by {caller.user.name}"
            node.record.reboot = Reboot(why, now, node.record.incarnation, then_resume)
        elif verb == "cancel_reboot":
            node.record.reboot = None
        elif verb == "drain":
            node.record.drain_reason = reason or f"drained by {caller.user.name}"
        else:
            _set_down(cluster, node, f"set down by {caller.user.name}", reason, now)
        if verb in ("drain", "down"):
            node.record.drain_order = DrainOrder(caller.user.name, caller.user.uid, now)
        cluster.save_node(node)
        cluster.refresh(node)


def _set_down(cluster: Cluster, node: Node, by: str, reason: str, now: float) -> None:
    """Stops a reachable node's jobs. An unreachable node's are written off at once.

    Only of an unreachable node does the administrator vouch that it is off. One that seems
    reachable may have just hung or been cut off, so its jobs wait for their usual proof.
    """
    why = f"{by}: {reason}" if reason else by
    node.record.drain_reason, node.record.down = why, not node.connected
    if not node.connected:
        dead_nodes.write_off(cluster, node, why, now)
    for alloc in [alloc for alloc in node.allocs.values() if alloc.task.verdict is None]:
        outcome = lifecycle.after_loss(alloc.job, alloc.task, f"{node.record.name}: {why}")
        lifecycle.stop(cluster, alloc.task, *outcome, now)


def _remove(cluster: Cluster, node: Node, caller: Caller, now: float) -> None:
    """Removes a node. The administrator vouches that its jobs have ended."""
    dead_nodes.write_off(cluster, node, f"{caller.user.name} removed the node", now)
    sick_nodes.clear_faults(cluster, node, now)
    sick_gpus.clear_streaks(cluster, node)
    # An elastic node has yet to be stopped, and goes only with its pool.
    if node.record.lease is None:
        cluster.uninstall(node.record.name)
