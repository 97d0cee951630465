"""cosched up and down: start and stop a personal cluster, here or in a Slurm or PBS job."""

import shlex
import shutil
import signal
import sys
import time
from itertools import islice
from pathlib import Path

from cosched.base.arguments import Parser
from cosched.base.errors import BadInputError
from cosched.base.home import Home, outer_job
from cosched.base.output import say
from cosched.base.units import format_duration, format_size, plural
from cosched.cli.admin.deploy import host_name
from cosched.client.client import Client
from cosched.display.outcome import outcome
from cosched.personal import batch, lifecycle
from cosched.personal.allocation import allocation_file, cluster, manager
from cosched.personal.layout import (
    Nodes,
    Pools,
    configured_nodes,
    configured_pools,
    parse_emulation,
    read_pools,
)
from cosched.protocol.views import ClusterView
from cosched.service.cluster_processes import FORCED_GRACE_S

_FAILURES_SHOWN = 10


def up(argv: list[str]) -> int:
    parser = Parser(
        "cosched up",
        "Start a single-user cluster, and return when it can run jobs. It uses this machine or,\n"
        "inside a Slurm or PBS job, that job's cores, memory and GPUs on all of its nodes.\n"
        "With no options it keeps its previous nodes, and restarts any service that has died\n"
        "or runs an older release, which disturbs no job.\n"
        "Its folder is $COSCHED_HOME: by default ~/.local/state/cosched, or one per allocation.",
        "cosched up\ncosched up --emulate nodes=2,cores=8,gpus=2,mem=16G\n"
        "cosched up -- ./submit-everything.sh",
    )
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument(
        "--emulate",
        metavar="SHAPE",
        help="emulate nodes: jobs really run on this machine's CPUs, and GPUs are only "
        "counted. SHAPE is nodes=N,cores=N,gpus=N,mem=SIZE,gpu_mem=SIZE (40G unless given)",
    )
    kind.add_argument(
        "--this-machine", action="store_true", help="use this machine as the one node"
    )
    parser.add_argument(
        "--pools",
        type=Path,
        metavar="FILE",
        help="elastic nodes, from the file's [[pools]]: started for work, stopped when idle",
    )
    parser.flag("--wait", help="run the queued jobs, then stop; exit 0 if all completed")
    parser.add_argument(
        "command", nargs="*", metavar="COMMAND", help="after --: run this, then act as --wait"
    )
    split = argv.index("--") if "--" in argv else len(argv)
    arguments, command = parser.parse_args(argv[:split]), argv[split + 1 :]
    if arguments.command or (split < len(argv) and not command):
        parser.error("a command goes after --, as in `cosched up -- ./submit.sh`")
    if command and not shutil.which(command[0]):
        raise BadInputError(f"{command[0]} is not an executable file, nor a command on the PATH")
    nodes: Nodes | None = None
    if arguments.emulate is not None:
        nodes = parse_emulation(arguments.emulate)
    elif arguments.this_machine:
        nodes = {str(host_name()): None}
    pools = read_pools(arguments.pools) if arguments.pools else None
    home, began_at = Home.find(), time.time()
    was_up = bool(allocation_file.managed_here(home)) or lifecycle.is_up(home)
    _start(home, nodes, pools)
    if command or arguments.wait:
        return _run_queue(home, command, began_at, leave_up=was_up)
    return 0


def down(argv: list[str]) -> None:
    parser = Parser(
        "cosched down",
        "Stop the cluster that `cosched up` started. Queued jobs wait for the next `cosched up`.",
        "cosched down\ncosched down --force",
    )
    parser.flag(
        "--force",
        help=f"cancel running jobs, with at most {FORCED_GRACE_S} s of grace; kill hung services",
    )
    arguments = parser.parse_args(argv)
    _stop(Home.find(), force=arguments.force)


def _start(home: Home, nodes: Nodes | None, pools: Pools | None) -> None:
    with lifecycle.lock(home):  # Another `up` may be halfway.
        outer, record = outer_job(), allocation_file.managed_here(home)
    if record and (nodes or pools or (outer and outer.id != record.allocation.job)):
        raise allocation_file.in_use(home, record)
    if not record:
        elastic = pools or configured_pools(home)
        settled = nodes or elastic or lifecycle.is_up(home) or any(configured_nodes(home).values())
        if outer and not settled:
            record = cluster.start(home, cluster.read_allocation(outer))
        else:
            first: Nodes | None = None if elastic or home.agents() else {str(host_name()): None}
            lifecycle.start(home, nodes or first, pools)
    else:
        cluster.resume(record)
    client = Client(home.socket)
    view = client.persist(client.status, 5)
    say(f"up, with {_size(view)}, in {home.path}")
    if record:
        allocation, ends_at = record.allocation, record.allocation.ends_at
        left = (
            f"has {format_duration(ends_at - time.time())} left" if ends_at else "has no known end"
        )
        say(f"these are the nodes of {allocation}, which {left}")
        offered = {node.name: node.gpus for node in view.nodes}
        short = [node.name for node in allocation.nodes if offered.get(node.name, 0) < node.gpus]
        if short:
            log = home.log(f"agent-{short[0]}")
            say(f"{short[0]} offers fewer GPUs than were allocated; see {log}")
        for warning in allocation.warnings:
            say(warning)
    for node in view.nodes:
        if node.state != "up" and not node.pool:
            say(f"{node.name} is {node.state}: {node.reason}")


def _size(view: ClusterView) -> str:
    emulated = any(node.emulated for node in view.nodes)
    totals = (
        plural(sum(node.cores for node in view.nodes), "core"),
        plural(sum(node.gpus for node in view.nodes), "GPU"),
        format_size(sum(node.memory_mib for node in view.nodes)),
    )
    nodes = plural(len(view.nodes), "emulated node" if emulated else "node")
    elastic = sum(bool(node.pool) for node in view.nodes)
    return f"{nodes} ({', '.join(totals)})" + f", {elastic} of them elastic" * bool(elastic)


def _stop(home: Home, *, force: bool) -> None:
    if record := allocation_file.managed_here(home):
        queued: int | None = cluster.stop(home, record, force=force)
    else:
        queued = lifecycle.stop(home, force=force)
    if queued is None:
        say(f"no cluster is up in {home.path}")
    else:
        say("down" + (f"; {plural(queued, 'job')} kept in the queue" if queued else ""))
        if record and queued:
            _say_how_to_resume(home)


def _is_up(home: Home) -> bool:
    return home.allocation_file.exists() or lifecycle.is_up(home)


def _run_queue(home: Home, command: list[str], began_at: float, *, leave_up: bool) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    client, record = Client(home.socket), allocation_file.read(home)[0]
    try:
        status = batch.run_command(home, command) if command else 0
        if not batch.wait_for_queue(client, lambda: _is_up(home)):
            if record and manager.is_ending(record):
                say(f"{record.allocation} is about to end, so the cluster went down with jobs left")
            else:
                say(f"the cluster went down with jobs left; see {home.path / 'log'}")
            _say_how_to_resume(home)
            return status or 1
        failures, view = batch.failures(client, began_at), client.status()
        for job in failures[:_FAILURES_SHOWN]:
            say(outcome(job))
        if failures[_FAILURES_SHOWN:]:
            say(f"in all, {plural(len(failures), 'job')} did not complete")
        if stuck := view.pending + view.held:
            say(f"held, or unable to start: {plural(stuck, 'job')}")
            for job in islice(client.jobs(), _FAILURES_SHOWN):
                say(outcome(job))
            for node in batch.failed_nodes(view)[:_FAILURES_SHOWN]:
                say(f"{node.name} is off: {node.reason}")
        return status or int(bool(failures or stuck))
    finally:
        if not leave_up and _is_up(home):
            _stop(home, force=True)


def _say_how_to_resume(home: Home) -> None:
    say(f"to go on later: COSCHED_HOME={shlex.quote(str(home.path))} cosched up --wait")
