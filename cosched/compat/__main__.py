import importlib
import sys

from cosched.cli.main import guarded
from cosched.compat import COMMANDS

name, *arguments = sys.argv[1:]
sys.exit(guarded(name, getattr(importlib.import_module(COMMANDS[name]), name), arguments))
