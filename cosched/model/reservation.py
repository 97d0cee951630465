"""An advance reservation: what it keeps, for whom, and when."""

import calendar
import math
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from functools import lru_cache
from itertools import count
from typing import Annotated

from msgspec import Meta, Struct

from cosched.base.errors import BadInputError
from cosched.base.hostlist import HostSet, expand
from cosched.base.units import plural
from cosched.model.access import Access
from cosched.model.request import Count, Label
from cosched.model.spec import Licenses, Seconds

ALL_NODES = "all"
_DAY_S = 86_400
_WEEKS = ("first", "second", "third", "fourth", "last")
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
# The fewest days from one start to the next.
_PERIOD_DAYS = {"daily": 1, "weekdays": 1, "weekly": 7, "monthly": 28} | {
    f"{week} {day}": 28 for week in _WEEKS for day in _DAYS
}
# Two repeating reservations are compared over this long.
_COMPARED_S = 400 * _DAY_S

# A start and an end, as Unix times.
Span = tuple[float, float]


class AdvanceReservation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: Label
    # A Unix time. One that repeats starts at this local time of day, from this day on.
    start: Annotated[float, Meta(ge=0, le=1e11)]
    duration_s: Seconds
    repeat: Label | None = None
    # A host list, or `ALL_NODES`, which includes the nodes that join later. Empty keeps none.
    nodes: Annotated[str, Meta(max_length=1 << 20)] = ""
    # On each of the nodes. With neither, it keeps the whole nodes.
    cores: Count | None = None
    gpus: Count | None = None
    licenses: Licenses = ()
    # Who may submit to it.
    access: Access = Access()
    # It may overlap other reservations, and keeps out their jobs too.
    maintenance: bool = False

    def check(self) -> None:
        """Raises if it makes no sense on any cluster."""
        if self.node_names() == frozenset() and not self.licenses:
            raise BadInputError(f"it keeps nothing; name its nodes (or {ALL_NODES}), or licenses")
        if self.node_names() and (patterns := HostSet.parse(self.nodes).globs):
            raise BadInputError(
                f"{patterns[0]!r} is a pattern; name its nodes, as in n[01-16], or {ALL_NODES}"
            )
        if self.is_partial and not self.nodes:
            raise BadInputError("cores and GPUs are kept on each of its nodes; name those too")
        _check_repeat(self.repeat)
        if self.repeat and self.duration_s >= _PERIOD_DAYS[self.repeat] * _DAY_S:
            period = plural(_PERIOD_DAYS[self.repeat], "day")
            raise BadInputError(f"one that repeats {self.repeat} must be shorter than {period}")

    @property
    def is_partial(self) -> bool:
        return bool(self.cores or self.gpus)

    @property
    def _names_all_nodes(self) -> bool:
        return self.nodes.strip().lower() == ALL_NODES

    def node_names(self) -> frozenset[str] | None:
        """Returns None for all nodes."""
        return None if self._names_all_nodes else _expanded(self.nodes)

    def span_after(self, at: float) -> Span | None:
        """Returns the span that is open at this time, or else the next one, if there is one."""
        return next(self.spans(at), None)

    def spans(self, after: float) -> Iterator[Span]:
        """Yields the spans that end after this time, in order."""
        for start in self._starts(after - self.duration_s) if self.repeat else [self.start]:
            if start + self.duration_s > after:
                yield start, start + self.duration_s

    def longest_gap_s(self) -> float:
        """The longest job that can run between two of its spans."""
        if not self.repeat:
            return math.inf
        days = {"daily": 1, "weekdays": 3, "weekly": 7, "monthly": 31}.get(self.repeat, 35)
        return days * _DAY_S - self.duration_s

    def first_overlap(self, other: "AdvanceReservation", now: float) -> float | None:
        """Returns the first time from now on at which both are open."""
        at = max(now, self.start, other.start)
        until = at + _COMPARED_S
        while at < until and (mine := self.span_after(at)) and (theirs := other.span_after(at)):
            if (at := max(at, mine[0], theirs[0])) < min(mine[1], theirs[1]):
                return at
        return None

    def keeps(self) -> str:
        """Says what it keeps. It reads no host list, since a refused one is audited too."""
        nodes = "all nodes" if self._names_all_nodes else self.nodes
        amounts = [plural(n, noun) for n, noun in ((self.cores, "core"), (self.gpus, "GPU")) if n]
        nodes = f"{' and '.join(amounts)} on each of {nodes}" if amounts else nodes
        return ", ".join(filter(None, [nodes, *(f"{name}:{n}" for name, n in self.licenses)]))

    def _starts(self, near: float) -> Iterator[float]:
        """Goes by the calendar, so that the time of day stays when the clocks change."""
        first = datetime.fromtimestamp(self.start)
        since = datetime.fromtimestamp(max(self.start, near - _DAY_S)).date()
        for day in (since + timedelta(days) for days in count()):
            if self._falls_on(day, first.date()):
                yield datetime.combine(day, first.time()).timestamp()

    def _falls_on(self, day: date, first: date) -> bool:
        match (self.repeat or "").split():
            case ["weekdays"]:
                return day.weekday() < 5
            case ["weekly"]:
                return day.weekday() == first.weekday()
            case ["monthly"]:
                return day.day == min(first.day, calendar.monthrange(day.year, day.month)[1])
            case [_, weekday] if weekday != _DAYS[day.weekday()]:
                return False
            case ["last", _]:
                return (day + timedelta(7)).month != day.month
            case [week, _]:
                return (day.day - 1) // 7 == _WEEKS.index(week)
        return True


def check_apart(new: AdvanceReservation, old: AdvanceReservation, now: float) -> None:
    """Raises if both would keep one node at once, and one of them all of it."""
    if new.maintenance or old.maintenance or (new.is_partial and old.is_partial):
        return
    mine, theirs = new.node_names(), old.node_names()
    if mine is None or theirs is None:
        shared = bool(new.nodes and old.nodes)
    else:
        shared = not mine.isdisjoint(theirs)
    if shared and (at := new.first_overlap(old, now)) is not None:
        raise BadInputError(
            f"reservation {old.name} keeps some of the same nodes at {local_time(at)}; only a "
            "maintenance window may overlap another reservation"
        )


def parse_repeat(text: str) -> str:
    _check_repeat(repeat := " ".join(text.lower().split()))
    return repeat


def _check_repeat(repeat: str | None) -> None:
    if repeat and repeat not in _PERIOD_DAYS:
        raise BadInputError(
            f"{repeat!r} is not a way to repeat; write daily, weekdays, weekly, monthly, "
            "or a day of the month such as 'first Tuesday' or 'last Friday'"
        )


def local_time(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%a %F %R}"


@lru_cache(maxsize=1024)
def _expanded(nodes: str) -> frozenset[str]:
    return frozenset(expand(nodes))
