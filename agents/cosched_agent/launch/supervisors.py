"""Starts supervisors, and keeps the agent's connections to them.

The agent binds an attempt's socket itself and hands it over. So the socket answers exactly as
long as the attempt has a supervisor, or one on its way, and no pid is ever stored.
"""

import json
import os
import resource
import secrets
import selectors
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from cosched.model.attempt import AttemptId
from cosched.model.spec import JobId
from cosched.net.framing import socket_address
from cosched.service.runtime import raise_descriptor_limit
from cosched_agent.launch.owners import Owners
from cosched_agent.launch.spares import Spares
from cosched_agent.launch.warm_up import warm_up_plan
from cosched_agent.supervisor.channel import Channel
from cosched_agent.supervisor.owner import Owner
from cosched_agent.supervisor.plan import CONTROL, LAUNCH_TIMEOUT_S, Plan

_FORKER_TIMEOUT_S = 10
# No job has this id.
_WARM_UP = AttemptId(JobId(0), 0)
# A warm-up waits for a pause between launches, and is seldom repeated if it fails.
_PAUSE_S, _WARM_UP_AGAIN_S = 0.1, 60
# The agent raises its own limit, for a socket to each supervisor. Jobs do not inherit that.
_ORDINARY_OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def encode_json(value: object) -> bytes:
    """Uses msgspec, ten times as fast, except for subclasses and paths that are not UTF-8."""
    try:
        return msgspec.json.encode(value)
    except (UnicodeEncodeError, TypeError):
        return json.dumps(value).encode()


class _Held(NamedTuple):
    """What waits for the lookup of an attempt's owner."""

    lookup: Future[Owner]
    since: float
    plan: Plan
    # The first has the plan.
    messages: list[Mapping[str, object]]


class Supervisors:
    def __init__(
        self, move_to_jobs_unit: Callable[[int], None], scratch: Path | None = None
    ) -> None:
        """`move_to_jobs_unit` moves a pid to where its children survive the agent's restart.

        With `scratch`, a folder beside the attempts', a supervisor may serve several in turn.
        """
        raise_descriptor_limit()
        self._move_to_jobs_unit = move_to_jobs_unit
        self._channels: dict[AttemptId, Channel] = {}
        self._selector = selectors.EpollSelector()
        self._spares = Spares(scratch)
        self._owners = Owners()
        self._selector.register(self._owners, selectors.EVENT_READ)
        self._held: dict[AttemptId, _Held] = {}
        self._warm_up_folder = scratch and scratch / secrets.token_hex(8)
        self._warm_up_at = 0.0
        self._start_forker()

    def fileno(self) -> int:
        return self._selector.fileno()

    def start(self, attempt: AttemptId, folder: Path, first_message: Mapping[str, Any]) -> None:
        plan, control = first_message.get("plan"), f"{folder}/{CONTROL}"
        self._warm_up_at = time.monotonic() + _PAUSE_S
        if plan and (spare := self._spares.take(attempt, plan["claim"]["uid"], control)):
            self._listen_to(attempt, spare)
            first_message = {**first_message, "folder": str(folder)}
        else:
            self._fork(attempt, folder)
            if plan:
                self._spares.register(
                    attempt, plan["claim"]["uid"], control, self._channels[attempt]
                )
        if plan:
            lookup = self._owners.ask(plan["claim"]["uid"])
            self._held[attempt] = _Held(lookup, time.monotonic(), plan, [first_message])
            self._release(attempt)
        else:
            self.send(attempt, first_message)

    def warm_up(self, private_dirs: Iterable[str]) -> None:
        """Readies a supervisor for anyone's next job, unless there is one. Call now and then."""
        folder, now = self._warm_up_folder, time.monotonic()
        ready = _WARM_UP in self._channels or self._spares.has_unused()
        if ready or not folder or now < self._warm_up_at:
            return
        self._warm_up_at = now + _WARM_UP_AGAIN_S
        try:
            folder.mkdir()
            self._fork(_WARM_UP, folder)
        except OSError:
            self._end_warm_up()
        else:
            self._spares.register(_WARM_UP, None, f"{folder}/{CONTROL}", self._channels[_WARM_UP])
            self.send(_WARM_UP, {"plan": warm_up_plan(folder, private_dirs)})

    def adopt(self, attempt: AttemptId, folder: Path) -> bool:
        """Connects to an attempt's supervisor. Returns False if it has none."""
        stream = socket.socket(socket.AF_UNIX)
        stream.settimeout(_FORKER_TIMEOUT_S)
        try:
            with socket_address(folder / CONTROL) as address:
                stream.connect(address)
        except (ConnectionRefusedError, FileNotFoundError):
            stream.close()
            return False
        self._listen_to(attempt, Channel(stream))
        return True

    def send(self, attempt: AttemptId, message: Mapping[str, object]) -> bool:
        channel = self._channels.get(attempt)
        if held := self._held.get(attempt):
            held.messages.append(message)
        elif channel:
            channel.send_encoded(encode_json(message))
            self._watch(attempt, channel)
        return channel is not None

    def receive(self) -> list[tuple[AttemptId, dict[str, Any] | None]]:
        """Returns the supervisors' messages. None means that a supervisor has ended."""
        events: list[tuple[AttemptId, dict[str, Any] | None]] = []
        for key, _ in self._selector.select(0):
            if (attempt := key.data) is None:
                self._owners.acknowledge()
                continue
            channel = self._channels[attempt]
            channel.flush()
            messages = channel.receive()
            events += [(attempt, message) for message in messages]
            if channel.ended:
                self.abandon(attempt)
                events.append((attempt, None))
            elif messages and messages[-1].get("spare") and self._spares.keep(attempt):
                self._selector.unregister(self._channels.pop(attempt).stream)
            else:
                self._watch(attempt, channel)
        for attempt in list(self._held):
            self._release(attempt)
        self._spares.expire()
        for said in [said for attempt, said in events if attempt == _WARM_UP]:
            if said and "exit" not in said:
                self.send(_WARM_UP, {"stop": "it is warm"})
            else:
                self._end_warm_up()
        return [event for event in events if event[0] != _WARM_UP]

    def abandon(self, attempt: AttemptId) -> None:
        self._held.pop(attempt, None)
        if channel := self._channels.pop(attempt, None):
            self._selector.unregister(channel.stream)
            channel.stream.close()
            self._spares.unregister(attempt)

    def close(self) -> None:
        """Ends the forker and the spares. Busy supervisors keep running."""
        for attempt in list(self._channels):
            self.abandon(attempt)
        self._end_warm_up()
        self._spares.close()
        self._owners.close()
        self._requests.close()
        with suppress(subprocess.TimeoutExpired):
            self._forker.wait(_FORKER_TIMEOUT_S)

    def _release(self, attempt: AttemptId) -> None:
        """Sends the plan and what followed it, once the owner's lookup has ended or timed out."""
        lookup, since, plan, messages = self._held[attempt]
        if not lookup.done():
            limit_s = plan.get("launch_timeout_s", LAUNCH_TIMEOUT_S)
            if time.monotonic() - since < limit_s:
                return
            # Not the node's fault, or one user's jobs would drain the nodes.
            plan["lookup_failure"] = "user_fault", f"no answer in {limit_s:g} s"
        elif error := lookup.exception():
            plan["lookup_failure"] = "node_fault", str(error)
        else:
            plan["owner"] = list(lookup.result())
        del self._held[attempt]
        for message in messages:
            self.send(attempt, message)

    def _end_warm_up(self) -> None:
        self.abandon(_WARM_UP)
        if self._warm_up_folder:
            shutil.rmtree(self._warm_up_folder, ignore_errors=True)

    def _fork(self, attempt: AttemptId, folder: Path) -> None:
        if self._forker.poll() is not None:
            self._requests.close()
            self._start_forker()
        path = folder / CONTROL
        path.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener, socket_address(path) as address:
            listener.bind(address)
            path.chmod(0o600)
            listener.listen()
            # Connected first, or if this agent died here, the supervisor would wait for ever for
            # the next one to send it a plan.
            if not self.adopt(attempt, folder):
                raise OSError(f"cannot connect to {path}")
            try:
                socket.send_fds(self._requests, [bytes(folder)], [listener.fileno()])
            except OSError:
                self.abandon(attempt)
                raise

    def _listen_to(self, attempt: AttemptId, channel: Channel) -> None:
        self._channels[attempt] = channel
        self._selector.register(channel.stream, selectors.EVENT_READ, attempt)

    def _watch(self, attempt: AttemptId, channel: Channel) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if channel.unsent else 0)
        self._selector.modify(channel.stream, events, attempt)

    def _start_forker(self) -> None:
        self._requests, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._requests.settimeout(_FORKER_TIMEOUT_S)
        arguments = str(theirs.fileno()), str(_ORDINARY_OPEN_FILES)
        with theirs:
            self._forker = subprocess.Popen(
                [sys.executable, "-Pm", "cosched_agent.supervisor.forker", *arguments],
                stdin=subprocess.DEVNULL,
                # Or each job's process would look up anew the C functions that only it calls.
                env=os.environ | {"LD_BIND_NOW": "1"},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._move_to_jobs_unit(self._forker.pid)
