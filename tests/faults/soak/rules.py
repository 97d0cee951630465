"""The accounts and reservations that an administrator makes, by command, for a soak."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from cosched.base.errors import BadInputError
from cosched.client.client import OUTAGE_S
from cosched.model.reservation import AdvanceReservation
from cosched.protocol.reservations import Created, CreateReservation
from faults.soak.workload import ACCOUNT, BUDGET_H, RESERVATION, RESERVED_NODE
from support.hosts.testbed import USERS

_WINDOW_S = 3


@contextmanager
def in_force(site):
    """The first account is everyone's default, and has no budget."""
    users = f"users={','.join(USERS)}"
    with ExitStack() as stack:
        for name, *keys in (["free"], [ACCOUNT, f"budget={BUDGET_H}"]):
            site.run("rules", "set", "account", name, users, *keys)
            stack.callback(site.run, "rules", "unset", "account", name)
        kept = "--nodes", RESERVED_NODE, "--cores", "2", "--start", "now", "--duration", "30d"
        site.run("reservation", "create", RESERVATION, *kept)
        stack.callback(site.run, "reservation", "delete", RESERVATION)
        yield


class Windows:
    """Makes maintenance windows from a thread, since the daemon may be down or paused."""

    def __init__(self, site):
        self._site, self._thread, self._asked = site, ThreadPoolExecutor(1), {}

    def open(self, node):
        name = f"window{len(self._asked)}"
        self._asked[name] = self._thread.submit(
            self._site.client.persist, lambda: self._create(name, node), OUTAGE_S
        )

    def confirmed_at(self):
        """Waits for each to be acknowledged."""
        self._thread.shutdown()
        return {name: future.result() for name, future in self._asked.items()}

    def _create(self, name, node):
        window = AdvanceReservation(
            name=name, nodes=node, start=time.time(), duration_s=_WINDOW_S, maintenance=True
        )
        try:
            self._site.client.call(CreateReservation(window), Created)
        except BadInputError as error:
            # It exists if only the reply to an earlier try was lost.
            if "there is already" not in str(error):
                raise
        return time.time()
