"""Runs one attempt on this node, from its claim to its exit record.

It needs neither agent nor daemon to enforce the walltime and the memory limit. The first reason
to end stands.
"""

import json
import math
import os
import select
import signal
import time
from functools import partial
from typing import Any

from cosched_agent.supervisor import cleanup, hooks, kernel, processes
from cosched_agent.supervisor.clock import LEAST_INTERVAL_S, Clock, Starvation, reaped_cpu_s
from cosched_agent.supervisor.control import Control
from cosched_agent.supervisor.freezer import Freezer
from cosched_agent.supervisor.owner import LaunchError, Owner, open_log
from cosched_agent.supervisor.partition import Partition
from cosched_agent.supervisor.plan import (
    CLAIM,
    PROGRESS,
    SCRIPT,
    STEP_PROCESS_NAME,
    Exit,
    Plan,
    as_bytes,
    write_file,
)
from cosched_agent.supervisor.spawn import Child, main_command, spawn, step_command
from cosched_agent.supervisor.steps import Steps

# For a filler that is in a job's way, and for what a script leaves running when it exits.
_SHORT_GRACE_S = 2
_FIRST_CHECK_S = 0.03
# Someone may have tuned a longer job's cgroups by hand, and new ones add little to its time.
_GROUPS_KEPT_WITHIN_S = 0.2
_MIB = 1 << 20


class Attempt:
    def __init__(
        self, control: Control, folder: str, plan: Plan, earlier: Partition | None
    ) -> None:
        """`earlier` is the partition of this supervisor's last attempt."""
        self._control = control
        self._folder = folder
        self._plan = plan
        self._began = time.monotonic()
        self.partition = Partition(plan["claim"]["parents"], plan["claim"]["partition"], earlier)
        # Not a method: the freezer's reference would keep each plan in memory until a collection.
        self._members = partial(_members, self.partition)
        self._freezer = Freezer(self.partition, self._members)
        self._assignment = 0
        self._main: Child | None = None
        self._steps = Steps(control.send)
        self._clock = Clock()
        self._starvation: Starvation | None = None
        self._starved = False
        self._kill_at = self._check_at = self._paused_until = math.inf
        self._advice = ""
        self._announced = True
        self._verdict: tuple[str, str] | None = None
        self._exit_code: int | None = None
        self._peak_bytes = 0
        # Of any one process that has been reaped.
        self._largest_bytes = 0

    def run(self, messages: list[dict[str, Any]]) -> Exit:
        claim = self._plan["claim"]
        cpu_s, fault = 0.0, ""
        try:
            self._claim()
            self._control.remember(**self._plan["brief"])
            self._owner = Owner.verified(claim["uid"], self._plan["user"])
        except LaunchError as error:
            self._verdict = error.cause, str(error)
            ended_at = time.time()
        else:
            self._run_prolog(messages)
            cpu_s -= reaped_cpu_s()
            if self._verdict is None:
                self._start()
            self._watch(messages)
            cause = self._finish()
            cpu_s, ended_at = cpu_s + reaped_cpu_s(), time.time()
            fault = hooks.run_epilog(claim, self._control.wait, cause, self._exit_code)
        assert self._verdict is not None
        return Exit(
            cause=self._verdict[0],
            exit_code=self._exit_code,
            message=self._verdict[1],
            cpu_s=cpu_s,
            peak_memory_mib=math.ceil(self._peak_bytes / _MIB),
            ended_at=ended_at,
            fault=fault,
        )

    def _claim(self) -> None:
        """A full spool is the node's fault. Someone else's claim ends this supervisor."""
        try:
            self._write(CLAIM, json.dumps(self._plan["claim"]), 0o600)
        except FileExistsError:
            raise
        except OSError as error:
            raise LaunchError("node_fault", f"cannot write to the spool: {error}") from None

    def _run_prolog(self, messages: list[dict[str, Any]]) -> None:
        """What the agent says meanwhile is added to `messages`."""
        if prolog := self._plan["prolog"]:
            self._control.announce()
            # Or a service that it starts would be taken for part of the job.
            kernel.set_subreaper(False)
            failure = hooks.run("prolog", prolog, lambda s: messages.extend(self._control.wait(s)))
            if stop := next((message for message in messages if "stop" in message), None):
                self._end("stopped", stop["stop"], 0)
            elif failure or self._control.terminated:
                self._end("node_fault", failure or "the node was shut down", 0)

    def _start(self) -> None:
        plan = self._plan
        try:
            kernel.set_subreaper(True)
            for name, text in plan["files"].items():
                self._write(name, text, 0o644)
            if plan["script"] is not None:
                self._owner.give(self._write(SCRIPT, plan["script"], 0o500))
            self._owner.give(self._write(PROGRESS, "", 0o600))
            self._owner.make_folder(plan["claim"]["tmpdir"], plan["links"])
            self.partition.create(plan["limits"])
            if plan["head"]:
                command = main_command(plan, self._owner, self._folder)
                self._main = spawn(command, plan, self._owner, self.partition)
                self._start_clock()
        except OSError as error:
            self._end("node_fault", f"cannot prepare the job: {error}", 0)
        else:
            self._control.remember(phase="running")
            # The head waits for the other nodes' word. Its own can wait for its first check, and
            # so a job of a few milliseconds is reported once.
            self._announced = not plan["head"]
            if self._announced:
                self._control.announce()

    def _start_clock(self) -> None:
        """Away from the head it starts with the first step, so the head's runs out first."""
        if self._clock.started is None:
            warning = self._plan["warning"] if self._plan["head"] else None
            now = time.monotonic()
            self._check_at = now + _FIRST_CHECK_S
            self._clock.start(now, self._plan["walltime_s"], warning and warning[1])
            self._begin_stretch()

    def _watch(self, messages: list[dict[str, Any]]) -> None:
        while True:
            self._reap()
            for message in messages:
                self._obey(message)
            if self._control.terminated:
                self._end("lost", "the node was shut down under the job", self._plan["grace_s"])
            if time.monotonic() >= self._paused_until:
                self._pause(0)
            now = time.monotonic()
            if not self._freezer.frozen:
                self._keep_time(now)
            if self._verdict and (now >= self._kill_at or not self._reap()):
                return
            if now >= self._check_at:
                self._check_limits(now)
                if not self._announced:
                    self._announced = True
                    self._control.announce()
            clock = math.inf if self._freezer.frozen else self._clock.due
            if self._starvation:
                clock = max(clock, now + LEAST_INTERVAL_S)
            due = min(clock, self._kill_at, self._check_at, self._paused_until, now + 60)
            messages = self._control.wait(max(0, due - time.monotonic()))

    def _obey(self, message: dict[str, Any]) -> None:
        if "stop" in message:
            grace_s = min(self._plan["grace_s"], message.get("grace_s", math.inf))
            self._end(message.get("cause", "stopped"), message["stop"], grace_s)
        elif "assign" in message:
            self._assign(message)
        elif "pause" in message:
            self._pause(message["pause"])
        elif "signal" in message:
            self._signal(message["signal"], message["target"])
        elif "note" in message:
            self._tell_owner([message["note"]])
        elif "step" in message:
            start = None if self._verdict else lambda: self._start_step(message)
            self._steps.run(message["step"], start)

    def _assign(self, message: dict[str, Any]) -> None:
        """Run on its CPUs, or with None be frozen."""
        if message["assign"] > self._assignment:
            self._assignment, self._paused_until = message["assign"], math.inf
            self._freeze(message["reason"])
            if (cpus := message["cpus"]) is not None:
                self._plan["limits"]["filling"] = filling = message.get("filling", False)
                self.partition.set_priority(len(cpus), filling=filling)
                self._thaw(cpus)
            self._check_at = min(self._check_at, time.monotonic() + 1)
            self._control.announce(**message.get("brief", {}), paused=False)
        self._control.announce(assigned=self._assignment)

    def _pause(self, seconds: float) -> None:
        """For the interference guard's test. It ends by itself, since the agent may die."""
        paused = self._paused_until < math.inf
        if seconds and not self._verdict and (paused or not self._freezer.frozen):
            self._paused_until = time.monotonic() + seconds
            self._freeze("")
            self._control.announce(paused=True)
        elif paused:
            self._paused_until = math.inf
            self._thaw(self._plan["limits"]["cpus"])
            self._control.announce(paused=False)

    def _freeze(self, reason: str) -> None:
        if self._main and self._main.report is not None:
            # Until its exec, the job's first process is still settling on its first cores.
            select.select([self._main.report], [], [], 1)
        if not self._freezer.frozen:
            self._credit_starvation(time.monotonic())
        self._freezer.freeze(reason)

    def _thaw(self, cpus: list[int]) -> None:
        limits = self._plan["limits"]
        self._clock.credit(self._freezer.thaw(limits["cpus"], cpus))
        limits["cpus"] = cpus
        self._begin_stretch()

    def _begin_stretch(self) -> None:
        filling = self._plan["limits"]["filling"]
        self._starvation = Starvation(time.monotonic(), self._members()) if filling else None
        self._credit_starvation(time.monotonic())

    def _credit_starvation(self, now: float) -> None:
        if self._starvation:
            cpus = len(self._plan["limits"]["cpus"])
            self._clock.credit(self._starvation.denied_s(now, self._members(), cpus))
        if self._starved != bool(self._starvation and self._starvation.starved):
            self._starved = not self._starved
            self._control.announce(starved=self._starved)

    def _keep_time(self, now: float) -> None:
        plan, clock = self._plan, self._clock
        self._credit_starvation(now)
        if now >= clock.warn_at and plan["warning"]:
            clock.warn_at = math.inf
            self._signal(plan["warning"][0], plan["warning"][2])
        if now >= clock.time_up_at:
            self._end("timeout", f"its walltime of {plan['walltime_s']} s ran out", plan["grace_s"])

    def _signal(self, number: int, target: str) -> None:
        """A step's tasks are not the script's children, and get it through `cosched run`."""

        def recipients() -> set[int]:
            script = {self._main.pid} if self._main else set()
            if target == "script":
                return script
            steps = {pid for pid in self._members() if processes.name(pid) == STEP_PROCESS_NAME}
            return (
                steps.union(script, *map(processes.descendants, script))
                if target == "all"
                else steps
            )

        processes.signal_all(recipients, number)

    def _check_limits(self, now: float) -> None:
        """Without cgroups this is the enforcement, so it looks often while the job is young."""
        limits = self._plan["limits"]
        has_memory = self.partition.enforces("memory")
        has_cpuset = self.partition.enforces("cpuset")
        age_s = now - (self._clock.started or now)
        if has_memory and has_cpuset and not (limits["filling"] or self._freezer.frozen):
            # The kernel enforces. This only learns of a kill that spared the job's main process.
            self._check_at = now + min(5, max(1, age_s / 2))
        else:
            self._check_at = now + (0.1 if age_s < 10 and not has_memory else 1)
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
        if self.partition.oom_killed():
            self._out_of_memory()

    def _out_of_memory(self) -> None:
        limit_bytes = self._plan["limits"]["memory_bytes"]
        peak_bytes = self.partition.peak_memory_bytes() or self._peak_bytes or limit_bytes
        sizes = f"limit {limit_bytes // _MIB} MiB, peak {math.ceil(peak_bytes / _MIB)} MiB"
        if self._verdict is None:
            self._advice = "; ask for more with --mem"
        self._end("out_of_memory", f"it ran out of memory ({sizes})", 0)

    def _end(self, cause: str, message: str, grace_s: float) -> None:
        """With no grace, it also cuts short the grace of an earlier verdict.

        A frozen job gets none, since it has no cores to spend it on.
        """
        self._pause(0)
        if not grace_s or self._freezer.frozen:
            self._kill_at = 0
        elif self._verdict is None:
            self._kill_at = time.monotonic() + grace_s
            processes.signal_all(self._members, signal.SIGTERM, signal.SIGCONT)
        self._verdict = self._verdict or (cause, message)
        self._clock.stop()

    def _reap(self) -> bool:
        """Whether any child remains. As a subreaper, that means any descendant."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            self._largest_bytes = max(self._largest_bytes, usage.ru_maxrss << 10)
            code = os.waitstatus_to_exitcode(status)
            if self._main and pid == self._main.pid:
                failure, self._main = self._main.failure(), None
                self._main_exited(code, failure)
            elif pid in self._steps:
                self._check_oom()
                self._steps.exited(pid, _as_a_shell_reports(code))

    def _main_exited(self, code: int, failure: LaunchError | None) -> None:
        self._exit_code = _as_a_shell_reports(code)
        self._check_oom()
        if failure:
            self._end(failure.cause, str(failure), 0)
        message = f"killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else ""
        self._end("exited", message, _SHORT_GRACE_S if processes.has_children() else 0)

    def _start_step(self, message: dict[str, Any]) -> Child:
        self._start_clock()
        step = step_command(self._plan, message["command"], message["environment"])
        return spawn(step, self._plan, self._owner, self.partition)

    def _finish(self) -> str:
        """Returns the cause."""
        cleanup.kill_all(self._control, self.partition, self._members, self._reap)
        self._peak_bytes = self.partition.peak_memory_bytes() or max(
            self._peak_bytes, self._largest_bytes
        )
        brief = time.monotonic() - self._began < _GROUPS_KEPT_WITHIN_S
        cleanup.remove_traces(self._plan["claim"], self.partition, self._owner, keep_groups=brief)
        assert self._verdict is not None
        cause, message = self._verdict
        self._freezer.close()
        notes = self._freezer.notes()
        if cause == "out_of_memory":
            notes.append(message + self._advice)
        elif message and self._plan["head"] and cause != "node_fault":
            notes.append(message)
        if notes:
            self._tell_owner(notes)
        return cause

    def _tell_owner(self, notes: list[str]) -> None:
        """What can wait is told at the end, so as not to land amid the job's own output."""

        def append() -> None:
            os.umask(self._plan["umask"])
            lines = "".join(f"cosched: job {self._plan['label']}: {note}\n" for note in notes)
            os.write(
                open_log(as_bytes(self._plan["stderr"]), truncate=False),
                lines.encode(errors="replace"),
            )

        self._owner.run(append, timeout_s=5)

    def _write(self, name: str, text: str, mode: int) -> str:
        """Exclusive, which for the claim is what starts an attempt at most once."""
        path = f"{self._folder}/{name}"
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            write_file(file, as_bytes(text))
        finally:
            os.close(file)
        return path


def _members(partition: Partition) -> set[int]:
    family = processes.descendants(os.getpid()) if processes.has_children() else set()
    return family | partition.pids()


def _as_a_shell_reports(code: int) -> int:
    return code if code >= 0 else 128 - code
