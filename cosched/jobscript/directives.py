"""Finds a script's dialect and its directives, and splits those into words.

Directives count only in the header: the comments and blank lines before the first command.
Grid Engine alone reads on past it.
"""

import re

from msgspec import Struct

from cosched.jobscript.arguments import FALSE_DASHES
from cosched.jobscript.dialects import CUSTOMS
from cosched.jobscript.origin import Origin, to_bytes, to_text
from cosched.jobscript.settings import Settings
from cosched.jobscript.slurm_arguments import HETEROGENEOUS
from cosched.payload import Dialect

MAX_DIRECTIVE_CHARS = 1 << 18

_DASH = f"[-{FALSE_DASHES}]"
# Includes the no-break space, from UTF-8 and from Latin-1, and the zero-width ones.
_BLANK = r"\s\udca0\u200b\ufeff"
_COMMENT = re.compile(rf"[{_BLANK}]*+(?:#|$)")
# What shows that a line is some scheduler's. `#$exec` is a commented-out command.
_SIGN = re.compile(
    rf"(?:[{_BLANK}]*+(#PBS)(?=[{_BLANK}][^#]*?=)"
    rf"|(?:[{_BLANK}]*+(#PBS)|(#SBATCH|#BSUB|#MSUB|#PJM|#COBALT|#OAR))(?=[{_BLANK}]*+{_DASH})"
    rf"|(#\$)(?=[{_BLANK}]*+{_DASH}{{1,2}}[A-Za-z@]))"
)
_DIALECTS = {customs.prefix: name for name, customs in CUSTOMS.items() if customs.prefix}
_QUOTED = "\"[^\"]*+\"|'[^']*+'|\u201c[^\u201d]*+\u201d|\u2018[^\u2019]*+\u2019"


class Directive(Struct, frozen=True):
    words: list[str]
    origin: Origin
    continued: bool


class Header(Struct, kw_only=True):
    script: bytes
    # Without directives, none.
    dialect: Dialect | None = None
    directives: list[Directive] = []
    has_late_pbs_directives: bool = False


def read_header(script: bytes, file: str, settings: Settings, own: Dialect | None) -> Header:
    """`own` is the dialect of the command line, if that is another scheduler's."""
    header = Header(script=script)
    prefix = settings.directive_prefix
    if prefix == "":
        return header
    lines = to_text(script).split("\n")
    signs = _signs(lines)
    prefix = prefix or _chosen_prefix(signs, lines, settings, own)
    dialect = _DIALECTS.get(prefix) or ("sge" if own == "sge" else "pbs")
    body = _read_directives(header, lines, file, settings, prefix, dialect)
    header.dialect = dialect if header.directives else None
    for other, numbers in signs.items():
        origin = Origin(file, numbers[0])
        if other == prefix or (settings.ignore_pbs and other in ("#PBS", "#BSUB")):
            continue
        if header.directives:
            choice = f"; cosched submit -C '{other}' reads those" if other in _DIALECTS else ""
            settings.warn(
                origin, f"{other} lines are ignored, as the script has {prefix} directives{choice}"
            )
        elif other in _DIALECTS or other == "#BSUB":
            raise origin.error(
                f"{other} directives are not read, and without them the job would get the wrong "
                "size; rewrite them as #SBATCH or #PBS lines, or give options and add -C '' to "
                "skip them"
            )
        else:
            settings.warn(origin, f"{other} directives are not read; give the size in options")
    header.has_late_pbs_directives = _warn_of_late(lines, body, file, prefix, header, settings)
    if any(directive.continued for directive in header.directives):
        header.script = to_bytes("\n".join(lines))
    return header


def _is_command(lines: list[str], index: int) -> bool:
    return not _COMMENT.match(lines[index]) and (index > 0 or lines[0].strip() != ":")


def _sign(line: str) -> str | None:
    match = _SIGN.match(line) if "#" in line else None
    return next(filter(None, match.groups())) if match else None


def _signs(lines: list[str]) -> dict[str, list[int]]:
    """The numbers of each prefix's lines in the header."""
    found: dict[str, list[int]] = {}
    for index, line in enumerate(lines):
        if _is_command(lines, index):
            break
        if prefix := _sign(line):
            found.setdefault(prefix, []).append(index + 1)
    return found


def _chosen_prefix(
    signs: dict[str, list[int]], lines: list[str], settings: Settings, own: Dialect | None
) -> str:
    """The command's own dialect, or else the first that gives the job a size."""
    preferred = CUSTOMS[own or "pbs"].prefix
    present = [prefix for prefix in _DIALECTS if prefix in signs]
    if settings.ignore_pbs or not present or (own and preferred in present):
        return preferred
    for prefix in present:
        sizes = re.compile(CUSTOMS[_DIALECTS[prefix]].sizes)
        if any(sizes.search(lines[number - 1]) for number in signs[prefix]):
            return prefix
    return present[0]


def _marker(prefix: str, dialect: Dialect) -> re.Pattern[str]:
    if dialect == "sge":
        return re.compile(rf"{re.escape(prefix)}(?=[{_BLANK}]*+{_DASH}{{1,2}}[A-Za-z@])")
    indent = f"[{_BLANK}]*+" if dialect == "pbs" else ""
    return re.compile(rf"{indent}{re.escape(prefix)}(?=[{_BLANK}]|{_DASH}|$)")


def _read_directives(
    header: Header, lines: list[str], file: str, settings: Settings, prefix: str, dialect: Dialect
) -> int:
    """Returns the index of the first line that was not read."""
    marker = _marker(prefix, dialect)
    near_miss = re.compile(rf"\s*+((?i:{re.escape(prefix)}|#SBATCH)|#\$):?\s*+--?[A-Za-z]")
    index = chars = 0
    while index < len(lines):
        line, origin = lines[index], Origin(file, index + 1)
        if match := marker.match(line):
            text, index = line[match.end() :], index + 1
            if dialect == "pbs":
                text, index = _with_continuations(text, lines, index, marker)
            chars += len(text)
            if chars > MAX_DIRECTIVE_CHARS:
                raise origin.error(f"directives pass {MAX_DIRECTIVE_CHARS:,} characters in all")
            if words := _words(text, origin, settings, dialect):
                header.directives.append(Directive(words, origin, continued=index > origin.line))
            continue
        if (miss := near_miss.match(line)) and not _sign(line):
            settings.warn(origin, f"this is a comment; start the line with {miss[1].upper()} -")
        # What a here-document holds is for another job.
        elif _is_command(lines, index) and (dialect != "sge" or "<<" in line):
            break
        index += 1
    return index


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


def _words(text: str, origin: Origin, settings: Settings, dialect: Dialect) -> list[str]:
    """Split as a shell would, but expand nothing. Outside PBS, a comment may start in a word."""
    if "\0" in text:
        raise origin.error("the directive holds a NUL byte; retype the line")
    if dialect == "slurm" and text.lower().split()[:1] in (["hetjob"], ["packjob"]):
        raise origin.error(HETEROGENEOUS)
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
        elif match[0] == "#" and (word is None or dialect != "pbs"):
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
    lines: list[str], body: int, file: str, prefix: str, header: Header, settings: Settings
) -> bool:
    """Returns whether any of them is PBS's."""
    marker = _marker(prefix, header.dialect or "pbs")
    late, pbs = [], False
    for number, line in enumerate(lines[body + 1 :], start=body + 2):
        match = marker.match(line)
        if match and line[match.end() :].strip():
            pbs |= prefix not in ("#SBATCH", "#$")
        elif not _sign(line):
            continue
        late.append(number)
    if late:
        subject = f"this directive and {len(late) - 1} more are" if late[1:] else "the directive is"
        cause = "a here-document" if header.dialect == "sge" else "the first command"
        settings.warn(
            Origin(file, late[0]), f"{subject} ignored, coming after {cause} (line {body + 1})"
        )
    return pbs
