"""coschedd."""

import logging
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import zmq

from cosched.config.reader import read_settings
from cosched.config.settings import DaemonSettings
from cosched.files import hold_pid_file
from cosched.net.keys import load_key
from cosched.net.local import LocalServer
from cosched.service import Loop, raise_descriptor_limit, run_service
from cosched_daemon.router import Router
from cosched_daemon.server import Server
from cosched_daemon.store import Store

log = logging.getLogger(__name__)


def serve(config: Path) -> None:
    settings = read_settings(config, DaemonSettings)
    key = load_key(settings.key_file)
    raise_descriptor_limit()
    settings.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    hold_pid_file(settings.state_dir / "lock", "a daemon with this state")
    loop = Loop()
    with ExitStack() as stack:
        store = stack.enter_context(closing(Store(settings.state_dir / "state.db")))
        router = stack.enter_context(closing(Router(settings.listen, key, settings.peers_dir)))
        local = stack.enter_context(closing(LocalServer(settings.socket)))
        router.register(loop.poller)
        loop.poller.register(local.fileno(), zmq.POLLIN)
        server = stack.enter_context(closing(Server(settings, store, router, local)))
        log.info("serving %s and %s, in epoch %d", settings.listen, settings.socket, store.epoch)
        loop.run(server.turn, server.tick)


def main() -> int:
    return run_service("coschedd", "The cosched scheduler daemon.", "daemon.toml", serve)


if __name__ == "__main__":
    sys.exit(main())
