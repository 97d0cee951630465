"""Finds a script's directives and splits them into words.

Directives count only in the header: the comments and blank lines before the first command.
"""

import re

from msgspec import Struct

from cosched.jobscript.arguments import FALSE_DASHES
from cosched.jobscript.origin import Origin, to_bytes, to_text
from cosched.jobscript.settings import Settings

MAX_DIRECTIVE_CHARS = 1 << 18

_DASH = f"[-{FALSE_DASHES}]"
# Includes the no-break space, from UTF-8 and from Latin-1, and the zero-width ones.
_BLANK = r"\s\udca0\u200b\ufeff"
# The dialects that are recognised but not read. `#$exec` is a commented-out command.
_OTHER_DIALECTS = {
    "#SBATCH": rf"#SBATCH[{_BLANK}]*+{_DASH}",
    "#$": rf"#\$[{_BLANK}]*+{_DASH}[A-Za-z]",
    "#BSUB": rf"#BSUB[{_BLANK}]*+{_DASH}",
}
_QUOTED = "\"[^\"]*+\"|'[^']*+'|\u201c[^\u201d]*+\u201d|\u2018[^\u2019]*+\u2019"


class Directive(Struct, frozen=True):
    words: list[str]
    origin: Origin
    continued: bool


class Header(Struct, kw_only=True):
    script: bytes
    directives: list[Directive] = []
    has_late_directives: bool = False


def read_header(script: bytes, file: str, settings: Settings) -> Header:
    header = Header(script=script)
    prefix = re.escape(settings.directive_prefix)
    if not prefix:
        return header
    marker = re.compile(rf"[{_BLANK}]*+{prefix}(?=[{_BLANK}]|{_DASH}|$)")
    near_miss = re.compile(rf"\s*+(?i:{prefix}):?\s*+-[A-Za-z]")
    comment = re.compile(rf"[{_BLANK}]*+(?:#|$)")
    lines = to_text(script).split("\n")
    other: tuple[str, Origin] | None = None
    index = chars = 0
    while index < len(lines):
        line, origin = lines[index], Origin(file, index + 1)
        index += 1
        if match := marker.match(line):
            text, index = _with_continuations(line[match.end() :], lines, index, marker)
            chars += len(text)
            if chars > MAX_DIRECTIVE_CHARS:
                raise origin.error(f"directives pass {MAX_DIRECTIVE_CHARS:,} characters in all")
            if words := _words(text, origin, settings):
                header.directives.append(Directive(words, origin, continued=index > origin.line))
        elif near_miss.match(line):
            settings.warn(origin, f"this is a comment; start with {settings.directive_prefix} -")
        elif comment.match(line):
            other = other or _other_dialect(line, origin)
        elif index > 1 or line.strip() != ":":
            header.has_late_directives = _warn_of_late(lines, origin, marker, settings)
            break

    if other and header.directives:
        settings.warn(other[1], f"{other[0]} lines are ignored, as the script has PBS directives")
    elif other:
        raise other[1].error(
            f"{other[0]} directives are not supported, and without them the job would get the "
            "wrong size; rewrite them as #PBS lines, or give options and add -C '' to skip them"
        )
    if any(directive.continued for directive in header.directives):
        header.script = to_bytes("\n".join(lines))
    return header


def _other_dialect(line: str, origin: Origin) -> tuple[str, Origin] | None:
    if line.startswith(tuple(_OTHER_DIALECTS)):
        for name, pattern in _OTHER_DIALECTS.items():
            if re.match(pattern, line):
                return name, origin
    return None


def _with_continuations(
    text: str, lines: list[str], index: int, marker: re.Pattern[str]
) -> tuple[str, int]:
    """Join the lines after a `\\`, and comment them out, since the shell would run them."""
    parts = []
    while (text := text.rstrip()).endswith("\\") and not _has_comment(text):
        parts.append(text[:-1])
        text = lines[index] if index < len(lines) else ""
        if match := marker.match(text):
            text = " " + text[match.end() :]
        elif text.strip() and not text.lstrip().startswith("#"):
            lines[index] = "#" + text
        else:
            return "".join(parts), index
        index += 1
    return "".join([*parts, text]), index


def _has_comment(text: str) -> bool:
    return len(text) <= MAX_DIRECTIVE_CHARS and bool(
        re.search(r"\s#", re.sub("\"[^\"]*+\"|'[^']*+'", "_", text))
    )


def _words(text: str, origin: Origin, settings: Settings) -> list[str]:
    """Split as a shell would, but expand nothing."""
    if "\0" in text:
        raise origin.error("the directive holds a NUL byte; retype the line")
    if not re.search(rf"=|(?:^|[{_BLANK}]){_DASH}", text):
        if re.match(r"\s*+[^\s#]", text):
            settings.warn(origin, "the directive has no flag, and is ignored")
        return []
    words = []
    word: str | None = None
    token = rf"([{_BLANK}]+)|({_QUOTED})|\\([\s#\"'])|([\"'\u201c\u2018])|[\w=:,./-]+|."
    for match in re.finditer(token, text):
        blank, quoted, escaped, unclosed = match.groups()
        if blank:
            words += [] if word is None else [word]
            word = None
        elif word is None and match[0] == "#":
            break
        elif unclosed:
            raise origin.error(f"the quote {unclosed} is never closed")
        # In `-v A="x,y"` the list's own reader needs the quotes. In `-N="x"` nothing does.
        elif quoted and word and word.endswith("=") and not re.fullmatch(r"-\w=|--[\w-]+=", word):
            word += quoted if quoted[0] in "\"'" else f'"{quoted[1:-1]}"'
        else:
            word = (word or "") + (quoted[1:-1] if quoted else escaped or match[0])
    return words if word is None else [*words, word]


def _warn_of_late(
    lines: list[str], first_command: Origin, marker: re.Pattern[str], settings: Settings
) -> bool:
    """Returns whether any of them is in the dialect being read."""
    late, own = [], False
    for number, line in enumerate(lines[first_command.line :], start=first_command.line + 1):
        match = marker.match(line)
        if match and line[match.end() :].strip():
            own = True
        elif not _other_dialect(line, first_command):
            continue
        late.append(number)
    if late:
        subject = f"this directive and {len(late) - 1} more are" if late[1:] else "the directive is"
        settings.warn(
            Origin(first_command.file, late[0]),
            f"{subject} ignored, coming after the first command ({first_command})",
        )
    return own
