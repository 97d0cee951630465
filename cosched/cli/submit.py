"""cosched submit, which is also qsub."""

import os
import sys
from typing import Literal

from cosched.cli.outcome import outcome
from cosched.cli.output import print_json, printable, say
from cosched.client import Client
from cosched.core.errors import BadInputError
from cosched.core.job import State
from cosched.core.shortage import describe
from cosched.core.spec import JobId
from cosched.core.units import format_duration
from cosched.jobscript import HelpRequested, Submission, dry_run_fields, parse_submission, usage
from cosched.payload import MAX_SCRIPT_BYTES


def submit(argv: list[str], command: Literal["submit", "qsub"] = "submit") -> int:
    try:
        submission = read_submission(argv, command)
    except HelpRequested:
        print(usage(command))
        return 0
    if submission.dry_run:
        _show(submission)
        return 0
    client = Client(on_outage=say)
    submitted = client.submit(submission.spec, submission.payload)
    # Workflow tools read qsub's two streams as one, and expect the id alone.
    if command == "submit" or sys.stderr.isatty():
        for warning in submitted.warnings:
            say(f"warning: {warning}")
    if submission.json:
        print_json(submitted)
    else:
        print(submitted.id)
    sys.stdout.flush()
    return _await(client, JobId.parse(submitted.id)) if submission.wait else 0


def read_submission(argv: list[str], command: Literal["submit", "qsub"] = "submit") -> Submission:
    try:
        cwd = os.getcwdb()
    except FileNotFoundError:
        raise BadInputError("the current directory has been removed; change to another") from None
    os.umask(umask := os.umask(0))
    return parse_submission(
        argv,
        command=command,
        environment=os.environb,
        cwd=cwd,
        home=os.path.expanduser(b"~"),
        umask=umask,
        read_stdin=_read_stdin,
    )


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


def _show(submission: Submission) -> None:
    if submission.json:
        print_json(dry_run_fields(submission))
        return
    spec = submission.spec
    rows = {
        "name": spec.name,
        "asks for": describe(spec.request) + (", exclusive" if spec.request.exclusive else ""),
        "ranks": str(spec.request.ranks),
        "walltime": format_duration(spec.walltime_s) if spec.walltime_s else "the default",
        "tasks": str(spec.array.indices().bit_count()) if spec.array else "",
        "after": ", ".join(f"{d.kind}:{d.on}" for d in spec.dependencies),
        "directory": os.fsdecode(spec.workdir),
        "output": os.fsdecode(spec.stdout),
        "errors": os.fsdecode(spec.stderr or b""),
    }
    for title, value in rows.items():
        if value:
            print(f"{title:10} {printable(value)}")
    for warning in spec.warnings:
        say(f"warning: {warning}")
