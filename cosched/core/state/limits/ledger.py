"""Counts what is in use under each limit, and finds the limit that a job would exceed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from cosched.base.units import format_time, plural
from cosched.core.state.fairshare import FairShare
from cosched.core.state.job import Job
from cosched.core.state.limits.budgets import Budgets, hourly_cost, month_of
from cosched.core.state.limits.guarantees import Guarantees
from cosched.core.state.limits.sizes import Size
from cosched.core.state.node import NodeAllocation
from cosched.model.hardware import Hardware, model_matches
from cosched.model.limits import Counted, Limit, in_words
from cosched.model.policy import Policy
from cosched.model.reason import Reason
from cosched.model.request import WHOLE_GPU, whole_gpus
from cosched.model.spec import JobSpec

_REASONS = {
    "queue": Reason.QUEUE_LIMIT,
    "QOS": Reason.QOS_LIMIT,
    "account": Reason.ACCOUNT_LIMIT,
    "user": Reason.USER_LIMIT,
}
_FIELDS = {"cores": 0, "gpus": 1, "nodes": 2, "memory_mib": 3, "jobs": 4}
_NOTHING = (0,) * len(Size._fields)
_MOST_REMEMBERED = 100_000
# Sums of billed hours are floats.
_ROUNDING_H = 1e-6
# Keys of `Queue.limited`, beside each `Tally`, and the names of accounts for their budgets.
_GUARANTEES, PLACEMENT = ("guarantees",), ("placement",)


class Tally(NamedTuple):
    """The jobs that a limit counts together: a carrier's, or one user's of those."""

    kind: str
    name: str
    user: str | None = None


class Reached(NamedTuple):
    """What keeps a job from starting, although there may be room for it."""

    # What is counted under it. This goes into `Queue.eased` when that count falls.
    key: Hashable
    reason: Reason
    # A few words, for a job list, and a sentence for `why`.
    text: str
    sentence: str
    limit: Limit | None = None


class _Cap(NamedTuple):
    """A limit on one field of `Size`, in that field's units, with the live count under it."""

    tally: Tally
    limit: Limit
    used: Sequence[int]
    field: int
    most: int


class Applicable(NamedTuple):
    """The rules that apply to one user's jobs in one account, queue and QOS."""

    limits: tuple[tuple[Tally, Limit], ...]
    caps: tuple[_Cap, ...]
    running: tuple[Tally, ...]
    submitted: tuple[Tally, ...]
    # Its account and those above it, and those of them that have a budget.
    accounts: tuple[str, ...]
    budgeted: tuple[str, ...]
    barred: Reached | None

    def tightest(self, what: Counted) -> int | None:
        return min((limit.most for _, limit in self.limits if limit.what == what), default=None)


_NO_RULES = Applicable((), (), (), (), (), (), None)


class _Holding(NamedTuple):
    rules: Applicable
    size: Size
    month: int
    hours: float
    firm: bool


class Ledger:
    """Valid for one policy. `Cluster` tells it of every allocation, and of every job's changes."""

    def __init__(self, policy: Policy, fair_share: FairShare) -> None:
        self._policy, self._fair_share = policy, fair_share
        carriers = (policy.queues, policy.qos, policy.accounts, policy.users)
        limits = [limit for each in carriers for rules in each.values() for limit in rules.limits]
        # A site without rules pays nothing for them.
        stopped = any(rules.stopped for rules in policy.queues.values())
        self.active = bool(limits or stopped or policy.accounts or policy.users)
        self.budgets, self.guarantees = Budgets(fair_share), Guarantees(policy)
        self._counts_submitted = any(limit.what == "submitted" for limit in limits)
        self.counts_jobs = self._counts_submitted or bool(self.guarantees.milli)
        # `Cluster` keeps these current.
        self.month, self.now = 0, 0.0
        self.gpu_models: tuple[str, ...] = ()
        self._rules: dict[Hashable, Applicable] = {}
        self._running: defaultdict[Tally, list[int]] = defaultdict(lambda: list(_NOTHING))
        # The tallies whose counts or budgets have changed, for `TopJobs` to read.
        self.changed: set[Tally] = set()
        self._allocs: dict[NodeAllocation, _Holding] = {}
        self._submitted: Counter[Tally] = Counter()
        self._jobs: dict[int, tuple[tuple[Tally, ...], int]] = {}

    def rules_for(self, user: str, spec: JobSpec) -> Applicable:
        return self.applicable(user, spec.account, spec.queue, spec.qos)

    def applicable(
        self, user: str, account: str | None, queue: str | None, qos: str | None
    ) -> Applicable:
        if not self.active:
            return _NO_RULES
        if (rules := self._rules.get(key := (user, account, queue, qos))) is None:
            if len(self._rules) >= _MOST_REMEMBERED:
                self._rules.clear()
            rules = self._rules[key] = self._find_rules(*key)
        return rules

    def running(self, tally: Tally) -> Size:
        return Size(*self._running.get(tally) or _NOTHING)

    def count_job(self, job: Job) -> None:
        """Call after any change to the job."""
        if self.guarantees.milli:
            self.guarantees.count_waiting(job)
        if self._counts_submitted:
            tallies, tasks = self._jobs.pop(job.number, ((), 0))
            for tally in tallies:
                self._submitted[tally] -= tasks
            if tasks := job.waiting_count + job.running:
                tallies = self.rules_for(job.record.owner.name, job.spec).submitted
                self._jobs[job.number] = tallies, tasks
                for tally in tallies:
                    self._submitted[tally] += tasks

    def submitted_beside(self, tally: Tally, number: int) -> int:
        """Counts the tasks that wait or run, but for those of this job."""
        tallies, tasks = self._jobs.get(number, ((), 0))
        return self._submitted[tally] - tasks * (tally in tallies)

    def admit(self, alloc: NodeAllocation, hardware: Hardware) -> None:
        job, share, task = alloc.job, alloc.share, alloc.task
        rules, month, hours = self.rules_for(job.record.owner.name, job.spec), 0, 0.0
        is_first, gpu_milli = share.node == task.shares[0].node, sum(share.gpu_milli.values())
        if rules.accounts:
            month = month_of(task.started_at or 0)
            cost = hourly_cost(self._policy.rates_in(job.spec.queue), share, hardware)
            longest_s = alloc.walltime_s or self._reserved_s(job.spec, task.started_at or 0)
            hours = cost * (longest_s or job.expected_s) / 3600
        size = Size(len(share.cores), gpu_milli, 1, share.memory_mib, is_first)
        self._allocs[alloc] = _Holding(rules, size, month, hours, not job.spec.preemptible)
        self._count(self._allocs[alloc], 1)

    def budget_shortfall(
        self, allocs: Sequence[tuple[NodeAllocation, Hardware]], walltime_s: int
    ) -> str | None:
        """Says which budget could not cover these running allocations with this walltime."""
        more_h: defaultdict[tuple[str, int], float] = defaultdict(float)
        for alloc, hardware in allocs if self.active else ():
            held, rates = self._allocs[alloc], self._policy.rates_in(alloc.job.spec.queue)
            hours = hourly_cost(rates, alloc.share, hardware) * walltime_s / 3600
            for name in held.rules.budgeted:
                more_h[name, held.month] += hours - held.hours
        for (name, month), hours in more_h.items():
            left_h = self.budgets.left_h(name, self._policy.accounts[name], month)
            if hours > left_h + _ROUNDING_H:
                return (
                    f"the longer walltime may cost {_hours(hours)} more, and the budget of account "
                    f"{name} has {_hours(left_h)} left"
                )
        return None

    @contextmanager
    def supposing(self) -> Iterator[Callable[[Job, Size], None]]:
        """Gives a function that counts one more task as running, until the block ends."""
        holdings, changed = [], self.guarantees.changed.copy()

        def suppose(job: Job, size: Size) -> None:
            if self.active:
                rules = self.rules_for(job.record.owner.name, job.spec)
                hours = self._most_cost_h(job.spec, size) if rules.budgeted else 0
                holdings.append(_Holding(rules, size, self.month, hours, not job.spec.preemptible))
                self._count(holdings[-1], 1)

        try:
            yield suppose
        finally:
            for holding in holdings:
                self._count(holding, -1)
            self.guarantees.changed = changed

    def dismiss(self, alloc: NodeAllocation) -> tuple[Hashable, ...]:
        """Returns the keys under which less is now in use."""
        keys = self.keys_of(alloc)
        self._count(self._allocs.pop(alloc), -1)
        return keys

    def keys_of(self, alloc: NodeAllocation) -> tuple[Hashable, ...]:
        """Returns the keys that a running job counts under."""
        counted = self._allocs[alloc]
        frees_gpus = counted.firm and counted.size.gpu_milli > 0
        return *counted.rules.running, *counted.rules.budgeted, *[_GUARANTEES] * frees_gpus

    def still_holds(self, key: Hashable, user: str, spec: JobSpec, size: Size) -> bool:
        """Whether a job is still at this limit. It is quicker than `reached`."""
        if key == _GUARANTEES:
            return not self.leaves_guarantees(spec, size)
        rules = self.rules_for(user, spec)
        if isinstance(key, Tally):
            return any(
                cap.tally == key and cap.used[cap.field] + size[cap.field] > cap.most
                for cap in rules.caps
                if size[cap.field]
            )
        if isinstance(key, str) and key in rules.budgeted:
            return self._most_cost_h(spec, size) > self._left_h(key) + _ROUNDING_H
        return rules.barred is not None and rules.barred.key == key

    def reached(self, user: str, spec: JobSpec, size: Size) -> Reached | None:
        """Returns what one more task of this size would exceed."""
        rules = self.rules_for(user, spec)
        if rules.barred:
            return rules.barred
        for tally, limit, used, field, most in rules.caps:
            if size[field] and used[field] + size[field] > most:
                return _at_limit(tally, limit, used[field])
        if rules.budgeted and (reached := self._over_budget(rules, spec, size)):
            return reached
        if not self.leaves_guarantees(spec, size):
            sentence = (
                "the GPUs that it needs are guaranteed to other accounts. Only a job that is "
                "--preemptible may borrow those"
            )
            return Reached(_GUARANTEES, Reason.GPU_GUARANTEE, "GPUs guaranteed", sentence)
        return None

    def leaves_guarantees(self, spec: JobSpec, size: Size, *, idle: bool = False) -> bool:
        if spec.preemptible or not (size.gpu_milli and self.guarantees.milli):
            return True
        total = int(self._fair_share.totals[1])
        return self.guarantees.admits_firm(spec.account, size.gpu_milli, total, idle=idle)

    def _over_budget(self, rules: Applicable, spec: JobSpec, size: Size) -> Reached | None:
        cost_h = self._most_cost_h(spec, size)
        for name in rules.budgeted:
            if cost_h > (left_h := self._left_h(name)) + _ROUNDING_H:
                account = self._policy.accounts[name]
                _, running_h, renews_at = self.budgets.balance(name, account, self.month)
                sentence = f"it may cost {_hours(cost_h)}, and the budget of account {name} has "
                sentence += f"{_hours(left_h)} left"
                if running_h > _ROUNDING_H:
                    sentence += f", beside {_hours(running_h)} set aside for running jobs"
                if renews_at:
                    sentence += f". The budget is renewed at {format_time(renews_at)}"
                return Reached(name, Reason.BUDGET, f"budget of {name}", sentence)
        return None

    def _left_h(self, name: str) -> float:
        return self.budgets.left_h(name, self._policy.accounts[name], self.month)

    def _most_cost_h(self, spec: JobSpec, size: Size) -> float:
        """Prices the whole walltime, on the dearest model of GPU that the job might get."""
        rates = self._policy.rates_in(spec.queue)
        cost = rates.core * (size.cores + size.spare_threads)
        cost += rates.memory_gib * size.memory_mib / 1024
        if size.gpu_milli:
            wanted = {group.gpu_model for group in spec.request.groups if group.gpus}
            models = (
                model
                for model in (self.gpu_models if rates.gpu_models else ())
                if any(not each or model_matches(each, model) for each in wanted)
            )
            cost += size.gpus * max(map(rates.of_gpu, models), default=rates.gpu)
        # Only a job that was queued before its account had a budget can lack both.
        return cost * (spec.walltime_s or self._reserved_s(spec, self.now) or 3600) / 3600

    def _reserved_s(self, spec: JobSpec, at: float) -> float:
        """Returns how long the job's reservation lets it run, if it starts then or soon after."""
        reservation = self._policy.reservations.get(spec.reservation or "")
        span = reservation.span_after(at) if reservation else None
        return span[1] - max(at, span[0]) if span else 0

    def _count(self, counted: _Holding, sign: int) -> None:
        rules, size = counted.rules, counted.size
        self.changed.update(rules.running)
        for tally in rules.running:
            used = self._running[tally]
            for field, amount in enumerate(size):
                used[field] += sign * amount
        self.budgets.hold(rules.accounts, counted.month, sign * counted.hours)
        if size.gpu_milli and self.guarantees.milli:
            self.guarantees.count_running(rules.accounts, sign * size.gpu_milli, firm=counted.firm)

    def _find_rules(
        self, user: str, account: str | None, queue: str | None, qos: str | None
    ) -> Applicable:
        policy, accounts = self._policy, self._policy.account_path(account)
        limits = tuple(self._limits_of(user, accounts, policy.limiting_queue(queue), qos or ""))
        shown = (Tally("account", name) for name in accounts)
        caps = tuple(self._cap(tally, limit) for tally, limit in limits if limit.what in _FIELDS)
        running = (cap.tally for cap in caps if cap.limit.scope != "per_job")
        bars = [(f"account {name}", policy.accounts[name].barred) for name in accounts]
        if user in policy.users:
            bars.append((f"user {user}", policy.users[user].barred))
        barred = (
            Reached((who,), Reason.BARRED, "barred", f"{who} is barred from running jobs: {why}")
            for who, why in bars
            if why
        )
        stopped = None
        if why := policy.queue(queue).stopped:
            sentence = f"queue {queue} is stopped: {why}"
            stopped = Reached((f"queue {queue}",), Reason.QUEUE_STOPPED, "queue stopped", sentence)
        return Applicable(
            limits,
            caps,
            tuple(dict.fromkeys([*running, *shown])),
            tuple({tally for tally, limit in limits if limit.what == "submitted"}),
            accounts,
            tuple(name for name in accounts if policy.accounts[name].budget_h is not None),
            next(barred, stopped),
        )

    def _cap(self, tally: Tally, limit: Limit) -> _Cap:
        used = _NOTHING if limit.scope == "per_job" else self._running[tally]
        most = limit.most * (WHOLE_GPU if limit.what == "gpus" else 1)
        return _Cap(tally, limit, used, _FIELDS[limit.what], most)

    def _limits_of(
        self, user: str, accounts: tuple[str, ...], queue: str, qos: str
    ) -> Iterator[tuple[Tally, Limit]]:
        policy = self._policy
        for kind, name, carrier in (
            ("queue", queue, policy.queue(queue)),
            ("QOS", qos, policy.qos.get(qos)),
            *(("account", name, policy.accounts[name]) for name in accounts),
            ("user", user, policy.users.get(user)),
        ):
            for limit in carrier.limits if carrier else ():
                yield Tally(kind, name, user if limit.scope == "per_user" else None), limit


def allowance(tally: Tally, limit: Limit) -> str:
    """Words a limit, as in "queue short allows a user 4 cores at a time"."""
    whom = {"per_job": "a job ", "per_user": "a user ", "total": ""}[limit.scope]
    amount = in_words(limit.what, limit.most)
    if limit.scope != "per_job":
        amount += " waiting or running" if limit.what == "submitted" else " at a time"
    if tally.kind == "user":
        return f"user {tally.name} is allowed {amount}" + " for a job" * (limit.scope == "per_job")
    return f"{tally.kind} {tally.name} allows {whom}{amount}"


def _at_limit(tally: Tally, limit: Limit, used: int) -> Reached:
    sentence = allowance(tally, limit)
    if used:
        amount = whole_gpus(used) if limit.what == "gpus" else used
        sentence += f", with {in_words(limit.what, amount)} running now"
    return Reached(tally, _REASONS[tally.kind], f"{tally.kind} limit", sentence, limit)


def _hours(hours: float) -> str:
    return plural(round(hours, 2), "billed hour")
