"""The first waiting job of a class, and the reservation that later jobs must not delay."""

import math
from dataclasses import dataclass

from cosched.core.state.job import Job
from cosched.core.state.limits.ledger import Tally
from cosched.core.state.shape import Line
from cosched.core.state.timeline import Reservation
from cosched.model.spec import JobId


@dataclass(slots=True, eq=False)
class TopJob:
    line: Line
    job: Job
    since: float
    reservation: Reservation
    # The reserved nodes, as a bitset.
    nodes: int = 0
    # The reserved nodes that have no core to spare, as a bitset.
    full_nodes: int = 0
    # The earliest start that it was ever given.
    earliest_at: float = math.inf
    # It may use the cores and memory that are kept for GPUs.
    takes_headroom: bool = False
    # The tasks that it has preempted. Each is preempted only once, which rules out a livelock.
    preempted: frozenset[JobId] = frozenset()
    # The tallies under which it was found to be within its limits. None once any has changed.
    tallies: frozenset[Tally] | None = None
    # A node has changed in a way that may allow an earlier start, and when to look for one.
    may_improve: bool = False
    improve_at: float = -math.inf

    @property
    def is_current(self) -> bool:
        """Whether the job still waits where it did when the reservation was made."""
        line = self.line
        return bool(line.entries) and line.limit is None and line.order == self.reservation.order
