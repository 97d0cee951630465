"""The real daemon on a real SQLite database, and the real relay that a gateway is."""

import sqlite3
from pathlib import Path
from unittest.mock import patch

from cosched.net.keys import Peer
from cosched.net.relay import Relay
from cosched_daemon.server import Server
from cosched_daemon.store.database import schema
from cosched_daemon.store.database.sqlite import Sqlite
from cosched_daemon.store.store import Store, StoreError
from faults.faultsim.network import Cable, CommandSocket, Router, Uplink
from faults.faultsim.process import Process
from faults.faultsim.timeline import Crash, Violation

BEFORE_COMMIT = "daemon killed before a commit"
AFTER_COMMIT = "daemon killed after a commit"
WHILE_SENDING = "daemon killed while sending"
COMMIT_FAILS = "commit fails"
COMMIT_UNSURE = "commit lands, but is reported failed"
COMMIT_FAULTS = (BEFORE_COMMIT, AFTER_COMMIT, WHILE_SENDING, COMMIT_FAILS, COMMIT_UNSURE)


class Disk(Sqlite):
    """The state, in memory. It outlives each daemon, and serves one seed after another.

    Opening a file and making its tables would take a tenth of a seed's time.
    """

    def __init__(self):
        with patch.object(sqlite3, "connect", lambda *_, **__: None):
            super().__init__(Path("state.db"))
        self._connection = sqlite3.connect(":memory:", isolation_level=None)
        schema.build(self, 0, len(schema.STEPS))

    def wipe(self, cluster_id):
        for (table,) in self.execute("SELECT name FROM sqlite_schema WHERE type = 'table'"):
            self.execute(f"DELETE FROM {table}")
        self.execute("INSERT INTO cluster (id, epoch, next_job) VALUES (?, 0, 1)", cluster_id)

    def close(self):
        assert not self._connection.in_transaction

    def discard(self):
        self._connection.close()


class Head(Process):
    def __init__(self, timeline, truth, settings, disk):
        super().__init__(timeline, "the daemon")
        self.commits = 0
        # Faults by the number of their commit, beside those that come by chance.
        self.planned = {}
        self.store = None
        self._truth, self._settings, self._disk = truth, settings, disk
        self._sends_left = None

    def begin(self):
        self.router = Router(self.timeline, self.wake, self.before_send)
        self.commands = CommandSocket()
        self.store = Store(Path(self._disk.name), self._disk)
        self._really_commit, self.store.commit = self.store.commit, self._commit
        return Server(self._settings, self.store, self.router, self.commands)

    def end(self):
        self._sends_left = None
        if self.service:
            # The kernel would close its descriptor. `Server.close` would also write to the store.
            self.service._hook_runs.close()
        if self.store:
            self.router.close()
            self.store.close()
            self.store = None

    def turn(self):
        needs_pass = self.service.turn()
        self.store.notes.flush()
        if self._sends_left is not None:
            raise Crash
        return needs_pass

    def before_send(self):
        if self._sends_left == 0:
            raise Crash
        if self._sends_left:
            self._sends_left -= 1

    def _commit(self, effects, *more, **named):
        if not (effects.jobs or effects.tasks or effects.nodes):
            return self._really_commit(effects, *more, **named)
        self.commits += 1
        if fault := self.planned.get(self.commits):
            self.timeline.note(fault)
        else:
            fault = next(filter(self.timeline.strikes, COMMIT_FAULTS), None)
        if fault == BEFORE_COMMIT:
            raise Crash
        if fault == COMMIT_FAILS:
            raise StoreError("the disk is full")
        try:
            result = self._really_commit(effects, *more, **named)
        except StoreError as error:
            raise Violation("bug", f"the store refused a commit: {error}") from None
        self._truth.committed(effects)
        if fault == AFTER_COMMIT:
            raise Crash
        if fault == COMMIT_UNSURE:
            raise StoreError("the database did not answer")
        if fault == WHILE_SENDING:
            self._sends_left = self.timeline.rng.randint(1, max(1, len(effects.orders)))
        return result


class Gateway(Process):
    def __init__(self, timeline, head):
        super().__init__(timeline, "login")
        self.cable = Cable(timeline, head, Peer(name=self.name, role="gateway"))

    def begin(self):
        self.uplink = Uplink(self.cable, self.wake)
        relay = Relay(None, self.uplink)
        self.commands = relay._server
        return relay

    def end(self):
        self.uplink.close(0.01)

    def turn(self):
        self.service.turn()
