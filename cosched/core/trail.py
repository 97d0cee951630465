"""What a report needs of a task's past, beyond its latest attempt's record.

Most tasks have no trail. One is stored with its task, so it is bounded: as a list grows, its
closest entries merge, which blurs when something happened and keeps how much.
"""

from math import isclose
from typing import NamedTuple

from msgspec import Struct

from cosched.core.attempt import Measured, Share

MAX_SPANS = 256
# Over all of a task's earlier attempts. Past it the shortest are forgotten, and reports say so.
MAX_HOLDINGS = 4096


class Span(NamedTuple):
    """An amount that accrued evenly between two times."""

    start: float
    end: float
    amount: float

    def within(self, since: float, until: float) -> float:
        overlap = min(until, self.end) - max(since, self.start)
        return self.amount * overlap / (self.end - self.start) if overlap > 0 else 0.0


class Accrual(Struct, omit_defaults=True):
    """Spans from several sources, such as nodes or devices."""

    closed: list[Span] = []
    latest: dict[str, Span] = {}

    def add(self, source: str, start: float, end: float, rate: float) -> None:
        """Time that the source has already told of is not counted again."""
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

    def spans(self) -> list[Span]:
        return [*self.closed, *self.latest.values()]


class Holding(NamedTuple):
    node: str
    cores: int
    gpu_milli: int

    @classmethod
    def of(cls, share: Share) -> "Holding":
        return cls(share.node, len(share.cores), sum(share.gpu_milli.values()))


class PastAttempt(Struct, frozen=True, omit_defaults=True):
    started_at: float
    ended_at: float
    holdings: tuple[Holding, ...]
    frozen_s: float = 0
    # A filler is one from its start, until it has run for this long.
    filled_s: float = 0
    measured: Measured | None = None


class Trail(Struct, omit_defaults=True):
    # Those that ended in a requeue.
    attempts: list[PastAttempt] = []
    # In seconds: the freezes that `Task.freezes` no longer lists.
    frozen: list[Span] = []
    # In GPU-seconds: those that it stranded, by node, and those that it left idle, by device.
    stranded: Accrual | None = None
    idle: Accrual | None = None

    def add_attempt(self, attempt: PastAttempt) -> None:
        kept = self.attempts
        kept.append(attempt)
        while len(kept) > 1 and sum(len(each.holdings) for each in kept) > MAX_HOLDINGS:
            # The first stays, since the job's wait ended there.
            kept.remove(min(kept[1:], key=lambda each: each.ended_at - each.started_at))

    def add_freeze(self, start: float, seconds: float) -> None:
        if start + seconds > start:
            add_span(self.frozen, Span(start, start + seconds, seconds))

    def add_stranded(self, node: str, since: float, now: float, gpus: float) -> None:
        self.stranded = self.stranded or Accrual()
        self.stranded.add(node, since, now, gpus)

    def add_idle(self, uuid: str, since: float, now: float, gpus: float) -> None:
        self.idle = self.idle or Accrual()
        self.idle.add(uuid, since, now, gpus)


def add_span(spans: list[Span], span: Span) -> None:
    """When the list is full, the narrower half of its pairs merge, so that it seldom is."""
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
