"""Sends parsed jobs to the daemon, in order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cosched.cli.submit import send
from cosched.client import Client
from cosched.jobscript import Submission
from cosched.net.views import Submitted
from cosched.payload import Payload


def send_each(client: Client, jobs: Sequence[tuple[Submission, Payload]]) -> Iterator[Submitted]:
    """Stops at the first that is refused: it raises, and no later one has been stored."""
    for submission, payload in jobs:
        yield send(client, replace(submission, payload=payload))
