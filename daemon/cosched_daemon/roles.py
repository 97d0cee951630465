"""Switches the daemon between leader and standby. Nothing in memory outlives a term as leader.

Only the leader listens for agents and gateways, which is how they find it.
"""

import logging
import select
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import zmq

from cosched.base.errors import CoschedError, UnreachableError
from cosched.base.home import standby_marker
from cosched.config.reloading import reread
from cosched.config.settings import DaemonSettings
from cosched.net.keys import load_key
from cosched.net.local_server import LocalServer
from cosched.protocol.calls import Reply
from cosched_daemon.agents.router import Router
from cosched_daemon.election import Election
from cosched_daemon.heap import Heap, gc_paused
from cosched_daemon.server import Server
from cosched_daemon.store.retention import Retention
from cosched_daemon.store.store import Deposed, Store, StoreError

log = logging.getLogger(__name__)

# The epoch advances this often. Every agent refuses a database snapshot from an earlier epoch.
EPOCH_S = 30


class Leader:
    def __init__(
        self, config: Path, settings: DaemonSettings, store: Store, poller: zmq.Poller
    ) -> None:
        self._store = store
        self._retention = Retention(store)
        self._epoch_ends_at = time.monotonic() + EPOCH_S
        with ExitStack() as stack:
            stack.enter_context(closing(store))
            key = load_key(settings.key_file)
            router = stack.enter_context(closing(Router(settings.listen, key, settings.peers_dir)))
            local = stack.enter_context(closing(LocalServer(settings.socket)))
            standby_marker(settings.socket).unlink(missing_ok=True)
            stack.callback(self._save_notes)
            with gc_paused():
                self.server = Server(settings, store, router, local, config)
                self._heap = stack.enter_context(closing(Heap()))
            stack.enter_context(closing(self.server))
            # Listen only after loading, or thousands of handshakes would compete with it.
            router.listen()
            others = {source for source, _ in poller.sockets}
            router.register(poller)
            poller.register(local.fileno(), zmq.POLLIN)
            poller.register(self.server.fileno(), zmq.POLLIN)
            for source in {source for source, _ in poller.sockets} - others:
                stack.callback(poller.unregister, source)
            self._router = router
            self._next_command = select.poll()
            self._next_command.register(local.fileno(), select.POLLIN)
            self.close = stack.pop_all().close
        log.info("serving %s and %s, in epoch %d", settings.listen, settings.socket, store.epoch)
        if store.stale_reason:
            log.warning("no node is served and no job accepted: %s", store.stale_reason)

    def turn(self) -> bool:
        more = self.server.turn()
        if pause_ms := 0 if more else self.server.pacing.wait_ms:
            self._next_command.poll(pause_ms)
        return more or bool(pause_ms)

    def tick(self) -> None:
        try:
            # A tick comes first after a pause, so a deposed leader completes no handshake.
            self._store.confirm()
            if time.monotonic() >= self._epoch_ends_at:
                self._epoch_ends_at = time.monotonic() + EPOCH_S
                self._store.advance_epoch()
            self._store.notes.tick()
            self._retention.tick(self.server.settings.keep_history, time.time())
            self._retention.expire_payloads(self.server.settings.requeue_window, time.time())
        except StoreError as error:
            self._router.complain(str(error))
        self.server.tick()
        self._heap.tick(self.server.rebuilds)

    def _save_notes(self) -> None:
        with suppress(StoreError, Deposed):
            self._store.notes.flush()


class Standby:
    """Refuses commands' calls, saying why. Commands that can wait for a daemon keep retrying."""

    def __init__(self, socket: Path, election: Election, poller: zmq.Poller) -> None:
        self._election = election
        with ExitStack() as stack:
            self._local = stack.enter_context(closing(LocalServer(socket)))
            standby_marker(socket).touch()
            stack.callback(standby_marker(socket).unlink, missing_ok=True)
            poller.register(self._local.fileno(), zmq.POLLIN)
            stack.callback(poller.unregister, self._local.fileno())
            self.close = stack.pop_all().close

    def turn(self) -> bool:
        for connection, _ in self._local.receive():
            problem = (
                f"the daemon on this host is a standby: {self._election.status}. Run the command "
                "on the leader's host or on one with a gateway"
            )
            connection.reply(Reply.failure(UnreachableError(problem)))
        return False


class Daemon:
    def __init__(self, config: Path, settings: DaemonSettings, poller: zmq.Poller) -> None:
        self._config = config
        self._settings = settings
        self._poller = poller
        self._election = Election(settings)
        self._role: Leader | Standby | None = None
        self._run(self._try_to_lead)

    def turn(self) -> bool:
        return bool(self._role and self._run(self._role.turn))

    def tick(self) -> None:
        self._run(self._role.tick if isinstance(self._role, Leader) else self._try_to_lead)

    def reload(self) -> None:
        if isinstance(self._role, Leader):
            self._run(self._role.server.reload)
        else:
            log.info("a standby reads its configuration again when it takes over")

    def close(self) -> None:
        self._leave_role()
        self._election.close()

    def _try_to_lead(self) -> None:
        if store := self._election.try_to_lead():
            if self._role:
                self._leave_role()
                self._reread_settings()
            self._role = Leader(self._config, self._settings, store, self._poller)
        elif self._role is None:
            self._role = Standby(self._settings.socket, self._election, self._poller)

    def _reread_settings(self) -> None:
        """Reread the configuration, which may have changed while this daemon was a standby."""
        try:
            self._settings, _ = reread(self._config, self._settings)
        except CoschedError as error:
            log.error("taking over with the settings as they were: %s", error)

    def _run(self, action: Callable[[], bool | None]) -> bool | None:
        """Run `action`, and become a standby if it finds that another daemon has taken over.

        Every caller is then disconnected, since none can be told whether its change was stored.
        """
        try:
            return action()
        except Deposed as cause:
            log.warning("no longer the leader: %s", cause)
            self._leave_role()
            self._role = Standby(self._settings.socket, self._election, self._poller)
            return False

    def _leave_role(self) -> None:
        role, self._role = self._role, None
        if isinstance(role, Leader):
            self._settings = role.server.settings
        if role:
            role.close()
