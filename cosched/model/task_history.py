"""What accounting needs of a task's past, beyond its latest attempt's record.

Most tasks have no history. One is stored with its task, so it is bounded: as a list grows, its
closest entries merge, which blurs when something happened and keeps how much.
"""

from itertools import pairwise
from math import inf, isclose
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from cosched.model.attempt import AllocatedResources, Measured
from cosched.model.energy import Energy

MAX_SPANS = 256
# Over all of a task's earlier attempts. Past it the oldest keep their totals and not their nodes.
MAX_HOLDINGS = 4096
# Past it, attempts of one size that ran close together are stored as one.
MAX_ATTEMPTS = 1000
# In a holding whose nodes are not known.
NO_NODE = ""

# Why an attempt went back to the queue: Slurm's names for its state.
RequeueCause = Literal["REQUEUED", "PREEMPTED", "NODE_FAIL"]
# What a stranded GPU's node has too little of.
Shortage = Literal["cores", "memory"]


class Span(NamedTuple):
    """An amount that accrued evenly between two times."""

    start: float
    end: float
    amount: float

    def within(self, since: float, until: float) -> float:
        overlap = min(until, self.end) - max(since, self.start)
        return self.amount * overlap / (self.end - self.start) if overlap > 0 else 0.0

    def until(self, at: float) -> "Span":
        return self if self.end <= at else Span(self.start, at, self.within(self.start, at))


class Accrual(Struct, omit_defaults=True):
    """Spans from several sources, such as nodes or devices."""

    closed: list[Span] = []
    latest: dict[str, Span] = {}

    def add(self, source: str, start: float, end: float, rate: float) -> None:
        """Adds a span at this rate. Time that the source has already reported counts once."""
        last = self.latest.get(source)
        if last:
            start = max(start, last.end)
        if end <= start:
            return
        if last and last.end == start and isclose(last.amount, rate * (start - last.start)):
            start = last.start
        elif last:
            add_span(self.closed, last)
        self.latest[source] = Span(start, end, rate * (end - start))

    def cut(self, at: float) -> float:
        """Drop what accrued after this time, and return how much that was."""
        dropped = sum(span.within(at, inf) for span in self.spans())
        if dropped:
            self.closed = [span.until(at) for span in self.closed if span.start < at]
            self.latest = {name: s.until(at) for name, s in self.latest.items() if s.start < at}
        return dropped

    def spans(self) -> list[Span]:
        return [*self.closed, *self.latest.values()]


class Holding(NamedTuple):
    """What an attempt held on one node, in amounts."""

    node: str
    cores: int
    gpu_milli: int

    @classmethod
    def of(cls, share: AllocatedResources) -> "Holding":
        return cls(share.node, len(share.cores), sum(share.gpu_milli.values()))


class PastAttempt(Struct, frozen=True, omit_defaults=True):
    started_at: float
    ended_at: float
    holdings: tuple[Holding, ...]
    frozen_s: float = 0
    # A filler is one from its start, until it has run for this long.
    filled_s: float = 0
    measured: Measured | None = None
    # Release 0.3.0 stored none of the rest.
    cause: RequeueCause = "REQUEUED"
    exit_code: int | None = None
    cpu_s: float | None = None
    peak_memory_mib: int | None = None
    # Allocated, over all its nodes.
    memory_mib: int | None = None
    # False after a launch fault. It then ends at its start, and does not end the job's wait.
    ran: bool = True
    # How many attempts it stands for, and how many nodes it had if `holdings` has only their sum.
    count: int = 1
    node_count: int | None = None
    # When the task was queued again, if this attempt had ended it.
    requeued_at: float | None = None

    @property
    def cores(self) -> int:
        return sum([each.cores for each in self.holdings])

    @property
    def gpu_milli(self) -> int:
        return sum([each.gpu_milli for each in self.holdings])


class Closing(Struct, omit_defaults=True):
    """What is known of how the latest attempt ends, gathered as its nodes report."""

    cause: RequeueCause | None = None
    ran: bool = True
    # The earliest time at which one of its nodes was lost.
    lost_at: float | None = None
    # When it ended on each node that has reported, until all have.
    left_at: dict[str, float] = {}
    # How many GPUs those nodes held, once they have been counted.
    gpus_measured: int | None = None


class TaskHistory(Struct, omit_defaults=True):
    # The attempts that ended in a requeue.
    attempts: list[PastAttempt] = []
    # In seconds: the freezes that `Task.freezes` no longer lists.
    frozen: list[Span] = []
    # In GPU-seconds: those that it stranded, by node, and those that it left idle, by device.
    stranded: Accrual | None = None
    idle: Accrual | None = None
    closing: Closing | None = None
    # The part of `stranded` for which memory was short. For the rest, cores were.
    stranded_for_memory: Accrual | None = None

    def add_attempt(self, attempt: PastAttempt) -> None:
        kept = self.attempts
        kept.append(attempt)
        if len(kept) > MAX_ATTEMPTS:
            _merge_closest(kept)
        excess = sum(len(each.holdings) for each in kept) - MAX_HOLDINGS
        for index, each in enumerate(kept[:-1]):
            if excess > 0 and len(each.holdings) > 1:
                excess -= len(each.holdings) - 1
                kept[index] = _without_nodes(each)

    def add_freeze(self, start: float, seconds: float) -> None:
        if start + seconds > start:
            add_span(self.frozen, Span(start, start + seconds, seconds))

    def add_stranded(
        self, node: str, since: float, now: float, gpus: float, for_memory: float = 0
    ) -> None:
        self.stranded = self.stranded or Accrual()
        self.stranded.add(node, since, now, gpus)
        if for_memory:
            self.stranded_for_memory = self.stranded_for_memory or Accrual()
            self.stranded_for_memory.add(node, since, now, for_memory)

    def stranded_spans(self) -> tuple[list[Span], list[Span]]:
        """All the GPU-seconds that it stranded, and those of them for memory."""
        return (self.stranded or Accrual()).spans(), (self.stranded_for_memory or Accrual()).spans()

    def add_idle(self, uuid: str, since: float, now: float, gpus: float) -> None:
        self.idle = self.idle or Accrual()
        self.idle.add(uuid, since, now, gpus)


def _without_nodes(attempt: PastAttempt) -> PastAttempt:
    total = Holding(NO_NODE, attempt.cores, attempt.gpu_milli)
    node_count = attempt.node_count or len(attempt.holdings)
    return replace(attempt, holdings=(total,), node_count=node_count)


def _merge_closest(attempts: list[PastAttempt]) -> None:
    """Merge the two attempts of one size that span the least time. Sums stay exact."""
    alike: dict[object, list[int]] = {}
    # The last is left as it is, since the next attempt's wait begins at its end.
    for index, each in enumerate(attempts[:-1]):
        key = each.cores, each.gpu_milli, each.memory_mib, each.ran, _energy(each) is None
        alike.setdefault(key, []).append(index)
    pairs = [pair for indices in alike.values() for pair in pairwise(indices)]
    if pairs:
        a, b = min(pairs, key=lambda p: attempts[p[1]].ended_at - attempts[p[0]].started_at)
        attempts[a] = _merged(attempts[a], attempts.pop(b))


def _merged(first: PastAttempt, second: PastAttempt) -> PastAttempt:
    """Merges two attempts, as if the second had run straight after the first."""
    measured = None
    if (a := _energy(first)) and (b := _energy(second)):
        gpu_j, cpu_j = _known_sum(a.gpu_j, b.gpu_j), _known_sum(a.cpu_j, b.cpu_j)
        energy = Energy(gpu_j=gpu_j, cpu_j=cpu_j, modelled=a.modelled or b.modelled)
        measured = Measured(energy=energy)
    return replace(
        second if first.holdings == second.holdings else _without_nodes(second),
        started_at=first.started_at,
        ended_at=first.ended_at + second.ended_at - second.started_at,
        frozen_s=first.frozen_s + second.frozen_s,
        filled_s=first.filled_s + second.filled_s,
        measured=measured,
        cpu_s=_known_sum(first.cpu_s, second.cpu_s),
        peak_memory_mib=max(first.peak_memory_mib or 0, second.peak_memory_mib or 0) or None,
        count=first.count + second.count,
    )


def _energy(attempt: PastAttempt) -> Energy | None:
    return attempt.measured.energy if attempt.measured else None


def _known_sum(first: float | None, second: float | None) -> float | None:
    return second if first is None else first + (second or 0)


def add_span(spans: list[Span], span: Span) -> None:
    """Appends a span. When the list is full, the narrower half of its pairs merge."""
    spans.append(span)
    if len(spans) <= MAX_SPANS:
        return
    spans.sort()
    widths = sorted(b.end - a.start for a, b in zip(spans[::2], spans[1::2], strict=False))
    widest = widths[len(widths) // 2]
    thinned: list[Span] = []
    for index, each in enumerate(spans):
        if index % 2 and each.end - thinned[-1].start <= widest:
            first = thinned.pop()
            each = Span(first.start, max(first.end, each.end), first.amount + each.amount)
        thinned.append(each)
    spans[:] = thinned
