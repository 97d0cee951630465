"""What the directives and then the command line have said, whichever dialect they said it in."""

from typing import Literal

from msgspec import Struct

from cosched.core.spec import MAX_WARNINGS, ArraySpec, Dependency, WarningSignal
from cosched.jobscript.origin import Origin

Command = Literal["submit", "qsub"]

_MAX_WARNING_CHARS = 1000


class Said(Struct, frozen=True):
    """A value whose meaning depends on other options, and so is read last."""

    text: str
    origin: Origin


class Settings(Struct, kw_only=True):
    name: str | None = None
    queue: str | None = None
    account: str | None = None
    project: str | None = None
    priority: int = 0
    hold: bool = False
    requeue: bool = False
    filler: bool = False
    no_freeze: bool = False
    preemptible: bool = False
    warning_signal: WarningSignal | None = None
    # A dict as an ordered set.
    dependencies: dict[Dependency, None] = {}

    array: ArraySpec | None = None
    array_throttle: int | None = None
    # Stands between a log's name and the task's index.
    index_separator: str = "."

    ranks: int | None = None
    ranks_per_node: int | None = None
    nodes: int | None = None
    rank_cores: int | None = None
    rank_gpu_milli: int | None = None
    rank_memory_mib: int | None = None
    rank_devices: dict[str, int] = {}
    gpu_model: str | None = None
    exclusive: bool = False
    # The `-l` resources that cosched acts on, by their usual names.
    resources: dict[str, Said] = {}

    workdir: Said | None = None
    # Torque's -d and -w also move PBS_O_WORKDIR, which scripts `cd` to.
    workdir_is_pbs: bool = False
    stdout: Said | None = None
    stderr: Said | None = None
    join: str | None = None

    export_all: bool = False
    # A value of None is taken from the submitter's environment.
    variables: dict[str, tuple[str | None, Origin]] = {}
    wants_pbs_variables: bool = False
    shell: bytes | None = None
    umask: int | None = None
    script_arguments: list[str] = []
    directive_prefix: str = "#PBS"

    wait: bool = False
    dry_run: bool = False
    json: bool = False
    warnings: dict[str, None] = {}

    def warn(self, origin: Origin, text: str) -> None:
        self.warnings[origin.message(text)[:_MAX_WARNING_CHARS]] = None

    def kept_warnings(self) -> tuple[str, ...]:
        warnings = tuple(self.warnings)
        if len(warnings) <= MAX_WARNINGS:
            return warnings
        kept = warnings[: MAX_WARNINGS - 1]
        return (*kept, f"and {len(warnings) - len(kept)} more warnings")
