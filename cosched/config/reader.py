"""Reads a configuration file. Every error names the file, the line and what would work."""

import os
import pwd
import re
import tomllib
import unicodedata
from collections.abc import Callable
from datetime import date, time
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, inspect, structs

from cosched.base.cpu_list import parse_cpu_list
from cosched.base.errors import BadInputError
from cosched.base.spelling import nearest
from cosched.base.units import parse_duration_s, parse_size_mib
from cosched.base.user_files import decode_text, read_limited
from cosched.config import settings
from cosched.model.reservation import parse_repeat

S = TypeVar("S", bound=Struct)
# The path to a value from the top of the file: keys, and positions in arrays of tables.
Place = tuple[str | int, ...]
Refusal = Callable[[Place, str], Exception]

# A generated workflow is the largest legitimate file.
_MOST_BYTES, _MOST_VALUES = 32 << 20, 2_000_000
_MOST_DEPTH = 32
_LONGEST_MESSAGE = 1000
_TOO_DEEP = f"its arrays or tables are nested more than {_MOST_DEPTH} deep"
_TOO_LARGE = "a number is too large"
_BAD_NAME = "a name there is empty, or has a character that is not allowed"
_SLURMS_WORDS = {"cpu": "cores", "cpus": "cores", "max_cpus": "max_cores", "partitions": "queues"}
# Input that would make tomllib itself run out of memory.
_KEY = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_HAZARDS = {
    rf"(?m)(?:^[ \t\[]*+|[{{,])(?:{_KEY}\.){{100}}": _TOO_DEEP,
    r"[=,\[]\s*+[-+]?\d[\w.]{5000}": _TOO_LARGE,
}


def _path(text: str) -> Path:
    if not text or "\0" in text:
        raise BadInputError(f"{text!r} is not a path")
    # The services and the commands that read one file run as different users.
    if text.startswith(("~", "$")):
        raise BadInputError(f"{text[0]} is not expanded in {text!r}; write the full path")
    return Path(text)


def _memory(text: str) -> int:
    if not (size_mib := parse_size_mib(text)):
        raise BadInputError("it must be at least 1M")
    return size_mib


def _user_name(text: str) -> str:
    if not re.fullmatch(r"[^\s,;:]+", text):
        # Directory services do allow spaces in a name.
        try:
            pwd.getpwnam(text)
        except (KeyError, ValueError):
            raise BadInputError(
                f'{text!r} is not one user\'s name; quote each, as in ["alice", "bob"]'
            ) from None
    return text


def _duration(text: str) -> int:
    if not (seconds := parse_duration_s(text)):
        raise BadInputError("it must be at least 1s")
    return seconds


_PARSERS: dict[type, tuple[Callable[[str], Any], str]] = {
    settings.Mebibytes: (parse_size_mib, "4G"),
    settings.Memory: (_memory, "4G"),
    settings.UserName: (_user_name, "alice"),
    settings.Duration: (_duration, "30s"),
    settings.LocalTime: (settings.LocalTime.parse, "2030-01-31T08:00"),
    settings.Repeat: (parse_repeat, "weekly"),
    settings.Name: (settings.Name.parse, "n1"),
    settings.HostList: (settings.HostList.parse, "n[01-16],gpu*"),
    settings.Feature: (settings.Feature.parse, "ib"),
    settings.Address: (settings.Address.parse, f"head:{settings.PORT}"),
    settings.DatabaseUrl: (settings.DatabaseUrl.parse, "postgresql://cosched@db/cosched"),
    settings.PublicKey: (settings.parse_key, "3f9a..."),
    settings.CpuList: (parse_cpu_list, "0-3,8"),
    Path: (_path, "/var/lib/cosched"),
}


_type_info = cache(inspect.type_info)


def read_settings(path: Path, kind: type[S]) -> S:
    return parse_settings(read_text(path), path, kind)


def parse_settings(text: str, path: Path, kind: type[S]) -> S:
    table = _parse(path, text)
    refuse = partial(error_at, path, text)
    result = convert_table(table, kind, refuse, partial(refuse, name_key=True))
    folder = path.absolute().parent
    given = structs.asdict(result).items()
    paths = {
        key: Path(os.path.normpath(folder / value))
        for key, value in given
        if isinstance(value, Path)
    }
    return structs.replace(result, **paths)


def convert_table(
    table: dict[str, Any], kind: type[S], refuse_key: Refusal, refuse_value: Refusal
) -> S:
    info = _type_info(kind)
    assert isinstance(info, inspect.StructType)
    top_keys = [f.name for f in info.fields if not isinstance(f.type, inspect.VarTupleType)]
    try:
        _check_keys(table, info, (), refuse_key, top_keys)
        return msgspec.convert(table, kind, dec_hook=_convert)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).replace("`key` in ", "").partition(" - at `$")
        problem = re.sub(r"Expected `str` matching regex .*", _BAD_NAME, problem)
        place = tuple(int(p) if p.isdigit() else p for p in re.findall(r"\w+", where))
        raise refuse_value(place, problem[0].lower() + problem[1:]) from None
    except settings.BadRuleError as error:
        raise refuse_value(error.place, str(error)) from None


def read_table(path: Path) -> dict[str, Any]:
    return _parse(path, read_text(path))


def read_text(path: Path) -> str:
    try:
        data = read_limited(path, _MOST_BYTES)
    except FileNotFoundError:
        raise BadInputError(
            f"{path} does not exist; `cosched init` writes the daemon's configuration, and "
            "`cosched join` an agent's or a gateway's"
        ) from None
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    return decode_text(data)


def _parse(path: Path, text: str) -> dict[str, Any]:
    if sum(map(text.count, ",=[{")) > _MOST_VALUES:
        raise BadInputError(f"{path}: it is over the limit of {_MOST_VALUES:,} values")
    # A short file can do no harm, and a submit should not pay for compiling the patterns.
    for pattern, cause in _HAZARDS.items() if len(text) > 5000 else ():
        if hazard := re.search(pattern, text):
            line = text.count("\n", 0, hazard.end()) + 1
            raise BadInputError(f"{path}, line {line}: {cause}")
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise BadInputError(f"{path}: {_TOO_DEEP}") from None
    except tomllib.TOMLDecodeError as error:
        problem, _, where = str(error).partition(" (at ")
        found = re.match(r"line (\d+), column (\d+)", where)
        line = int(found[1]) if found else len(text.splitlines())
        rest = text.split("\n")[line - 1][int(found[2]) - 1 :] if found else ""
        raise BadInputError(
            f"{path}, line {line}: not valid TOML ({problem[:200]}); {_syntax_advice(rest)}"
        ) from None
    except ValueError:
        raise BadInputError(f"{path}: {_TOO_LARGE}") from None
    _check_values(path, text, table, ())
    return table


def _check_values(path: Path, text: str, value: object, place: Place) -> None:
    """Refuses undecodable text, and values too deep or large to recurse in or compute with."""
    if len(place) > _MOST_DEPTH:
        raise BadInputError(f"{path}: {_TOO_DEEP}")
    if isinstance(value, int) and value.bit_length() > 256:
        raise BadInputError(f"{path}: {_TOO_LARGE}")
    if isinstance(value, str) and "\N{REPLACEMENT CHARACTER}" in value:
        raise error_at(
            path, text, place, "the value is not UTF-8; save the file as UTF-8", name_key=True
        )
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_values(path, text, item, (*place, key))


def _syntax_advice(rest: str) -> str:
    """Suggests a fix for a syntax error. `rest` is the line from where the parser stopped."""
    if not rest[:1].isascii():
        name = unicodedata.name(rest[0], "character").lower()
        return f"there is a {name} (U+{ord(rest[0]):04X}); retype it in plain ASCII"
    if re.match(r"(true|false|yes|no|on|off)\s*(#|$)", rest, re.IGNORECASE):
        return "write true or false, in lower case and without quotes"
    return 'write key = "value"'


def _convert(kind: type, value: object) -> object:
    parse, example = _PARSERS[kind]
    if not isinstance(value, str):
        shown = value.isoformat() if isinstance(value, date | time) else repr(value)
        raise ValueError(f'{shown} is not text; write it in quotes, like "{example}"')
    try:
        return kind(parse(value))
    except BadInputError as error:
        raise ValueError(str(error)) from None


def _check_keys(
    value: object, kind: inspect.Type, place: Place, refuse: Refusal, top_keys: list[str]
) -> None:
    if isinstance(kind, inspect.UnionType):
        for option in kind.types:
            _check_keys(value, option, place, refuse, top_keys)
    elif isinstance(kind, inspect.LiteralType) and isinstance(value, str):
        if value not in kind.values:
            known = ", ".join(map(str, kind.values))
            raise settings.BadRuleError(f"{value!r} is not one of {known}", *place)
    elif isinstance(kind, inspect.VarTupleType) and isinstance(value, list):
        names = set()
        for position, item in enumerate(value):
            if isinstance(item, dict) and isinstance(name := item.get("name"), str):
                if name in names:
                    raise refuse((*place, position, "name"), f"{name!r} is there twice")
                names.add(name)
            _check_keys(item, kind.item_type, (*place, position), refuse, top_keys)
    elif isinstance(kind, inspect.StructType) and isinstance(value, dict):
        fields = {field.name: field for field in kind.fields}
        for key, item in value.items():
            if key not in fields:
                close = nearest(_SLURMS_WORDS.get(key.lower(), key.lower()), fields, 0.6)
                hint = f"did you mean {close}?" if close else f"known: {', '.join(fields)}"
                if key in top_keys and isinstance(place[-1], int):
                    hint = "it is for the whole file, so move it above the first table"
                within = f" in [{place[0]}]" if place else ""
                raise refuse((*place, key), f"unknown key {key!r}{within}; {hint}")
            _check_keys(item, fields[key].type, (*place, key), refuse, top_keys)
        for name, field in fields.items():
            if field.required and name not in value:
                raise refuse(place, f"the key {name} is missing")
        if issubclass(kind.cls, settings.AccessSettings | settings.ReservationSettings):
            _check_admits_someone(value, place, refuse)


def _check_admits_someone(table: dict[str, object], place: Place, refuse: Refusal) -> None:
    """Keeps a queue from being opened to all when its last member is taken out."""
    given = [key for key in ("users", "groups", "accounts") if key in table]
    if given and all(table[key] == [] for key in given) and not table.get("maintenance"):
        raise refuse(
            (*place, given[0]),
            f"an empty list of {given[0]} would admit everyone; leave the key out for that, or "
            'write users = ["root"] to admit nobody else',
        )


def error_at(
    path: Path, text: str, place: Place, problem: str, *, name_key: bool = False
) -> BadInputError:
    if name_key and (keys := [part for part in place if isinstance(part, str)]):
        problem = f"{keys[-1]}: {problem}"
    if len(problem) > _LONGEST_MESSAGE:
        problem = f"{problem[:100]}...{problem[-200:]}"
    line = _line_of(text, place)
    return BadInputError(f"{path}{f', line {line}' if line else ''}: {problem}")


def _line_of(text: str, place: Place) -> int | None:
    """Finds the line closest to `place`, since tomllib keeps no positions."""
    table: Place = ()
    here: Place = ()
    # The position of the latest table in each array of tables.
    seen: dict[Place, int] = {}
    best, best_depth = None, 0
    for number, line in enumerate((whole[:200] for whole in text.split("\n")), 1):
        if header := re.match(r"""\s*(\[\[?)\s*([\w"'][^\],]*)\]""", line):
            first, *inner = _keys_in(header[2])
            if header[1] == "[[" and not inner:
                seen[first,] = seen.get((first,), -1) + 1
            here = table = (first, seen[first,], *inner) if (first,) in seen else (first, *inner)
        elif key := re.match(r"""\s*([\w"'][^=#]*)=""", line):
            here = (*table, *_keys_in(key[1]))
        elif re.match(r"\s*\{", line) and here:
            # An array with an inline table on each line.
            array = here[:-1] if isinstance(here[-1], int) else here
            seen[array] = seen.get(array, -1) + 1
            here = (*array, seen[array])
        else:
            continue
        depth = min(len(here), len(place))
        if here[:depth] == place[:depth] and depth > best_depth:
            best, best_depth = number, depth
    return best


def _keys_in(dotted: str) -> list[str]:
    return [key.strip(" \t\"'") for key in dotted.split(".")]
