"""A deployed cluster, set up with `init`, `join` and `node add`, and run without systemd."""

import json
import shlex
import subprocess

from cosched.personal.layout import free_address
from support.cluster import BIN, Commands, eventually

_PROGRAMS = {"daemon": "coschedd", "agent": "cosched-agent", "gateway": "cosched-gateway"}


class Site(Commands):
    def __init__(self, root):
        super().__init__(root, COSCHED_SOCKET=str(root / "head" / "daemon.sock"))
        self.services = {}
        self._commands = {}

    def init(self, settings="", listen=None, prefix=()):
        head = self.root / "head"
        printed = self.run("init", "--dir", head, "--listen", listen or free_address()).stdout
        self.join_command = shlex.split(printed)[1:]
        self._launch("head", "daemon", settings, prefix)
        return self

    def join(self, name, settings="", *, role="agent", admit=True, prefix=(), environment=None):
        """Returns the arguments of the command that admits it."""
        options = ["--dir", self.root / name, "--name", name, *["--gateway"] * (role == "gateway")]
        printed = self.at(name).run(*self.join_command, *options).stdout
        admission = [*shlex.split(printed)[1:], "--dir", self.root / "head"]
        if admit:
            self.run(*admission)
        self._launch(name, role, settings, prefix, environment)
        if admit and role == "agent":
            self.node_becomes(name, "up")
        elif admit:
            through = self.through(name)
            eventually(lambda: not self.run("status", status=None, environment=through).returncode)
        return admission

    def at(self, host):
        """What runs commands on that host. Here, all hosts are this one."""
        return self

    def through(self, gateway):
        return {"COSCHED_SOCKET": str(self.root / gateway / "gateway.sock")}

    def service_log(self, name):
        return (self.root / name / "log").read_text()

    def restart(self, name):
        self.stop(name)
        self.spawn(name)
        if name == "head":
            eventually(lambda: not self.run("status", status=None).returncode, "the daemon's start")

    def spawn(self, name):
        """Starts a service that is not running, and does not wait for it."""
        command, environment = self._commands[name]
        with (self.root / name / "log").open("a") as log:
            self.services[name] = subprocess.Popen(
                command, env=environment, cwd="/", stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def kill(self, name):
        service = self.services.pop(name)
        assert service.poll() is None, f"{name} had ended by itself:\n{self.service_log(name)}"
        service.kill()
        service.wait()

    def stop(self, name):
        if service := self.services.pop(name, None):
            service.terminate()
            service.wait(30)

    def close(self):
        try:
            if self.services:
                ids = [job["id"] for job in json.loads(self.run("jobs", "--json").stdout)]
                for verb in ("cancel", "wait") if ids else ():
                    self.run(verb, *ids, status=None)
        finally:
            for name in list(self.services):
                self.stop(name)
            self.assert_nothing_is_left()
        for name in self._commands:
            assert "Traceback" not in self.service_log(name), self.service_log(name)

    def _launch(self, name, role, settings, prefix, environment=None):
        config = self.root / name / f"{role}.toml"
        config.write_text(f"{config.read_text()}\n{settings}\n")
        command = [*prefix, BIN / _PROGRAMS[role], "--config", config]
        self._commands[name] = command, self.environment | (environment or {})
        self.restart(name)
