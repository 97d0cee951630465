"""cosched up and cosched down."""

from cosched.cli.arguments import Parser
from cosched.cli.deploy import host_name
from cosched.cli.output import say
from cosched.client import Client
from cosched.core.units import format_size, plural
from cosched.home import Home
from cosched.personal import lifecycle
from cosched.personal.layout import Nodes, parse_emulation


def up(argv: list[str]) -> None:
    parser = Parser(
        "cosched up",
        "Start a cluster on this machine, for you alone, and return when jobs can run.\n"
        "With no options it keeps the nodes that it had, and restarts whatever has died.\n"
        "Its folder is $COSCHED_HOME, by default ~/.local/state/cosched.",
        "cosched up\ncosched up --emulate nodes=2,cores=8,gpus=2,mem=16G",
    )
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument(
        "--emulate",
        metavar="SHAPE",
        help="declared nodes that run real processes on this machine's CPUs, with GPUs that are "
        "only bookkeeping: nodes=N,cores=N,gpus=N,mem=SIZE,gpu_mem=SIZE (40G unless given)",
    )
    kind.add_argument("--this-machine", action="store_true", help="go back to the one real node")
    arguments = parser.parse_args(argv)
    nodes: Nodes | None = None
    home = Home.find()
    if arguments.emulate is not None:
        nodes = parse_emulation(arguments.emulate)
    elif arguments.this_machine or not home.agents():
        nodes = {str(host_name()): None}
    lifecycle.start(home, nodes)
    view = Client(home.socket).status()
    emulated = any(node.emulated for node in view.nodes)
    totals = (
        plural(sum(node.cores for node in view.nodes), "core"),
        plural(sum(node.gpus for node in view.nodes), "GPU"),
        format_size(sum(node.memory_mib for node in view.nodes)),
    )
    count = plural(len(view.nodes), "emulated node" if emulated else "node")
    say(f"up, with {count} ({', '.join(totals)}), in {home.path}")
    for node in view.nodes:
        if node.state != "up":
            say(f"{node.name} is {node.state}: {node.reason}")


def down(argv: list[str]) -> None:
    parser = Parser(
        "cosched down",
        "Stop the cluster on this machine. Queued jobs wait for the next `cosched up`.",
    )
    parser.flag("--force", help="end the jobs that are running, instead of refusing")
    arguments = parser.parse_args(argv)
    home = Home.find()
    queued = lifecycle.stop(home, force=arguments.force)
    if queued is None:
        say(f"no cluster is up in {home.path}")
    else:
        say("down" + (f"; {plural(queued, 'job')} kept in the queue" if queued else ""))
