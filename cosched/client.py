"""The one client that every command uses. It needs no ZeroMQ."""

import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from cosched.core.alteration import Alteration
from cosched.core.errors import BadInputError, CoschedError, DeniedError, UnreachableError
from cosched.core.spec import JobId, JobSpec, SignalTarget
from cosched.home import Home, find_socket
from cosched.net import calls, first_protocol
from cosched.net.array_view import ArrayView
from cosched.net.framing import HEADER, frame, socket_address
from cosched.net.site import SiteView
from cosched.net.views import ClusterView, Explanation, JobView, Pong, Submitted
from cosched.payload import Payload

T = TypeVar("T")

_TIMEOUT_S = 15
_SUBMIT_RETRY_S = 30
_QUIET_RETRIES = 8
_BUSY_RETRY_S = 30
# How long a command that is already waiting for a job puts up with an absent daemon.
OUTAGE_S = 600


class TooOldError(CoschedError):
    """The daemon does not know the call."""


class Client:
    def __init__(
        self, path: Path | None = None, on_outage: Callable[[str], None] = lambda _: None
    ) -> None:
        """`on_outage` is told once when a command has been kept waiting for the daemon."""
        self.path = path or find_socket()
        self._on_outage = on_outage

    def submit(self, spec: JobSpec, payload: Payload) -> Submitted:
        call = calls.Submit(os.urandom(16).hex(), spec, payload)
        # An absent daemon is an error at once. Only a call that may have arrived is retried.
        if self.ping().protocol < 2 and (new := first_protocol.beyond_daemon(spec, payload)):
            raise CoschedError(f"the daemon is older than this command, and cannot take {new}")
        try:
            return self.persist(lambda: self.call(call, Submitted), _SUBMIT_RETRY_S)
        except UnreachableError as error:
            raise UnreachableError(
                f"{error}. The job may have been stored: see `cosched jobs` before you resubmit"
            ) from None

    def control(
        self,
        verb: Literal["cancel", "drop", "hold", "release", "requeue"],
        ids: Sequence[JobId],
        reason: str = "",
    ) -> list[str]:
        """Acts on each job that it can. Returns why it could not on the others."""
        pages = (self.call(calls.Control(verb, page, reason), list[str]) for page in _pages(ids))
        return [problem for page in pages for problem in page]

    def signal(
        self, ids: Sequence[JobId], number: int, target: SignalTarget = "script"
    ) -> list[str]:
        """Signals each running job that it can. Returns why it could not the others."""
        asked = (calls.SignalJobs(page, number, target) for page in _pages(ids))
        return [problem for call in asked for problem in self.call(call, list[str])]

    def alter(self, job_id: JobId, alteration: Alteration) -> None:
        """All of it, or it raises and nothing has changed."""
        self.call(calls.Alter(job_id, alteration), type(None))

    def maintain(
        self, verb: Literal["drain", "resume", "remove"], nodes: Sequence[str], reason: str = ""
    ) -> None:
        if nodes:
            self.call(calls.Maintain(verb, tuple(nodes), reason), type(None))

    def ping(self) -> Pong:
        try:
            return self.call(calls.Ping(), Pong)
        except UnreachableError as error:
            if str(error) != calls.SILENCE:
                raise
        # The call went to a leader that a standby may just have replaced.
        return self.call(calls.Ping(), Pong)

    def status(self) -> ClusterView:
        return self.call(calls.Status(), ClusterView)

    def site(self) -> SiteView:
        return self.call(calls.Site(), SiteView)

    def why(self, job_id: JobId) -> Explanation:
        return self.call(calls.Why(job_id), Explanation)

    def show(self, ids: Sequence[JobId]) -> list[JobView]:
        pages = (self.call(calls.ShowJobs(page), list[JobView]) for page in _pages(ids))
        return [job for page in pages for job in page]

    def show_known(self, ids: Sequence[JobId]) -> tuple[list[JobView], list[str]]:
        """The jobs that can be shown, and why the others cannot."""
        try:
            return self.show(ids), []
        except (UnreachableError, DeniedError):
            raise
        except CoschedError as error:
            if len(ids) == 1:
                return [], [str(error)]
        half = len(ids) // 2
        first, second = self.show_known(ids[:half]), self.show_known(ids[half:])
        return first[0] + second[0], first[1] + second[1]

    def jobs(
        self,
        *,
        ended_too: bool = False,
        user: str | None = None,
        name: str | None = None,
        since: float | None = None,
    ) -> Iterator[JobView]:
        """By number. `since` is a Unix time, and leaves out the jobs that ended before it."""
        if (user, name, since) == (None, None, None):
            yield from self._all_jobs(ended_too)
            return
        try:
            yield from self._found(ended_too, _sendable(user), _sendable(name), since)
        except TooOldError:
            for job in self._all_jobs(ended_too):
                recent = since is None or job.ended_at is None or job.ended_at >= since
                if recent and user in (None, job.user) and name in (None, job.name):
                    yield job

    def _found(
        self, ended_too: bool, user: str | None, name: str | None, since: float | None
    ) -> Iterator[JobView]:
        after: int | None = 0
        while after is not None:
            call = calls.FindJobs(after, ended_too, user, name, since)
            page, after = self.call(call, tuple[list[JobView], int | None])
            yield from page

    def _all_jobs(self, ended_too: bool) -> Iterator[JobView]:
        after = 0
        while page := self.call(calls.ListJobs(after, ended_too), list[JobView]):
            yield from page
            after = int(page[-1].id)

    def array(self, number: int) -> ArrayView:
        return self.call(calls.ShowArray(number), ArrayView)

    def tasks(self, array: JobView) -> Iterator[JobView]:
        first, left = 0, sum((array.tasks or {}).values())
        while left > 0 and (
            page := self.call(calls.ListTasks(int(array.id), first), list[JobView])
        ):
            yield from page
            first, left = (JobId.parse(page[-1].id).task or 0) + 1, left - len(page)

    def wait(self, ids: Sequence[JobId]) -> list[JobView]:
        """Block until all have ended, through restarts of the daemon. Call `ping` first."""
        for page in _pages(ids):
            while not self.persist(partial(self.call, calls.Wait(page), bool), OUTAGE_S):
                pass
        return self.persist(lambda: self.show(ids), OUTAGE_S)

    def persist(self, action: Callable[[], T], for_s: float) -> T:
        """Repeat an action, which must be safe to repeat, while the daemon is away."""
        deadline, failures = None, 0
        while True:
            try:
                return action()
            except UnreachableError as error:
                deadline = deadline or time.monotonic() + for_s
                if time.monotonic() >= deadline:
                    raise
                if (failures := failures + 1) == _QUIET_RETRIES:
                    self._on_outage(f"{error}; still trying")
            time.sleep(min(1.0, 0.1 * failures))

    def call(self, call: calls.Call | calls.PartCall, answer: type[T]) -> T:
        """While the user is over a limit, it backs off and asks again."""
        deadline, pause_s = time.monotonic() + _BUSY_RETRY_S, 0.01
        while True:
            try:
                return self._call_once(call, answer)
            except calls.BusyError:
                if time.monotonic() >= deadline:
                    raise
            except BadInputError as error:
                if f"Invalid value '{type(call).__name__}' - at `$.type`" in str(error):
                    raise TooOldError(
                        "the daemon is older than this command, and cannot do this until it is "
                        "upgraded"
                    ) from None
                raise
            # At random, or the many launchers of a wide job would all come back together.
            time.sleep(pause_s * (0.5 + os.urandom(1)[0] / 256))
            pause_s = min(2 * pause_s, 1.0)

    def _call_once(self, call: calls.Call | calls.PartCall, answer: type[T]) -> T:
        request = frame(call)
        if len(request) > calls.MAX_MESSAGE_BYTES:
            raise BadInputError(
                f"the request is over the {calls.MAX_MESSAGE_BYTES >> 20} MiB limit"
            )
        waits = isinstance(call, calls.Wait | calls.RunStep) or getattr(call, "waits", False)
        with socket.socket(socket.AF_UNIX) as stream:
            self._connect(stream)
            try:
                reply = _exchange(stream, request, _TIMEOUT_S + (calls.PATIENCE_S if waits else 0))
                return msgspec.msgpack.decode(reply, type=calls.Reply).unwrap(answer)
            except TimeoutError:
                raise UnreachableError(f"the daemon at {self.path} does not answer") from None
            except (OSError, EOFError):
                raise UnreachableError(f"the daemon at {self.path} hung up") from None
            except msgspec.DecodeError as error:
                raise CoschedError(f"cannot understand the daemon's answer: {error}") from None

    def _connect(self, stream: socket.socket) -> None:
        stream.settimeout(_TIMEOUT_S)
        try:
            with socket_address(self.path) as address:
                stream.connect(address)
        except BlockingIOError:
            raise calls.BusyError(f"too many commands are waiting at {self.path}") from None
        except PermissionError:
            raise DeniedError(
                f"cannot open {self.path}: a personal cluster serves only its own user"
            ) from None
        except OSError as error:
            personal = self.path == Home.find().socket
            advice = "`cosched up` starts one" if personal else "is coschedd or the gateway up?"
            raise UnreachableError(
                f"cannot reach the daemon at {self.path} ({error.strerror}); {advice}"
            ) from None


def _exchange(stream: socket.socket, request: bytes, timeout_s: float) -> bytes:
    stream.settimeout(timeout_s)
    with suppress(ConnectionError):  # A refusal may be waiting to be read.
        stream.sendall(request, socket.MSG_NOSIGNAL)
    with stream.makefile("rb") as file:
        header = file.read(HEADER.size)
        if len(header) == HEADER.size:
            (size,) = HEADER.unpack(header)
            if len(body := file.read(size)) == size:
                return body
    raise EOFError


def _sendable(text: str | None) -> str | None:
    """As submit stores a name: bytes that are not UTF-8 are read as Latin-1."""
    try:
        return text and os.fsencode(text).decode()
    except UnicodeDecodeError:
        return os.fsencode(text or "").decode("latin-1")


def _pages(ids: Sequence[JobId]) -> Iterator[tuple[JobId, ...]]:
    return (tuple(ids[start : start + calls.PAGE]) for start in range(0, len(ids), calls.PAGE))
