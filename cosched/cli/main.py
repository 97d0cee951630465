"""Finds the command, runs it, and turns its errors into a message and an exit status."""

import importlib
import os
import signal
import sys
from collections.abc import Callable
from typing import NamedTuple

from cosched import __version__
from cosched.cli.output import say
from cosched.core.errors import BadInputError, CoschedError


class Command(NamedTuple):
    # The function of the command's name in this module takes the arguments.
    module: str
    summary: str


SECTIONS = {
    "Jobs": {
        "submit": Command("cosched.cli.submit", "queue a script or a command"),
        "run": Command("cosched.steps.command", "start tasks across a job, or in a new one"),
        "jobs": Command("cosched.cli.jobs", "list jobs"),
        "why": Command("cosched.cli.jobs", "explain why a job waits, or how it ended"),
        "logs": Command("cosched.cli.logs", "print or follow a job's output"),
        "wait": Command("cosched.cli.control", "wait for jobs to end"),
        "cancel": Command("cosched.cli.control", "end jobs"),
        "hold": Command("cosched.cli.control", "keep jobs from starting"),
        "release": Command("cosched.cli.control", "let held jobs start"),
        "requeue": Command("cosched.cli.control", "stop running jobs and queue them again"),
        "alter": Command("cosched.cli.alter", "change a job that is already queued"),
        "signal": Command("cosched.cli.control", "send a signal to running jobs"),
        "status": Command("cosched.cli.status", "show who has which cores and GPUs"),
        "shims": Command("cosched.cli.shims", "put sbatch, srun, qsub and their kin in a folder"),
    },
    "A cluster on this machine": {
        "up": Command("cosched.cli.personal", "start it, here or across a Slurm or PBS allocation"),
        "down": Command("cosched.cli.personal", "stop it"),
        "demo": Command("cosched.demo.tour", "run MPI, threaded and GPU jobs side by side"),
    },
    "Offline": {
        "simulate": Command("cosched.cli.simulate", "replay a workload under each policy"),
    },
    "Administration": {
        "init": Command("cosched.cli.deploy", "write the daemon's configuration and key"),
        "join": Command("cosched.cli.deploy", "write a node's configuration and key"),
        "node": Command("cosched.cli.nodes", "add, drain, resume or remove nodes"),
        "state": Command("cosched.cli.state", "back up, restore or move the daemon's state"),
        "key": Command("cosched.cli.key", "list, replace or revoke keys"),
        "reload": Command("cosched.cli.reload", "put a changed configuration in force"),
        "check": Command("cosched.cli.check", "diagnose this node, or MPI across nodes"),
    },
}
COMMANDS = {name: command for section in SECTIONS.values() for name, command in section.items()}


def main() -> int:
    return guarded("cosched", _dispatch, sys.argv[1:])


def guarded(program: str, run: Callable[[list[str]], int | None], argv: list[str]) -> int:
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    try:
        status = run(argv) or 0
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:
        # Or Python would complain again when it flushes on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except CoschedError as error:
        say(str(error), program)
        return error.exit_status
    except OSError as error:
        say(f"{error.filename}: {error.strerror}" if error.filename else str(error), program)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _dispatch(argv: list[str]) -> int | None:
    name, *arguments = argv or [""]
    if name == "help" and arguments:
        name, arguments = arguments[0], ["--help"]
    if name == "--version":
        print(f"cosched {__version__}")
        return 0
    if name in ("", "help", "-h", "--help"):
        print(_usage(), file=sys.stdout if name else sys.stderr)
        return 0 if name else BadInputError.exit_status
    if name not in COMMANDS:
        import difflib

        close = difflib.get_close_matches(name, COMMANDS, 1)
        hint = f"did you mean {close[0]}?" if close else "`cosched --help` lists them"
        raise BadInputError(f"there is no command {name!r}; {hint}")
    status: int | None = getattr(importlib.import_module(COMMANDS[name].module), name)(arguments)
    return status


def _usage() -> str:
    lines = [
        "usage: cosched COMMAND [ARGUMENTS]",
        "",
        "Packs CPU and GPU jobs onto the same nodes.",
    ]
    for title, section in SECTIONS.items():
        lines += ["", f"{title}:", *(f"  {n:9}{command.summary}" for n, command in section.items())]
    return "\n".join([*lines, "", "`cosched COMMAND --help` says more."])
