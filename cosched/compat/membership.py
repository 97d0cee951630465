"""Tells which queues, features and reservations each node has."""

from collections.abc import Sequence
from functools import cache

from cosched.base.hostlist import expand
from cosched.protocol.site import SiteView
from cosched.protocol.views import NodeView, ReservationView


class Membership:
    def __init__(self, site: SiteView, reservations: Sequence[ReservationView] = ()) -> None:
        self._site, self._reservations = site, reservations

    def queues(self, node: NodeView) -> list[str]:
        queues = self._site.queues
        return [q.name for q in queues if q.nodes is None or node.name in _names(q.nodes)]

    def features(self, node: NodeView) -> list[str]:
        features = self._site.features.items()
        return sorted(name for name, nodes in features if node.name in _names(nodes))

    def reservations(self, node: NodeView) -> list[ReservationView]:
        return [r for r in self._reservations if r.nodes == "all" or node.name in _names(r.nodes)]


@cache
def _names(host_list: str) -> frozenset[str]:
    return frozenset(expand(host_list) if host_list else ())
