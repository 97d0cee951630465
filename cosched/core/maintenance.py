"""What an administrator can do to nodes."""

from collections.abc import Sequence
from typing import Literal

from cosched.core import lifecycle
from cosched.core.attempt import Ending
from cosched.core.cluster import Cluster
from cosched.core.errors import BadInputError, CoschedError, DeniedError
from cosched.core.job import Caller
from cosched.core.node import Node

NodeVerb = Literal["drain", "resume", "remove"]


def maintain(
    cluster: Cluster, verb: NodeVerb, names: Sequence[str], reason: str, caller: Caller, now: float
) -> None:
    """Acts on all of the nodes or on none."""
    if not caller.admin:
        raise DeniedError(f"only an administrator can {verb} a node")
    for name in names:
        if name not in cluster.nodes:
            raise BadInputError(f"there is no node {name!r}; `cosched status` lists them")
        if verb == "remove" and cluster.nodes[name].state in ("starting", "stopping"):
            raise CoschedError(f"{name} is {cluster.nodes[name].state}; drain it, and wait")
        if verb == "remove" and cluster.nodes[name].connected:
            raise CoschedError(f"{name} is still connected; drain it and stop its agent first")
    for node in [cluster.nodes[name] for name in dict.fromkeys(names)]:
        if verb == "remove":
            _remove(cluster, node, caller, now)
            continue
        by_default = f"drained by {caller.user.name}"
        node.record.drain_reason = (reason or by_default) if verb == "drain" else None
        node.launch_faults_in_a_row = 0
        cluster.save_node(node)
        cluster.refresh(node)


def _remove(cluster: Cluster, node: Node, caller: Caller, now: float) -> None:
    """The administrator's word is the proof that the node's jobs have ended."""
    ending = Ending("lost", message=f"{caller.user.name} removed the node")
    for attempt in list(node.tenants):
        lifecycle.vacate(cluster, node, attempt, ending, now)
    # An elastic node has yet to be stopped, and goes only with its pool.
    if node.record.lease is None:
        cluster.uninstall(node.record.name)
