"""What is stored for reports stays bounded, and keeps its totals."""

import random

import pytest

from cosched.core.trail import MAX_HOLDINGS, MAX_SPANS, Accrual, Holding, PastAttempt, Trail


def test_a_steady_rate_is_one_span_and_time_is_not_counted_twice():
    accrual = Accrual()
    for second in range(1, 1000):
        accrual.add("gpu0", 0, second, 0.25)
    assert accrual.spans() == [(0, 999, 249.75)]


def test_thinning_keeps_the_total_and_roughly_the_time():
    rng, accrual, first_half, total = random.Random(1), Accrual(), 0, 0
    for start in range(0, 100_000, 10):
        accrual.add("n1", start, start + 5, rate := rng.randint(1, 4))
        first_half += 5 * rate * (start < 50_000)
        total += 5 * rate
    assert len(accrual.spans()) <= MAX_SPANS + 1
    assert sum(span.amount for span in accrual.spans()) == total
    assert sum(s.within(0, 50_000) for s in accrual.spans()) == pytest.approx(first_half, rel=0.01)


def test_the_shortest_attempts_are_forgotten_but_never_the_first():
    trail, wide = Trail(), (Holding("n", 1, 0),) * (MAX_HOLDINGS // 3)
    for start, seconds in enumerate((1, 50, 2, 40, 30)):
        trail.add_attempt(PastAttempt(100 * start, 100 * start + seconds, wide))
    assert [attempt.started_at for attempt in trail.attempts] == [0, 100, 300]
