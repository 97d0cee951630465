"""Argument parsing for every command but submit, whose options are also a script's directives."""

import argparse
from typing import NoReturn

from cosched.core.errors import BadInputError


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, examples: str = "") -> None:
        super().__init__(
            prog=prog,
            description=description,
            epilog=examples and "examples:\n" + "".join(f"  {e}\n" for e in examples.split("\n")),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise BadInputError(f"{message}; see `{self.prog} --help`")

    def flag(self, *names: str, help: str) -> None:
        self.add_argument(*names, action="store_true", help=help)
