"""A model of the contract of `cosched_agent.supervisor`, and of the job's processes beneath it.

Like the real one it claims the attempt, obeys the highest `assign`, keeps the first reason to end,
records the exit only when the processes are gone, and tells each new agent its state. It
asks for a longer permit when it needs one, and lets nothing execute without.
"""

import math

from cosched_agent.supervisor.plan import CLAIM, EXIT

_STUCK_S = 3


class Processes:
    """One attempt's on one node. They outlive a supervisor that is killed."""

    def __init__(self, node, attempt, plan, job):
        self.node, self.attempt, self.job = node, attempt, job
        self.head, self.uid = plan["head"], plan["claim"]["uid"]
        self.nodefile = plan["files"]["nodefile"].split()
        limits, variables = plan["limits"], plan["node_variables"]
        # Empty while it is frozen.
        self.cpus, self.filling = set(limits["cpus"]), limits["filling"]
        self.memory_mib = limits["memory_bytes"] >> 20
        fractions = plan["brief"].get("gpu_milli", {})
        uuids = filter(None, variables["COSCHED_GPUS"].split(","))
        self.gpu_milli = {uuid: fractions.get(uuid, 1000) for uuid in uuids}
        self.started_at = node.timeline.now
        # They do not execute: they are suspended, their permit has run out or their node hangs.
        self.halted = False


class Supervisor:
    def __init__(self, node, attempt, agent):
        self.alive, self.sweeps = True, False
        self._node, self._attempt, self._timeline = node, attempt, node.timeline
        self._files = node.disk[attempt]
        self._agent, self._state = agent, {"pid": 2, "phase": "starting"}
        self._mail, self._instructed, self._busy = [], False, True
        self._processes = self._verdict = self._exit_code = None
        self._assignment = self._stretch = 0
        self._ran_s, self._since = 0.0, None
        self._permit_until = self._asked_until = math.inf
        self._plan, self._hung, self._orphaned = None, False, False
        self._adjustment = {"number": 0, "suspended": False}

    def connect(self, agent):
        self._agent = agent
        if self._instructed:
            self._announce()

    def hear(self, message):
        if self._orphaned:
            return
        if self._instructed:
            self._mail.append(message)
            self._soon(self._read_mail)
        else:
            self._instructed, self.sweeps = True, "plan" not in message
            self._soon(*((self._claim, message["plan"]) if "plan" in message else (self._sweep,)))

    def agent_died(self):
        """What it had said may not have left its buffer. With no plan, no later agent is heard."""
        self._agent = None
        if self._mail and self._timeline.rng.random() < 0.5:
            self._mail.pop()
        if not self._instructed:
            self._orphaned = True
            self._soon(self.vanish)

    def hang(self):
        """With its job, whose walltime stands still."""
        self._hung = True
        self._obey_permit()

    def wake(self):
        self._hung = False
        self._obey_permit()

    def kill(self):
        self._node.truth.mishap(self._attempt)
        self.vanish()

    def vanish(self):
        self.alive = False
        if self._node.supervisors.get(self._attempt) is self:
            del self._node.supervisors[self._attempt]
        if self._agent:
            self._agent.told(self, self._attempt, None)

    def _soon(self, action, *arguments):
        slow = self._timeline.strikes("supervisor slow", self._attempt)
        self._later((1.5 if slow else 0.002) * self._timeline.rng.random(), action, *arguments)

    def _later(self, delay_s, action, *arguments):
        self._timeline.after(delay_s, self._step, action, arguments)

    def _step(self, action, arguments):
        if self.alive and self._hung:
            self._later(0.25, action, *arguments)
            return
        if self.alive and self._timeline.strikes("supervisor killed mid-step", self._attempt):
            self.kill()
        if self.alive:
            action(*arguments)

    def _announce(self, **state):
        self._state |= state
        if self._agent:
            self._agent.told(self, self._attempt, dict(self._state))

    def _claim(self, plan):
        if CLAIM in self._files:
            self.vanish()
        elif self._timeline.strikes("claim cannot be written", self._attempt):
            self._node.truth.mishap(self._attempt)
            self._verdict = "node_fault", "cannot write to the spool"
            self._gone()
        else:
            self._files[CLAIM] = plan["claim"]
            self._announce(**plan["brief"])
            self._soon(self._start, plan)

    def _start(self, plan):
        node = self._node
        if self._plan is None:
            self._plan = plan
            self._permit_until = self._asked_until = plan.get("permit_until", math.inf)
        for message in self._mail:
            self._permit_until = max(self._permit_until, message.get("permit_until", 0))
        if self._timeline.now >= self._permit_until:
            self._timeline.note("launch waits for a permit", self._attempt)
            if stop := next((message for message in self._mail if "stop" in message), None):
                self._busy = False
                self._end("stopped", stop["stop"], 0)
            else:
                self._ask_for_permit()
                self._later(0.25, self._start, plan)
            return
        self._busy = False
        if self._timeline.strikes("job cannot be prepared", self._attempt):
            node.truth.mishap(self._attempt)
            self._end("node_fault", "cannot prepare the job", 0)
            return
        job = node.truth.jobs[plan["argv"][0]]
        if node.lacks_mount and plan["head"]:
            node.truth.mishap(self._attempt)
            self._end("user_fault", "cannot enter the directory", 0)
            return
        self._processes = Processes(node, self._attempt, plan, job)
        node.truth.started(self._processes)
        self._announce(phase="running")
        self._run()
        self._obey_permit()
        self._read_mail()

    def _ask_for_permit(self):
        now, plan = self._timeline.now, self._plan
        ran_s = self._ran_s + (0 if self._since is None else now - self._since)
        until = now + max(0, (plan["walltime_s"] or math.inf) - ran_s) + plan["grace_s"]
        if self._asked_until < until < math.inf:
            self._asked_until = until + 2
            self._timeline.note("permit asked for", self._attempt)
            self._announce(wants_until=self._asked_until)

    def _obey_permit(self):
        processes, left_s = self._processes, self._permit_until - self._timeline.now
        if self.sweeps or not (self.alive and processes and self._attempt in self._node.processes):
            return
        suspended = self._adjustment["suspended"] and not self._verdict
        was_halted, processes.halted = processes.halted, self._hung or left_s <= 0 or suspended
        if processes.halted:
            self._pause()
        elif was_halted:
            self._node.truth.resumed(processes)
            if processes.cpus:
                self._run()
        if self._hung:
            return
        if left_s <= 0:
            self._timeline.note("permit runs out", self._attempt)
        elif left_s < math.inf:
            self._timeline.after(left_s + 1e-6, self._obey_permit)
        if processes.cpus and processes.head and not self._verdict:
            self._ask_for_permit()

    def _pause(self):
        if self._since is not None:
            self._ran_s += self._timeline.now - self._since
            self._stretch, self._since = self._stretch + 1, None

    def _run(self):
        if self._processes.halted:
            return
        self._stretch += 1
        self._since = self._timeline.now
        if self._processes.head:
            due_s = min(self._processes.job.work_s, self._plan["walltime_s"] or math.inf)
            self._later(max(0, due_s - self._ran_s), self._time_up, self._stretch)

    def _time_up(self, stretch):
        job = self._processes.job
        if stretch != self._stretch or self._verdict:
            return
        if job.work_s > (self._plan["walltime_s"] or math.inf):
            self._end("timeout", "its walltime ran out", self._plan["grace_s"])
        else:
            self._exit_code = job.exit_code
            self._end("exited", "", 0)

    def _read_mail(self):
        while self._mail and not self._busy:
            message = self._mail.pop(0)
            if "stop" in message:
                cause = message.get("cause", "stopped")
                if not self._verdict:
                    self._node.truth.told_to_stop(self._processes, cause, message["stop"])
                grace_s = min(self._plan["grace_s"], message.get("grace_s", math.inf))
                self._end(cause, message["stop"], grace_s)
            elif "assign" in message:
                self._assign(message)
            elif "adjust" in message:
                self._adjust(message["adjust"])
            elif "permit_until" in message:
                self._permit_until = max(self._permit_until, message["permit_until"])
                if self._permit_until >= self._asked_until:
                    self._announce(wants_until=None)
                self._obey_permit()
            elif "signal" in message:
                self._node.truth.signalled(self._processes)

    def _assign(self, message):
        processes = self._processes
        if message["assign"] > self._assignment:
            self._assignment = message["assign"]
            self._pause()
            processes.cpus = set(message["cpus"] or ())
            was_filling = processes.filling
            if processes.cpus:
                processes.filling = message["filling"]
                self._run()
                self._obey_permit()
            self._node.truth.reassigned(processes, was_filling)
            self._state |= message["brief"]
        self._announce(assigned=self._assignment)

    def _adjust(self, adjustment):
        if adjustment["number"] > self._adjustment["number"] and self._processes:
            self._node.truth.adjusted(self._processes, adjustment)
            self._adjustment = self._state["adjustment"] = adjustment
            self._plan["walltime_s"] = adjustment["walltime_s"] or self._plan["walltime_s"]
            self._pause()
            self._obey_permit()
            if self._processes.cpus and self._since is None:
                self._run()
        self._announce()

    def _end(self, cause, message, grace_s):
        processes, first = self._processes, self._verdict is None
        self._verdict = self._verdict or (cause, message)
        if not (grace_s and processes and processes.cpus and processes.job.ignores_sigterm):
            self._kill_all()
        elif first:
            self._later(grace_s, self._kill_all)

    def _sweep(self):
        self._announce()
        self._processes = self._node.processes.get(self._attempt)
        self._timeline.note("sweep kills remains" if self._processes else "sweep", self._attempt)
        self._verdict, self._busy = ("lost", "the job's supervisor died"), False
        self._kill_all()

    def _kill_all(self):
        """From here on it obeys nothing."""
        if self._busy:
            return
        self._busy = True
        if self._processes and self._timeline.strikes("process cannot be killed", self._attempt):
            self._later(_STUCK_S / 2, lambda: self._announce(phase="stuck"))
            self._later(_STUCK_S, self._gone)
        else:
            self._soon(self._gone)

    def _gone(self):
        cause, message = self._verdict
        if self._processes:
            self._node.truth.ended(self._processes, cause, self._exit_code)
        record = {"cause": cause, "exit_code": self._exit_code, "message": message}
        self._soon(self._record, record | {"ended_at": self._node.wall_time()})

    def _record(self, record):
        """On a full disk it keeps the record itself, for as long as the folder is there."""
        if self._node.disk.get(self._attempt) is not self._files:
            self.vanish()
        elif self._timeline.strikes("exit cannot be written", self._attempt):
            self._announce(exit=record)
            self._later(1, self._record, record)
        else:
            self._files[EXIT] = record
            self._announce(exit=record)
            self.vanish()


class Supervisors:
    """One agent's connections, as `cosched_agent.launch.supervisors` presents them."""

    def __init__(self, node):
        self._node, self._channels, self._events = node, {}, []

    def start(self, attempt, folder, first_message):
        node = self._node
        node.may_crash("agent killed before a fork")
        if node.timeline.strikes("fork fails", attempt):
            node.truth.mishap(attempt)
            raise OSError("cannot fork")
        self._channels[attempt] = node.supervisors[attempt] = Supervisor(node, attempt, self)
        node.may_crash("agent killed before sending a plan")
        self.send(attempt, first_message)

    def adopt(self, attempt, folder):
        if supervisor := self._node.supervisors.get(attempt):
            self._node.timeline.note("adoption", attempt)
            self._channels[attempt] = supervisor
            supervisor.connect(self)
        return supervisor is not None

    def send(self, attempt, message):
        if supervisor := self._channels.get(attempt):
            supervisor.hear(message)
            self._node.may_crash("agent killed after telling a supervisor")
        return supervisor is not None

    def told(self, supervisor, attempt, message):
        self._events.append((supervisor, attempt, message))
        self._node.wake()

    def receive(self):
        if not self._events:
            return []
        events = [(a, message) for s, a, message in self._events if self._channels.get(a) is s]
        self._events = []
        for attempt, message in events:
            if message is None:
                self.abandon(attempt)
        return events

    def abandon(self, attempt):
        self._channels.pop(attempt, None)
