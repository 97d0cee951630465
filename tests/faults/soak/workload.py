"""A seeded mix of jobs, and the program with which one user submits a part of it.

Every job appends what it does to one file, under a name that it was given before its submit. So the
verdict rests on nothing that the scheduler says.
"""

import os
import random
import sys
import time
from pathlib import Path
from typing import NamedTuple

from cosched.client.client import OUTAGE_S, Client
from cosched.model.payload import Payload
from cosched.model.request import ChunkGroup, Request
from cosched.model.spec import ArraySpec, JobSpec
from cosched.protocol import calls
from cosched.protocol.views import Submitted

DIARY = "diary"
# Nothing is submitted while this file exists.
HOLD = "hold"
# Every job writes its name to a file in each of these, which no other job may see.
PRIVATE_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
ACCOUNT, RESERVATION, RESERVED_NODE = "lab", "course", "n3"
# The budget covers one job's walltime at a time.
BUDGET_H, _BUDGETED_WALLTIME_H = 150, 100
# The records that a job with steps must have: number, name, state and exit code.
STEPS = [(0, "good", "completed", 0), (1, "bad", "failed", 3)]
_MOST_WAITING = 150
_WEIGHTS = {
    "short": 640,
    "failing": 60,
    "detaching": 60,
    "array": 20,
    "long": 40,
    "gpu": 60,
    "filler": 60,
    "wide": 20,
    "stepping": 15,
    "budgeted": 15,
    "reserved": 20,
}
_SCRIPT = """\
#!/bin/sh
me="{name}/$COSCHED_ARRAY_INDEX $COSCHED_ATTEMPT"
note() {{ echo "$1 $me $2" >> {diary}; }}
note start "$(id -un)"
for mark in {marks}; do [ -e $mark ] && note shared $mark; echo "$me" > $mark; done
{body}
for mark in {marks}; do read -r found < $mark; [ "$found" = "$me" ] || note changed $mark; done
note end
exit {exit_code}
"""


class Order(NamedTuple):
    name: str
    kind: str
    group: ChunkGroup
    body: str = ""
    exit_code: int = 0
    array_size: int = 0

    @property
    def tasks(self):
        """As they call themselves in the diary."""
        return [f"{self.name}/{index}" for index in range(self.array_size) or [""]]

    def call(self):
        budgeted, reserved = self.kind == "budgeted", self.kind == "reserved"
        # Only walltimes can give a frozen job its return.
        walltime_s = 600 if self.group.gpus or reserved else None
        spec = JobSpec(
            name=self.name,
            request=Request(groups=(self.group,)),
            array=ArraySpec(((0, self.array_size - 1, 1),)) if self.array_size else None,
            filler=self.kind == "filler",
            freezable=True,
            walltime_s=3600 * _BUDGETED_WALLTIME_H if budgeted else walltime_s,
            account=ACCOUNT if budgeted else None,
            reservation=RESERVATION if reserved else None,
            workdir=os.getcwdb(),
        )
        files = " ".join(map(str, marks(Path.cwd())))
        script = _SCRIPT.format(diary=DIARY, marks=files, **self._asdict()).encode()
        return calls.Submit(self.name, spec, Payload(script=script, environment=dict(os.environb)))


def marks(work):
    """The names are this soak's own, in case a job does reach the machine's folders."""
    return [Path(folder, f"{work.parent.name}-mark") for folder in PRIVATE_FOLDERS]


def orders(seed, jobs):
    """An array's tasks count as a job each."""
    rng, made = random.Random(seed), []
    # One of each kind comes first, so that even a tiny run has them all.
    unseen = list(_WEIGHTS)
    while jobs:
        kind = unseen.pop() if unseen else rng.choices(*zip(*_WEIGHTS.items(), strict=True))[0]
        made.append(_order(f"{kind}{len(made)}", kind, rng, jobs))
        jobs -= len(made[-1].tasks)
    return made


def _order(name, kind, rng, most_tasks):
    def order(body="", exit_code=0, array_size=0, **size):
        return Order(name, kind, ChunkGroup(memory_mib=256, **size), body, exit_code, array_size)

    match kind:
        case "failing":
            return order(exit_code=rng.randint(1, 100))
        case "detaching":
            return order("setsid sleep 100000 &")
        case "array":
            return order(array_size=min(most_tasks, rng.randint(2, 40)))
        case "long":
            return order(f"sleep {rng.uniform(2, 6):.1f}", cores=rng.randint(2, 6))
        case "gpu":
            return order(f"sleep {rng.uniform(0, 0.5):.2f}", gpus=1, cores=rng.randint(1, 4))
        case "filler":
            # An earlier attempt that still lived would hold the lock.
            return order(f"exec 9>> {name}.lock; flock -n 9 || note overlap; sleep 0.3")
        case "wide":
            remote = f"echo step {name}/ \\$COSCHED_ATTEMPT \\$(hostname) >> {DIARY}"
            launch = f'$HYDRA_LAUNCHER_EXEC $host "{remote}" || note broken'
            body = f"for host in $(cut -d: -f1 $HYDRA_HOST_FILE); do {launch}; done"
            return order(body, count=rng.randint(2, 3), own_node=True)
        case "stepping":
            note = f'echo "step $me $(hostname)" >> {DIARY}'
            body = f"export me; cosched run --name good sh -c '{note}' || note broken\n"
            body += "cosched run --name bad -n 1 sh -c 'exit 3'; [ $? = 3 ] || note broken"
            return order(body, count=rng.randint(1, 2), own_node=True)
        case "budgeted":
            # A second job under the budget would find the lock held.
            return order("exec 9< .; flock -n 9 || note overspent; sleep 0.1")
    return order()


def main():
    """Prints each name with the id that was acknowledged for it."""
    seed, jobs, part, parts = map(int, sys.argv[1:])
    client = Client()
    for position, order in enumerate(orders(seed, jobs)[part::parts]):
        while (
            position % 10 == 0 and client.persist(client.status, OUTAGE_S).pending > _MOST_WAITING
        ):
            time.sleep(0.3)
        while os.path.exists(HOLD):
            time.sleep(0.05)
        call = order.call()
        submitted = client.persist(lambda call=call: client.call(call, Submitted), OUTAGE_S)
        print(order.name, submitted.id, flush=True)


if __name__ == "__main__":
    main()
