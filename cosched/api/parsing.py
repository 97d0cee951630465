"""Turns the arguments of one call into submissions, with the parser of `cosched submit`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from cosched.api.options import flags_of, word_of, words_of
from cosched.cli.submit import _read_site_map
from cosched.core.errors import BadInputError
from cosched.jobscript import HelpRequested, Submission, VersionRequested, parse_submission
from cosched.jobscript.origin import to_bytes
from cosched.net.local import user_of
from cosched.payload import Payload

# Arguments up to this size can break no limit by themselves, and are not worth a parse.
_SMALL_BYTES = 4096
_MOST_REMEMBERED = 1000


class Parser:
    """Reads the directory and the environment once, so it is good for one call.

    Jobs that differ only in their arguments share a parse, and so one copy of the environment.
    """

    def __init__(self, socket: Path) -> None:
        try:
            self._cwd = os.getcwdb()
        except FileNotFoundError:
            raise BadInputError("the current directory has been removed") from None
        self._environment = dict(os.environb)
        self._home = os.path.expanduser(b"~")
        self._user = os.fsencode(user_of(os.getuid()).name)
        self._umask = _umask()
        self._site = _read_site_map()
        self._parsed: dict[object, Submission] = {}

    def parse(self, options: Mapping[str, Any]) -> tuple[Submission, Payload]:
        """The payload takes the place of the submission's own."""
        flags = flags_of(options)
        program, arguments, text = _program(options)
        variables = tuple(
            (_encoded(name), _encoded(word_of(value, name)))
            for name, value in (options.get("env") or {}).items()
        )
        joined = "".join(arguments)
        if not (arguments and len(joined) < _SMALL_BYTES and joined.isprintable()):
            submission = self._shared((*flags, *program, *arguments), variables, text)
            return submission, submission.payload
        submission = self._shared((*flags, *program), variables, text)
        first = submission.payload.argv if program[0] == "--" else ()
        return submission, replace(submission.payload, argv=(*first, *map(_encoded, arguments)))

    def _shared(
        self, words: tuple[str, ...], variables: tuple[tuple[bytes, bytes], ...], text: bytes | None
    ) -> Submission:
        key = words, variables, text
        if key not in self._parsed:
            if len(self._parsed) >= _MOST_REMEMBERED:
                self._parsed.clear()
            self._parsed[key] = self._parse(list(words), dict(variables), text or b"")
        return self._parsed[key]

    def _parse(self, words: list[str], variables: dict[bytes, bytes], text: bytes) -> Submission:
        refusal = BadInputError("flags may describe the job, but not what the command should do")
        try:
            submission = parse_submission(
                words,
                command="submit",
                environment=self._environment | variables,
                cwd=self._cwd,
                home=self._home,
                umask=self._umask,
                read_stdin=lambda: text,
                user=self._user,
                site=self._site,
            )
        except (HelpRequested, VersionRequested):
            raise refusal from None
        if submission.dry_run or submission.interactive:
            raise refusal
        return submission


def _program(options: Mapping[str, Any]) -> tuple[list[str], list[str], bytes | None]:
    """The words that say what runs, its arguments, and the script's text if that was given."""
    command, script, shell, args = map(options.get, ("command", "script", "shell", "args"))
    if sum(each is not None for each in (command, script, shell)) != 1:
        raise BadInputError("give one of a command, script= and shell=")
    arguments = [] if args is None else words_of(args, "args")
    if command is not None:
        if not (words := words_of(command, "a command")) or not words[0]:
            raise BadInputError("the command is empty")
        return ["--", words[0]], words[1:] + arguments, None
    if script is not None:
        path = word_of(script, "script")
        return ["./" + path if path.startswith("-") else path], arguments, None
    return ["-"], arguments, _encoded(word_of(shell, "shell"))


def _encoded(text: str) -> bytes:
    try:
        return to_bytes(text)
    except UnicodeError:
        raise BadInputError(f"{text[:80]!r} holds a character that no program can take") from None


def _umask() -> int:
    """`os.umask` reads it by changing it, which another thread might see."""
    found = re.search(rb"^Umask:\s*([0-7]+)", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    return int(found[1], 8) if found else 0o077
