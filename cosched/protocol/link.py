"""Messages between the daemon and its agents and gateways, one to a ZeroMQ frame.

Any of them may be lost or repeated. The sender is known by its key, never by what it says.
"""

from msgspec import Raw, Struct

from cosched.model.attempt import Adjustment, AllocatedResources, AttemptId, Inventory
from cosched.model.findings import Health, NodeFindings, RebootStatus, Rules
from cosched.model.hardware import Hardware
from cosched.model.job import User
from cosched.model.spec import JobSpec, SignalTarget
from cosched.model.usage import JobUsage, NodeUsage
from cosched.protocol.calls import MAX_MESSAGE_BYTES, Reply, RunStep
from cosched.protocol.calls import PROTOCOL as PROTOCOL
from cosched.protocol.views import Enforcement

REVOKED = "its key has been revoked"
# A launch carries a whole submit, and the job's placement too.
MAX_FRAME_BYTES = 2 * MAX_MESSAGE_BYTES
# How often an agent looks for something to report.
REPORT_INTERVAL_S = 2.0
MOST_RANKS = 10**7


class _Message(Struct, frozen=True, tag=True):
    pass


class Report(_Message, frozen=True):
    """A node's whole inventory, its use and its findings."""

    inventory: Inventory
    usage: NodeUsage = NodeUsage()
    job_usage: tuple[tuple[AttemptId, JobUsage], ...] = ()
    # Why each of these GPUs cannot take jobs, by UUID.
    gpu_faults: dict[str, str] = {}
    slack: NodeFindings = NodeFindings()
    # None from an agent before release 0.5.0.
    health: Health | None = None
    reboot: RebootStatus | None = None
    # Counts up through the agent's session. Always 0 from an agent that sends no `Heartbeat`.
    number: int = 0


class Heartbeat(_Message, frozen=True):
    """The report with this number still holds. Only a daemon that has asked is sent one."""

    report: int


class Hello(_Message, frozen=True, kw_only=True):
    """An agent's first message on a connection, repeated until the daemon welcomes it."""

    # The oldest and the newest protocol that the agent speaks.
    protocol: int
    # Release 0.1.0 sends neither of these. The defaults let the daemon say why it is refused.
    newest_protocol: int = 1
    version: str = "0.1.0"
    name: str
    # New each time the agent starts. It ignores orders that were meant for its predecessor.
    session: str
    pid: int
    incarnation: str
    # The daemon that the agent last served, if any.
    cluster_id: str | None
    epoch: int
    hardware: Hardware
    address: str
    enforcement: Enforcement
    report: Report
    # Release 0.3.0's agents list evictions here, and give them as node faults in `report`.
    evicted: tuple[AttemptId, ...] = ()
    # Whether it may be sent a `LaunchOrder.roster`.
    reads_rosters: bool = False


class News(_Message, frozen=True):
    """Changes to an agent's inventory, sent ahead of its next report."""

    inventory: Inventory


class Relay(_Message, frozen=True):
    """A command's call, with the user that the kernel named on the relaying node."""

    ticket: str
    user: User
    call: bytes


class Answer(_Message, frozen=True):
    """The reply to a `Relay` or a `StepOrder`."""

    ticket: str
    reply: Reply


class Welcome(_Message, frozen=True):
    session: str
    cluster_id: str
    epoch: int
    # None from a daemon that does not act on measurements.
    rules: Rules | None = None
    # The protocol that both sides speak from now on.
    protocol: int = PROTOCOL
    # How often an administrator has resumed the node. None from a daemon before release 0.5.0.
    resumes: int | None = None
    # Tells the agent to reboot its idle node. The number tells one request from another.
    reboot: float | None = None
    # How often to send a `Heartbeat` while nothing changes. None from a daemon before 0.5.0.
    heartbeat_s: float | None = None


class Identify(_Message, frozen=True):
    """The daemon does not know this connection, and wants a `Hello`."""


class Refused(_Message, frozen=True):
    reason: str


class _AttemptOrder(_Message, frozen=True):
    session: str
    attempt: AttemptId


class LaunchOrder(_AttemptOrder, frozen=True, kw_only=True):
    owner: User
    spec: JobSpec
    payload: Raw
    # Every node's share and address, the batch host's first.
    shares: tuple[AllocatedResources, ...]
    addresses: tuple[str, ...]
    grace_s: int
    yields: bool = False
    # For each share, the positions of its GPUs among its node's.
    gpu_indices: tuple[tuple[int, ...], ...] = ()
    # With this, the three above have only the node's own. See `cosched.protocol.roster`.
    roster: bytes = b""
    # How many earlier attempts ran. None from release 0.3.0's daemon.
    restarts: int | None = None
    # How long from now the attempt may run without an `ExtendOrder`. None is no limit.
    permit_s: float | None = None

    @property
    def restart_count(self) -> int:
        return self.attempt.number - 1 if self.restarts is None else self.restarts

    def __post_init__(self) -> None:
        if len(self.shares) != len(self.addresses):
            raise ValueError("a launch needs an address for each share")
        if len(self.gpu_indices) not in (0, len(self.shares)):
            raise ValueError("a launch needs the GPUs' positions for each share, or for none")
        if sum(abs(share.ranks) for share in self.shares) > MOST_RANKS:
            raise ValueError("a launch has more ranks than a host file can list")


class AssignOrder(_AttemptOrder, frozen=True):
    """See `cosched.core.execution.orders`."""

    number: int
    cores: tuple[int, ...] | None
    reason: str
    filling: bool = False


class StopOrder(_AttemptOrder, frozen=True):
    reason: str
    hurry: bool = False
    # Send SIGKILL with no grace: the attempt was written off, and another may be running.
    at_once: bool = False


class ExtendOrder(_AttemptOrder, frozen=True):
    """Grants one of `Inventory.extensions`. Only an agent that has asked is sent one."""

    until: float


class AdjustOrder(_AttemptOrder, frozen=True):
    """Only an agent that has said `Inventory.obeys_adjustments` is sent one."""

    adjustment: Adjustment
    stretch: float = 1


class ForgetOrder(_AttemptOrder, frozen=True):
    """The attempt's ending is stored, so the agent may drop it."""


class SignalOrder(_AttemptOrder, frozen=True):
    number: int
    target: SignalTarget


class StepOrder(_Message, frozen=True):
    session: str
    ticket: str
    step: RunStep


FromAgent = Hello | Report | Heartbeat | News | Answer
Upward = FromAgent | Relay
_Repeated = LaunchOrder | AssignOrder | AdjustOrder | StopOrder | ExtendOrder | ForgetOrder
Order = _Repeated | SignalOrder | StepOrder
Downward = Welcome | Identify | Refused | Answer | Order
