"""{input}, {output}, {input[0]} and so on in a command. A file's name never becomes shell code."""

import re
from collections.abc import Mapping, Sequence

from cosched.core.errors import BadInputError

Command = str | tuple[str, ...]
# The paths of a task's files, under "input" and "output".
Paths = Mapping[str, Sequence[str]]

_MARK = re.compile(r"(?<!\$)\{(input|output)(?:\[(\d{1,9})\])?\}")
# What decides how the shell quotes the text that follows.
_TOKEN = re.compile(_MARK.pattern + r"|(?<!\S)#|\$\(|[\\\n\"'()`]")
_QUOTES = {'"': '"', "'": "'"}


def used(command: Command, paths: Paths) -> set[str]:
    """The files that the command reaches through a placeholder."""
    words = [command] if isinstance(command, str) else command
    marks = (mark for word in words for mark in _MARK.finditer(word))
    return {paths[mark[1]][number] for mark in marks for number in _numbers(mark, paths)}


def fill(command: Command, paths: Paths) -> tuple[list[str], dict[str, str]]:
    """The arguments to execute, and the variables that they refer to."""
    if isinstance(command, str):
        script, variables = _for_shell(command, paths)
        return ["/bin/sh", "-e", "-c", script], variables

    def named(mark: re.Match[str]) -> list[str]:
        return [paths[mark[1]][number] for number in _numbers(mark, paths)]

    argv = []
    for word in command:
        whole = _MARK.fullmatch(word)
        argv += named(whole) if whole else [_MARK.sub(lambda mark: " ".join(named(mark)), word)]
    return argv, {}


def _for_shell(command: str, paths: Paths) -> tuple[str, dict[str, str]]:
    """Each path goes in a variable. So where quoting is misjudged, a name is at worst split."""
    variables = {}
    within = [""]
    escaped_at = -1

    def rewrite(token: re.Match[str]) -> str:
        nonlocal escaped_at
        text, inner = token[0], within[-1]
        if token.start() == escaped_at:
            return text
        if token[1]:
            names = {f"COSCHED_{token[1].upper()}_{n}": n for n in _numbers(token, paths)}
            variables.update({name: paths[token[1]][n] for name, n in names.items()})
            quote = _QUOTES.get(inner)
            if quote:
                return quote + '"' + " ".join(f"${{{name}}}" for name in names) + '"' + quote
            return " ".join(f'"${{{name}}}"' for name in names)
        if text == {"(": ")", "#": "\n"}.get(inner, inner):
            within.pop()
        elif inner in ("'", "#"):
            pass
        elif text == "\\":
            escaped_at = token.end()
        elif text in ("$(", "`") or (inner != '"' and text in "\"'(#"):
            within.append(text[-1])
        return text

    return _TOKEN.sub(rewrite, command), variables


def _numbers(mark: re.Match[str], paths: Paths) -> range:
    count = len(paths[mark[1]])
    if int(mark[2] or 0) >= count:
        listed = f"its {mark[1]}s are numbered 0 to {count - 1}" if count else f"no {mark[1]}s"
        raise BadInputError(
            f"its command has {mark[0]}, but {'' if count else 'it lists '}{listed}"
        )
    return range(int(mark[2]), int(mark[2]) + 1) if mark[2] else range(count)
