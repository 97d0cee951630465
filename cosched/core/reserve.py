"""How many free GPUs are kept ready, which ones, and how much each one keeps.

A GPU is ready when a job could have it at once, with cores and memory. Cores that freezable jobs
hold count towards that, so a node with enough of them keeps nothing idle. The reserve is an amount,
not particular cores; `lending` gets a GPU job the cores beside its GPU when it starts.
"""

import math
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable

from cosched.core.fragmentation import model_matches
from cosched.core.hardware import Hardware
from cosched.core.policy import Policy
from cosched.core.request import WHOLE_GPU, Request
from cosched.core.room import Room

# As many GPUs are kept ready as were asked for in about this long.
DEMAND_WINDOW_S = 900
_FLOOR, _FLOOR_SHARE = 2, 1 / 16
_REMEMBERED_JOBS = 64
_COVERED_SHARE = 0.9
_MOST_CORES_UNSEEN = 4

# One free GPU: its model, the cores that it lacks, those that it idles, its turn, and its node.
_Offer = tuple[str, int, int, int, str]


class Reserve:
    def __init__(self, policy: Policy) -> None:
        self._models: Counter[str] = Counter()
        self._memory_per_core_mib = 0
        # By node. An offer stands for as long as the node has the same room.
        self._amounts: dict[str, tuple[int, int]] = {}
        self._offers: dict[str, tuple[Room, list[_Offer]]] = {}
        self._policy = policy
        self._recent: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED_JOBS)
        self._typical: tuple[int, int] | None = None
        # Decayed GPUs asked for, by the model named.
        self._asked: dict[str | None, float] = {}
        self._asked_at = 0.0

    def survey(self, models: Counter[str], memory_per_core_mib: int) -> None:
        """The installed GPUs by model, and the default memory of one core."""
        self._models, self._memory_per_core_mib = models, memory_per_core_mib
        self._amounts, self._offers = {}, {}

    def observe(self, request: Request, tasks: int, now: float) -> bool:
        """True if that changes what a ready GPU keeps."""
        before = self._typical
        for group in request.groups:
            if group.gpus:
                devices = math.ceil(group.gpus * group.gpu_milli / WHOLE_GPU)
                self._recent.append((group.cores / devices, (group.memory_mib or 0) / devices))
                kept = math.exp(min(0, self._asked_at - now) / DEMAND_WINDOW_S)
                self._asked = {m: n * kept for m, n in self._asked.items() if n * kept > 0.01}
                self._asked_at = max(now, self._asked_at)
                gpus = min(self._models.total(), tasks * group.count * devices)
                self._asked[group.gpu_model] = self._asked.get(group.gpu_model, 0) + gpus
                cores, memory = (sorted(column) for column in zip(*self._recent, strict=True))
                rank = int(_COVERED_SHARE * len(cores))
                self._typical = math.ceil(cores[rank]), math.ceil(memory[rank])
        if self._typical != before:
            self._amounts, self._offers = {}, {}
        return self._typical != before

    def for_one_gpu(self, room: Room) -> tuple[int, int]:
        """The cores and MiB that a ready GPU keeps here: at most its even share of the node."""
        if room.node not in self._amounts:
            self._amounts[room.node] = self._size_for(room.hardware)
        return self._amounts[room.node]

    def _size_for(self, hardware: Hardware) -> tuple[int, int]:
        if not hardware.gpus or self._policy.ready == "none":
            return 0, 0
        even_cores = max(1, len(hardware.cores) // len(hardware.gpus))
        unseen = max(1, min(_MOST_CORES_UNSEEN, even_cores // 2))
        cores, memory_mib = self._typical or (unseen, unseen * self._memory_per_core_mib)
        cores = self._policy.cores_per_gpu or cores
        return min(cores, even_cores), min(memory_mib, hardware.memory_mib // len(hardware.gpus))

    def targets(self, queued: dict[str | None, float], now: float) -> dict[str, int]:
        """How many GPUs of each model to keep ready, given the GPUs that queued jobs ask for."""
        if self._policy.ready != "demand":
            return dict(self._models) if self._policy.ready == "all" else {}
        kept = math.exp(min(0, self._asked_at - now) / DEMAND_WINDOW_S)
        wanted = {model: max(_FLOOR, count * _FLOOR_SHARE) for model, count in self._models.items()}
        for named, gpus in (*queued.items(), *((m, n * kept) for m, n in self._asked.items())):
            fitting = [m for m in self._models if named is None or model_matches(named, m)]
            installed = sum(self._models[model] for model in fitting)
            for model in fitting:
                wanted[model] += gpus * self._models[model] / installed
        return {model: min(self._models[model], round(gpus)) for model, gpus in wanted.items()}

    def choose(self, rooms: Iterable[Room], targets: dict[str, int]) -> dict[str, int]:
        """How many GPUs each node keeps ready: those that are nearest to it, and idle the least."""
        offers: list[_Offer] = []
        for room in rooms if targets else ():
            known = self._offers.get(room.node)
            if known is None or known[0] is not room:
                known = self._offers[room.node] = room, self._offers_of(room)
            offers += known[1]
        offers.sort()
        ready: dict[str, int] = {}
        for model, count in targets.items():
            start = bisect_left(offers, (model,))
            for offer in offers[start : start + count]:
                if offer[0] == model:
                    ready[offer[-1]] = ready.get(offer[-1], 0) + 1
        return ready

    def _offers_of(self, room: Room) -> list[_Offer]:
        cores, _ = self.for_one_gpu(room)
        lent = room.freezable_cores + room.evictable_cores - room.owed_cores
        models = [gpu.model for gpu in room.hardware.gpus if gpu.uuid in room.gpu_milli]
        offers = []
        for count, model in enumerate(models[: room.free_gpus], 1):
            idle = max(0, count * cores - lent)
            offers.append((model, max(0, idle - room.cores), idle, count, room.node))
        return offers
