"""Starts a command's step servers in one running job, and keeps its connections to them."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from cosched.base.errors import CoschedError, DeniedError, UnreachableError
from cosched.client.client import OUTAGE_S, Client
from cosched.model.attempt import AttemptId
from cosched.model.job import State
from cosched.model.job_variables import default_of
from cosched.model.spec import JobId
from cosched.protocol.calls import RunStep
from cosched.protocol.step_request import caller_variables
from cosched.protocol.steps import StepRecord
from cosched.protocol.views import JobView, StepState
from cosched.steps import messages
from cosched.steps.channel import INVITATION, NO_CONNECTION, CallerChannel, own_ip_towards
from cosched.steps.job_clock import JobClock
from cosched.steps.loop import Loop
from cosched.steps.reporter import Reporter

_SERVE = b'exec "$COSCHED_LAUNCHER" --serve-step'
_CALLS_AT_ONCE = 16
_CLOSE_S = 10
# How often a command outside the job asks whether it is frozen, while it has reason to.
_FROZEN_POLL_S = 1


def refuse_frozen(job: JobView) -> None:
    if job.state is State.FROZEN:
        raise CoschedError(
            f"job {job.id} is frozen, so nothing can start in it; see `cosched why {job.id}`"
        )


class Session:
    """Raises any failure from the loop, until a step sets `on_message` and `on_loss`."""

    def __init__(self, loop: Loop, client: Client, job: JobView, here: str | None) -> None:
        """`here` is the job's node that this process runs on, if it runs in the job."""
        self.loop, self.job, self.here = loop, job, here
        self.batch_host = job.allocation[0].node
        self.hellos: dict[str, messages.Hello] = {}
        self.job_is_ending = False
        self.unreported: tuple[StepRecord, ...] = ()
        self.on_message: Callable[[str, messages.Upward], None] = self.expect_nothing
        self.on_loss: Callable[[str], None] = self.refuse_loss
        self._client = client
        self._attempt = AttemptId(JobId.parse(job.id), job.attempts or 1)
        self._addresses: dict[str, str] = {}
        self._local_nodes: set[str] = set()
        self._channel = CallerChannel(loop, self._receive, lambda node: self.on_loss(node))
        self.send = self._channel.send
        # Now, since reading the umask changes it for a moment in every thread.
        self._server_environment = _server_environment(inside=here is not None)

    def address(self, node: str) -> str:
        if not self._addresses:
            ask = partial(self._client.persist, self._client.status, OUTAGE_S)
            self._addresses = {n.name: n.address or n.name for n in self.loop.wait_for(ask).nodes}
        return self._addresses.get(node, node)

    def reporter(self, so_far: Callable[[], StepRecord]) -> Reporter:
        return Reporter(self._client, self._attempt, so_far)

    def is_this_machine(self, node: str) -> bool:
        """Call once the node is reached."""
        return node in self._local_nodes

    def reach(self, nodes: Iterable[str]) -> None:
        """Starts a server on each of these nodes, and waits until all have connected."""
        wanted = [node for node in nodes if node not in self.hellos]
        calls = deque((node, *self._invitation(node)) for node in wanted)
        self._local_nodes |= {node for node, way, _ in calls if way.startswith("ipc:")}

        def call_next(_: None = None) -> None:
            if calls:
                self.loop.in_thread(partial(self._start_server, *calls.popleft()), call_next)

        for _ in range(_CALLS_AT_ONCE):
            call_next()

        def reached() -> bool:
            return all(node in self.hellos for node in wanted)

        def check(job: JobView | None) -> None:
            """Raises if the job was frozen before its servers could answer."""
            if job and not reached():
                refuse_frozen(job)
            self.loop.after(_FROZEN_POLL_S, look)

        def look() -> None:
            if not reached():
                self._look_up(check)

        if self.here is None:
            self.loop.after(_FROZEN_POLL_S, look)
        self.loop.run_until(reached)

    def after_running(self, delay_s: float, callback: Callable[[], object]) -> None:
        """Calls back after `delay_s`, not counting time that the job is frozen.

        A command inside the job has the loop's clock for that. One outside asks the daemon.
        """

        def check(counted_s: float, job: JobView | None) -> None:
            if job and (job.frozen_s > counted_s or job.state is State.FROZEN):
                wait(max(_FROZEN_POLL_S, job.frozen_s - counted_s), job.frozen_s)
            else:
                callback()

        def wait(wait_s: float, counted_s: float) -> None:
            self.loop.after(wait_s, lambda: self._look_up(partial(check, counted_s)))

        if self.here is None:
            self._look_up(lambda job: wait(delay_s, (job or self.job).frozen_s))
        else:
            self.loop.after(delay_s, callback)

    def has_ended(self) -> bool:
        """Whether the daemon hears, within a few seconds, that the attempt is over."""
        for _ in range(_CLOSE_S * 5):
            answers: list[JobView | None] = []
            self._look_up(answers.append)
            self.loop.run_until(answers.__len__)
            if (job := answers[0]) and job.state not in (State.RUNNING, State.FROZEN):
                return True
            self.loop.run_until(bool, 0.2)
        return False

    def close(self, status: int) -> None:
        """Ends the servers, and waits until they have killed what is left and freed its cores."""
        self.on_message, self.on_loss = lambda *_: None, lambda _: None
        for node in self._channel.connected:
            self.send(node, messages.Bye(status, self.unreported))
        try:
            self.loop.run_until(lambda: not self._channel.connected, _CLOSE_S)
        finally:
            self._channel.close()

    def expect_nothing(self, _: str, message: messages.Upward) -> None:
        if isinstance(message, messages.Failed):
            raise CoschedError(message.message)
        if isinstance(message, messages.Ending):
            raise CoschedError(f"job {self.job.id} is ending")

    def refuse_loss(self, node: str) -> None:
        raise CoschedError(f"lost contact with {node}")

    def _look_up(self, then: Callable[[JobView | None], object]) -> None:
        """Calls `then` with the job as it is now, or None if the daemon cannot say."""

        def ask() -> JobView | None:
            try:
                return self._client.show([self._attempt.task])[0]
            except CoschedError:
                return None

        self.loop.in_thread(ask, then)

    def _receive(self, node: str, message: messages.Upward) -> None:
        if isinstance(message, messages.Hello):
            self.hellos[node] = message
        else:
            self.job_is_ending |= isinstance(message, messages.Ending)
            self.on_message(node, message)

    def _invitation(self, node: str) -> tuple[str, str]:
        """Returns a node's connection details, and the target to name if it cannot connect."""
        if node == self.here:
            return self._channel.invitation(None), "its own socket"
        address = self.address(node)
        try:
            invitation = self._channel.invitation(own_ip_towards(address))
        except OSError as error:
            # It may still be this machine under another name.
            target = f"this host, to which {address} is unknown ({error})"
            return self._channel.invitation(None), target
        return invitation, f"{invitation.split()[0]}; is a firewall in the way?"

    def _start_server(self, node: str, invitation: str, target: str) -> None:
        environment = self._server_environment | {INVITATION.encode(): invitation.encode()}
        call = RunStep(self._attempt, node, os.urandom(16).hex(), _SERVE, environment)
        clock = JobClock()

        def ask() -> StepState:
            """An outage that took only the answer does not concern a server that has connected."""
            return StepState(0) if node in self.hellos else self._client.call(call, StepState)

        code, refusal, deadline = None, None, clock.now() + OUTAGE_S
        while code is None:
            try:
                code = self._client.persist(ask, OUTAGE_S).exit_code
            except (DeniedError, UnreachableError):
                raise
            except CoschedError as error:
                # A job that has only just been placed may not have reached the node yet.
                if clock.now() > deadline:
                    raise
                refusal = error
                time.sleep(0.1)
        if code == NO_CONNECTION:
            raise CoschedError(f"{node} cannot connect to {target}")
        # Once a server has connected, its loss is reported through the channel.
        if code and node not in self.hellos:
            cause = refusal or (
                f"its server exited with status {code}; see the job's log, and "
                f"`cosched why {self._attempt.task}`"
            )
            raise CoschedError(f"cannot start on {node}: {cause}")


def _server_environment(*, inside: bool) -> messages.Environment:
    """Returns a server's environment. Only its tasks get the caller's limits and TMPDIR."""
    left_out = {b"TMPDIR", default_of(b"TMPDIR")}
    if not inside:
        left_out.add(b"COSCHED_PARTITION")
    environment = {name: value for name, value in os.environb.items() if name not in left_out}
    return environment | caller_variables({}, with_group=inside)
