"""The tables of sacct, sacctmgr and sshare: `--format=jobid,state%20`, aligned or parsable."""

import argparse
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from cosched.cli.output import printable
from cosched.compat.common import items
from cosched.compat.slurm.formats import defuse
from cosched.compat.slurm.options import SlurmParser
from cosched.core.errors import BadInputError

T = TypeVar("T")


class Item(NamedTuple, Generic[T]):
    title: str
    # A negative width aligns to the left.
    width: int
    # None prints as a blank.
    value: Callable[[T], object] = lambda _: None
    free_text: bool = False
    # Cut short, it would name another job.
    whole: bool = False
    # What a format calls it, if not by its title.
    name: str = ""


def add_layout_options(parser: SlurmParser) -> None:
    parser.flag("-n", "--noheader", help="no heading")
    parser.flag("-p", "--parsable", help="a | after each value")
    parser.flag("-P", "--parsable2", help="a | between values")
    parser.add_argument("--delimiter", default="|", help="in place of the |")


def choose(texts: Iterable[str], known: Sequence[Item[T]]) -> list[Item[T]]:
    """A name may be shortened, and followed by a width, as in `jobn%30`. ALL is every field."""
    by_name = {(item.name or item.title).lower(): item for item in known}
    chosen = []
    for entry in items(texts):
        name, percent, width = entry.lower().partition("%")
        starting = (item for full, item in by_name.items() if name and full.startswith(name))
        if not (item := by_name.get(name) or next(starting, None)) and name != "all":
            names = ", ".join(item.name or item.title for item in known)
            raise BadInputError(f"the field {entry!r} is not supported; these are: {names}")
        if percent and not re.fullmatch(r"-?[0-9]{1,4}", width):
            raise BadInputError(f"{entry!r} has no width after its %; write {name}%30")
        for each in [item] if item and name != "all" else known:
            chosen.append(each._replace(width=int(width)) if percent and int(width) else each)
    if not chosen:
        raise BadInputError("the format has no field")
    return chosen


def print_report(columns: list[Item[T]], rows: Iterable[T], layout: argparse.Namespace) -> None:
    parsable = layout.parsable or layout.parsable2
    marks = set(layout.delimiter[:1] if parsable else "")

    def cell(column: Item[T], row: T) -> str:
        value = column.value(row)
        text = "" if value is None else printable(str(value))
        if column.free_text:
            text = defuse(text, marks, spaced=not parsable and column is not columns[-1])
        width = abs(column.width)
        return text if parsable or column.whole or len(text) <= width else f"{text[: width - 1]}+"

    def show(cells: Iterable[str]) -> None:
        if parsable:
            print(layout.delimiter.join(cells) + ("" if layout.parsable2 else layout.delimiter))
        else:
            print("".join("%*s " % (c.width, t) for c, t in zip(columns, cells, strict=True)))  # noqa: UP031

    if not layout.noheader:
        show(column.title if parsable else column.title[: abs(column.width)] for column in columns)
        if not parsable:
            show("-" * abs(column.width) for column in columns)
    for row in rows:
        show(cell(column, row) for column in columns)
