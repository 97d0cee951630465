"""Collects the values of a job's options, from its directives and then its command line."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import Struct

from cosched.base.errors import BadInputError
from cosched.jobscript.dialects import DIALECT_DEFAULTS, DialectDefaults
from cosched.jobscript.origin import Origin
from cosched.jobscript.site import Implied, SiteMap
from cosched.jobscript.submit_host import SubmitHost
from cosched.model.payload import Dialect
from cosched.model.spec import MAX_WARNINGS, Dependency, DependencyKind

if TYPE_CHECKING:
    from cosched.jobscript.arguments import Statement

Command = Literal["submit", "qsub", "sbatch", "salloc", "srun"]

_MAX_WARNING_CHARS = 1000
# Leaves space for the warnings that the daemon adds.
_MOST_KEPT = MAX_WARNINGS - 10


class RawValue(Struct, frozen=True):
    """An option's unparsed value. Its meaning depends on other options, so it is parsed last."""

    text: str
    origin: Origin


class Amount(Struct, frozen=True):
    number: int
    origin: Origin
    # A GPU's model, or the name of a parallel environment.
    model: str | None = None


class Submitter(Struct, frozen=True, kw_only=True):
    cwd: bytes
    home: bytes
    user: bytes
    environment: Mapping[bytes, bytes]


class Settings(Struct, kw_only=True):
    site: SiteMap
    submit_host: SubmitHost
    submitter: Submitter
    # The scheduler whose defaults the job follows. It is set once the script has been read.
    dialect: Dialect = "native"

    # sbatch's options, for each component of the job. The other fields have the first's.
    components: list[list["Statement"]] = msgspec.field(default_factory=lambda: [[]])

    # The fields of the `JobSpec` that options have set. One that is absent gets its default.
    spec: dict[str, Any] = {}
    # The account, if no option sets one.
    project: str | None = None
    # Slurm accepts a warning signal that is due before the job starts, so it is delayed instead.
    warning_may_shift: bool = False
    # A dict as an ordered set.
    dependencies: dict[Dependency, None] = {}
    # Patterns for the names of the submitter's jobs, which only the cluster can resolve.
    after_names: dict[str, DependencyKind] = {}
    mail_events: set[str] | None = None
    mail_addresses: tuple[str, ...] = ()

    array_throttle: int | None = None
    # The text between a log's name and the task's index.
    index_separator: str = "."

    ranks: int | None = None
    ranks_per_node: int | None = None
    nodes: int | None = None
    rank_cores: int | None = None
    rank_gpu_milli: int | None = None
    rank_memory_mib: int | None = None
    rank_devices: dict[str, int] = {}
    gpu_model: str | None = None
    gpu_memory_mib: int | None = None
    exclusive: bool = False
    # Slurm's `--mem=0`. Only an exclusive job can be given that.
    all_memory: bool = False
    threads_per_core: int | None = None
    max_switches: int | None = None
    switch_wait_s: int | None = None
    excluded_hosts: frozenset[str] = frozenset()
    allowed_hosts: frozenset[str] = frozenset()
    constraint: str | None = None
    # Slurm's `[a|b]`: all of the job's nodes must have the same one.
    wants_like_nodes: bool = False
    # The `-l` resources that cosched acts on, by their usual names.
    resources: dict[str, RawValue] = {}
    # Slurm's and Grid Engine's amounts, by the names of their options and resources.
    amounts: dict[str, Amount] = {}
    raw_values: dict[str, RawValue] = {}
    # Resources that may give a size (see `size/ambiguous.py`): by amount, the name and value.
    ambiguous: dict[str, tuple[str, RawValue]] = {}
    hosts: list[str] = []
    node_devices: dict[str, int] = {}
    least_gpu_memory_mib: int = 0
    tmp_mib: int = 0
    # Grid Engine's -soft is in force.
    soft: bool = False
    # The entries of the site's map that the job has named.
    implied: list[Implied] = []

    workdir: RawValue | None = None
    # Torque's -d and -w also move PBS_O_WORKDIR, which scripts `cd` to.
    workdir_is_pbs: bool = False
    stdout: RawValue | None = None
    stderr: RawValue | None = None
    stdin: RawValue | None = None
    join: str | None = None
    # The container's options, in the order of their last use.
    container: dict[str, RawValue] = {}

    # For these two, None means the dialect's default.
    export: Literal["all", "listed"] | None = None
    login: bool | None = None
    # A value of None is taken from the submitter's environment.
    variables: dict[str, tuple[str | None, Origin]] = {}
    wants_pbs_variables: bool = False
    shell: bytes | None = None
    umask: int | None = None
    # The names of the resource limits that the job gets. None leaves that to the dialect.
    propagate: tuple[str, ...] | None = None
    script_arguments: list[str] = []
    # With None, the dialect is detected from the script.
    directive_prefix: str | None = None
    ignore_pbs: bool = False
    wrap: str | None = None

    interactive: bool = False
    wait: bool = False
    parsable: bool = False
    quiet: bool = False
    names_cluster: bool = False
    dry_run: bool = False
    test_only: bool = False
    json: bool = False
    # Maps each warning to the advice that is added if the job ends up with no GPU.
    warnings: dict[str, str] = {}
    # A dict as an ordered set.
    hints: dict[str, None] = {}

    @property
    def defaults(self) -> DialectDefaults:
        return DIALECT_DEFAULTS[self.dialect]

    @property
    def is_array(self) -> bool:
        return bool(self.spec.get("array"))

    def store(self, field: str, value: object) -> None:
        """Sets the attribute of this name, or if there is none, the field of the spec."""
        if field in self.__struct_fields__:
            setattr(self, field, value)
        else:
            self.spec[field] = value

    def warn(self, origin: Origin, text: str, without_gpus: str = "") -> None:
        """Records something that the job asks for and does not get."""
        self.warnings[origin.message(text)] = without_gpus

    def refuse_unless_in_script(
        self, origin: Origin, refusal: str, warning: str, without_gpus: str = ""
    ) -> None:
        """Refuses a name that this site lacks. A script may be another site's, and still runs."""
        if not origin.in_script:
            raise BadInputError(refusal)
        self.warn(origin, warning, without_gpus)

    def hint(self, origin: Origin, text: str) -> None:
        """Records an interpretation that may surprise, but denies the job nothing."""
        self.hints[origin.message(text)] = None

    def kept_warnings(self, *, has_gpus: bool) -> tuple[str, ...]:
        return _kept(text if has_gpus else text + advice for text, advice in self.warnings.items())

    def kept_hints(self) -> tuple[str, ...]:
        return _kept(self.hints)


def _kept(texts: Iterable[str]) -> tuple[str, ...]:
    messages = tuple(text[:_MAX_WARNING_CHARS] for text in texts)
    if len(messages) <= _MOST_KEPT:
        return messages
    return (*messages[: _MOST_KEPT - 1], f"and {len(messages) - _MOST_KEPT + 1} more warnings")
