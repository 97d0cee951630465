"""Decides which nodes a job may run on, whatever is free there."""

from collections.abc import Hashable, Mapping
from enum import StrEnum
from functools import lru_cache

from msgspec.structs import replace

from cosched.core.resources.node_index import EVERY_NODE, NodeIndex
from cosched.core.state.node import Node
from cosched.model.features import UNKEPT, Labels, gpu_features
from cosched.model.hardware import Hardware, model_matches
from cosched.model.policy import Policy
from cosched.model.request import ChunkGroup, Request

_MOST_REMEMBERED = 10_000


class Ineligible(StrEnum):
    """Why a job may not run on a node. Each value completes a sentence about the node."""

    NOT_NAMED = "the job names another node"
    EXCLUDED = "the job is kept off it"
    OTHER_QUEUE = "it is not in the job's queue"
    NO_FEATURE = "it lacks a feature that the job asks for"
    NO_GPU = "it has no GPU of the job's model"
    NO_DEVICE = "it lacks a device that the job asks for"
    # This one comes last, so it means that the node would otherwise do.
    OUT_OF_SERVICE = "it is out of service"


def why_ineligible(group: ChunkGroup, node: Node) -> Ineligible | None:
    """Returns why these chunks may not run on the node, or None if they may."""
    name, hardware, model = node.record.name, node.record.hardware, group.gpu_model
    if group.host not in (None, name) or (group.allowed_hosts and name not in group.allowed_hosts):
        return Ineligible.NOT_NAMED
    if name in group.excluded_hosts:
        return Ineligible.EXCLUDED
    if group.queue and group.queue not in node.labels.queues:
        return Ineligible.OTHER_QUEUE
    if not group.suits(node.labels):
        return Ineligible.NO_FEATURE
    if group.gpus and not any(not model or model_matches(model, g.model) for g in hardware.gpus):
        return Ineligible.NO_GPU
    if any(all(device.kind != kind for device in hardware.devices) for kind, _ in group.devices):
        return Ineligible.NO_DEVICE
    return None if node.state == "up" else Ineligible.OUT_OF_SERVICE


def labels_of(policy: Policy, name: str, hardware: Hardware) -> Labels:
    """Returns a node's features, found or set, and its queues."""
    named = (each.features | each.gpu_features for each in policy.nodes if each.names.covers(name))
    found = *hardware.features, *["emulated"] * hardware.emulated
    features = gpu_features(hardware.gpus).union(found, *named)
    queues = policy.queues_on(name)
    is_kept = any(policy.queue(each).keeps_nodes for each in queues)
    return _shared(Labels(features, queues if is_kept else queues | {UNKEPT}))


@lru_cache(maxsize=1024)
def _shared(labels: Labels) -> Labels:
    return labels


def _traits(node: Node) -> Hashable:
    """All that `why_ineligible` reads of a node, but for its name and state."""
    hardware = node.record.hardware
    models = frozenset(g.model for g in hardware.gpus)
    return models, frozenset(d.kind for d in hardware.devices), node.labels


def _conditions(group: ChunkGroup) -> Hashable:
    """All that `why_ineligible` reads of a group, but for the nodes that it excludes."""
    devices = tuple(kind for kind, _ in group.devices)
    place = group.host, group.allowed_hosts, group.queue, group.constraint
    return place, group.gpus > 0, group.gpu_model, devices


class EligibleNodes:
    """Gives eligible nodes as bitsets. It asks about one node of each kind, and remembers."""

    def __init__(self, nodes: Mapping[str, Node], index: NodeIndex) -> None:
        self._nodes, self._index = nodes, index
        self._kinds: list[tuple[Node, int]] = []
        self._known: dict[Hashable, int] = {}

    def survey(self) -> None:
        """Call when the installed nodes have changed."""
        alike: dict[Hashable, list[str]] = {}
        for name, node in self._nodes.items():
            alike.setdefault(_traits(node), []).append(name)
        self._kinds = [(self._nodes[each[0]], self._index.bits(each)) for each in alike.values()]
        self._known.clear()

    def of(self, request: Request) -> int:
        """Returns the nodes, in service or not, that some chunk may use unless it excludes them."""
        nodes = 0
        for group in request.groups:
            if (key := _conditions(group)) not in self._known:
                if len(self._known) >= _MOST_REMEMBERED:
                    self._known.clear()
                self._known[key] = self._find(replace(group, excluded_hosts=frozenset()))
            nodes |= self._known[key]
        return nodes

    def _find(self, group: ChunkGroup) -> int:
        kinds = self._kinds
        if names := {group.host} if group.host else group.allowed_hosts:
            kinds = [(self._nodes[n], self._index.bits([n])) for n in names if n in self._nodes]
        suited = (None, Ineligible.OUT_OF_SERVICE)
        nodes = sum(bits for node, bits in kinds if why_ineligible(group, node) in suited)
        return EVERY_NODE if nodes.bit_count() == len(self._nodes) else nodes
