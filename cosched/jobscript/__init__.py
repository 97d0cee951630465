"""Turns a submit command line and its script into a job. Needs no cluster and prints nothing."""

from cosched.jobscript.arguments import HelpRequested, VersionRequested
from cosched.jobscript.help import usage
from cosched.jobscript.submission import Submission, dry_run_fields, parse_submission

__all__ = [
    "HelpRequested",
    "Submission",
    "VersionRequested",
    "dry_run_fields",
    "parse_submission",
    "usage",
]
