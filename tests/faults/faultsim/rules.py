"""The site's rules that every fourth seed runs under, and the checks of them."""

from collections import Counter, namedtuple

from msgspec.structs import replace

from cosched.config.settings import AccountSettings, ReservationSettings, SumLimits
from cosched.model.job import State
from faults.faultsim.timeline import EPOCH
from faults.faultsim.truth import require

_LICENSES, _MOST_JOBS = 2, 3
# In seconds of one core or GPU.
_BUDGET_S = 60
# n0 is kept from every job for this span.
_OPENS, _CLOSES = EPOCH + 6, EPOCH + 8


# A job whose script has ended, and whose other nodes are being cleared, no longer counts as one.
_Running = namedtuple("_Running", "attempt spec held has_script walltime_s")


class Rules:
    """They are checked in what is stored, so no lost or repeated commit may lose count."""

    def __init__(self, timeline, users):
        self._timeline, self._users = timeline, users
        self._specs, self._running = {}, {}
        # By attempt: the least that it can have been billed.
        self._billed_s = Counter()
        self._budget_s = _BUDGET_S

    def added_to(self, settings):
        account = AccountSettings(
            name="lab",
            users=tuple(user.name for user in self._users),
            budget=_BUDGET_S / 3600,
            total=SumLimits(jobs=_MOST_JOBS),
        )
        window = ReservationSettings(
            name="window", nodes="n0", start=_OPENS, duration=_CLOSES - _OPENS, maintenance=True
        )
        licenses = {"matlab": _LICENSES}
        return replace(settings, accounts=(account,), licenses=licenses, reservations=(window,))

    def applied_to(self, spec):
        licenses = (("matlab", self._timeline.rng.choice((0, 1, 2))),)
        spec = replace(spec, walltime_s=spec.walltime_s or 10)
        return replace(spec, licenses=licenses) if licenses[0][1] and not spec.filler else spec

    def lift_budget(self):
        """Returns the key that lets the jobs which wait for the budget drain."""
        self._budget_s = float("inf")
        return "budget=none"

    def committed(self, effects):
        self._specs |= {number: record.spec for number, record in effects.jobs.items()}
        started = []
        for task in effects.tasks.values():
            before = self._running.pop(task.id, None)
            if task.state is State.RUNNING:
                spec, has_script = self._specs[task.id.job], task.shares[0].node in task.occupied
                self._running[task.id] = _Running(
                    task.attempt, spec, _held(task), has_script, task.walltime_s(spec)
                )
                started += [task] if not before or before.attempt != task.attempt else []
            elif task.state is State.COMPLETED and before and before.spec.account:
                ran_s = task.ended_at - task.started_at - task.frozen_s
                if len(task.shares) == 1:
                    self._billed_s[task.attempt] = before.held * min(ran_s, before.walltime_s)
        for task in started:
            self._check(task, self._specs[task.id.job])

    def _check(self, task, spec):
        running = self._running.values()
        if spec.licenses:
            self._timeline.note("start with a license", task.attempt)
            held = sum(count for each in running for _, count in each.spec.licenses)
            require(held <= _LICENSES, "licenses", "{} licenses are in use", held)
        if any(share.node == "n0" for share in task.shares):
            apart = task.started_at + spec.walltime_s <= _OPENS or task.started_at >= _CLOSES
            require(apart, "reservation", "{} runs into the window", task.attempt)
        if spec.account:
            self._timeline.note("start under a budget", task.attempt)
            charged = [each for each in running if each.spec.account]
            jobs = sum(each.has_script for each in charged)
            require(jobs <= _MOST_JOBS, "limit", "{} jobs run", jobs)
            spent_s = self._billed_s.total() + sum(e.held * e.walltime_s for e in charged)
            require(spent_s <= self._budget_s + 0.01, "budget", "{} s are spent", spent_s)


def _held(task):
    """Cores and GPUs, on the nodes that it has not left."""
    shares = (share for share in task.shares if share.node in task.occupied)
    return sum(len(share.cores) + sum(share.gpu_milli.values()) / 1000 for share in shares)
