"""The six guarantees and `max_frozen`, held against what users asked and what really runs.

Every event that could break one passes through here as it happens. Nothing is read from the
daemon's memory: its claims are what it commits and what it answers.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from cosched.model.job import State, User
from cosched.model.spec import JobSpec
from faults.faultsim.timeline import Violation


@dataclass(eq=False)
class Submission:
    """A job as its owner knows it, and how its program behaves."""

    key: str
    owner: User
    spec: JobSpec
    work_s: float
    exit_code: int
    # For this long after its start it uses neither cores nor GPUs.
    idle_s: float
    ignores_sigterm: bool
    gpu_memory_mib: int
    number: int | None = None
    acknowledged: bool = False
    # Verbs with their tasks, from those who may and from those who may not.
    asked: set = field(default_factory=set)
    forbidden: set = field(default_factory=set)

    def was_asked(self, task_id, *verbs):
        return any((verb, task) in self.asked for verb in verbs for task in (None, task_id.task))


def require(holds, rule, fact, *about):
    if not holds:
        raise Violation(rule, fact.format(*about))


class Truth:
    def __init__(self, timeline, max_frozen_s, grace_s, delaying_faults):
        self.nodes = {}
        self.jobs = {}
        # The site's, if the seed has any.
        self.rules = None
        # Nodes that have given an attempt cause to end there before it began.
        self.blemished = set()
        self._timeline = timeline
        self._max_frozen_s, self._delaying_faults = max_frozen_s, delaying_faults
        self._grace_s = grace_s
        # The nodes where a job's grace began only once its batch host's was over.
        self._second_grace = set()
        # For each borrower: since when its processes are frozen, and for how long they were before.
        self._frozen_at, self._frozen_s = {}, Counter()
        self._by_number = {}
        self._started = set()
        self._mishaps = set()
        # For each task: how its script's runs ended, and what is stored of its latest attempt.
        self._endings = defaultdict(dict)
        self._stored = {}
        self._nodes_of = {}
        self._losses = Counter()
        # By what is stored: the attempts that no other will follow, and those that are no fillers.
        self._last_attempts, self._own_shares = set(), set()
        # Nodes that have been out of the daemon's reach, or been set down.
        self.given_up = set()
        # The names of those that are stored as silent.
        self._silent = set()
        # For each cancel that was confirmed, the attempts that there had been by then.
        self._cancels = defaultdict(list)

    def acknowledged(self, job, number):
        require(job.number == number, 1, "job {} was acknowledged, but is not stored", number)
        job.acknowledged = True

    def cancel_confirmed(self, job, task):
        attempts = {t: stored[0] for t, stored in self._stored.items() if t.job == job.number}
        self._cancels[job].append((task, attempts))

    def committed(self, effects):
        if self.rules:
            self.rules.committed(effects)
        for number, record in effects.jobs.items():
            job = self.jobs[record.spec.workdir[1:].decode()]
            require(job.number in (None, number), 1, "one key made {} and {}", job.number, number)
            known = self._by_number.setdefault(number, job)
            require(known is job, 1, "a second job was given the number {}", number)
            job.number = number
            require(record.owner == job.owner, 6, "job {} has the wrong owner", number)
            require(record.spec.comment != "forbidden", 6, "a stranger altered job {}", number)
            may_be_held = job.spec.hold or ("hold", None) in job.asked
            require(may_be_held or not record.held_by, 6, "a stranger held job {}", number)
        for name, record in effects.nodes.items():
            self._silent.discard(name)
            if record and record.last_word_at is not None:
                self._silent.add(name)
            if record and record.down and self.nodes[name].spared_power_off:
                # It fell silent before the command arrived, which then vouches that it is off.
                self.nodes[name].spared_power_off = False
                self.nodes[name].reboot(10)
        for task in effects.tasks.values():
            self._note_write_offs(task)
            self._timeline.trace("stored", task.attempt, task.state, task.verdict, task.reason)
            self._stored[task.id] = task.attempts, frozenset(task.occupied)
            if task.node_faults > self._losses[task.id]:
                self._lost_a_node(task)
            self._losses[task.id] = task.node_faults
            if task.shares:
                self._nodes_of[task.attempt] = [self.nodes[share.node] for share in task.shares]
            if task.shares and not task.shares[0].filling:
                self._own_shares.add(task.attempt)
            if (
                task.frozen_at is not None
                and task.shares[0].borrowed
                and not self._was_suspended(task.id)
            ):
                self._check_return(task)
            if task.verdict not in (None, State.PENDING) or task.state.final:
                self._last_attempts.add(task.attempt)
            if task.state.final:
                self._timeline.reached[f"job ends {task.state}"] += 1
                self._check_outcome(task)
        for node in self.nodes.values() if effects.tasks else ():
            for processes in node.processes.values():
                self._check_still_held(processes)

    def _note_write_offs(self, task):
        """Messages that are lost one after another put a node out of reach, as a partition does."""
        _, occupied = self._stored.get(task.id, (0, frozenset()))
        for name in (occupied - task.occupied) & self._silent:
            if self.nodes[name].cable.losses >= 2:
                self.given_up.add(self.nodes[name])

    def _was_suspended(self, task_id):
        """A suspension lifts the job's own bound on frozen time, and no other job's."""
        return self._by_number[task_id.job].was_asked(task_id, "suspend")

    def adjusted(self, processes, adjustment):
        attempt, job = processes.attempt, processes.job
        self._timeline.note("suspension" if adjustment["suspended"] else "adjustment", attempt)
        require(
            job.was_asked(attempt.task, "suspend", "lengthen", "alter"),
            6,
            "{} was adjusted",
            attempt,
        )
        may_stop = self._was_suspended(attempt.task) or not adjustment["suspended"]
        require(may_stop, 4, "nobody suspended {}", attempt)

    def _check_return(self, task):
        """No fault excuses a freeze that has no planned end within the bound."""
        planned_s = task.resumes_by and task.frozen_for(task.resumes_by)
        fact = "{} is to be frozen for {} s"
        require(planned_s is not None, "max_frozen", "{} has no return", task.attempt)
        require(planned_s <= self._max_frozen_s, "max_frozen", fact, task.attempt, planned_s)

    def _check_frozen_time(self, attempt):
        if attempt not in self._frozen_at:
            return
        self._frozen_s[attempt] += self._timeline.now - self._frozen_at.pop(attempt)
        delayed = any(self._timeline.reached[fault] for fault in self._delaying_faults)
        if not (delayed or self._was_suspended(attempt.task)):
            self._timeline.reached["freeze with no fault to excuse it"] += 1
            seconds, fact = self._frozen_s[attempt], "{} was frozen for {:.1f} s"
            late_s = self._grace_s * (self._nodes_of[attempt][0] in self._second_grace)
            require(seconds <= self._max_frozen_s + late_s, "max_frozen", fact, attempt, seconds)

    def _lost_a_node(self, task):
        """How the attempt ended may never reach the daemon, or only after the next has begun."""
        for attempt, nodes in self._nodes_of.items():
            if attempt.task == task.id and not self.given_up.isdisjoint(nodes):
                self._timeline.note("attempt given up", attempt)
                self.mishap(attempt)

    def resumed(self, processes):
        self._timeline.note("halted job goes on", processes.attempt)
        self._check_still_held(processes)

    def mishap(self, attempt):
        self._mishaps.add(attempt)

    def started(self, processes):
        node, attempt, job = processes.node, processes.attempt, processes.job
        self._timeline.note("start", attempt, node.name, sorted(processes.cpus))
        self._count_start(processes)
        require((node, attempt) not in self._started, 2, "{} started twice", attempt)
        self._started.add((node, attempt))
        for other in (other for each in self.nodes.values() for other in each.processes.values()):
            overlap = other.attempt.task == attempt.task and other.attempt != attempt
            fact = "{} started while {} still runs"
            require(not overlap or self._is_excused(other), 2, fact, attempt, other.attempt)
        for earlier, ending in self._endings[attempt.task].items():
            done = ending == ("exited", 0) and earlier not in self._mishaps
            if done and job.was_asked(attempt.task, "rerun"):
                self._timeline.note("rerun", attempt)
                continue
            head = self._nodes_of[earlier][0]
            unheard = head in self.given_up and earlier in head.disk
            # Once it has restarted, the daemon no longer goes by that attempt's ending. After a
            # write-off that holds for a lost launch too, which the daemon cannot tell from a start.
            later = self._nodes_of if head in self.given_up else [a for _, a in self._started]
            unheard |= done and any(earlier < each < attempt for each in later)
            require(not done or unheard, 2, "{} started, though {} had succeeded", attempt, earlier)
        require(attempt.task.job == job.number, 1, "{} runs another job's script", attempt)
        listed, nodes = list(dict.fromkeys(processes.nodefile)), self._nodes_of[attempt]
        require(listed == [each.name for each in nodes], 1, "{} is told of {}", attempt, listed)
        require(processes.uid == job.owner.uid, 6, "{} runs as uid {}", attempt, processes.uid)
        for task, attempts in () if job.was_asked(attempt.task, "rerun") else self._cancels[job]:
            late = task in (None, attempt.task.task) and attempt[1] > attempts.get(attempt.task, 0)
            require(not late, 1, "{} started after its cancel was confirmed", attempt)
        node.processes[attempt] = processes
        self._check_still_held(processes)
        self._check_nothing_is_shared(node)

    def reassigned(self, processes, was_filling):
        attempt, spec = processes.attempt, processes.job.spec
        what = "thaw" if processes.cpus else "freeze"
        if was_filling and not processes.filling:
            what = "filler gets cores of its own"
        self._timeline.note(what, attempt, sorted(processes.cpus))
        if processes.cpus:
            self._check_frozen_time(attempt)
        elif not spec.filler:
            self._frozen_at.setdefault(attempt, self._timeline.now)
        may = spec.filler or (spec.freezable and not processes.gpu_milli)
        require(may and len(self._nodes_of[attempt]) == 1, 4, "{} may not be frozen", attempt)
        self._check_nothing_is_shared(processes.node)

    def told_to_stop(self, processes, cause, reason):
        attempt, job = processes.attempt, processes.job
        gives_way = reason.startswith(("preempted for", "requeued:"))
        if gives_way:
            self._timeline.note("filler evicted" if processes.filling else "preemption", attempt)
        if reason == "its walltime ran out" and job.ignores_sigterm and not processes.head:
            self._second_grace.add(processes.node)
        justified = (
            job.was_asked(attempt.task, "cancel", "requeue", "rerun")
            or (gives_way and (job.spec.preemptible or job.spec.filler))
            or (cause == "out_of_memory" and job.gpu_memory_mib > 1000)
            or attempt in self._endings[attempt.task]
            or ("written this job off" in reason and processes.node in self.given_up)
            or "set down by" in reason
            or (len(self._nodes_of[attempt]) > 1 and self._is_troubled(attempt))
        )
        rule = 6 if job.forbidden & {"cancel", "requeue"} else 4
        require(justified, rule, "{} was stopped for no good cause ({})", attempt, reason)

    def signalled(self, processes):
        attempt = processes.attempt
        self._timeline.note("signal", attempt)
        require(processes.job.was_asked(attempt.task, "signal"), 6, "{} was signalled", attempt)

    def ended(self, processes, cause, exit_code):
        attempt = processes.attempt
        self._timeline.trace("gone", attempt, processes.node.name, cause, exit_code)
        del processes.node.processes[attempt]
        if processes.head:
            self._endings[attempt.task][attempt] = cause, exit_code
        elif cause != "stopped":
            self.mishap(attempt)

    def check_nothing_is_lost(self, store):
        """Once all has drained."""
        for job in (job for job in self.jobs.values() if job.number):
            record = store.record(job.number)
            require(record, 1, "job {} is no longer stored", job.number)
            tasks = job.spec.array.indices().bit_count() if job.spec.array else 1
            require(sum(record.tally.values()) == tasks, 1, "job {} lost a task", job.number)
            excused = job.spec.dependencies or {"cancel", "alter"} & {v for v, _ in job.asked}
            dropped = State.CANCELLED in record.tally
            require(excused or not dropped, 1, "nobody cancelled job {}", job.number)

    def _is_troubled(self, attempt):
        absent = (node for node in self._nodes_of[attempt] if attempt not in node.processes)
        if not self.given_up.isdisjoint(self._nodes_of[attempt]):
            return True
        return attempt in self._mishaps or not self.blemished.isdisjoint(absent)

    def _check_outcome(self, task):
        """What is stored of a task's end is what happened."""
        job, attempt = self._by_number[task.id.job], task.attempt
        cause, exit_code = self._endings[task.id].get(attempt, (None, None))
        if task.state is State.CANCELLED:
            true = job.was_asked(task.id, "cancel", "alter") or job.spec.dependencies
            require(true or "cancel" not in job.forbidden, 6, "a stranger cancelled {}", task.id)
        elif task.state is State.COMPLETED:
            true = (cause, exit_code) == ("exited", 0)
        elif task.state is State.FAILED:
            true = (cause, exit_code) == ("exited", task.exit_code) or self._is_troubled(attempt)
            true = true or any(self.nodes[name].lacked_mount for name in task.refused_on)
        elif task.state is State.LOST:
            true = self._is_troubled(attempt)
        else:
            true = cause == task.state or attempt in self._mishaps
        require(
            true, 1, "{} is stored as {}, but ended {}", attempt, task.state, (cause, exit_code)
        )

    def _check_still_held(self, processes):
        attempt, name = processes.attempt, processes.node.name
        number, occupied = self._stored.get(attempt.task, (0, ()))
        held = number == attempt.number and name in occupied
        # A last attempt with no walltime or no script is given up on long silence alone.
        if attempt in self._last_attempts and processes.node in self.given_up:
            held = held or processes.job.spec.walltime_s is None or not processes.head
        require(
            held or self._is_excused(processes),
            5,
            "{} runs on {}, where the store holds nothing for it",
            attempt,
            name,
        )

    def _is_excused(self, processes):
        """Processes on a node that was given up, if halted, or if their supervisor was killed.

        No permit binds the latter, which is a documented limit.
        """
        node = processes.node
        supervisor = node.supervisors.get(processes.attempt)
        unbound = supervisor is None or supervisor.sweeps
        return node in self.given_up and (processes.halted or unbound)

    def _check_nothing_is_shared(self, node):
        everyone = node.processes.values()
        memory_mib = sum(processes.memory_mib for processes in everyone)
        require(memory_mib <= node.hardware.memory_mib, 3, "{} is short of memory", node.name)
        owners = [processes for processes in everyone if not processes.filling]
        cpus = [cpu for owner in owners for cpu in owner.cpus]
        require(len(cpus) == len(set(cpus)), 3, "a core of {} is in use twice", node.name)
        gpu_milli = Counter()
        for owner in owners:
            spec = owner.job.spec
            gpu_milli.update(owner.gpu_milli)
            alone = len(everyone) == 1 or not spec.request.exclusive
            require(alone, 3, "{} is exclusive, but has company", owner.attempt)
            for filler in (p for p in everyone if p.filling and p.attempt not in self._own_shares):
                on_cores = spec.no_fillers and owner.cpus & filler.cpus
                lends = spec.lend_gpus and not spec.no_fillers
                on_gpus = not lends and owner.gpu_milli.keys() & filler.gpu_milli.keys()
                fact = "{} fills what {} does not lend"
                require(not (on_cores or on_gpus), 3, fact, filler.attempt, owner.attempt)
        most = max(gpu_milli.values(), default=0)
        require(most <= 1000, 3, "a GPU of {} is promised twice", node.name)

    def _count_start(self, processes):
        attempt, spec = processes.attempt, processes.job.spec
        kinds = {
            "a filler": processes.filling,
            "a GPU filler": processes.filling and processes.gpu_milli,
            "a GPU job": processes.gpu_milli,
            "a multi-node job": len(self._nodes_of.get(attempt, ())) > 1,
            "an array's task": spec.array,
            "a dependent job": spec.dependencies,
            "a requeued job": attempt.number > 1,
        }
        if processes.head:
            self._timeline.reached.update(f"start of {kind}" for kind, so in kinds.items() if so)
