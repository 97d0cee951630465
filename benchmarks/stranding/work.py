"""What a job does: short sleeps, chained through a checksum.

Sleeping keeps the pace independent of how many real cores there are. A stopped process takes no
steps, so a pause costs it what it would cost a real computation.
"""

import hashlib
import json
import sys
import time

STEP_S = 0.05
# Far more than a step, so that a busy machine is not mistaken for a pause.
PAUSE_S = 0.5


def link(checksum: str) -> str:
    return hashlib.sha256(checksum.encode()).hexdigest()


def expected(name: str, steps: int) -> str:
    checksum = name
    for _ in range(steps):
        checksum = link(checksum)
    return checksum


def main(name: str, steps: int) -> None:
    checksum, pauses, last = name, [], time.time()
    for _ in range(steps):
        time.sleep(STEP_S)
        checksum, now = link(checksum), time.time()
        if now - last > PAUSE_S:
            pauses.append((last, now))
        last = now
    print(json.dumps({"checksum": checksum, "pauses": pauses, "ended_at": last}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
