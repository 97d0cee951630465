"""Runs one attempt on this node, from its claim to its exit record.

It needs neither agent nor daemon to enforce the walltime and the memory limit. The first reason
to end stands. It is "user_fault" or "node_fault" only if none of the job's code has run.
"""

import math
import os
import select
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from cosched_agent.supervisor import (
    cleanup,
    hooks,
    job_log,
    kernel,
    logins,
    mps_clients,
    prepare,
    processes,
    users,
)
from cosched_agent.supervisor.cgroups.assignment import Assignment
from cosched_agent.supervisor.cgroups.enforcer import Enforcer
from cosched_agent.supervisor.cgroups.freezer import Freezer
from cosched_agent.supervisor.cgroups.job_cgroups import JobCgroups
from cosched_agent.supervisor.control import Control
from cosched_agent.supervisor.incidents import Incidents, Outcome
from cosched_agent.supervisor.owner import LaunchError, lock_folder
from cosched_agent.supervisor.permit import Permit
from cosched_agent.supervisor.plan import LAUNCH_TIMEOUT_S, MARKER, STEP_PROCESS_NAME, Exit, Plan
from cosched_agent.supervisor.private_dirs import PrivateDirs
from cosched_agent.supervisor.spawn.child import Child
from cosched_agent.supervisor.spawn.context import Contexts, StepCaller
from cosched_agent.supervisor.spawn.spawn import main_command, spawn, step_command
from cosched_agent.supervisor.steps import Steps
from cosched_agent.supervisor.walltime import Walltime, reaped_cpu_s

# The grace period of processes that a script leaves running when it exits.
_SHORT_GRACE_S = 2
_FIRST_CHECK_S = 0.03
# Other signals, such as a warning to checkpoint, leave an MPS client its GPU.
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
# Only a job this short passes its cgroups on. Someone may have tuned a longer job's by hand, and
# new ones add little to its time.
_GROUPS_KEPT_WITHIN_S = 0.2
# A killed launch or prolog that hangs on a dead mount can run no code, so the wait is limited.
_FAILED_LAUNCH_WAIT_S = 5


class Attempt:
    def __init__(
        self, control: Control, folder: str, plan: Plan, earlier: JobCgroups | None
    ) -> None:
        """`earlier` holds the cgroups of this supervisor's last attempt, for reuse."""
        self._control = control
        self._folder = folder
        self._plan = plan
        self._began = time.monotonic()
        self.cgroups = JobCgroups(plan["claim"]["parents"], plan["claim"]["partition"], earlier)
        # A bound method would make a reference cycle through the freezer, and keep each plan in
        # memory until the garbage collector runs.
        self._members = partial(_members, self.cgroups)
        self._freezer = Freezer(self.cgroups, self._members, folder)
        self._enforcer = Enforcer(self.cgroups, plan["limits"], self._members)
        self._assignment = Assignment(plan["limits"]["filling"])
        self._walltime = Walltime(plan, control, self._members)
        self._permit = Permit(plan, control)
        self._steps = Steps(control.send)
        self._private_dirs = PrivateDirs()
        self._main: Child | None = None
        self._launch_timeout_s = plan.get("launch_timeout_s", LAUNCH_TIMEOUT_S)
        # Set until the main process reaches its exec.
        self._launch_by: float | None = None
        # Steps that wait for that exec or for a thaw, by key.
        self._waiting_steps: dict[str, dict[str, Any]] = {}
        self._kill_at = self._check_at = math.inf
        self._announced = True
        self._paused = False
        self._tmpdir_lock: int | None = None
        self._outcome: Outcome | None = None
        self._failed_stage = ""
        self._exit_code: int | None = None

    def run(self, messages: list[dict[str, Any]]) -> Exit:
        claim = self._plan["claim"]
        cpu_s, fault = 0.0, ""
        notes: list[str] = []
        try:
            prepare.write_claim(self._plan, self._folder)
            self._control.remember(**self._plan["brief"])
            owner = users.verified(self._plan)
        except LaunchError as error:
            self._fail(error)
            ended_at = time.time()
        else:
            self._contexts = Contexts(self._plan, owner, self.cgroups)
            self._incidents = Incidents(self._plan, self._contexts.owner, self._enforcer)
            self._run_prolog(messages)
            cpu_s -= reaped_cpu_s()
            if self._outcome is None:
                self._start(has_orders=bool(messages))
            if self._outcome is None:
                self._watch(messages)
            assert self._outcome is not None
            self._clean_up(self._outcome[0])
            # A suspension freezes every node, and the job's log needs it once.
            freezes = self._freezer.notes() if self._plan["head"] else []
            self._outcome, notes = self._incidents.conclude(self._outcome, self._exit_code, freezes)
            # A short job ends before the agent's next report.
            notes += [sentence for _, sentence in self._contexts.warnings]
            cpu_s, ended_at = cpu_s + reaped_cpu_s(), time.time()
            fault = hooks.run_epilog(claim, self._control.wait, self._outcome[0], self._exit_code)
        assert self._outcome is not None
        return Exit(
            cause=self._outcome[0],
            exit_code=self._exit_code,
            message=self._outcome[1],
            cpu_s=cpu_s,
            peak_memory_mib=self._enforcer.peak_memory_mib,
            ended_at=ended_at,
            fault=fault,
            stage=self._failed_stage,
            notes=notes,
        )

    def _run_prolog(self, messages: list[dict[str, Any]]) -> None:
        """Runs the prolog, and ends the attempt if that fails or a stop arrives meanwhile."""
        needed_s = self._walltime.left_s + self._plan["grace_s"]
        failure = prepare.run_prolog(self._plan, self._control, self._permit, needed_s, messages)
        if stop := next((message for message in messages if "stop" in message), None):
            self._end(stop.get("cause", "stopped"), stop["stop"], 0)
        elif failure:
            self._fail(LaunchError("node_fault", failure, "prolog"))
        elif self._control.terminated:
            self._end("node_fault", "the node was shut down", 0)

    def _start(self, *, has_orders: bool) -> None:
        plan, owner = self._plan, self._contexts.owner
        try:
            kernel.set_subreaper(True)
            prepare.make_files(plan, owner, self._folder, self._private_dirs)
            namespaces = self._private_dirs.namespaces
            self._contexts.namespaces = list(namespaces.values())
            self.cgroups.create(plan["limits"])
            if not owner.is_agent:
                folders = plan["private_dirs"]["folders"] if namespaces else []
                logins.allow(self._folder, namespaces.get("mnt"), folders)
            if plan["head"]:
                command = main_command(plan, owner, self._folder)
                self._launch_by = time.monotonic() + self._launch_timeout_s
                self._check_at = time.monotonic() + _FIRST_CHECK_S
                rest_s = 0 if has_orders else min(_FIRST_CHECK_S, self._permit.left_s)
                rest = self._control.resting(rest_s)
                self._main = spawn(command, plan, self._contexts.for_script(), rest)
        except OSError as error:
            self._end("node_fault", f"cannot prepare the job: {error}", 0)
        else:
            self._control.remember(phase="running")
            # Other nodes report at once, since the batch host waits for them. The batch host
            # reports at its first check, so a job of a few milliseconds is reported only once.
            self._announced = not plan["head"]
            if self._announced:
                self._control.announce()

    def _watch(self, messages: list[dict[str, Any]]) -> None:
        while True:
            # Read the clock once a turn. If the node hangs later in this turn, the next turn
            # extends the deadlines by the hang before it checks them.
            now = time.monotonic()
            self._kill_at += self._walltime.credit_stall(now)
            self._check_permit()
            self._reap()
            self._follow_launch()
            for message in messages:
                self._obey(message)
            if self._control.terminated:
                self._end("lost", "the node was shut down under the job", self._plan["grace_s"])
            if self._control.agent_is_gone and self._plan.get("ends_with_agent"):
                self._end("stopped", "its agent has ended", 0)
            if now >= self._assignment.due:
                self._assignment.expire(now)
                self._follow_assignment()
            self._keep_time(now)
            if self._outcome and (now >= self._kill_at or not self._reap()):
                return
            self._start_waiting_steps()
            self._renew_permit(now)
            if now >= self._check_at:
                self._check_limits(now)
            messages = self._wait()

    def _wait(self) -> list[dict[str, Any]]:
        due = min(self._walltime.due, self._assignment.due, self._kill_at, self._check_at)
        timeout_s = min(due, self._launch_by or math.inf) - time.monotonic()
        permit_s = self._permit.left_s if self._assignment.permitted else math.inf
        launch = self._main.report if self._main else None
        return self._control.wait(max(0, min(timeout_s, permit_s, 60)), launch, select.POLLHUP)

    def _check_permit(self) -> None:
        if self._assignment.permitted != (permitted := self._permit.left_s > 0):
            self._assignment.permitted = permitted
            self._follow_assignment()

    def _renew_permit(self, now: float) -> None:
        if self._outcome:
            self._permit.need(self._kill_at - now)
        elif (self._main or self._walltime.started) and not self._assignment.gives_way:
            self._permit.need(self._walltime.left_s + self._plan["grace_s"])

    def _follow_launch(self) -> None:
        """Starts the clock at the main process's exec, or ends a launch that hangs."""
        if not (self._launch_by and (main := self._main)):
            return
        if main.is_launched():
            failure = self._launch_failure(main)
        elif time.monotonic() < self._launch_by:
            return
        elif self._freezer.frozen or processes.runnable_threads([main.pid]):
            self._launch_by += self._launch_timeout_s  # It only waits for a core.
            return
        elif failure := main.abort_launch(f"no answer in {self._launch_timeout_s:g} s"):
            self._main = None
        else:
            return
        self._launch_by = None
        if failure:
            self._fail(failure)
        elif not self._outcome:
            self._walltime.start()

    def _launch_failure(self, main: Child) -> LaunchError | None:
        """Returns why the launch failed, if it did. Sends its warnings to the agent, once."""
        failure = main.failure()
        if self._launch_by:
            if main.tmpdir_replaced:
                self._contexts.warn("the exported TMPDIR is replaced, since the node lacks it")
            if self._contexts.warnings:
                self._control.announce(warnings=self._contexts.warnings)
        return failure

    def _obey(self, message: dict[str, Any]) -> None:
        if "stop" in message:
            grace_s = min(self._plan["grace_s"], message.get("grace_s", math.inf))
            self._end(message.get("cause", "stopped"), message["stop"], grace_s)
            if "grace_s" in message:
                # Another job waits for this one, which may already be in a longer grace period.
                self._kill_at = min(self._kill_at, time.monotonic() + grace_s)
        elif "assign" in message:
            self._assign(message)
        elif "adjust" in message:
            self._adjust(message["adjust"], message["stretch"])
        elif "pause" in message:
            seconds = message["pause"]
            self._assignment.paused_until = time.monotonic() + seconds if seconds else None
            self._follow_assignment()
        elif "signal" in message:
            if self._assignment.taken:
                handling_s = max(_SHORT_GRACE_S, self._plan["grace_s"])
                self._assignment.handling_until = time.monotonic() + handling_s
                self._follow_assignment()
            self._signal(message["signal"], message["target"])
        elif "note" in message:
            job_log.append(self._plan, self._contexts.owner, [message["note"]])
        elif "permit_until" in message:
            self._permit.extend(message["permit_until"])
            self._check_permit()
        elif "step" in message:
            self._run_step(message)

    def _assign(self, message: dict[str, Any]) -> None:
        """Moves the job to the CPUs in `message`, or freezes it if they are None."""
        assignment, cpus = self._assignment, message["cpus"]
        if message["assign"] > assignment.number:
            assignment.number, assignment.reason = message["assign"], message["reason"]
            assignment.taken, assignment.paused_until = cpus is None, None
            if cpus is not None:
                assignment.handling_until = None
                assignment.filling = self._plan["limits"]["filling"] = message.get("filling", False)
                self._freeze()
                self._freezer.move(self._plan["limits"]["cpus"], cpus)
                self._plan["limits"]["cpus"] = cpus
            self._control.remember(**message.get("brief", {}))
            self._follow_assignment()
            self._check_at = min(self._check_at, time.monotonic() + 1)
        self._control.announce(assigned=assignment.number)

    def _adjust(self, adjustment: dict[str, Any], stretch: float) -> None:
        """Changes the walltime, and suspends or resumes the job."""
        assignment = self._assignment
        if adjustment["number"] > assignment.adjusted:
            assignment.adjusted, assignment.suspended = (
                adjustment["number"],
                adjustment["suspended"],
            )
            if adjustment["walltime_s"] and not self._outcome:
                self._walltime.change(round(adjustment["walltime_s"] * stretch))
            self._control.remember(adjustment=adjustment)
            self._follow_assignment()
            self._check_at = min(self._check_at, time.monotonic() + 1)
        self._control.announce()

    def _follow_assignment(self) -> None:
        assignment, limits = self._assignment, self._plan["limits"]
        if assignment.frozen:
            self._freeze()
        else:
            self.cgroups.set_priority(len(limits["cpus"]), assignment.priority)
            if self._freezer.frozen:
                self._freezer.thaw()
                self._walltime.resume()
                self._launch_by = self._launch_by and time.monotonic() + self._launch_timeout_s
        if self._paused != assignment.paused:
            self._paused = assignment.paused
            self._control.announce(paused=self._paused)

    def _freeze(self) -> None:
        if self._main:
            # Until its exec, the job's first process is still settling on its first cores.
            self._main.is_launched(within_s=1)
        self._walltime.pause()
        self._freezer.freeze(self._assignment.cause)

    def _keep_time(self, now: float) -> None:
        plan = self._plan
        for event in self._walltime.events(now):
            if event == "warning" and plan["warning"]:
                self._signal(plan["warning"][0], plan["warning"][2])
            elif event == "timeout":
                reason = f"its walltime of {plan['walltime_s']} s ran out"
                self._end("timeout", reason, plan["grace_s"])

    def _signal(self, number: int, target: str) -> None:
        script = {self._main.pid} if self._main else set()
        recipients = partial(_recipients, target, script, self._members)
        if number in _ENDING_SIGNALS:
            # A step passes the signal on to its tasks.
            mps_clients.terminate(
                self._plan["claim"], recipients if target == "script" else self._members
            )
        processes.signal_all(recipients, number)

    def _check_limits(self, now: float) -> None:
        interval_s = self._enforcer.interval_s(now - self._began)
        if self._freezer.frozen:
            self._freezer.hold()
            interval_s = min(1, interval_s)
        self._check_at = now + interval_s
        self._enforcer.check()
        if not self._announced:
            self._announced = True
            self._control.announce()
        if self._tmpdir_lock is None:
            self._tmpdir_lock = lock_folder(self._plan["claim"]["tmpdir"])
        self._incidents.log_new()

    def _end(self, cause: str, message: str, grace_s: float) -> None:
        """Starts ending the job. With no grace, it also cuts short an earlier grace period."""
        if not grace_s:
            self._kill_at = -math.inf
        elif self._outcome is None:
            self._kill_at = time.monotonic() + grace_s
            self._assignment.ending = True
            logins.forbid(self._folder)
            self._follow_assignment()
            mps_clients.terminate(self._plan["claim"], self._members)
            processes.signal_all(partial(_programs, self._members), signal.SIGTERM)
            if not self._freezer.frozen:
                processes.signal_all(self._members, signal.SIGCONT)
        self._outcome = self._outcome or (cause, message)
        self._walltime.stop()

    def _fail(self, failure: LaunchError) -> None:
        if self._outcome is None:
            self._failed_stage = failure.stage
        self._end(failure.cause, str(failure), 0)

    def _reap(self) -> bool:
        """Reaps exited children, and returns whether any descendant remains."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            self._enforcer.largest_bytes = max(self._enforcer.largest_bytes, usage.ru_maxrss << 10)
            code = os.waitstatus_to_exitcode(status)
            if self._main and pid == self._main.pid:
                failure = self._launch_failure(self._main)
                self._main = self._launch_by = None
                self._main_exited(code, failure)
            else:
                self._steps.exited(pid, _shell_status(code))

    def _main_exited(self, code: int, failure: LaunchError | None) -> None:
        self._exit_code = _shell_status(code)
        if failure:
            self._fail(failure)
        message = f"killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else ""
        self._end("exited", message, _SHORT_GRACE_S if processes.has_children() else 0)

    def _run_step(self, message: dict[str, Any]) -> None:
        key = message["step"]
        # A caller inside the job, such as mpirun, is frozen with it and must go on at the thaw.
        inside = message["environment"].get(MARKER) == self._plan["claim"]["partition"]
        if self._outcome or self._steps.knows(key):
            self._steps.run(key, None)
        elif (self._assignment.taken or self._assignment.suspended) and not inside:
            self._waiting_steps.pop(key, None)
            why = f" ({self._assignment.cause})" if self._assignment.cause else ""
            self._steps.refuse(
                key, f"job {self._plan['label']} is frozen{why}; try again once it runs"
            )
        else:
            self._waiting_steps[key] = message
            # Other nodes start the clock at their first step, so the batch host's runs out first.
            if not (self._plan["head"] or self._walltime.started):
                self._walltime.start()
                self._check_at = time.monotonic() + _FIRST_CHECK_S

    def _start_waiting_steps(self) -> None:
        if self._waiting_steps and not (self._launch_by or self._freezer.frozen):
            for key, message in self._waiting_steps.items():
                self._steps.run(key, None if self._outcome else partial(self._start_step, message))
            self._waiting_steps = {}

    def _start_step(self, message: dict[str, Any]) -> Child:
        caller = StepCaller.of(self._plan, message["environment"])
        command = step_command(message["command"], caller.environment)
        return spawn(command, self._plan, self._contexts.for_step(caller))

    def _clean_up(self, cause: str) -> None:
        timeout_s = _FAILED_LAUNCH_WAIT_S if cause in ("user_fault", "node_fault") else math.inf
        logins.forbid(self._folder)
        mps_clients.terminate(self._plan["claim"], self._members)
        cleanup.kill_all(self._control, self.cgroups, self._members, self._reap, timeout_s)
        self._private_dirs.close()
        self._freezer.close()
        self._enforcer.close()
        if self._tmpdir_lock is not None:
            os.close(self._tmpdir_lock)
        short = time.monotonic() - self._began < _GROUPS_KEPT_WITHIN_S
        owner = self._contexts.owner
        cleanup.remove_traces(self._plan["claim"], self.cgroups, owner, keep_groups=short)


def _members(cgroups: JobCgroups) -> set[int]:
    family = processes.descendants(os.getpid()) if processes.has_children() else set()
    return family | cgroups.pids()


def _programs(members: Callable[[], set[int]]) -> set[int]:
    return processes.without_container_helpers(members())


def _recipients(target: str, script: set[int], members: Callable[[], set[int]]) -> set[int]:
    """Returns the pids to signal. A step's tasks get the signal through their `cosched run`."""
    if target == "script":
        return script
    steps = {pid for pid in members() if processes.name(pid) == STEP_PROCESS_NAME}
    if target != "all":
        return steps
    return _programs(lambda: steps.union(script, *map(processes.descendants, script)))


def _shell_status(code: int) -> int:
    return code if code >= 0 else 128 - code
