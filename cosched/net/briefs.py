"""Jobs as a list shows them: a tenth of the cost of a `JobView`, and the same names."""

from msgspec import Struct

from cosched.core.job import State
from cosched.core.request import Request
from cosched.net.views import JobView


class JobBrief(Struct, frozen=True, array_like=True, gc=False):
    """Sent as an array, so a new field goes at the end, with a default."""

    id: str
    number: int
    name: str
    user: str
    uid: int | None
    state: State
    reason: str
    cores: int
    gpus: float | int
    memory_mib: int | None
    # Before it starts, the fewest that it can get.
    node_count: int
    walltime_s: int | None
    priority: int
    queue: str | None
    account: str | None
    emulated: bool
    submitted_at: float
    begin_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    elapsed_s: float | None = None
    frozen_s: float = 0
    exit_code: int | None = None
    nodes: tuple[str, ...] = ()
    tasks: dict[State, int] | None = None

    @classmethod
    def of(cls, job: JobView) -> "JobBrief":
        shared = {name: getattr(job, name) for name in _SHARED}
        return cls(**shared, node_count=len(job.allocation) or fewest_nodes(job.request))


_SHARED = [name for name in JobBrief.__struct_fields__ if name != "node_count"]


def fewest_nodes(request: Request) -> int:
    return request.nodes or sum(group.count for group in request.groups if group.own_node) + 1
