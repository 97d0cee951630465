"""cosched submit, which is also qsub and sbatch."""

import os
import pwd
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import islice

from msgspec.structs import replace

from cosched import __version__
from cosched.cli.outcome import outcome
from cosched.cli.output import print_json, say
from cosched.client import Client
from cosched.config.settings import SYSTEM_FOLDER
from cosched.core.errors import BadInputError
from cosched.core.job import State
from cosched.core.request import Request
from cosched.core.spec import Dependency, JobId, JobSpec
from cosched.home import Home, find_socket
from cosched.jobscript import HelpRequested, Submission, VersionRequested, parse_submission, usage
from cosched.jobscript.settings import Command
from cosched.jobscript.site import SiteMap
from cosched.net.views import Submitted
from cosched.payload import MAX_SCRIPT_BYTES

_MAX_WIDER_TRIES = 8


def submit(argv: list[str], command: Command = "submit") -> int:
    try:
        submission = read_submission(argv, command)
    except HelpRequested:
        print(usage(command))
        return 0
    except VersionRequested:
        print(f"cosched {__version__}")
        return 0
    if submission.dry_run:
        from cosched.cli.dry_run import show

        show(submission)
        return 0
    if submission.interactive:
        from cosched.steps.interactive import attach

        return attach(submission)
    client = Client(on_outage=say)
    submitted = send(client, submission)
    # Workflow tools read the two streams of qsub and sbatch as one, and expect the id alone.
    if (command == "submit" or sys.stderr.isatty()) and not submission.quiet:
        for warning in submitted.warnings:
            say(f"warning: {warning}")
    if submission.json:
        print_json(submitted)
    elif command != "sbatch" or submission.parsable:
        print(submitted.id)
    elif not submission.quiet:
        print(f"Submitted batch job {submitted.id}")
    sys.stdout.flush()
    return _await(client, JobId.parse(submitted.id)) if submission.wait else 0


def read_submission(argv: list[str], command: Command = "submit") -> Submission:
    try:
        cwd = os.getcwdb()
    except FileNotFoundError:
        raise BadInputError("the current directory has been removed; change to another") from None
    os.umask(umask := os.umask(0))
    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        user = str(os.getuid())
    return parse_submission(
        argv,
        command=command,
        environment=os.environb,
        cwd=cwd,
        home=os.path.expanduser(b"~"),
        umask=umask,
        read_stdin=_read_stdin,
        user=os.fsencode(user),
        site=_read_site_map(),
    )


def send(client: Client, submission: Submission) -> Submitted:
    """Submit, settling what only the cluster can: jobs' names, and an open number of nodes."""
    spec = _with_named_parents(client, submission)
    try:
        return client.submit(spec, submission.payload)
    except BadInputError:
        for request in islice(_wider_requests(client, submission), _MAX_WIDER_TRIES):
            try:
                return client.submit(replace(spec, request=request), submission.payload)
            except BadInputError:
                continue
        raise


def _with_named_parents(client: Client, submission: Submission) -> JobSpec:
    """As in Grid Engine, a name that no waiting or running job has holds nothing back."""
    spec = submission.spec
    if not submission.after_names:
        return spec
    named = [
        Dependency(kind, JobId.parse(job.id))
        for job in client.jobs(user=client.ping().caller.user.name)
        for pattern, kind in submission.after_names.items()
        if job.name == pattern or fnmatchcase(job.name, pattern)
    ]
    return replace(spec, dependencies=tuple(dict.fromkeys([*spec.dependencies, *named])))


def _wider_requests(client: Client, submission: Submission) -> Iterator[Request]:
    """The job on ever more nodes, wherever enough nodes are large enough for that."""
    if not (choices := submission.size.node_choices):
        return
    nodes = client.status().nodes
    for count in range(choices.start + 1, min(choices.stop, len(nodes) + 1)):
        request = submission.on_nodes(count)
        chunk = request.groups[-1]
        able = sum(
            node.cores >= chunk.cores
            and node.gpus >= chunk.gpus
            and node.memory_mib >= (chunk.memory_mib or 0)
            for node in nodes
        )
        if able >= count:
            yield request


def _read_site_map() -> SiteMap:
    """A personal cluster has a map of its own, as its queues and GPUs are not the site's."""
    home = Home.find()
    personal, system = home.config("submit"), SYSTEM_FOLDER / "submit.toml"
    for path in [personal, system] if find_socket() == home.socket else [system]:
        if os.path.exists(path):
            from cosched.config.reader import read_settings

            return read_settings(path, SiteMap)
    return SiteMap()


def _read_stdin() -> bytes:
    if sys.stdin is None:
        return b""
    if sys.stdin.isatty():
        say("reading the script from the terminal; end it with Ctrl-D (--help shows other ways)")
    return sys.stdin.buffer.read(MAX_SCRIPT_BYTES + 1)


def _await(client: Client, job_id: JobId) -> int:
    try:
        [job] = client.wait([job_id])
    except KeyboardInterrupt:
        say(f"job {job_id} goes on; `cosched cancel {job_id}` ends it")
        raise
    if job.state is State.COMPLETED:
        return 0
    say(outcome(job))
    return job.exit_code or 1
