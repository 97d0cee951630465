"""Bringing a personal cluster up and down. Either can be repeated after being cut short."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cosched.cli.output import say
from cosched.client import Client
from cosched.config.reader import read_settings
from cosched.config.settings import DaemonSettings
from cosched.core.errors import BadInputError, CoschedError, UnreachableError
from cosched.core.spec import JobId
from cosched.core.units import plural
from cosched.home import Home
from cosched.net.views import ClusterView
from cosched.personal import layout
from cosched.personal.services import Services

_GOING_DOWN = "cosched down"
_START_S = 60
_POOLS_STOP_S = 120
_POLL_S = 0.05


def start(home: Home, nodes: layout.Nodes | None, pools: layout.Pools | None = None) -> None:
    """With no `nodes` or no `pools`, those that it had."""
    layout.make_folders(home)
    with turn(home):
        services = Services(home)
        was_up = is_up(home)
        new_pools = pools if pools != layout.configured_pools(home) else None
        if new_pools or (nodes is not None and nodes != layout.configured_nodes(home)):
            if was_up:
                raise BadInputError(
                    f"the cluster in {home.path} is up with other nodes; run `cosched down` first, "
                    "or set another COSCHED_HOME"
                )
            layout.configure(home, layout.configured_nodes(home) if nodes is None else nodes)
            if new_pools:
                layout.set_pools(home, new_pools)
        try:
            view = _revive(home, services, home.agents())
        except CoschedError:
            if not was_up:
                services.stop([*home.agents(), "daemon"])
            raise
        client = Client(home.socket)
        client.maintain(
            "remove", [n.name for n in view.nodes if n.agent_pid is None and not n.pool]
        )
        _resume(client)


def stop(home: Home, *, force: bool) -> int | None:
    """Returns how many jobs stay queued, or None if it was not up."""
    if not home.config("daemon").exists():
        return None
    with turn(home):
        (home.path / "run").mkdir(mode=0o700, exist_ok=True)
        services = Services(home)
        queued = 0 if is_up(home) else None
        if services.pid("daemon") or _has_attempts(home) or _has_machines(home):
            queued = _end_jobs(home, services, force)
        services.stop(home.agents())
        services.stop(["daemon"])
        home.socket.unlink(missing_ok=True)
        return queued


def _end_jobs(home: Home, services: Services, force: bool) -> int:
    client = Client(home.socket)
    _revive(home, services, [])
    drain(client)
    if any(node.jobs for node in client.status().nodes):
        _revive(home, services, home.agents())
    client.wait(cancel_running(client, force=force))
    deadline = time.monotonic() + 2
    while _has_attempts(home) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    view = _await_pools(client, force)
    return view.pending + view.held


def _await_pools(client: Client, force: bool) -> ClusterView:
    """Only the daemon stops their nodes, which it does once they are drained."""
    deadline = time.monotonic() + _POOLS_STOP_S
    while True:
        view = client.status()
        on = [node for node in view.nodes if node.pool and node.state != "off"]
        if not on or (force and time.monotonic() > deadline):
            for node in on:
                say(f"{node.name} is still {node.state}; the next `cosched up` stops it")
            return view
        if time.monotonic() > deadline:
            raise CoschedError(
                f"{on[0].name} is still {on[0].state}, so the daemon stays up to stop it; see its "
                "log, and try again, or use --force"
            )
        time.sleep(_POLL_S)


def drain(client: Client) -> None:
    """Before jobs are ended, or queued ones would take their place."""
    names = [n.name for n in client.status().nodes if not (n.drained if n.pool else n.reason)]
    client.maintain("drain", names, _GOING_DOWN)


def running_jobs(client: Client) -> list[JobId]:
    return list({JobId.parse(job.id) for node in client.status().nodes for job in node.jobs})


def cancel_running(client: Client, *, force: bool) -> list[JobId]:
    """A refusal undoes the drain."""
    running = running_jobs(client)
    if running and not force:
        _resume(client)
        raise CoschedError(
            f"{plural(len(running), 'job')} still running; wait, or use --force to end them"
        )
    client.control("cancel", running)
    return running


def _resume(client: Client) -> None:
    client.maintain("resume", [n.name for n in client.status().nodes if n.reason == _GOING_DOWN])


def _revive(home: Home, services: Services, agents: list[str]) -> ClusterView:
    """Returns once the daemon answers and hears from each of these agents."""
    # A daemon that serves needs no settings, so a mistake in them does not stop `down`.
    if not services.pid("daemon") or services.is_cut_off("daemon"):
        settings = read_settings(home.config("daemon"), DaemonSettings)
        services.stop(["daemon"])
        if not _port_comes_free(settings.listen.port):
            services.stop(home.agents())
            layout.move_to_free_port(home)
    services.stop(filter(services.is_cut_off, agents))
    deadline = time.monotonic() + _START_S + len(agents)
    missing = ["daemon"]
    while time.monotonic() < deadline:
        for service in ("daemon", *agents):
            services.ensure(service)
        with suppress(UnreachableError):
            view = Client(home.socket).status()
            heard = {f"agent-{node.name}": node.agent_pid for node in view.nodes}
            missing = [a for a in agents if not heard.get(a) or heard[a] != services.pid(a)]
            if not missing:
                return view
        time.sleep(_POLL_S)
    raise CoschedError(f"the {missing[0]} does not answer; see {home.log(missing[0])}")


def _port_comes_free(port: int) -> bool:
    """A daemon that was just killed lets go of its lock a moment before its port."""
    for _ in range(5):
        if layout.port_is_free(port):
            return True
        time.sleep(_POLL_S)
    return False


def is_up(home: Home) -> bool:
    return any(map(Services(home).pid, ("daemon", *home.agents()))) or _has_attempts(home)


def _has_attempts(home: Home) -> bool:
    return any(any(home.spool(agent).glob("attempts/*")) for agent in home.agents())


def _has_machines(home: Home) -> bool:
    """An elastic node has a folder from before its start until after its stop."""
    return any(path.is_dir() for path in (home.path / "state" / "elastic").glob("*"))


@contextmanager
def turn(home: Home) -> Iterator[None]:
    """One `up` or `down` at a time."""
    for folder in (home.path, home.path / "state"):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (home.path / "state" / "up.lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            raise CoschedError(
                f"files in {home.path} cannot be locked ({error.strerror}); set COSCHED_HOME to a "
                "folder on another file system"
            ) from None
        yield
