"""cosched wait, cancel, hold, release and requeue."""

from cosched.cli.arguments import Parser
from cosched.cli.outcome import outcome
from cosched.cli.output import say
from cosched.client import Client
from cosched.core.control import Verb
from cosched.core.job import State
from cosched.core.spec import JobId


def wait(argv: list[str]) -> int:
    ids = _ids("wait", "Wait until the jobs have ended. Exit 0 if all of them completed.", argv)
    client = Client(on_outage=say)
    client.ping()
    failures = [job for job in client.wait(ids) if job.state is not State.COMPLETED]
    for job in failures:
        say(outcome(job))
    return 1 if failures else 0


def cancel(argv: list[str]) -> int:
    about = "End jobs. A running job gets SIGTERM, and SIGKILL after the grace period."
    return act("cancel", _ids("cancel", about, argv))


def hold(argv: list[str]) -> int:
    about = "Keep jobs from starting. Tasks that already run are left alone."
    return act("hold", _ids("hold", about, argv))


def release(argv: list[str]) -> int:
    return act("release", _ids("release", "Let held jobs start.", argv))


def requeue(argv: list[str]) -> int:
    about = "Stop running jobs and queue them again. Their logs are appended to."
    return act("requeue", _ids("requeue", about, argv))


def act(verb: Verb, ids: list[JobId], program: str = "cosched") -> int:
    problems = Client().control(verb, ids)
    for problem in problems:
        say(problem, program)
    return 1 if problems else 0


def _ids(name: str, about: str, argv: list[str]) -> list[JobId]:
    parser = Parser(f"cosched {name}", about, f"cosched {name} 12 13\ncosched {name} 14_3")
    parser.add_argument("ids", nargs="+", metavar="ID", help="a job, an array, or one of its tasks")
    return [JobId.parse(text) for text in parser.parse_args(argv).ids]
