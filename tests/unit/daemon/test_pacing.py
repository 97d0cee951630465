"""How long the daemon lets agents' messages gather after a turn."""

import pytest

from cosched.protocol import link
from cosched_daemon.pacing import Pacing
from support.model import ADA

BEAT, RELAY = link.Heartbeat(1), link.Relay("ticket", ADA.user, b"")


@pytest.mark.parametrize(
    ("messages", "calls", "nodes", "wait_ms"),
    [
        ([BEAT], 1, 399, 0),
        ([BEAT], 0, 2000, 5),
        ([BEAT], 0, 50_000, 20),
        ([], 1, 10_000, 20),
        ([], 0, 10_000, 0),
        ([BEAT] * 512, 0, 10_000, 0),
        ([BEAT, RELAY], 0, 10_000, 0),
    ],
)
def test_only_a_large_cluster_waits_and_not_when_idle_or_behind(messages, calls, nodes, wait_ms):
    pacing = Pacing()
    pacing.submitted()
    pacing.received(messages, calls, nodes, 0)
    assert pacing.wait_ms == wait_ms
    pacing.submitted()
    assert pacing.wait_ms == max(1, wait_ms)


@pytest.mark.parametrize(("later_s", "wait_ms"), [(0.01, 5), (1, 20), (-3600, 20)])
def test_a_series_of_relayed_calls_is_kept_waiting_less(later_s, wait_ms):
    pacing = Pacing()
    pacing.received([RELAY], 0, 10_000, 5000)
    pacing.received([BEAT], 0, 10_000, 5000 + later_s)
    assert pacing.wait_ms == wait_ms
