"""qsub, and a plain qstat and qdel."""

from cosched import __version__
from cosched.cli.arguments import Parser
from cosched.cli.control import act
from cosched.cli.output import printable, say
from cosched.cli.submit import submit
from cosched.client import Client
from cosched.core.job import State
from cosched.core.spec import JobId

_LETTERS = {State.PENDING: "Q", State.HELD: "H", State.RUNNING: "R", State.FROZEN: "S"}


def qsub(argv: list[str]) -> int:
    if argv == ["--version"]:
        print(f"cosched {__version__}")
        return 0
    return submit(argv, "qsub")


def qdel(argv: list[str]) -> int:
    parser = Parser("qdel", "End jobs.")
    parser.add_argument("ids", nargs="+", metavar="ID", help="a job, or `all` for your own")
    words = parser.parse_args(argv).ids
    ids = [JobId.parse(word) for word in words if word.lower() != "all"]
    if len(ids) < len(words):
        client = Client()
        me = client.ping().caller.user.name
        # Newest first, so that no job is let start by the end of one that it depends on.
        ids += reversed([JobId.parse(job.id) for job in client.jobs() if job.user == me])
    return act("cancel", ids, "qdel")


def qstat(argv: list[str]) -> int:
    from cosched.cli.jobs import select
    from cosched.cli.table import align, column_widths, shorten

    parser = Parser("qstat", "List jobs. States: Q queued, H held, R running, S frozen, C ended.")
    parser.add_argument("ids", nargs="*", metavar="ID")
    parser.add_argument("-u", metavar="USER", help="only this user's jobs")
    parser.flag("-x", help="also the jobs that have ended")
    parser.flag("-t", help="a row for each task of an array")
    parser.flag("-a", help="accepted; the table is the same")
    arguments = parser.parse_intermixed_args(argv)
    ids = [JobId.parse(text) for text in arguments.ids]
    rows = [["Job id", "Name", "User", "Time Use", "S", "Queue"]]
    found, problems = select(ids, ended_too=arguments.x, user=arguments.u, tasks=arguments.t)
    for job in found:
        minutes, seconds = divmod(int(job.elapsed_s or 0), 60)
        # Scripts split these rows at white space.
        name = shorten(printable(job.name).replace(" ", "_"), 24)
        clock = f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
        letter = _LETTERS.get(job.state, "C")
        rows.append([job.id, name, printable(job.user), clock, letter, job.queue or ""])
    if len(rows) > 1:
        rows.insert(1, ["-" * width for width in column_widths(rows)])
        print("\n".join(align(rows, "<<<><<")))
    for problem in problems:
        say(problem, "qstat")
    return 1 if problems else 0
