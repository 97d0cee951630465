"""The pending jobs that are eligible to start, indexed so that no pass sorts or scans them.

Jobs are grouped by shape, and then into lines. A shape that could not start sleeps until it gains
a line, or until a node that it might fit has more to offer.
"""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate, islice

from cosched.core.state.job import Job
from cosched.core.state.priority_order import PriorityOrder
from cosched.core.state.shape import (
    BY_ORDER,
    Association,
    Entry,
    Line,
    Order,
    Shape,
    ShapeKey,
    key_of,
)
from cosched.core.state.shape_index import ShapeIndex
from cosched.core.state.task_counts import TaskCounts
from cosched.model.job import JobKind, JobRecord, Queued
from cosched.model.policy import Policy
from cosched.model.request import Request

_MOST_UNUSED_SHAPES = 1000
# When a task ends, the estimates of this many of its owner's lines are revised.
_MOST_REVISED = 8
# A change to a job moves only this many of its owner's others, the oldest.
_MOST_MOVED = 1000
# One of those is stored again only if it has moved by this much.
_WORTH_SAVING_S = 600


class Queue:
    def __init__(
        self,
        policy: Policy,
        order: PriorityOrder,
        task_counts: TaskCounts,
        request_of: Callable[[Job], Request],
        describe: Callable[[Shape], None],
    ) -> None:
        """`request_of` gives a job's request, less the nodes that it is kept off."""
        self.policy, self.order = policy, order
        self.index = ShapeIndex()
        # By job number.
        self.entries: dict[int, Entry] = {}
        # The shapes with GPUs whose `at_once` has changed, for `Stranding` to read.
        self.gpu_changes: dict[Shape, None] = {}
        # The index's shapes that may run as fillers. True means that all nodes still need trying.
        self.fillers: dict[Shape, bool] = {}
        # The nodes that have had more to offer since the last pass.
        self.freed: dict[str, None] = {}
        # Those that a pass has begun on, each with the shapes that are yet to be tried there.
        self.untried_on: dict[str, int] = {}
        # The lines that wait at each limit, and the limits under which less is now in use.
        self.limited: dict[object, dict[Line, None]] = {}
        self.eased: set[object] = set()
        # The jobs whose due times have changed, to be stored.
        self.unsaved: dict[int, JobRecord] = {}
        # The time of the latest pass, and whether that left jobs to be released by the next.
        self.passed_at = -math.inf
        self.releasing = False
        # Gives a line its place from its first job. The simulator's baselines replace it.
        self.rank: Callable[[Entry], Order] = self._with_runtime
        self._task_counts = task_counts
        self._request_of, self._describe = request_of, describe
        self._interfering: set[JobKind] = set()
        self._shapes: dict[ShapeKey, Shape] = {}
        self._unused_shapes: dict[Shape, None] = {}
        self._line_of: dict[Entry, Line] = {}
        self._by_user: defaultdict[str, dict[int, Entry]] = defaultdict(dict)
        self._lines_of: defaultdict[str, dict[Line, None]] = defaultdict(dict)
        # By user: turns, each with the work that later jobs have yet to add to their backlog.
        self._shifts: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)

    @property
    def needs_pass(self) -> bool:
        """Whether a scheduling pass might start something."""
        has_untried = self.index.awake or self.freed or self.untried_on
        return bool(has_untried or self.eased or self.releasing)

    def lines(self) -> Iterator[Line]:
        """Yields every line, including those at a limit."""
        return (line for shape in self._shapes.values() for line in shape.by_key.values())

    def line_of(self, job: Job) -> Line | None:
        entry = self.entries.get(job.number)
        return self._line_of[entry] if entry else None

    def jobs_of(self, users: set[str]) -> Iterator[Job]:
        return (entry.job for user in users for entry in self._by_user.get(user, {}).values())

    def entry_of(self, job: Job) -> Entry | None:
        """Returns a copy of the job's entry, with its place in the whole queue."""
        if (entry := self.entries.get(job.number)) is None:
            return None
        line = self._line_of[entry]
        order = line.order[0] + (entry.order[0] - line.entries[0].order[0]), job.number
        return Entry(job, entry.shape, order, entry.length, entry.tasks, entry.at_once)

    def first_lines_of(self, user: str) -> list[Line]:
        """Returns a few of the user's lines, other ones at each call."""
        lines = self._lines_of.get(user, {})
        first = list(islice(lines, _MOST_REVISED))
        for line in first if len(lines) > _MOST_REVISED else ():
            lines[line] = lines.pop(line)
        return first

    def begin_pass(self, now: float) -> None:
        self.passed_at = now
        while self._shifts:
            self._shift(*self._shifts.popitem())

    def shape_of(self, job: Job) -> Shape:
        if entry := self.entries.get(job.number):
            return entry.shape
        kind = job.kind if self._interfering and job.kind in self._interfering else None
        request = self._request_of(job)
        if (shape := self._shapes.get(key_of(job, kind, request))) is None:
            shape = Shape(job, self.policy, kind, request)
            self._describe(shape)
        return shape

    def describe_shapes(self) -> None:
        """Updates what each shape knows of the nodes. Call when the installed nodes change."""
        for shape in self._shapes.values():
            if shape.lines:
                self.index.remove(shape)
            self._describe(shape)
            if shape.lines:
                self.index.add(shape)
        self.wake()

    def set_interfering(self, kinds: set[JobKind]) -> None:
        """Gives jobs of these kinds shapes of their own, so that placement can keep them apart."""
        new, self._interfering = kinds - self._interfering, kinds
        for job in [job for job in self.jobs_of({kind.user for kind in new}) if job.kind in new]:
            self.refile(job)
        self.wake()

    def wake(self, shape: Shape | None = None) -> None:
        """Makes the next pass try this shape, or else every shape, on every node."""
        if shape is None:
            self.index.awake = self.index.all
        elif shape.lines:
            self.index.awake |= 1 << shape.slot

    def offer(self, job: Job) -> None:
        """Adds, updates or removes a job's entry. Call whenever it may have become eligible."""
        self._task_counts.count(job)
        entry, record = self.entries.get(job.number), job.record
        if tasks := job.startable_count():
            throttle = job.spec.array and job.spec.array.throttle
            at_once = min(tasks, throttle - job.running) if throttle else tasks
            self._set_tasks(entry or self._add(job), tasks, at_once)
            return
        # A job gains no age while it is not eligible.
        paused = record.held_by or job.held_count or job.early or job.unmet
        if paused and not job.throttled:
            record.queued = None
        self.withdraw(job)

    @contextmanager
    def changing(self, job: Job) -> Iterator[None]:
        """Wraps a cancel, hold, release or alter, and passes its change of work on to later jobs.

        Otherwise a small job could keep a place for a large one, and a mistake would cost for days.
        """
        before, spec, work_s = job.record.queued, job.spec, _waiting_work_s(job)
        yield
        if before is None:
            return
        if job.record.queued and job.spec.account != spec.account:
            self.withdraw(job)
            self.order.enrol(job, self.shape_of(job), self.passed_at)
            self.offer(job)
        elif (job.spec.request, job.spec.walltime_s) != (spec.request, spec.walltime_s):
            before.work_s = self.order.weighted_work_s(job, self.shape_of(job))
        left_s = _waiting_work_s(job) if job.record.queued is before else 0
        if more_s := left_s - work_s:
            # A job that is enrolled from now on sees the change for itself.
            until = self.order.last_turn
            self._shifts[job.record.owner.name] += (before.turn, more_s), (until, -more_s)

    def started(self, job: Job) -> None:
        """Notes that a task has started. An array's next task waits as a separate job would."""
        if job.waiting_count and (queued := job.record.queued):
            queued.backlog_s += queued.work_s
        if not job.startable_count():
            self.withdraw(job)
        elif entry := self.entries.get(job.number):
            self.move(entry, self.order.of(job, entry.shape))
        self.offer(job)

    def withdraw(self, job: Job) -> None:
        """Takes a job out of the queue. Call before its spec changes, and `offer` it after."""
        if entry := self.entries.pop(job.number, None):
            self._set_tasks(entry, 0, 0)
            self.order.count_in(job, 0, -1)
            del self._by_user[job.record.owner.name][job.number]
            line = self._line_of.pop(entry)
            del line.entries[bisect_left(line.entries, entry.order, key=BY_ORDER)]
            self._rank_line(line)

    def refile(self, job: Job) -> None:
        """Re-indexes a job whose eligible nodes have changed. It keeps its due time."""
        if job.number in self.entries:
            self.withdraw(job)
            self.offer(job)

    def revise(self, job: Job) -> None:
        """Applies a job's new expected runtime. It stays at its place in its line."""
        if entry := self.entries.get(job.number):
            entry.length = job.length
            self._rank_line(self._line_of[entry])

    def move(self, entry: Entry, order: Order) -> None:
        """Gives an entry another place, and its job's present length."""
        line = self._line_of[entry]
        del line.entries[bisect_left(line.entries, entry.order, key=BY_ORDER)]
        entry.order, entry.length = self._in_line(entry.job, entry.shape, order), entry.job.length
        insort(line.entries, entry, key=BY_ORDER)
        self._rank_line(line)

    def rank_lines(self) -> None:
        """Applies `rank` to every line again."""
        for line in list(self.lines()):
            self._rank_line(line)

    def hold_back(self, line: Line, limit: object) -> None:
        """Sets a line aside until less is in use under this limit."""
        self._unlist(line)
        self._list_shape(line.shape)
        line.limit = limit
        self._count_at_once(line.shape, -line.at_once)
        self.limited.setdefault(limit, {})[line] = None

    def let_through(self, line: Line) -> None:
        self._forget_limit(line)
        self._count_at_once(line.shape, line.at_once)
        self._rank_line(line)
        self.wake(line.shape)

    def _add(self, job: Job) -> Entry:
        shape, spec, record = self.shape_of(job), job.spec, job.record
        self._shapes[shape.key] = shape
        self._unused_shapes.pop(shape, None)
        now = max(record.submitted_at, spec.begin_at or 0, self.passed_at)
        if record.queued is None:
            if (queued := self.order.enrol(job, shape, now)).urgency:
                self._pass_own_jobs(job, shape, queued)
            if now > record.submitted_at:
                self.unsaved[job.number] = record
        else:
            self.order.last_turn = max(self.order.last_turn, record.queued.turn)
        entry = Entry(job, shape, self._in_line(job, shape, self.order.of(job, shape)), job.length)
        entry.work_s = self.order.work_s(job, shape)
        self.order.count_in(job, 0, 1)
        self.entries[job.number] = self._by_user[record.owner.name][job.number] = entry
        key = Association.of(job), spec.qos, spec.walltime_s, spec.deadline
        if (line := shape.by_key.get(key)) is None:
            line = shape.by_key[key] = Line(shape, key)
            self._lines_of[record.owner.name][line] = None
        self._line_of[entry] = line
        insort(line.entries, entry, key=BY_ORDER)
        if line.entries[0] is entry:
            self._rank_line(line)
        return entry

    def _in_line(self, job: Job, shape: Shape, order: Order) -> Order:
        return order[0] - self.order.runtime_delay_s(job, shape), order[1]

    def _with_runtime(self, entry: Entry) -> Order:
        return entry.order[0] + self.order.runtime_delay_s(entry.job, entry.shape), entry.order[1]

    def _set_tasks(self, entry: Entry, tasks: int, at_once: int) -> None:
        line, more = self._line_of[entry], at_once - entry.at_once
        line.tasks += tasks - entry.tasks
        line.at_once += more
        if line.limit is None:
            self._count_at_once(entry.shape, more)
        self.order.count_in(entry.job, more * entry.work_s)
        entry.tasks, entry.at_once = tasks, at_once

    def _count_at_once(self, shape: Shape, more: int) -> None:
        shape.at_once += more
        if shape.gpu_milli:
            self.gpu_changes[shape] = None

    def _rank_line(self, line: Line) -> None:
        """Puts a line in its place, or removes it, after its first entry may have changed."""
        shape = line.shape
        self._unlist(line)
        if line.entries:
            first = line.entries[0]
            order, before = self.rank(first), (line.order, line.length)
            line.order, line.length = order, first.length
            if line.limit is None:
                insort(shape.lines, line, key=BY_ORDER)
                self._list_shape(shape)
                if line.length[0] < shape.shortest_s:
                    self.index.set_shortest(shape, line.length[0])
                if order < before[0] or line.length < before[1]:
                    self.wake(shape)
            return
        self._forget_limit(line)
        self._list_shape(shape)
        del shape.by_key[line.key], self._lines_of[line.key[0].user][line]
        if not shape.by_key:
            self._unused_shapes[shape] = None
            if len(self._unused_shapes) > _MOST_UNUSED_SHAPES:
                del self._unused_shapes[oldest := next(iter(self._unused_shapes))]
                del self._shapes[oldest.key]

    def _unlist(self, line: Line) -> None:
        lines = line.shape.lines
        position = bisect_left(lines, line.order, key=BY_ORDER)
        if position < len(lines) and lines[position] is line:
            del lines[position]

    def _list_shape(self, shape: Shape) -> None:
        """Brings the index up to date with the shape's first line."""
        if not shape.lines:
            if shape.slot >= 0:
                self.index.remove(shape)
                self.fillers.pop(shape, None)
        elif shape.slot < 0:
            shape.order, shape.shortest_s = shape.lines[0].order, shape.lines[0].length[0]
            self.index.add(shape)
            if shape.may_fill:
                self.fillers[shape] = True
        elif shape.order != shape.lines[0].order:
            self.index.move(shape, shape.lines[0].order)

    def _forget_limit(self, line: Line) -> None:
        if line.limit is not None:
            del self.limited[line.limit][line]
            if not self.limited[line.limit]:
                del self.limited[line.limit]
            line.limit = line.misplaced = None

    def _oldest_of(self, user: str) -> list[Entry]:
        return list(islice(self._by_user[user].values(), _MOST_MOVED))

    def _shift(self, user: str, shifts: list[tuple[float, float]]) -> None:
        """Adds each amount of work to the backlog of the user's jobs that have a later turn."""
        shifts.sort()
        totals_s = list(accumulate((work_s for _, work_s in shifts), initial=0.0))
        for entry in self._oldest_of(user):
            job, due = entry.job, entry.order[0]
            queued = job.record.queued
            if queued and (work_s := totals_s[bisect_left(shifts, (queued.turn,))]):
                queued.backlog_s = max(0, queued.backlog_s + work_s)
                self.move(entry, self.order.of(job, entry.shape))
                if abs(entry.order[0] - due) > _WORTH_SAVING_S:
                    self.unsaved[job.number] = job.record

    def _pass_own_jobs(self, job: Job, shape: Shape, queued: Queued) -> None:
        """Gives a job with a deadline the place of its owner's first job that is less urgent."""
        now = self.passed_at
        passed = [
            other
            for entry in self._oldest_of(job.record.owner.name)
            if entry.shape.priority == shape.priority
            and not 0 <= entry.job.latest_start - now <= job.latest_start - now
            and (other := entry.job.record.queued)
        ]
        # Each takes the age of the next and waits for this job, so their owner gains nothing.
        for other in sorted(passed, key=lambda each: -each.turn):
            queued.since, other.since = other.since, queued.since
            queued.use_s, other.use_s = other.use_s, queued.use_s
            queued.backlog_s, queued.turn = other.backlog_s, math.nextafter(other.turn, -math.inf)
        if passed:
            self._shift(job.record.owner.name, [(queued.turn, _waiting_work_s(job))])


def _waiting_work_s(job: Job) -> float:
    """Returns the work of the job's waiting tasks that its owner's later jobs wait for."""
    if job.record.queued is None or job.record.held_by or not job.waiting_count:
        return 0
    throttle = job.spec.array and job.spec.array.throttle
    return job.record.queued.work_s * min(job.ready_count, throttle or math.inf)
