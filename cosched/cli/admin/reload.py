"""cosched reload: makes a running service reread its configuration file, or only checks it."""

import grp
from pathlib import Path

from cosched.base.arguments import Parser
from cosched.base.errors import BadInputError
from cosched.base.output import say
from cosched.client.client import Client
from cosched.config.reader import read_settings
from cosched.config.settings import SETTINGS, SYSTEM_FOLDER, DaemonSettings, Reloaded
from cosched.protocol.calls import Reload


def reload(argv: list[str]) -> None:
    parser = Parser(
        "cosched reload",
        "Make a service reread its configuration, and list the settings that changed or that\n"
        "need a restart. An invalid file changes nothing.",
        "sudo cosched reload\nsudo cosched reload agent\ncosched reload --check new.toml",
    )
    parser.add_argument("service", nargs="?", choices=list(SETTINGS), help="default: daemon")
    parser.add_argument(
        "--check",
        nargs="?",
        const=True,
        type=Path,
        metavar="FILE",
        help="only validate the service's file, or FILE",
    )
    parser.add_argument("--dir", type=Path, help=f"the file's folder (default: {SYSTEM_FOLDER})")
    arguments = parser.parse_args(argv)
    file: Path | None = None if arguments.check is True else arguments.check
    service = arguments.service or (file.stem if file and file.stem in SETTINGS else "daemon")
    config = (arguments.dir or SYSTEM_FOLDER) / f"{service}.toml"
    if arguments.check:
        # In `--check agent`, the word is the service.
        path = file if file and str(file) != service else config
        if isinstance(settings := read_settings(path, SETTINGS[service]), DaemonSettings):
            settings.switch_tree()
            _warn_of_unknown_groups(settings)
        say(f"{path} is valid for the {service}")
        return
    if service == "gateway":
        raise BadInputError("a gateway cannot reload; restart it, which disturbs no job")
    # Without --dir, the daemon is found as for any other command.
    named = service == "agent" or arguments.dir
    client = Client(read_settings(config, SETTINGS[service]).socket if named else None)
    outcome = client.call(Reload("agent" if service == "agent" else "daemon"), Reloaded)
    say(f"the {service} has reloaded; changed: {', '.join(outcome.applied) or 'nothing'}")
    if outcome.need_restart:
        say(f"only a restart changes {', '.join(outcome.need_restart)}")
    for warning in outcome.warnings:
        say(f"warning: {warning}")


def _warn_of_unknown_groups(settings: DaemonSettings) -> None:
    """The daemon does not look for these, since a directory that hangs would stop it."""
    named = [each.groups for each in (*settings.queues, *settings.qos)]
    named += [each.groups for each in settings.accounts]
    named += [each.groups for each in settings.reservations]
    for group in sorted(set().union(*named)):
        try:
            grp.getgrnam(group)
        except (KeyError, ValueError):
            say(f"warning: this host knows no Unix group {group!r}, so it admits nobody")
