"""scancel."""

import signal

from cosched.cli.control import report, signal_number
from cosched.client import Client
from cosched.compat.slurm import words
from cosched.compat.slurm.options import SlurmParser, job_ids
from cosched.compat.slurm.rows import Filter, rows
from cosched.core.errors import BadInputError
from cosched.core.job import State
from cosched.core.spec import JobId, SignalTarget
from cosched.net.views import JobView


def _parser() -> SlurmParser:
    parser = SlurmParser("scancel", "End or signal the jobs that match all that is given.")
    parser.add_argument("ids", nargs="*", metavar="ID", help="as in 12, 12_3 or 12_[4-9]")
    parser.list_of("-u", "--user", help="these users' jobs")
    parser.flag("--me", help="your own jobs")
    parser.list_of("-n", "--name", "--jobname", help="jobs of these names")
    parser.list_of("-p", "--partition", help="jobs in these queues")
    parser.list_of("-A", "--account", help="jobs of these accounts")
    parser.list_of("-w", "--nodelist", help="jobs on these nodes")
    parser.list_of("-t", "--state", help="PENDING, RUNNING or SUSPENDED jobs")
    parser.add_argument("-s", "--signal", help="send this to the tasks of srun, and end nothing")
    parser.flag("-b", "--batch", help="signal the script instead")
    parser.flag("-f", "--full", help="signal the script, its children and the tasks")
    parser.flag("-Q", "--quiet", help="pass over jobs that have ended or do not exist")
    parser.flag("-v", "--verbose", "--ctld", help="accepted; it changes nothing")
    return parser


def scancel(argv: list[str]) -> int:
    arguments = _parser().read(argv)
    ids = job_ids(arguments.ids)
    number = signal.SIGKILL if arguments.signal is None else signal_number(arguments.signal)
    states = words.states_named(arguments.state)
    client = Client()
    chosen = Filter.of(arguments, client)
    for option in ("user", "name", "partition", "account", "nodelist", "state"):
        # An unset variable in a script must not widen the choice.
        if any(not text.strip(", ") for text in getattr(arguments, option) or ()):
            raise BadInputError(f"--{option} is empty")
    if not (ids or states or any(chosen)) or (arguments.ids and not ids):
        raise BadInputError("no job is named; give ids, or a filter such as --me or --name")

    if states or any(chosen):
        if not (chosen.users or ids or (caller := client.ping().caller).admin):
            chosen = chosen._replace(users=[caller.user.name])
        if number != signal.SIGKILL:
            states = states or {"RUNNING", "SUSPENDED"}
        jobs = [job for job in chosen.jobs(client, ids, None) if not job.state.final]
        # Newest first, so that no job is let start by the end of one that it depends on.
        ids = [part for job in reversed(jobs) for part in _parts(client, job, chosen, states)]
    elif arguments.quiet:
        ids = [JobId.parse(job.id) for job in client.show_known(ids)[0] if not job.state.final]

    if number == signal.SIGKILL:
        return report(client.control("cancel", ids), "scancel")
    target: SignalTarget = "all" if arguments.full else "script" if arguments.batch else "steps"
    return report(client.signal(ids, number, target), "scancel")


def _parts(client: Client, job: JobView, chosen: Filter, states: set[str]) -> list[JobId]:
    """The whole job, or those of its tasks that match."""
    if not (states or chosen.hosts):
        return [JobId.parse(job.id)]
    found = [row for row in rows(client, [job], ended_too=False) if not row.job.state.final]
    matching = [
        row
        for row in found
        if (not states or words.state(row.job) in states) and chosen.on_hosts(row)
    ]
    if matching and matching == found:
        return [JobId.parse(job.id)]
    # The waiting go first, or they would start in the place of the running.
    matching.sort(key=lambda row: row.job.state not in (State.PENDING, State.HELD))
    return [member for row in matching for member in row.members]
