"""Runs jobs under real supervisors, with no agent or daemon."""

import os
import pwd
from itertools import count
from pathlib import Path

import pytest

from cosched.model.attempt import AttemptId
from cosched_agent.launch.supervisors import Supervisors
from cosched_agent.spool import Spool
from support.cluster import eventually, until

MIB = 1 << 20
CPUS = sorted(os.sched_getaffinity(0))
ME = os.geteuid()
NOBODY = pwd.getpwnam("nobody").pw_uid
AWAIT_GO = until("go")
# The agent's own user's jobs start by posix_spawn, and others' by a fork.
either_owner = pytest.mark.parametrize("uid", [ME, pytest.param(NOBODY, marks=pytest.mark.root)])


class Node:
    def __init__(self, root, parents):
        self.parents = parents
        self.spool = Spool(root / "spool")
        self.work = root / "work"
        self.work.mkdir()
        self.work.chmod(0o777)
        self.prefix = f"cosched-{self.spool.identity.spool_id}-"
        self.supervisors = Supervisors(lambda pid: None, self.spool.scratch)
        self._numbers = count(1)
        self._said, self._steps = {}, {}

    def start(self, *arguments, **more):
        """Returns once the plan has gone to the supervisor."""
        attempt = self.order(*arguments, **more)
        eventually(lambda: self._listen() or attempt not in self.supervisors._held, "the lookup")
        return attempt

    def order(self, script, uid=ME, limits=None, claimed=None, **changes):
        attempt = AttemptId.parse(f"{next(self._numbers)}.1")
        log = str(self.work / f"{attempt}.log")
        claim = {"partition": f"{self.prefix}{attempt}", "parents": self.parents, "uid": uid}
        claim |= claimed or {}
        usual = {"cpus": CPUS[:1], "memory_bytes": 256 * MIB, "denied_devices": []}
        usual["max_processes"] = None
        plan = {
            **dict.fromkeys(("prolog", "script", "shell", "stdin", "walltime_s", "warning")),
            **{name: {} for name in ("brief", "environment", "node_variables", "files", "links")},
            "claim": claim | {"tmpdir": str(self.work / f"{attempt}.tmp")},
            "limits": usual | {"filling": False} | (limits or {}),
            "label": str(attempt),
            "user": pwd.getpwuid(uid).pw_name,
            "argv": ["sh", "-c", script],
            "workdir": str(self.work),
            "stdout": log,
            "stderr": log,
        }
        plan |= {"head": True, "login": False, "truncate": True, "make_log_folders": False}
        plan |= {"umask": 0o027, "grace_s": 1, "soft_limits": {}, "gid": None, "warnings": []}
        plan |= changes
        self.spool.make_folder(attempt)
        self.supervisors.start(attempt, self.spool.folder(attempt), {"plan": plan})
        return attempt

    def send(self, attempt, **message):
        self.supervisors.send(attempt, message)

    def step(self, attempt, key, command, **environment):
        self.send(attempt, step=key, command=command, environment=environment)

    def answer(self, attempt, key):
        """What the supervisor says when the step has ended, or is refused."""
        eventually(lambda: self._listen() or (attempt, key) in self._steps, f"the step {key}")
        return self._steps.pop((attempt, key))

    def read(self, name):
        path = self.work / name
        eventually(lambda: path.exists() and path.read_text().endswith("\n"), f"the file {name}")
        return path.read_text()

    def _listen(self):
        for attempt, message in self.supervisors.receive():
            if message and "step" in message:
                self._steps[attempt, message["step"]] = message
            elif message:
                self._said[attempt] = message

    def hear(self, attempt, key):
        def heard():
            self._listen()
            return self._said.get(attempt, {}).get(key) is not None

        eventually(heard, f"{key} from {attempt}")
        return self._said[attempt]

    def finish(self, attempt):
        """Its exit record, with its supervisor's pid and its log. The daemon has stored it."""
        state = self.hear(attempt, "exit")
        self.supervisors.abandon(attempt)
        self.spool.discard(attempt)
        log = self.work / f"{attempt}.log"
        return state["exit"] | {"pid": state["pid"], "log": log.is_file() and log.read_text()}

    def run(self, script, **more):
        return self.finish(self.start(script, **more))

    def groups(self):
        tops = {Path(parent) for _, parent in self.parents.values()}
        return [group for top in tops for group in top.glob(f"{self.prefix}*")]

    def close(self):
        self.supervisors.close()
        eventually(lambda: not self.groups(), "the removal of every cgroup")
        eventually(lambda: not os.listdir(self.spool.scratch), "an empty scratch folder")
