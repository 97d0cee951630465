"""A few seeds of fuzz.py. `make fuzz` runs it for longer."""

import random

import pytest

from operations import fuzz


@pytest.mark.parametrize(("target", "seeds"), [("daemon", 20), ("agent", 30), ("unix_socket", 8)])
def test_hostile_input_finds_no_crash_and_no_abandoned_turn(target, seeds):
    fuzz.counts.clear()
    for seed in range(seeds):
        fuzz.run(target, random.Random(seed))
    # Or it would test only the first check of each message.
    assert fuzz.counts["accepted"] + fuzz.counts["answered"] > fuzz.counts["messages"] / 4
