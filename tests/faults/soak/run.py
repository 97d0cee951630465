"""Runs real jobs on hosts in network namespaces, under kill -9s and partitions.

The seed fixes the jobs and the order of the faults, though not how they interleave. The last fifth
of the jobs run with no kill, so that a daemon or agent that leaks has time to show it.
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from cosched.base.errors import UnreachableError
from cosched.client.steps import list_steps
from cosched.model.spec import JobId
from cosched.protocol import calls
from cosched.protocol.accounts import AccountsView
from cosched.protocol.reservations import ListReservations
from cosched.protocol.views import ReservationView
from faults.soak import rules, verdict, workload
from support.cluster import eventually
from support.hosts.network import obstacle
from support.hosts.testbed import NODES, USERS, deployed

DAEMON = 'node_timeout = "4s"\nidle_window = "2s"\ngrace = "2s"'
HARDWARE = 'cores = 16\ngpus = 2\nmemory = "32G"'
# The longest outlasts ZeroMQ's heartbeat, so its connections are made anew.
_PARTITIONS_S = (2, 8, 30, 1, 6, 12)
_STALLED_S = 300
_MOST_LAG_STARTS = 50
# The share of kills that strike a service as it starts. The others wait this long for it to serve.
_WHILE_STARTING, _START_S = 0.1, 5
_SERVES = {"head": b"serving ", **dict.fromkeys(NODES, b"connected to the daemon")}


class Faults:
    """Each is due once so many jobs have started, so all of them come under load.

    Submits wait while the faults lag behind, or the last of many would strike an idle cluster.
    """

    def __init__(self, site, seed, jobs, kills, partitions, pause_s):
        self.counts = Counter()
        self.windows = rules.Windows(site)
        self._site = site
        self._rng = random.Random(seed)
        due = [(self._kill, int(0.8 * jobs))] * kills + [(self._cut, int(0.9 * jobs))] * partitions
        due += [(self._reserve, int(0.9 * jobs))] * partitions
        due += [(lambda: self._pause(pause_s), int(0.8 * jobs))] * bool(pause_s)
        self._due = sorted(((self._rng.randrange(n), act) for act, n in due), key=lambda d: -d[0])
        self._repairs = {}
        self._victim = None
        # For each service that is not yet known to serve: when it began, and its log's size then.
        self._starting = {}

    @property
    def kills(self):
        return self.counts["kills of the daemon"] + self.counts["kills of agents"]

    def advance(self, started):
        """True while there is more to do."""
        for repair, at in list(self._repairs.items()):
            if time.monotonic() >= at:
                del self._repairs[repair]
                repair[0](repair[1])
        if self._due and started > self._due[-1][0] + _MOST_LAG_STARTS:
            (self._site.work / workload.HOLD).touch()
        else:
            (self._site.work / workload.HOLD).unlink(missing_ok=True)
        if self._victim:
            self._kill_once_it_serves()
        elif self._due and started >= self._due[-1][0]:
            self._due.pop()[1]()
        return bool(self._due or self._repairs or self._victim)

    def repair_all(self):
        self._due, self._victim, self._repairs = [], None, dict.fromkeys(self._repairs, 0)
        self.advance(0)

    def _kill(self):
        name = self._rng.choice(["head", "head", *NODES])
        down_s, at_once = self._rng.choice([0, 0, 0.2, 1]), self._rng.random() < _WHILE_STARTING
        self._victim = name, down_s, self._rng.random() if at_once else _START_S
        self._kill_once_it_serves()

    def _kill_once_it_serves(self):
        """Or most of a burst of kills would hit processes that have yet to do anything."""
        name, down_s, patience_s = self._victim
        if name not in self._site.services:
            return
        if name in self._starting:
            began, offset = self._starting[name]
            with self._log(name).open("rb") as log:
                log.seek(offset)
                serves = _SERVES[name] in log.read()
            if not serves and time.monotonic() < began + patience_s:
                return
            self.counts["of those kills, before the service served"] += not serves
        self._victim = None
        self._site.kill(name)
        self.counts["kills of the daemon" if name == "head" else "kills of agents"] += 1
        self._repairs[self._spawn, name] = time.monotonic() + down_s

    def _spawn(self, name):
        self._starting[name] = time.monotonic(), self._log(name).stat().st_size
        self._site.spawn(name)

    def _log(self, name):
        return self._site.root / name / "log"

    def _reserve(self):
        self.windows.open(self._rng.choice(NODES))
        self.counts["maintenance windows"] += 1

    def _pause(self, seconds):
        """No kill may cut it short, so the other faults wait."""
        if "head" not in self._site.services:
            del self._repairs[self._spawn, "head"]
            self._site.restart("head")
        daemon = self._site.services["head"]
        daemon.send_signal(signal.SIGSTOP)
        try:
            time.sleep(seconds)
        finally:
            daemon.send_signal(signal.SIGCONT)
        self.counts[f"pauses of the daemon for {seconds} s"] += 1

    def _cut(self):
        network = self._site.network
        name = self._rng.choice(list(network.hosts))
        self._rng.choice([network.unplug, network.black_hole])(name)
        lasts_s = _PARTITIONS_S[self.counts["partitions"] % len(_PARTITIONS_S)]
        self.counts["partitions"] += 1
        self._repairs[network.heal, name] = time.monotonic() + lasts_s


def soak(site, seed, jobs, kills, partitions, pause_s, tell=lambda _: None):
    """Returns what happened, as counts, and what went wrong."""
    orders = workload.orders(seed, jobs)
    owners = {order: USERS[position % len(USERS)] for position, order in enumerate(orders)}
    diary = site.work / workload.DIARY
    diary.touch()
    diary.chmod(0o666)
    before = _settled(site)
    faults = Faults(site, seed, jobs, kills, partitions, pause_s)
    with ExitStack() as stack:
        for mark in workload.marks(site.work):
            stack.callback(mark.unlink, missing_ok=True)
        stack.enter_context(rules.in_force(site))
        with ExitStack() as storm:
            storm.callback(faults.repair_all)
            submitters = [_submitter(storm, site, user, seed, jobs) for user in USERS]
            wrongs = _drive(site, faults, submitters, diary, tell)
        history = site.client.persist(lambda: list(site.client.jobs(ended_too=True)), _STALLED_S)
        wrongs += _wrongs_in_records(site.client, history, faults.windows.confirmed_at())
    lines = "".join((site.root / f"ids.{user}").read_text() for user in USERS).splitlines()
    wrongs += verdict.wrongs_in_diary(diary.read_text(), owners)
    wrongs += verdict.wrongs_in_history(history, owners, dict(map(str.split, lines)))
    with suppress(AssertionError):
        eventually(lambda: not verdict.leaks(site, before), timeout_s=90)
    wrongs += verdict.leaks(site, before)
    counts = Counter(f"{order.kind} jobs" for order in orders for _ in order.tasks) + faults.counts
    counts["jobs that were frozen"] = sum(bool(job.freezes) for job in history)
    counts["jobs that ran as fillers"] = sum(bool(job.filled_s) for job in history)
    counts["fillers requeued"] = sum(job.filler and (job.attempts or 0) > 1 for job in history)
    return counts, wrongs


def _wrongs_in_records(client, history, confirmed_at):
    steps = list_steps(client, [JobId.parse(job.id) for job in history])
    yield from verdict.wrongs_in_steps(history, steps)
    [account] = client.call(calls.Accounts((workload.ACCOUNT,)), AccountsView).accounts
    yield from verdict.wrongs_in_bill(history, account)
    stored = client.call(ListReservations((0, time.time())), list[ReservationView])
    yield from verdict.wrongs_in_reservations(history, confirmed_at, stored)


def _settled(site):
    readings = [None]

    def repeats():
        readings.append(held := verdict.holdings(site))
        # A used supervisor stays for a moment, and each node keeps an unused one.
        supervisors = held["processes"].count("cosched-super")
        return readings[-3:] == [held] * 3 and supervisors == len(NODES)

    eventually(repeats, "a steady idle cluster")
    return readings[-1]


def _submitter(stack, site, user, seed, jobs):
    login = site.login(user)
    arguments = map(str, (seed, jobs, USERS.index(user), len(USERS)))
    process = subprocess.Popen(
        [*login.prefix, sys.executable, workload.__file__, *arguments],
        env=login.environment,
        cwd=site.work,
        stdout=stack.enter_context((site.root / f"ids.{user}").open("w")),
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def _drive(site, faults, submitters, diary, tell):
    started, progress_at = 0, time.monotonic()
    with diary.open() as notes:
        while True:
            if new := notes.read().count("start "):
                if (started + new) // 1000 > started // 1000:
                    tell(f"{started + new} starts, {faults.kills} kills")
                started, progress_at = started + new, time.monotonic()
            statuses = [process.poll() for process in submitters]
            if any(statuses):
                return ["a submit failed"]
            if not faults.advance(started) and None not in statuses and _is_idle(site):
                return []
            if time.monotonic() > progress_at + _STALLED_S:
                return [f"no job has started for {_STALLED_S} s"]
            time.sleep(0.02)


def _is_idle(site):
    with suppress(UnreachableError):
        status = site.client.status()
        return not status.running + status.frozen + status.pending
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"seed": 1, "jobs": 10_000, "kills": 120, "partitions": 12, "pause-s": 60}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.jobs < 10 or min(vars(arguments).values()) < 0:
        parser.error("it takes 10 jobs or more, and no number can be negative")
    if arguments.partitions > 50:
        parser.error("it takes 50 partitions at most, since each brings a reservation to list")
    if problem := obstacle():
        sys.exit(f"the soak {problem}")
    os.umask(0o022)
    logs = Path(__file__).resolve().parents[3] / "build/soak"
    logs.mkdir(parents=True, exist_ok=True)
    print(f"Seed {arguments.seed}. Cores and GPUs are emulated. Logs go to {logs}.", flush=True)
    began = time.monotonic()

    def tell(news):
        print(f"{time.monotonic() - began:5.0f} s  {news}", flush=True)

    with deployed(DAEMON, HARDWARE) as site:
        try:
            counts, wrongs = soak(site, **vars(arguments), tell=tell)
        finally:
            for name in site.network.hosts:
                shutil.copy(site.root / name / "log", logs / f"{name}.log")
            shutil.copy(site.work / workload.DIARY, logs)
        for what, count in sorted(counts.items()):
            print(f"{count:7}  {what}")
        for wrong in wrongs[:50]:
            print(f"FAIL  {wrong}")
    tell(f"{len(wrongs)} things went wrong" if wrongs else "nothing lost, repeated or leaked")
    return 1 if wrongs else 0


if __name__ == "__main__":
    sys.exit(main())
