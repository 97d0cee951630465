"""Runs one attempt on this node, from its claim to its exit record.

It needs neither agent nor daemon to enforce the walltime and the memory limit. The first reason
to end stands.
"""

import json
import math
import os
import resource
import select
import signal
import time
from typing import Any

from cosched_agent.supervisor import cleanup, kernel, processes
from cosched_agent.supervisor.control import Control
from cosched_agent.supervisor.freezer import Freezer
from cosched_agent.supervisor.owner import LaunchError, Owner, open_log
from cosched_agent.supervisor.partition import Partition
from cosched_agent.supervisor.plan import CLAIM, SCRIPT, Exit, Plan, as_bytes
from cosched_agent.supervisor.spawn import Child, main_command, spawn, step_command

# For what a script leaves running when it exits by itself.
_STRAGGLER_GRACE_S = 2
_MIB = 1 << 20


class Attempt:
    def __init__(self, control: Control, folder: str, plan: Plan) -> None:
        self._control = control
        self._folder = folder
        self._plan = plan
        self._partition = Partition(plan["claim"]["parents"], plan["claim"]["partition"])
        self._freezer = Freezer(self._partition, self._members)
        self._assignment = 0
        self._main: Child | None = None
        self._steps: dict[int, tuple[str, Child]] = {}
        self._step_codes: dict[str, int | None] = {}
        self._started: float | None = None
        self._warn_at = self._time_up_at = self._kill_at = self._check_at = math.inf
        self._verdict: tuple[str, str] | None = None
        self._exit_code: int | None = None
        self._peak_bytes = 0

    def run(self, messages: list[dict[str, Any]]) -> None:
        claim = self._plan["claim"]
        self._write(CLAIM, json.dumps(claim), 0o600)
        try:
            self._owner = Owner.verified(claim["uid"], self._plan["user"])
        except LaunchError as error:
            self._verdict = error.cause, str(error)
        else:
            self._start()
            self._watch(messages)
            self._finish()
        assert self._verdict is not None
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        record = Exit(
            cause=self._verdict[0],
            exit_code=self._exit_code,
            message=self._verdict[1],
            cpu_s=used.ru_utime + used.ru_stime,
            peak_memory_mib=math.ceil(self._peak_bytes / _MIB),
            ended_at=time.time(),
        )
        cleanup.record_exit(self._control, self._folder, record)

    def _start(self) -> None:
        plan = self._plan
        try:
            kernel.become_subreaper()
            for name, text in plan["files"].items():
                self._write(name, text, 0o644)
            if plan["script"] is not None:
                self._owner.give(self._write(SCRIPT, plan["script"], 0o500))
            os.mkdir(plan["claim"]["tmpdir"], 0o700)
            for path, target in plan["links"].items():
                os.symlink(target, path)
            self._owner.give(plan["claim"]["tmpdir"])
            self._partition.create(plan["limits"])
            if plan["head"]:
                command = main_command(plan, self._owner, self._folder)
                self._main = spawn(command, plan, self._owner, self._partition)
                self._start_clock()
        except OSError as error:
            self._end("node_fault", f"cannot prepare the job: {error}", 0)
        else:
            self._control.announce(phase="running", gpus=plan["gpus"])

    def _start_clock(self) -> None:
        """Away from the head it starts with the first step, so the head's runs out first."""
        if self._started is None:
            self._started = self._check_at = time.monotonic()
            self._time_up_at = self._started + (self._plan["walltime_s"] or math.inf)
            if self._plan["head"] and (warning := self._plan["warning"]):
                self._warn_at = self._time_up_at - warning[1]

    def _watch(self, messages: list[dict[str, Any]]) -> None:
        grace_s = self._plan["grace_s"]
        while True:
            self._reap()
            for message in messages:
                if "stop" in message:
                    self._end("stopped", message["stop"], grace_s)
                elif "assign" in message:
                    self._assign(message["assign"], message["cpus"], message["reason"])
                elif "step" in message:
                    self._run_step(message["step"], message["command"], message["environment"])
            if self._control.terminated:
                self._end("lost", "the node was shut down under the job", grace_s)
            now = time.monotonic()
            if not self._freezer.frozen:
                self._keep_time(now)
            if now >= self._check_at:
                self._check_limits(now)
            if self._verdict and (now >= self._kill_at or not self._reap()):
                return
            clock = math.inf if self._freezer.frozen else min(self._warn_at, self._time_up_at)
            due = min(clock, self._kill_at, self._check_at, now + 60)
            messages = self._control.wait(max(0, due - time.monotonic()))

    def _assign(self, number: int, cpus: list[int] | None, reason: str) -> None:
        """Run on these CPUs, or with None be frozen. The walltime stops meanwhile."""
        if number > self._assignment:
            self._assignment = number
            if self._main:
                # Until its exec, the job's first process is still settling on its first cores.
                select.select([self._main.report], [], [], 1)
            self._freezer.freeze(reason)
            if cpus is not None:
                limits = self._plan["limits"]
                frozen_s = self._freezer.thaw(limits["cpus"], cpus)
                limits["cpus"] = cpus
                self._warn_at += frozen_s
                self._time_up_at += frozen_s
        self._control.announce(assigned=self._assignment)

    def _keep_time(self, now: float) -> None:
        plan = self._plan
        if now >= self._warn_at:
            self._warn_at = math.inf
            if self._main and plan["warning"]:
                os.kill(self._main.pid, plan["warning"][0])  # Not yet reaped, so still its pid.
        if now >= self._time_up_at:
            self._time_up_at = math.inf
            self._end("timeout", f"its walltime of {plan['walltime_s']} s ran out", plan["grace_s"])

    def _check_limits(self, now: float) -> None:
        """Without cgroups this is the enforcement, so it looks often while the job is young."""
        limits = self._plan["limits"]
        has_memory = self._partition.enforces("memory")
        has_cpuset = self._partition.enforces("cpuset")
        young = now - (self._started or now) < 10
        self._check_at = now + (0.1 if young and not has_memory else 1)
        pids = set() if has_memory and has_cpuset else self._members()
        if self._freezer.frozen:
            self._freezer.hold()
        if not has_cpuset:
            processes.confine(pids, set(limits["cpus"]))
        if has_memory:
            self._check_oom()
            return
        used_bytes = processes.resident_bytes(pids)
        if used_bytes > limits["memory_bytes"]:
            used_bytes = processes.unreclaimable_bytes(pids)
        self._peak_bytes = max(self._peak_bytes, used_bytes)
        if used_bytes > limits["memory_bytes"]:
            self._out_of_memory()

    def _check_oom(self) -> None:
        if self._partition.oom_killed():
            self._out_of_memory()

    def _out_of_memory(self) -> None:
        limit_bytes = self._plan["limits"]["memory_bytes"]
        peak_bytes = self._partition.peak_memory_bytes() or self._peak_bytes or limit_bytes
        sizes = f"limit {limit_bytes // _MIB} MiB, peak {math.ceil(peak_bytes / _MIB)} MiB"
        self._end("out_of_memory", f"it ran out of memory ({sizes})", 0)

    def _end(self, cause: str, message: str, grace_s: float) -> None:
        """With no grace, it also cuts short the grace of an earlier verdict.

        A frozen job gets none, since it has no cores to spend it on.
        """
        if not grace_s or self._freezer.frozen:
            self._kill_at = 0
        elif self._verdict is None:
            self._kill_at = time.monotonic() + grace_s
            processes.signal_all(self._members, signal.SIGTERM, signal.SIGCONT)
        self._verdict = self._verdict or (cause, message)
        self._warn_at = self._time_up_at = math.inf

    def _reap(self) -> bool:
        """Whether any child remains. As a subreaper, that means any descendant."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            code = os.waitstatus_to_exitcode(status)
            if self._main and pid == self._main.pid:
                failure, self._main = self._main.failure(), None
                self._main_exited(code, failure)
            elif pid in self._steps:
                key, child = self._steps.pop(pid)
                self._step_exited(key, code, child.failure())

    def _main_exited(self, code: int, failure: LaunchError | None) -> None:
        self._exit_code = _as_a_shell_reports(code)
        self._check_oom()
        if failure:
            self._end(failure.cause, str(failure), 0)
        message = f"killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else ""
        self._end("exited", message, _STRAGGLER_GRACE_S)

    def _run_step(self, key: str, command: str, environment: dict[str, str]) -> None:
        if key not in self._step_codes and self._verdict is None:
            self._step_codes[key] = None
            self._start_clock()
            try:
                step = step_command(self._plan, command, environment)
                child = spawn(step, self._plan, self._owner, self._partition)
            except OSError as error:
                self._step_exited(key, 127, LaunchError("node_fault", f"cannot fork: {error}"))
            else:
                self._steps[child.pid] = key, child
        elif (code := self._step_codes.get(key, 255)) is not None:
            self._control.send({"step": key, "exit_code": code})

    def _step_exited(self, key: str, code: int, failure: LaunchError | None) -> None:
        self._check_oom()
        code = self._step_codes[key] = _as_a_shell_reports(code)
        self._control.send({"step": key, "exit_code": code, "error": failure and str(failure)})

    def _finish(self) -> None:
        cleanup.kill_all(self._control, self._partition, self._members, self._reap)
        largest_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10
        self._peak_bytes = self._partition.peak_memory_bytes() or max(
            self._peak_bytes, largest_bytes
        )
        cleanup.remove_traces(self._plan["claim"], self._partition, self._owner)
        assert self._verdict is not None
        cause, message = self._verdict
        self._freezer.close()
        notes = self._freezer.notes()
        if cause == "out_of_memory":
            notes.append(f"{message}; ask for more with --mem")
        elif message and self._plan["head"] and cause != "node_fault":
            notes.append(message)
        if notes:
            self._tell_owner(notes)

    def _tell_owner(self, notes: list[str]) -> None:
        """Only at the end, so that no note lands in the middle of the job's own output."""

        def append() -> None:
            os.umask(self._plan["umask"])
            lines = "".join(f"cosched: job {self._plan['label']}: {note}\n" for note in notes)
            os.write(
                open_log(as_bytes(self._plan["stderr"]), truncate=False),
                lines.encode(errors="replace"),
            )

        self._owner.run(append, timeout_s=5)

    def _members(self) -> set[int]:
        return processes.descendants(os.getpid()) | self._partition.pids()

    def _write(self, name: str, text: str, mode: int) -> str:
        """Exclusive, which for the claim is what starts an attempt at most once."""
        path = f"{self._folder}/{name}"
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(as_bytes(text))
        return path


def _as_a_shell_reports(code: int) -> int:
    return code if code >= 0 else 128 - code
