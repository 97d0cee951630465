"""The keys of each configuration file. The examples in etc/ explain them.

A relative path is taken from the file's own folder.
"""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from cosched.base import places
from cosched.base.errors import BadInputError
from cosched.base.hostlist import HostSet
from cosched.base.spelling import hint
from cosched.config import switches
from cosched.model.access import Access
from cosched.model.features import FEATURE
from cosched.model.findings import Rules
from cosched.model.limits import DEFAULT_QOS, Period
from cosched.model.objective import Objective, Slowdown
from cosched.model.policy import DEFAULT_QUEUE, FILLER_QUEUE, Policy, Switch
from cosched.model.reservation import AdvanceReservation, check_apart
from cosched.model.spec import LICENSE_NAME, MAX_PRIORITY, MIN_PRIORITY

SYSTEM_FOLDER = Path(places.SYSTEM_FOLDER)
DAEMON_SOCKET = Path(places.DAEMON_SOCKET)
GATEWAY_SOCKET = Path(places.GATEWAY_SOCKET)
AGENT_SOCKET = Path("/run/cosched-agent/agent.sock")
PORT = 7470


class BadRuleError(Exception):
    """A value that conflicts with others. The reader adds the file and the line of `place`."""

    def __init__(self, problem: str, *place: str | int) -> None:
        """`place` leads from the top of the file, as in `"queues", 2, "accounts"`."""
        super().__init__(problem)
        self.place = place


class Mebibytes(int):
    """A size, written as "4G"."""


class Memory(Mebibytes):
    """A size that cannot be zero."""


class UserName(str):
    """One user's login name."""


class Duration(int):
    """Seconds, written as "30s" or "2h"."""


class Name(str):
    """A name that is safe to use for a file and for a host."""

    @classmethod
    def parse(cls, text: str) -> "Name":
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", text):
            raise BadInputError(
                f"{text!r} is not a name; use up to 63 letters, digits, dots, dashes and "
                "underscores, starting with a letter or digit"
            )
        return cls(text)


class HostList(str):
    """Nodes, written as "n[01-16],gpu*" or "all"."""

    @classmethod
    def parse(cls, text: str) -> "HostList":
        HostSet.parse(text)
        return cls(text)


class Feature(str):
    """A node feature that a constraint can name."""

    @classmethod
    def parse(cls, text: str) -> "Feature":
        if not re.fullmatch(FEATURE, text):
            raise BadInputError(f'{text!r} is not one feature; quote each, as in ["ib", "bigmem"]')
        return cls(text)


class Address(str):
    """HOST:PORT."""

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = re.fullmatch(r"([\w.-]+|\*|\[[0-9a-fA-F:.]+\])(?::(\d{1,5}))?", text, re.ASCII)
        if not match or not 0 < int(match[2] or PORT) < 65_536:
            raise BadInputError(f"{text!r} is not an address; write HOST:PORT, as in head:{PORT}")
        return cls(f"{match[1]}:{int(match[2] or PORT)}")

    @property
    def port(self) -> int:
        return int(self.rpartition(":")[2])


class DatabaseUrl(str):
    """A PostgreSQL URL. Errors never repeat it, since it may hold a password."""

    @classmethod
    def parse(cls, text: str) -> "DatabaseUrl":
        if not text.startswith(("postgresql://", "postgres://")) or "\0" in text:
            raise BadInputError("write a URL, as in postgresql://cosched@db/cosched")
        if re.search(r"://[^/@]*:[^@]*@|password=", text, re.IGNORECASE):
            raise BadInputError(
                "this file is readable by all; put the password in database_password_file"
            )
        return cls(text)


class LocalTime(float):
    """A Unix time, written as "2030-01-31T08:00"."""

    @classmethod
    def parse(cls, text: str) -> "LocalTime":
        try:
            if 1970 < (moment := datetime.fromisoformat(text)).year < 3000:
                return cls(moment.timestamp())
        except ValueError:
            pass
        raise BadInputError(f"{text!r} is not a date and a time; write 2030-01-31T08:00")


class Repeat(str):
    """How a reservation repeats, written as "weekly" or "first Tuesday"."""


class PublicKey(bytes):
    """Written as 64 hexadecimal digits."""


class CpuList(frozenset[int]):
    """CPU ids, written as the kernel does: "0-3,8"."""


Amount = Annotated[int, Meta(ge=0, le=10**9)]
Rate = Annotated[float, Meta(ge=0, le=1e9)]
GroupName = Annotated[str, Meta(pattern="^[^,;:]+$")]
Why = Annotated[str, Meta(min_length=1, max_length=300)]
_MOST_LEVELS = 16


class SizeLimits(Struct, frozen=True, kw_only=True):
    cores: Amount | None = None
    gpus: Amount | None = None
    nodes: Amount | None = None
    memory: Memory | None = None


class JobLimits(SizeLimits, frozen=True, kw_only=True):
    memory_per_core: Memory | None = None


class SumLimits(SizeLimits, frozen=True, kw_only=True):
    jobs: Amount | None = None
    submitted: Amount | None = None


class LimitSettings(Struct, frozen=True, kw_only=True):
    max_time: Duration | None = None
    max_cores: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    max_gpus: Amount | None = None
    per_job: JobLimits = JobLimits()
    per_user: SumLimits = SumLimits()
    total: SumLimits = SumLimits()


class RateSettings(Struct, frozen=True, kw_only=True):
    core: Rate | None = None
    gpu: Rate | None = None
    memory_gib: Rate | None = None
    gpu_models: dict[Annotated[str, Meta(pattern=r"[^\W_]")], Rate] = {}


class AccessSettings(LimitSettings, frozen=True, kw_only=True):
    users: tuple[UserName, ...] = ()
    groups: tuple[GroupName, ...] = ()
    accounts: tuple[Name, ...] = ()


class QosSettings(AccessSettings, frozen=True, kw_only=True):
    name: Name
    priority: Annotated[int, Meta(ge=MIN_PRIORITY, le=MAX_PRIORITY)] = 0


class NodeSettings(Struct, frozen=True, kw_only=True):
    names: HostList
    features: tuple[Feature, ...] = ()
    gpu_features: tuple[Feature, ...] = ()


class QueueSettings(AccessSettings, frozen=True, kw_only=True):
    name: Name
    priority: Annotated[int, Meta(ge=MIN_PRIORITY, le=MAX_PRIORITY)] = 0
    nodes: HostList | None = None
    qos: tuple[Name, ...] = ()
    stopped: Why | None = None
    default_time: Duration | None = None
    default_memory_per_core: Memory | None = None
    default_memory_per_gpu: Memory | None = None
    cores_per_gpu: Annotated[int, Meta(ge=1, le=10**6)] | None = None
    default_gpus: Annotated[int, Meta(ge=0, le=64)] = 0
    require_gpu: bool = False
    rates: RateSettings | None = None
    freezable: bool = False
    no_freeze: bool = False
    preemptible: bool = False
    filler: bool = False
    objective: Objective | None = None
    max_slowdown: Slowdown | None = None


class AccountSettings(LimitSettings, frozen=True, kw_only=True):
    name: Name
    parent: Name | None = None
    users: tuple[UserName, ...] = ()
    groups: tuple[GroupName, ...] = ()
    weight: Annotated[float, Meta(gt=0, le=1e9)] = 1
    guaranteed_gpus: Amount = 0
    budget: Annotated[float, Meta(ge=0, le=1e15)] | None = None
    budget_period: Period | None = None
    default_qos: Name | None = None
    barred: Why | None = None


class UserSettings(LimitSettings, frozen=True, kw_only=True):
    name: UserName
    default_account: Name | None = None
    default_qos: Name | None = None
    barred: Why | None = None


def check_accounts(
    accounts: Sequence[AccountSettings], users: Sequence[UserSettings], qos: Sequence[QosSettings]
) -> None:
    """Checks that the accounts form a tree, and that every default account and QOS exists."""
    parents: dict[str, str | None] = {account.name: account.parent for account in accounts}
    known = {"account": set(parents), "QOS": {DEFAULT_QOS, *(each.name for each in qos)}}
    for table, carriers, key, kind in (
        ("accounts", accounts, "parent", "account"),
        ("accounts", accounts, "default_qos", "QOS"),
        ("users", users, "default_account", "account"),
        ("users", users, "default_qos", "QOS"),
    ):
        for position, carrier in enumerate(carriers):
            _check_known(kind, [getattr(carrier, key)], known[kind], table, position, key)
    for position, account in enumerate(accounts):
        above: str | None = account.name
        for _ in range(_MOST_LEVELS):
            above = above and parents[above]
        if above:
            problem = f"the accounts above it form a circle, or over {_MOST_LEVELS} levels"
            raise BadRuleError(problem, "accounts", position, "parent")


def _check_known(
    kind: str, names: Iterable[str | None], known: set[str], *place: str | int
) -> None:
    for name in names:
        if name and name not in known:
            raise BadRuleError(f"there is no {kind} {name!r}{hint(name, known)}", *place)


LicenseCounts = dict[
    Annotated[str, Meta(pattern=f"^{LICENSE_NAME}$")], Annotated[int, Meta(ge=0, le=10**6)]
]


class ReservationSettings(Struct, frozen=True, kw_only=True):
    name: Name
    users: tuple[UserName, ...] = ()
    groups: tuple[GroupName, ...] = ()
    accounts: tuple[Name, ...] = ()
    start: LocalTime
    duration: Duration
    repeat: Repeat | None = None
    nodes: str = ""
    cores: Annotated[int, Meta(ge=1, le=10**6)] | None = None
    gpus: Annotated[int, Meta(ge=1, le=10**6)] | None = None
    licenses: LicenseCounts = {}
    maintenance: bool = False

    def reservation(self, admins: tuple[str, ...]) -> AdvanceReservation:
        users, groups, accounts = (
            frozenset(map(str, names)) for names in (self.users, self.groups, self.accounts)
        )
        if self.maintenance and not (users or groups or accounts):
            users = frozenset(map(str, ("root", *admins)))
        return AdvanceReservation(
            name=str(self.name),
            start=float(self.start),
            duration_s=int(self.duration),
            repeat=str(self.repeat) if self.repeat else None,
            nodes=self.nodes,
            cores=self.cores,
            gpus=self.gpus,
            licenses=tuple(sorted(each for each in self.licenses.items() if each[1])),
            access=Access(users=users, groups=groups, accounts=accounts),
            maintenance=self.maintenance,
        )


class SwitchSettings(Struct, frozen=True, kw_only=True):
    name: Name
    nodes: str = ""
    switches: str = ""


class PoolSettings(Struct, frozen=True, kw_only=True):
    name: Name
    provider: Literal["commands", "slurm"] = "commands"
    max_nodes: Annotated[int, Meta(ge=1, le=10_000)]
    cores: Annotated[int, Meta(ge=1, le=4096)]
    memory: Memory
    gpus: Annotated[int, Meta(ge=0, le=64)] = 0
    gpu_model: Annotated[str, Meta(min_length=1, max_length=255)] | None = None
    gpu_memory: Memory | None = None
    emulated: bool = False
    start: tuple[str, ...] = ()
    stop: tuple[str, ...] = ()
    check: tuple[str, ...] = ()
    sbatch_options: tuple[str, ...] = ()
    daemon_hosts: tuple[Name, ...] = ()
    boot_time: Duration = Duration(60)
    boot_timeout: Duration | None = None
    retry_time: Duration = Duration(30)
    idle_time: Duration = Duration(300)
    max_wait: Duration | None = None
    lifetime: Duration | None = None

    def __post_init__(self) -> None:
        commands = self.start, self.stop, self.check
        if len(f"{self.name}{self.max_nodes}") > 63 or self.name[-1].isdigit():
            raise ValueError(
                "its nodes are numbered, so its name must be short and end in no digit"
            )
        if self.provider == "commands" and (self.sbatch_options or not (self.start and self.stop)):
            raise ValueError('it takes start and stop, or else provider = "slurm"')
        if self.provider == "slurm" and (any(commands) or self.emulated or not self.lifetime):
            raise ValueError("a Slurm pool takes a lifetime, and no start, stop, check or emulated")
        for program, *_ in filter(None, commands):
            if not re.fullmatch(r"/.+|\w[\w.+-]*", program):
                raise ValueError(
                    f"{program!r} is not a full path, nor a program's name; write a command as a "
                    'list of words, like ["/etc/cosched/start", "--fast"]'
                )


class PoolsFile(Struct, frozen=True):
    """The file that `cosched up --pools` reads."""

    pools: Annotated[tuple[PoolSettings, ...], Meta(min_length=1)]


class DaemonSettings(Struct, frozen=True, kw_only=True):
    listen: Address = Address(f"*:{PORT}")
    socket: Path = DAEMON_SOCKET
    state_dir: Path = Path("/var/lib/cosched")
    database: DatabaseUrl | None = None
    database_password_file: Path | None = None
    keep_history: Duration | None = None
    requeue_window: Duration = Duration(86_400)
    first_job_id: Annotated[int, Meta(ge=1, le=10**12)] = 1
    # A Unix time. `cosched up` sets it in an allocation.
    ends_at: int | None = None
    key_file: Path = Path("daemon.key")
    peers_dir: Path = Path("peers")
    admins: tuple[UserName, ...] = ()
    gateway_admins: tuple[UserName, ...] = ()
    allow_root_jobs: bool = False
    personal: bool = False
    max_requests_per_second: Annotated[int, Meta(ge=1, le=10**9)] = 2000
    max_token_lifetime: Duration = Duration(30 * 86_400)
    metrics_port: Annotated[int, Meta(ge=1, le=65_535)] | None = None
    metrics_host: Annotated[str, Meta(min_length=1, max_length=253)] = "127.0.0.1"
    max_queued_jobs: Annotated[int, Meta(ge=1)] = 200_000
    max_queued_size: Memory = Memory(4 << 10)
    default_memory_per_core: Memory | None = None
    default_time: Duration | None = None
    grace: Duration = Duration(30)
    node_timeout: Duration = Duration(30)
    fence_command: Path | None = None
    cores_per_gpu: Annotated[int, Meta(ge=1)] | None = None
    share_core_threads: bool | None = None
    max_frozen: Duration = Duration(Policy.max_frozen_s)
    overdue_after: Duration = Duration(Policy.overdue_after_s or 0)
    predict_runtimes: bool = True
    usage_half_life: Duration = Duration(Policy.half_life_s or 0)
    idle_window: Duration = Duration(Rules.idle_window_s)
    gpu_idle_window: Duration = Duration(Rules.gpu_idle_window_s)
    lend_idle_gpus: bool = False
    end_idle_gpu_jobs_after: Duration | None = None
    interference_guard: bool = True
    interference_margin_percent: Annotated[float, Meta(gt=0, lt=100)] = 5
    gpu_profiles: Path | None = None
    notify_command: Path | None = None
    submit_hook: Path | None = None
    submit_hook_timeout: Duration = Duration(5)
    hide_other_jobs: bool = False
    nodes: tuple[NodeSettings, ...] = ()
    default_queue: Name = Name(DEFAULT_QUEUE)
    queues: tuple[QueueSettings, ...] = ()
    qos: tuple[QosSettings, ...] = ()
    accounts: tuple[AccountSettings, ...] = ()
    require_account: bool = False
    users: tuple[UserSettings, ...] = ()
    rates: RateSettings = RateSettings()
    licenses: LicenseCounts = {}
    reservations: tuple[ReservationSettings, ...] = ()
    pools: tuple[PoolSettings, ...] = ()
    switches: tuple[SwitchSettings, ...] = ()
    topology_file: Path | None = None
    max_switch_wait: Duration = Duration(Policy.max_switch_wait_s)

    def switch_tree(self) -> tuple[Switch, ...]:
        """Returns the trees of the tables, and of `topology_file`, which it reads."""
        in_file = switches.read_topology_conf(self.topology_file) if self.topology_file else ()
        return switches.lowest_first([*in_file, *self._declared_switches()])

    def _declared_switches(self) -> tuple[Switch, ...]:
        declared = []
        for position, each in enumerate(self.switches):
            try:
                declared.append(switches.switch(str(each.name), each.nodes, each.switches))
            except BadInputError as error:
                raise BadRuleError(str(error), "switches", position) from None
        try:
            return switches.lowest_first(declared)
        except switches.BadSwitchError as error:
            raise BadRuleError(str(error), "switches", error.position) from None

    @property
    def gives_whole_cores(self) -> bool:
        """A personal cluster has one user, and may have a single core with two threads."""
        return not (self.personal if self.share_core_threads is None else self.share_core_threads)

    def advance_reservations(self) -> dict[str, AdvanceReservation]:
        return {str(each.name): each.reservation(self.admins) for each in self.reservations}

    def _check_reservations(self) -> None:
        every = list(self.advance_reservations().values())
        accounts = {each.name for each in self.accounts}
        for position, each in enumerate(every):
            try:
                each.check()
                for name in sorted(each.access.accounts - accounts) if accounts else ():
                    raise BadInputError(f"there is no account {name!r}")
                for name, count in each.licenses:
                    if count > (total := self.licenses.get(name, 0)):
                        raise BadInputError(f"it keeps {name}:{count}, and `licenses` has {total}")
                for earlier in every[:position]:
                    check_apart(each, earlier, 0)
            except BadInputError as error:
                problem = f"{each.name}: {error}"
                raise BadRuleError(problem, "reservations", position) from None

    def _check_queues(self) -> None:
        names, default = [str(queue.name) for queue in self.queues], self.default_queue
        if default == FILLER_QUEUE or default not in (DEFAULT_QUEUE, *names):
            problem = f"{default!r} is not one of the [[queues]]{hint(default, names)}"
            raise BadRuleError(problem, "default_queue")
        if default != DEFAULT_QUEUE and DEFAULT_QUEUE in names:
            problem = f"{DEFAULT_QUEUE!r} stands for default_queue, which is {default!r}; rename it"
            raise BadRuleError(problem, "queues", names.index(DEFAULT_QUEUE), "name")
        accounts = {str(account.name) for account in self.accounts}
        for table, carriers in ("queues", self.queues), ("qos", self.qos):
            for position, carrier in enumerate(carriers):
                _check_known("account", carrier.accounts, accounts, table, position, "accounts")
        qos = {DEFAULT_QOS, *(each.name for each in self.qos)}
        for position, queue in enumerate(self.queues):
            _check_known("QOS", queue.qos, qos, "queues", position, "qos")

    def __post_init__(self) -> None:
        self._check_queues()
        self._check_reservations()
        self._declared_switches()
        check_accounts(self.accounts, self.users, self.qos)
        if not self.personal and any(pool.provider == "slurm" for pool in self.pools):
            raise ValueError(
                "a Slurm pool's nodes run only one user's jobs, so it needs a personal cluster"
            )


class GatewaySettings(Struct, frozen=True, kw_only=True):
    daemon: Address
    daemon_key: PublicKey
    next_daemon_key: PublicKey | None = None
    standbys: tuple[Address, ...] = ()
    key_file: Path = Path("gateway.key")
    socket: Path = GATEWAY_SOCKET


class DeviceSettings(Struct, frozen=True, kw_only=True):
    kind: Name
    path: Path


class EmulationSettings(Struct, frozen=True, kw_only=True):
    cores: Annotated[int, Meta(ge=1, le=4096)]
    gpus: Annotated[int, Meta(ge=0, le=64)] = 0
    memory: Memory
    gpu_memory: Memory = Memory(40 << 10)
    # The real CPU that emulated core 0 runs on. Later cores follow it, and wrap around.
    first_cpu: Annotated[int, Meta(ge=0)] = 0


class AgentSettings(Struct, frozen=True, kw_only=True):
    name: Name
    daemon: Address
    daemon_key: PublicKey
    next_daemon_key: PublicKey | None = None
    standbys: tuple[Address, ...] = ()
    key_file: Path = Path("agent.key")
    socket: Path = AGENT_SOCKET
    spool_dir: Path = Path("/var/lib/cosched-agent")
    tmp_dir: Path = Path("/tmp")
    tmp_size: Mebibytes | None = None
    private_dirs: tuple[Annotated[str, Meta(pattern=r"^(/[\w-][\w.-]*)+/?$")], ...] = (
        "/tmp",
        "/var/tmp",
        "/dev/shm",
        "/run/user",
    )
    apptainer: Path | None = None
    address: Name | None = None
    allow_root_jobs: bool = False
    jobs_unit: Name | None = None
    reserved_cores: CpuList = CpuList()
    reserved_memory: Mebibytes | None = None
    max_memory: Memory | None = None
    max_job_processes: Annotated[int, Meta(ge=16, le=4_194_304)] | None = None
    foreign_gpu_memory: Mebibytes = Mebibytes(1024)
    mps_pipe_dir: Path | None = None
    gpu_power_limits: bool = False
    gpu_power_model: Path | None = None
    powercap_dir: Path = Path("/sys/class/powercap")
    prolog: Path | None = None
    epilog: Path | None = None
    health_program: Path | None = None
    reboot_program: Path | None = None
    health_interval: Duration = Duration(300)
    hook_timeout: Duration = Duration(300)
    devices: tuple[DeviceSettings, ...] = ()
    emulate: EmulationSettings | None = None


def parse_key(text: str) -> bytes:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise BadInputError("a key is 64 hexadecimal digits; was all of it copied?")
    return bytes.fromhex(text)


class Reloaded(Struct, frozen=True):
    # The changed keys: those now in force, and those that need a restart.
    applied: tuple[str, ...]
    need_restart: tuple[str, ...]
    warnings: tuple[str, ...] = ()


PROGRAMS = {"daemon": "coschedd", "agent": "cosched-agent", "gateway": "cosched-gateway"}
SETTINGS: dict[str, type[DaemonSettings | AgentSettings | GatewaySettings]] = {
    "daemon": DaemonSettings,
    "agent": AgentSettings,
    "gateway": GatewaySettings,
}
