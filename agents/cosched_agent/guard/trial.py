"""Pauses some neighbours in short blocks, until it is clear whether the owner recovers.

Each switch gives one contrast, between the blocks on either side of it. So a change of the
owner's own phase spoils one contrast, and a drift cancels between a pause and the resumption.
"""

from enum import Enum, auto
from itertools import chain, cycle
from math import sqrt
from statistics import fmean

from cosched_agent.guard.robust import level, student, trimmed

# Paused and running by turns. The lengths are uneven so that no cycle of the owner's keeps step
# with them: the first five are the shortest run that no square wave of period 2 to 12 s matches.
_OPENING_S = (2, 2, 2, 3, 4)
_LATER_S = (3, 3, 5, 4, 4, 3, 6, 5, 3, 4, 5, 3, 4)
# A rate may lag by a second, so one counts only if the last came about that long after the switch.
_SETTLE_S = 0.75
_STEP_JITTER_S = 0.25
_BUDGET_S = 60.0
# In gaps between an owner's reports: a block needs two, and a trial six paused blocks.
_BUDGET_GAPS = 12
LONGEST_GAP_S = 15.0
# How sure, in normal deviations, that there is a recovery, and that it is on one side of the bar.
_EFFECT_Z = 2.8
_BAR_Z = 1.3
_LAST_LOOK_Z = 2.2
# A slowdown within this of the bar may be taken for one below it.
_TOLERANCE = 0.05


class Finding(Enum):
    RECOVERS = auto()
    NO_RECOVERY = auto()
    TOO_NOISY = auto()
    NO_SIGNAL = auto()


class Trial:
    def __init__(self, now: float, bar: float, gap_s: float, rate: float | None = None) -> None:
        """`gap_s` is the usual time between two rates. Given the last one, it pauses at once."""
        self.paused = rate is not None
        self.slowdown = 0.0
        self._bar = bar
        self._gap_s = gap_s
        self._lengths_s = chain([] if self.paused else [2], _OPENING_S, cycle(_LATER_S))
        self._contrasts: list[float] = []
        self._means: dict[bool, list[float]] = {False: [], True: []}
        self._previous = rate
        self._paused_s = 0.0
        self._empty_blocks = 0
        self._begin_block(now)

    def rate_while(self, paused: bool) -> float:
        return level(self._means[paused] or [0.0])

    def step(self, now: float, rate: float | None) -> Finding | None:
        elapsed_s = now - self._since
        # After that, the pause has lifted by itself.
        if rate is not None and elapsed_s <= self.at_most_s:
            if self._settled:
                self._rates.append(rate)
            self._settled = elapsed_s >= _SETTLE_S
        complete = self._rates and elapsed_s >= self._length_s - _STEP_JITTER_S
        if not complete and elapsed_s < self.at_most_s - 1:
            return None
        self._end_block(elapsed_s)
        finding = self._decide()
        if finding is None:
            self.paused = not self.paused
            self._begin_block(now)
        return finding

    def _begin_block(self, now: float) -> None:
        self._since = now
        self._length_s = next(self._lengths_s)
        self.at_most_s = self._length_s + 3 * self._gap_s + 1
        self._rates: list[float] = []
        self._settled: bool = False

    def _end_block(self, elapsed_s: float) -> None:
        if self.paused:
            self._paused_s += min(elapsed_s, self.at_most_s)
        mean = fmean(self._rates) if self._rates else None
        self._empty_blocks = self._empty_blocks + 1 if mean is None else 0
        if mean is not None:
            self._means[self.paused].append(mean)
            if self._previous is not None:
                gain = mean - self._previous if self.paused else self._previous - mean
                self._contrasts.append(gain and gain / max(mean, self._previous))
        self._previous = mean

    def _decide(self) -> Finding | None:
        count = len(self._contrasts)
        spent = self._paused_s >= max(_BUDGET_S, _BUDGET_GAPS * self._gap_s)
        if self._empty_blocks >= 3 or (spent and count < len(_OPENING_S)):
            return Finding.NO_SIGNAL
        if count < len(_OPENING_S):
            return None
        # While there are few, every contrast must agree.
        cut = (count - 4) // 4
        self.slowdown, error = trimmed(self._contrasts, cut)
        # Successive contrasts share a block, so only half of them are independent.
        error *= sqrt(2)
        freedom = max(2, (count - 2 * cut) * 2 / 3 - 1)

        def doubt(z: float) -> float:
            return student(z, freedom) * error

        excess = self.slowdown - self._bar
        if self.slowdown > doubt(_EFFECT_Z) and excess > doubt(_BAR_Z):
            return Finding.RECOVERS
        if excess <= 0 and excess + doubt(_BAR_Z) < _TOLERANCE:
            return Finding.NO_RECOVERY
        if not spent:
            return None
        if excess <= 0:
            return Finding.NO_RECOVERY
        return Finding.RECOVERS if self.slowdown > doubt(_LAST_LOOK_Z) else Finding.TOO_NOISY
