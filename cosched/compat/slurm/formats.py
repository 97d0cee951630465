"""The tables of squeue and sinfo: `-o "%.8i %j"`, `-O jobid:8,name` and `--sort`."""

import re
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from cosched.cli.output import printable
from cosched.compat.common import items
from cosched.core.errors import BadInputError

T = TypeVar("T")

_LONG_WIDTH = 20
_SHORT = re.compile(r"%(\.?)(#|-?[0-9]{0,4})(.?)([^%]*)", re.DOTALL)
_LONG = re.compile(r"([^:]*)(?::(\.?)([0-9]{0,4})(.*))?", re.DOTALL)
_SEPARATORS = "|,;"


class Field(NamedTuple, Generic[T]):
    # Its letter for -o, if it has one, and its name for -O.
    letter: str
    name: str
    title: str
    value: Callable[[T], object]
    # A user wrote it, so it may hold whatever separates the columns.
    free_text: bool = False
    # Cut short, it would name another job or time.
    whole: bool = False
    # What to sort by, where its text does not sort.
    order: Callable[[T], float | None] | None = None


class Column(NamedTuple, Generic[T]):
    field: Field[T]
    # 0 is no padding, and None is as wide as its widest value.
    width: int | None
    right: bool = False
    before: str = ""
    after: str = ""


def short_format(text: str, fields: Sequence[Field[T]]) -> list[Column[T]]:
    if text == "%all":
        return [Column(field, 0, before="|" * bool(n)) for n, field in enumerate(fields)]
    by_letter = {field.letter: field for field in fields if field.letter}
    # No argument can hold a NUL, so it can stand for a literal percent sign.
    text = text.replace("%%", "\0")
    before = text.partition("%")[0]
    columns: list[Column[T]] = []
    for dot, size, letter, after in _SHORT.findall(text):
        if letter not in by_letter:
            raise BadInputError(f"the format's %{letter} is not supported; see --helpformat")
        width = None if size == "#" else int(size.lstrip("-") or 0)
        literals = (literal.replace("\0", "%") for literal in (before, after))
        columns.append(Column(by_letter[letter], width, bool(dot), *literals))
        before = ""
    if not columns:
        raise BadInputError(f"the format {text!r} has no field; see --helpformat")
    return columns


def long_format(text: str, fields: Sequence[Field[T]]) -> list[Column[T]]:
    by_name = {field.name.lower(): field for field in fields}
    columns: list[Column[T]] = []
    for entry in filter(None, text.split(",")):
        match = _LONG.fullmatch(entry)
        if not match or not (field := by_name.get(match[1].strip().lower())):
            name = entry.partition(":")[0]
            raise BadInputError(f"the field {name!r} is not supported; see --helpformat")
        if match[2] is None:
            # Slurm lets a long value run into the next one. Here the last place is always a gap.
            columns.append(Column(field, _LONG_WIDTH - 1, after=" "))
        else:
            columns.append(Column(field, int(match[3] or 0), bool(match[2]), after=match[4]))
    if not columns:
        raise BadInputError("the format has no field; see --helpformat")
    return columns


def describe(fields: Sequence[Field[T]]) -> str:
    return "\n".join(f"{f.letter and '%' + f.letter:3} {f.name}" for f in fields)


def sort(rows: list[T], order: str, fields: Sequence[Field[T]]) -> None:
    by_letter = {field.letter: field for field in fields if field.letter}
    for entry in reversed(items([order])):
        if not (field := by_letter.get(entry.lstrip("+-"))):
            raise BadInputError(f"sorting by {entry!r} is not supported; see --helpformat")
        rows.sort(key=_sort_key(field), reverse=entry.startswith("-"))


def _sort_key(field: Field[T]) -> Callable[[T], tuple[object, ...]]:
    def key(row: T) -> tuple[object, ...]:
        value = (field.order or field.value)(row)
        if value is None or isinstance(value, int | float):
            return value is None, value or 0
        parts = re.split(r"([0-9]+)", str(value))
        return tuple(int(part) if n % 2 else part for n, part in enumerate(parts))

    return key


def print_table(columns: list[Column[T]], rows: Sequence[T], *, heading: bool) -> None:
    cells = []
    for n, column in enumerate(columns):
        texts = [printable(str(column.field.value(row))) for row in rows]
        if column.field.free_text:
            around = columns[n - 1].after * bool(n) + column.before + column.after
            spaced = n + 1 < len(columns) and not column.after.strip()
            texts = [defuse(text, set(around) & set(_SEPARATORS), spaced) for text in texts]
        texts[:0] = [column.field.title[: column.width or None]]
        width = max(map(len, texts)) if column.width is None else column.width
        if width and not column.field.whole:
            texts = [text[:width] for text in texts]
        padded = (text.rjust(width) if column.right else text.ljust(width) for text in texts)
        cells.append([column.before + text + column.after for text in padded])
    for line in list(zip(*cells, strict=True))[0 if heading else 1 :]:
        print("".join(line))


def defuse(text: str, separators: set[str], spaced: bool) -> str:
    """Keeps a user's text in one column of a row that is split at `separators` or at spaces."""
    escapes = {ord(mark): f"\\x{ord(mark):02x}" for mark in separators}
    return text.translate(escapes | ({ord(" "): "_"} if spaced else {}))
