"""cosched node: adds, drains, downs, reboots, resumes and removes nodes."""

import time
from pathlib import Path

from cosched.base.arguments import Parser
from cosched.base.errors import BadInputError, CoschedError
from cosched.base.hostlist import expand_patterns
from cosched.base.output import printable, say
from cosched.base.spelling import hint
from cosched.base.units import plural
from cosched.client.client import Client
from cosched.config.settings import SYSTEM_FOLDER
from cosched.model.alteration import NodeVerb

_REVOCATION_S = 10
_ABOUT: dict[NodeVerb, str] = {
    "drain": "Start no new jobs on these nodes. Running jobs continue.",
    "down": "Drain these nodes and end their jobs: requeued if they allow it, otherwise lost.\n"
    "Make sure that an unreachable node is off first, since its jobs restart at once.",
    "reboot": "Drain these nodes, and run each one's reboot_program once its jobs have ended.\n"
    "A node takes jobs again when it is back, unless it was drained for another reason.",
    "resume": "Return drained or down nodes, or nodes avoided after faults, to full service.\n"
    "This also cancels a reboot.",
    "remove": "Delete nodes whose agents have stopped. An agent that connects again is added\n"
    "back, unless its key is revoked.",
}
_EXAMPLES = {
    "drain": "cosched node drain 'n[1-4]' --reason 'new GPUs'",
    "down": "cosched node down n2 --reason 'power supply'",
    "reboot": "cosched node reboot 'n[1-4]' --reason kernel\ncosched node reboot n2 --cancel",
    "resume": "cosched node resume 'n[1-4]'",
    "remove": "cosched node remove n2\ncosched node remove n2 --force --revoke",
}


def node(argv: list[str]) -> None:
    parser = Parser(
        "cosched node",
        "Add, drain, down, reboot, resume or remove nodes. `cosched node VERB --help` says more.",
        "cosched node add n1 KEY\ncosched node drain n1 --reason 'new GPU'\ncosched node resume n1",
    )
    parser.add_argument("verb", choices=["add", *_ABOUT])
    verb = parser.parse_args(argv[:1]).verb
    if verb == "add":
        from cosched.cli.admin.deploy import add_node

        add_node(argv[1:])
    else:
        _maintain(verb, argv[1:])


def _maintain(verb: NodeVerb, argv: list[str]) -> None:
    parser = Parser(f"cosched node {verb}", _ABOUT[verb], _EXAMPLES[verb])
    parser.add_argument("nodes", nargs="+", metavar="NODE", help="a name, n1,n2 or n[1-4,7]")
    parser.set_defaults(reason="", force=False, revoke=False, cancel=False, resume=False)
    if verb in ("drain", "down", "reboot"):
        parser.add_argument("--reason", default="", help="shown by `cosched status`")
    if verb == "reboot":
        parser.flag("--resume", help="afterwards, also end an earlier drain")
        parser.flag("--cancel", help="take back a reboot that has not begun")
    if verb == "remove":
        parser.flag("--force", help="declare that the jobs there are dead, so they end as lost")
        parser.flag(
            "--revoke", help="on the head node: revoke their keys first, to disconnect them"
        )
        parser.add_argument("--dir", type=Path, default=SYSTEM_FOLDER, help="daemon.toml's folder")
    arguments = parser.parse_intermixed_args(argv)
    reason = printable(arguments.reason)
    if len(reason) > 1000:
        raise BadInputError("a reason may have 1,000 characters at most")
    names = expand_patterns(arguments.nodes)
    client = Client()
    nodes = client.status().nodes
    known = {node.name for node in nodes}
    if unknown := [name for name in names if name not in known]:
        advice = hint(unknown[0], known, "`cosched status` lists them")
        raise BadInputError(f"there is no node {unknown[0]!r}{advice}")
    if arguments.revoke:
        _disconnect(client, names, arguments.dir)
        nodes = client.status().nodes
    busy = [node for node in nodes if node.name in names and node.jobs]
    silent = [node for node in busy if node.state == "unreachable"]
    if verb == "remove" and silent and not arguments.force:
        raise CoschedError(
            f"{silent[0].name} had {plural(len(silent[0].jobs), 'job')} when last heard from, "
            "which may still be running; once you know that the node is off, use --force"
        )
    verb = "cancel_reboot" if arguments.cancel else verb
    client.maintain(verb, [*map(printable, names)], reason, then_resume=arguments.resume)
    for node in busy if verb in ("drain", "reboot") else ():
        say(f"{node.name} is draining: {plural(len(node.jobs), 'job')} still running")
    for node in busy if verb == "down" else ():
        jobs = plural(len(node.jobs), "job")
        if node in silent:
            say(f"{node.name} is down: {jobs} requeued or lost")
        else:
            say(f"{node.name} is down: stopping {jobs}")
            say("If it is off, repeat this once `cosched status` shows it as unreachable.")


def _disconnect(client: Client, names: list[str], folder: Path) -> None:
    """Revokes the nodes' keys, and waits until the daemon has dropped their agents."""
    from cosched.cli.admin.key import revoke

    for path in revoke(folder, names, ["agent"]):
        say(f"revoked {path}")
    deadline = time.monotonic() + _REVOCATION_S
    while time.monotonic() < deadline and any(
        node.name in names and node.state != "unreachable" for node in client.status().nodes
    ):
        time.sleep(0.1)
