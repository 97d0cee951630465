"""Starts and stops a personal cluster. Both can safely be repeated after an interruption."""

import fcntl
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from cosched.base import __version__
from cosched.base.errors import BadInputError, CoschedError, UnreachableError
from cosched.base.home import Home
from cosched.base.output import say
from cosched.base.units import plural
from cosched.client.client import Client
from cosched.config.reader import read_settings
from cosched.config.settings import DaemonSettings
from cosched.model.spec import JobId
from cosched.net import host_file
from cosched.net.dialer import Dialer
from cosched.net.framing import frame
from cosched.personal import layout
from cosched.personal.services import STOP_S, Services
from cosched.protocol.calls import Ping
from cosched.protocol.releases import is_older
from cosched.protocol.views import ClusterView
from cosched.service import cluster_processes
from cosched.service.polling import wait_until

_GOING_DOWN = "cosched down"
_START_S = 60
_POOLS_STOP_S = 120
# Longer than an `up` or a `down` takes.
_LOCK_S = 180
# How long `down --force` waits for anything that may be hung.
_HUNG_S = 3
_FORCED_START_S = 15
# Time for a job's exit to reach the daemon, or for the daemon's answer to reach the agent.
_REPORT_S = 2
_POLL_S = 0.05


def start(home: Home, nodes: layout.Nodes | None, pools: layout.Pools | None = None) -> None:
    """Starts the cluster. Without `nodes` or `pools`, it keeps those already configured."""
    layout.make_folders(home)
    with lock(home):
        check_host(home)
        _end_orphans(home)
        services = Services(home)
        cluster_processes.resume(services.all_processes())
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
        layout.share_temporary_folders(home)
        try:
            view = _ensure_running(home, services, home.agents())
            if _stop_outdated(home, services, view):
                view = _ensure_running(home, services, home.agents())
        except CoschedError:
            if not was_up:
                services.stop([*home.agents(), "daemon"])
                host_file.remove(home)
            raise
        host_file.ensure(home)  # Also when every service was running already.
        client = Client(home.socket)
        client.maintain(
            "remove", [n.name for n in view.nodes if n.agent_pid is None and not n.pool]
        )
        _resume(client)


def stop(home: Home, *, force: bool) -> int | None:
    """Stops the cluster. Returns how many jobs stay queued, or None if it was not up."""
    if not home.config("daemon").exists():
        return 0 if force and _end_orphans(home) else None
    with lock(home, force=force):
        check_host(home, force=force)
        (home.path / "run").mkdir(mode=0o700, exist_ok=True)
        services = Services(home)
        cluster_processes.resume(found := services.all_processes())
        queued = 0 if is_up(home) or (force and _end_orphans(home)) else None
        if services.pid("daemon") or _has_attempts(home) or _has_elastic_nodes(home):
            try:
                queued = _end_jobs(home, services, force)
            except CoschedError as error:
                if not force:
                    raise
                say(f"{error}; ending the cluster's processes without the daemon")
                found += services.all_processes()
        for names in (home.agents(), ["daemon"]):
            services.stop(names, cluster_processes.EXIT_S if force else STOP_S)
        if force:
            cluster_processes.end(cluster_processes.supervisors(found))
            cluster_processes.kill(found)
        home.socket.unlink(missing_ok=True)
        host_file.remove(home)
        return queued


def check_host(home: Home, *, force: bool = False) -> None:
    """Raises if the cluster is up on another host. Call it under the lock, before any change.

    A host with no heartbeat is forgotten. That takes `force` if it had jobs, which may still run.
    """
    host = host_file.read(home)
    if Services(home).are_elsewhere():
        raise host_file.in_use(home, host if host and not host.is_here else host_file.Host())
    if host is None or host.is_here:
        return
    same_name = host.name == socket.gethostname()
    rebooted = same_name and host_file.touched_at(home) < psutil.boot_time()
    if not rebooted and host_file.has_heartbeat(home):
        raise host_file.in_use(home, host)
    if not same_name and not force and _has_attempts(home):
        raise CoschedError(
            f"the cluster in {home.path} was left on {host.name} with jobs that may still run; "
            "run this there, or if that host is down, run `cosched down --force` here first"
        )
    host_file.remove(home)


def _stop_outdated(home: Home, services: Services, view: ClusterView) -> bool:
    """Stops the services that run an older release than this command. Their jobs run on."""
    versions = {f"agent-{node.name}": node.version for node in view.nodes}
    versions["daemon"] = view.version
    old = [n for n in services.names if is_older(versions.get(n) or __version__, __version__)]
    if old:
        # The old daemon serves on if this release refuses its settings.
        read_settings(home.config("daemon"), DaemonSettings)
        say(f"restarting as release {__version__}: {', '.join(old)}")
        services.stop(old)
    return bool(old)


def _end_orphans(home: Home) -> bool:
    if orphans := cluster_processes.orphans(home):
        say(f"ending what is left of the cluster whose folder {home.path} was deleted or moved")
        cluster_processes.end(orphans)
    return bool(orphans)


def _end_jobs(home: Home, services: Services, force: bool) -> int:
    client = Client(home.socket)
    if force and not _daemon_answers(home):
        services.stop(["daemon"], 0)
    _ensure_running(home, services, [], _FORCED_START_S if force else _START_S)
    drain(client)
    # Only its agent can tell that a job has ended meanwhile, and so needs no cancelling.
    if any(node.jobs for node in client.status().nodes):
        try:
            _ensure_running(home, services, home.agents(), _HUNG_S if force else _START_S)
        except UnreachableError:
            if not force:
                _resume(client)
                raise
    if cancel_running(client, force=force):
        _await_cancelled(home, services, client)
    wait_until(_REPORT_S, lambda: not _has_attempts(home))
    view = _await_pools(client, force)
    return view.pending + view.held


def _await_cancelled(home: Home, services: Services, client: Client) -> None:
    """Kills the jobs that outlast a short grace, and then the agents and supervisors that hang."""

    def ended() -> bool:
        return not any(node.jobs and not node.pool for node in client.status().nodes)

    if wait_until(cluster_processes.FORCED_GRACE_S, lambda: not running_jobs(client)):
        return
    cluster_processes.kill_jobs(found := services.all_processes())
    if wait_until(_REPORT_S, ended):
        return
    # A new agent thaws and kills what a dead supervisor has left, and reports it.
    services.stop(home.agents(), 0)
    cluster_processes.kill(cluster_processes.supervisors(found))
    _ensure_running(home, services, home.agents(), _FORCED_START_S)
    if not wait_until(2 * _HUNG_S, ended):
        raise CoschedError(f"{plural(len(running_jobs(client)), 'job')} did not end after SIGKILL")


def _daemon_answers(home: Home) -> bool:
    try:
        return bool(Dialer(home.socket).exchange(frame(Ping()), _HUNG_S))
    except UnreachableError:
        return False


def _await_pools(client: Client, force: bool) -> ClusterView:
    """Waits for the daemon to stop the drained elastic nodes, which nothing else can do."""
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
    """Drains all nodes, so that queued jobs do not replace those about to be cancelled."""
    names = [n.name for n in client.status().nodes if not (n.drained if n.pool else n.reason)]
    client.maintain("drain", names, _GOING_DOWN)


def running_jobs(client: Client) -> list[JobId]:
    return list({JobId.parse(job.id) for node in client.status().nodes for job in node.jobs})


def cancel_running(client: Client, *, force: bool) -> list[JobId]:
    """Cancels the running jobs. Without `force`, it undoes the drain and raises if any run."""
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


def _ensure_running(
    home: Home, services: Services, agents: list[str], timeout_s: float = _START_S
) -> ClusterView:
    """Starts the daemon and these agents if needed, and waits until all of them answer."""
    # A running daemon's settings are not read, so that a mistake in them does not stop `down`.
    if not services.pid("daemon") or services.lost_run_files("daemon"):
        settings = read_settings(home.config("daemon"), DaemonSettings)
        services.stop(["daemon"])
        # A daemon that was just killed releases its lock a moment before its port.
        if not wait_until(5 * _POLL_S, lambda: layout.port_is_free(settings.listen.port)):
            services.stop(home.agents())
            layout.move_to_free_port(home)
    services.stop(filter(services.lost_run_files, agents))
    deadline = time.monotonic() + timeout_s + len(agents)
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
    raise UnreachableError(f"the {missing[0]} does not answer; see {home.log(missing[0])}")


def is_up(home: Home) -> bool:
    services = Services(home)
    return any(map(services.pid, services.names)) or _has_attempts(home)


def _has_attempts(home: Home) -> bool:
    return any(any(home.spool(agent).glob("attempts/*")) for agent in home.agents())


def _has_elastic_nodes(home: Home) -> bool:
    """Checks for elastic nodes' folders, which exist from before a start until after a stop."""
    return any(path.is_dir() for path in (home.path / "state" / "elastic").glob("*"))


@contextmanager
def lock(home: Home, *, force: bool = False) -> Iterator[None]:
    """Allows one `up` or `down` at a time. With `force`, it does not wait for a hung one."""
    for folder in (home.path, home.path / "state"):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (home.path / "state" / "up.lock").open("w") as file:

        def locked() -> bool:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError as error:
                raise CoschedError(
                    f"files in {home.path} cannot be locked ({error.strerror}); set COSCHED_HOME "
                    "to a folder on another file system"
                ) from None
            return True

        if not wait_until(_HUNG_S, locked) and not force:
            other = f"another `cosched up` or `cosched down` in {home.path}"
            say(f"waiting for {other}")
            if not wait_until(_LOCK_S, locked):
                raise CoschedError(f"{other} does not end; end it, or run `cosched down --force`")
        yield
