"""Works out where a job starts and where its output goes.

Output paths are patterns for `expand_path`, so a `%` from anywhere but the user's own pattern
is doubled. A job's name never adds a folder to a path, and tasks never share a file.
"""

import os
import re
from collections.abc import Mapping

from msgspec import Struct

from cosched.jobscript.origin import COMMAND_LINE, Origin, shown, to_bytes, to_text
from cosched.jobscript.settings import Said, Settings

MAX_PATH_BYTES = 4095
# Leaves room for the job's number and the task's index in a file name of 255 bytes.
_MAX_NAME_BYTES = 200

_VARIABLE = r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})"
# A digit after the colon is more likely a time of day in a file's name.
_HOST = r"[A-Za-z][A-Za-z0-9.-]*:(?![0-9])(?=[^:]*\Z)"
# These mean something else to each process that opens them.
_OWN_STREAM = rb"/dev/(std(in|out|err)|tty|fd/.*)|/proc/((thread-)?self|[0-9]+/fd)/.*"
_STDOUT = ("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")


class Submitter(Struct, frozen=True, kw_only=True):
    cwd: bytes
    home: bytes
    environment: Mapping[bytes, bytes]

    def variable(self, name: str) -> bytes | None:
        """The environment's own PBS variables are those of the job that is submitting."""
        own = {"PBS_O_WORKDIR": self.cwd, "PBS_O_HOME": self.home, "HOME": self.home}
        if name in own or name.startswith("PBS_"):
            return own.get(name)
        return self.environment.get(to_bytes(name))


def start_directory(settings: Settings, submitter: Submitter, *, pbs: bool) -> bytes:
    said = settings.workdir
    if not said:
        return _checked(submitter.home if pbs else submitter.cwd, COMMAND_LINE)

    def fill(match: re.Match[str]) -> str:
        return to_text(_variable(settings, submitter, match, said.origin))

    text = re.sub(_VARIABLE, fill, re.sub(r"\A~(?=/|\Z)", "${HOME}", said.text))
    return _checked(_tidy(os.path.join(submitter.cwd, to_bytes(text))), said.origin)


def output_paths(
    settings: Settings, submitter: Submitter, name: str, *, pbs: bool
) -> tuple[bytes, bytes | None]:
    stem = _escaped(_file_name(name))
    here = Said("./", COMMAND_LINE)
    if pbs:
        defaults = (stem + b".o%j", stem + b".e%j")
    else:
        job = b"cosched-%j_%a" if settings.array else b"cosched-%j"
        defaults = (job + b".out", job + b".err")
    if settings.stderr and settings.stderr.text in _STDOUT:
        return _pattern(settings, submitter, settings.stdout or here, stem, defaults[0]), None
    stdout, stderr = (
        _pattern(settings, submitter, said or here, stem, default)
        for said, default in zip((settings.stdout, settings.stderr), defaults, strict=True)
    )
    join = settings.join or ("n" if pbs or settings.stderr else "oe")
    if join == "eo":
        return stderr, None
    return stdout, None if join == "oe" or stdout == stderr else stderr


def _pattern(
    settings: Settings, submitter: Submitter, said: Said, stem: bytes, default: bytes
) -> bytes:
    marks = {
        **dict.fromkeys(("%j", "%J", "%A"), b"%j"),
        **dict.fromkeys(("%a", "^array_index^", "PBS_ARRAYID", "PBS_ARRAY_INDEX"), b"%a"),
        **dict.fromkeys(("%x", "PBS_JOBNAME"), stem),
        **dict.fromkeys(("%", "%%"), b"%%"),
        "PBS_JOBID": b"%j_%a" if settings.array else b"%j",
    }

    def fill(match: re.Match[str]) -> str:
        mark = marks.get(match[1] or match[2] or match[0])
        return to_text(mark or _escaped(_variable(settings, submitter, match, said.origin)))

    # Every node sees the same files, so a host only makes the path relative to home.
    text, hosts = re.subn(rf"\A{_HOST}", "", said.text)
    text = re.sub(r"\A~(?=/|\Z)", "${HOME}", text)
    text = re.sub(rf"{_VARIABLE}|%[jJAax%]?|\^array_index\^", fill, text)
    path = os.path.join(_escaped(submitter.home if hosts else submitter.cwd), to_bytes(text))
    if path.endswith(b"/") or os.path.isdir(path.replace(b"%%", b"%")):
        path = os.path.join(path, default)
    path = _tidy(path)
    if re.fullmatch(_OWN_STREAM, os.path.normpath(path)):
        raise said.origin.error(
            f"a job cannot write to {shown(said.text)}, as it does not share this command's "
            "streams; name a file, and follow it with `cosched logs -f`"
        )
    is_device = os.path.dirname(path) == b"/dev"
    if settings.array and not is_device and b"%a" not in path.replace(b"%%", b""):
        path += settings.index_separator.encode() + b"%a"
    return _checked(path, said.origin)


def _variable(
    settings: Settings, submitter: Submitter, match: re.Match[str], origin: Origin
) -> bytes:
    value = submitter.variable(match[1] or match[2])
    if value is None:
        settings.warn(origin, f"{shown(match[0])} is not set, so it stays in the path as written")
        return to_bytes(match[0])
    return value


def _file_name(name: str) -> bytes:
    safe = "".join(char if char.isprintable() and char != "/" else "_" for char in name)
    # With no leading dot, the name cannot become `..` or hide its file.
    safe = re.sub(r"\A\.+", lambda dots: "_" * len(dots[0]), safe)
    return safe.encode()[:_MAX_NAME_BYTES].decode(errors="ignore").encode()


def _escaped(path: bytes) -> bytes:
    return path.replace(b"%", b"%%")


def _tidy(path: bytes) -> bytes:
    """Unlike `normpath`, keeps `..`, whose meaning depends on symbolic links."""
    return b"/" + b"/".join(part for part in path.split(b"/") if part not in (b"", b"."))


def _checked(path: bytes, origin: Origin) -> bytes:
    if len(path) > MAX_PATH_BYTES:
        raise origin.error(f"the path {shown(to_text(path))} is over {MAX_PATH_BYTES:,} bytes")
    return path
