"""A command's servers in one running job."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from cosched.client import OUTAGE_S, Client
from cosched.core.attempt import AttemptId
from cosched.core.errors import CoschedError, DeniedError, UnreachableError
from cosched.core.spec import JobId
from cosched.net.calls import RunStep
from cosched.net.views import JobView, StepState
from cosched.steps import messages
from cosched.steps.channel import INVITATION, NO_CONNECTION, Hub, own_ip_towards
from cosched.steps.loop import Loop

_SERVE = b'exec "$COSCHED_LAUNCHER" --serve-step'
_CALLS_AT_ONCE = 16
_CLOSE_S = 10


class Session:
    """Until a step takes over `on_message` and `on_loss`, any trouble is raised from the loop."""

    def __init__(self, loop: Loop, client: Client, job: JobView, here: str | None) -> None:
        """`here` is the job's node that this process runs on, if it runs in the job."""
        self.loop, self.job, self.here = loop, job, here
        self.head = job.allocation[0].node
        self.hellos: dict[str, messages.Hello] = {}
        self.job_is_ending = False
        self.on_message: Callable[[str, messages.Upward], None] = self.expect_nothing
        self.on_loss: Callable[[str], None] = self.refuse_loss
        self._client = client
        self._attempt = AttemptId(JobId.parse(job.id), job.attempts or 1)
        self._addresses: dict[str, str] = {}
        self._hub = Hub(loop, self._receive, lambda node: self.on_loss(node))
        self.send = self._hub.send

    def address(self, node: str) -> str:
        if not self._addresses:
            ask = partial(self._client.persist, self._client.status, OUTAGE_S)
            self._addresses = {n.name: n.address or n.name for n in self.loop.wait_for(ask).nodes}
        return self._addresses.get(node, node)

    def reach(self, nodes: Iterable[str]) -> None:
        """Returns once each has a server."""
        wanted = [node for node in nodes if node not in self.hellos]
        calls = deque((node, *self._invitation(node)) for node in wanted)

        def call_next(_: None = None) -> None:
            if calls:
                self.loop.in_thread(partial(self._start_server, *calls.popleft()), call_next)

        for _ in range(_CALLS_AT_ONCE):
            call_next()
        self.loop.run_until(lambda: all(node in self.hellos for node in wanted))

    def close(self, status: int) -> None:
        """Returns once the servers have killed what was left, so that its cores are free."""
        self.on_message, self.on_loss = lambda *_: None, lambda _: None
        for node in self._hub.connected:
            self.send(node, messages.Bye(status))
        try:
            self.loop.run_until(lambda: not self._hub.connected, _CLOSE_S)
        finally:
            self._hub.close()

    def expect_nothing(self, _: str, message: messages.Upward) -> None:
        if isinstance(message, messages.Failed):
            raise CoschedError(message.message)
        if isinstance(message, messages.Ending):
            raise CoschedError(f"job {self.job.id} is ending")

    def refuse_loss(self, node: str) -> None:
        raise CoschedError(f"lost contact with {node}")

    def _receive(self, node: str, message: messages.Upward) -> None:
        if isinstance(message, messages.Hello):
            self.hellos[node] = message
        else:
            self.job_is_ending |= isinstance(message, messages.Ending)
            self.on_message(node, message)

    def _invitation(self, node: str) -> tuple[str, str]:
        """And why the node may be unable to accept it."""
        if node == self.here:
            return self._hub.invitation(None), "its own socket"
        address = self.address(node)
        try:
            invitation = self._hub.invitation(own_ip_towards(address))
        except OSError as error:
            # It may still be this machine under another name.
            return self._hub.invitation(None), f"this host, to which {address} is unknown ({error})"
        return invitation, f"{invitation.split()[0]}; is a firewall in the way?"

    def _start_server(self, node: str, invitation: str, target: str) -> None:
        environment = dict(os.environb) | {INVITATION.encode(): invitation.encode()}
        call = RunStep(self._attempt, node, os.urandom(16).hex(), _SERVE, environment)
        ask = partial(self._client.call, call, StepState)
        code, refusal, deadline = None, None, time.monotonic() + OUTAGE_S
        while code is None:
            try:
                code = self._client.persist(ask, OUTAGE_S).exit_code
            except (DeniedError, UnreachableError):
                raise
            except CoschedError as error:
                # A job that has only just been placed may not have reached the node yet.
                if time.monotonic() > deadline:
                    raise
                refusal = error
                time.sleep(0.1)
        if code == NO_CONNECTION:
            raise CoschedError(f"{node} cannot connect to {target}")
        if code:
            cause = refusal or f"its server exited with status {code}; see the job's log"
            raise CoschedError(f"cannot start on {node}: {cause}")
