"""Decides how long agents' messages gather after a turn, to share the next one's pass and commit.

A command on the daemon's own socket ends that wait at once. A relayed one cannot, since it comes
among the agents' messages.
"""

import math
from collections.abc import Sequence

from cosched.protocol import link

# A program that submits in a loop sends its next job within this time. Delaying agents' messages
# that long lets them share that job's commit, instead of holding it up with one of their own.
_NEXT_SUBMIT_MS = 1
# The wait grows with the cluster, as the number of messages does.
_NODES_PER_MS, _LONGEST_MS = 400, 20
# A relayed call is often one of a series, so the waits are shorter for a while.
_SERIES_S, _LONGEST_IN_SERIES_MS = 0.05, 5
# This many messages are worth a turn, and more may be waiting.
_FULL_BATCH = 200


class Pacing:
    def __init__(self) -> None:
        self.wait_ms = 0
        self._relayed_at = -math.inf

    def received(self, messages: Sequence[link.Upward], calls: int, nodes: int, now: float) -> None:
        """Begin a turn, which has this many calls from the daemon's own socket."""
        self.wait_ms = 0
        if any(type(message) is link.Relay for message in messages):
            self._relayed_at = now
        elif (messages or calls) and len(messages) < _FULL_BATCH:
            in_series = 0 <= now - self._relayed_at < _SERIES_S
            longest_ms = _LONGEST_IN_SERIES_MS if in_series else _LONGEST_MS
            self.wait_ms = min(nodes // _NODES_PER_MS, longest_ms)

    def submitted(self) -> None:
        """Note that a submit on the daemon's own socket has been answered."""
        self.wait_ms = max(self.wait_ms, _NEXT_SUBMIT_MS)
