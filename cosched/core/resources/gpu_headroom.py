"""Decides the GPU headroom: the cores and memory that are kept free beside a few idle GPUs.

A GPU is *ready* when a job could have it at once, with cores and memory. Headroom is an amount,
not particular cores; `lending` gets a GPU job the cores beside its GPU when it starts.
"""

import math
from bisect import bisect_left, insort
from collections import Counter, deque

from cosched.core.resources.free_resources import FreeResources
from cosched.core.resources.node_index import NodeIndex
from cosched.model.hardware import Hardware
from cosched.model.policy import Policy
from cosched.model.request import WHOLE_GPU, Request

# Requests for GPUs fade over this time.
DEMAND_WINDOW_S = 3600
# Headroom is kept only once CPU jobs have stranded GPUs for this long in all, fading over the next.
STRANDED_GPU_S, _STRANDED_WINDOW_S = 2 * 3600, 12 * 3600
# Of each model, one GPU in this many is kept ready while there is demand, but one or two, and this
# share of the recent demand beyond that.
_FLOOR_EVERY, _FLOOR, _DEMAND_SHARE = 64, 2, 1 / 16
# At most this share of the GPUs is, and at most this many.
_MOST_SHARE, _MOST_READY = 1 / 16, 64
_REMEMBERED_JOBS = 64
_COVERED_SHARE = 0.9

# A free GPU, to rank: its model, how much of its headroom is taken, the cores that it would idle,
# the node's free GPUs (negated), and its node.
_Offer = tuple[str, float, int, int, str]


class GpuHeadroom:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        # By node, how many GPUs are kept ready.
        self.ready: dict[str, int] = {}
        # The median walltime of recent GPU jobs.
        self.typical_walltime_s = 0.0
        # The GPU-seconds that CPU jobs have stranded, faded up to `_stranded_at`.
        self._stranded_gpu_s = self._stranded_at = 0.0
        self._models: Counter[str] = Counter()
        self._memory_per_core_mib = 0
        # By node.
        self._amounts: dict[str, tuple[int, int]] = {}
        self._offers: dict[str, list[_Offer]] = {}
        # The offers of all nodes, or None if they have to be made anew.
        self._sorted: list[_Offer] | None = None
        # The cores and memory per GPU, and the walltime, of the latest requests.
        self._recent: deque[tuple[int, int, float]] = deque(maxlen=_REMEMBERED_JOBS)
        self._typical: tuple[int, int] | None = None
        self._resized = False
        # The GPUs of each model that were asked for, faded up to `_asked_at`.
        self._asked: dict[str, float] = {}
        self._asked_at = 0.0

    def survey(self, models: Counter[str], memory_per_core_mib: int) -> None:
        """Takes the installed GPUs by model, and the default memory of one core."""
        self._models, self._memory_per_core_mib = models, memory_per_core_mib
        self._amounts, self._sorted, self._resized = {}, None, True

    def observe(self, request: Request, walltime_s: int | None, tasks: int, now: float) -> None:
        """Learns of a request for GPUs."""
        kept = self._fade(now)
        self._asked = {model: gpus * kept for model, gpus in self._asked.items()}
        self._asked_at = max(now, self._asked_at)
        for group in (group for group in request.groups if group.gpus):
            gpus = group.gpus * group.gpu_milli / WHOLE_GPU
            devices = math.ceil(gpus)
            amounts = math.ceil(group.cores / devices), math.ceil((group.memory_mib or 0) / devices)
            self._recent.append((*amounts, walltime_s or math.inf))
            models = {model: n for model, n in self._models.items() if group.accepts(model)}
            part = min(1, tasks * group.count * gpus / (sum(models.values()) or 1))
            for model, installed in models.items():
                self._asked[model] = self._asked.get(model, 0) + part * installed
        cores, memory_mib, walltimes_s = map(sorted, zip(*self._recent, strict=True))
        self.typical_walltime_s = walltimes_s[len(cores) // 2]
        rank, before = int(_COVERED_SHARE * len(cores)), self._typical
        self._typical = cores[rank], memory_mib[rank]
        if self._typical != before:
            self._amounts, self._resized = {}, True
            self._sorted = None

    def count_stranded(self, gpus: float, now: float) -> None:
        """Learns that CPU jobs have stranded this many GPUs since the last call."""
        kept = math.exp(min(0, self._stranded_at - now) / _STRANDED_WINDOW_S)
        self._stranded_gpu_s = self._stranded_gpu_s * kept + gpus * (1 - kept) * _STRANDED_WINDOW_S
        self._stranded_at = now

    def for_one_gpu(self, resources: FreeResources) -> tuple[int, int]:
        """The cores and MiB that a ready GPU keeps here: at most its even share of the node."""
        if resources.node not in self._amounts:
            self._amounts[resources.node] = self._size_for(resources.hardware)
        return self._amounts[resources.node]

    def update(self, free: NodeIndex, now: float) -> list[tuple[str, bool]]:
        """Chooses the ready GPUs, those that lack and idle the fewest cores.

        Returns the nodes whose headroom has changed, each with whether it may now be less.
        """
        before, targets = self.ready, self._targets(now)
        if not (before or targets):
            return []
        ready: dict[str, int] = {}
        for model, count in targets.items():
            offers = self._offers_on(free)
            start = bisect_left(offers, (model,))
            for offer in offers[start : start + count]:
                if offer[0] == model:
                    ready[offer[-1]] = ready.get(offer[-1], 0) + 1
        resized, self._resized, self.ready = self._resized, False, ready
        if ready == before and not resized:
            return []
        more = {name: ready.get(name, 0) - before.get(name, 0) for name in before | ready}
        return [(name, resized or gpus < 0) for name, gpus in more.items() if resized or gpus]

    def _fade(self, now: float) -> float:
        return math.exp(min(0, self._asked_at - now) / DEMAND_WINDOW_S)

    def _targets(self, now: float) -> dict[str, int]:
        """How many GPUs of each model to keep ready. With no recent demand it is none."""
        if self.policy.ready != "demand":
            return self._models if self.policy.ready == "all" else {}
        if self._stranded_gpu_s < STRANDED_GPU_S and not self.policy.cores_per_gpu:
            return {}
        kept, targets = self._fade(now), {}
        for model, count in self._models.items():
            asked = self._asked.get(model, 0) * kept
            floor = min(_FLOOR, asked, max(1, count / _FLOOR_EVERY))
            wanted = (_FLOOR if self.policy.cores_per_gpu else floor) + _DEMAND_SHARE * asked
            if ready := round(min(wanted, max(_FLOOR, count * _MOST_SHARE), _MOST_READY)):
                targets[model] = ready
        return targets

    def _size_for(self, hardware: Hardware) -> tuple[int, int]:
        if not hardware.gpus or self.policy.ready == "none":
            return 0, 0
        even_cores = max(1, len(hardware.cores) // len(hardware.gpus))
        unseen = max(1, even_cores // 2)
        cores, memory_mib = self._typical or (unseen, unseen * self._memory_per_core_mib)
        cores = self.policy.cores_per_gpu or cores
        return min(cores, even_cores), min(memory_mib, hardware.memory_mib // len(hardware.gpus))

    def _offers_on(self, free: NodeIndex) -> list[_Offer]:
        if self._sorted is None:
            self._offers = {name: self._offers_of(each) for name, each in free.with_gpus.items()}
            self._sorted = sorted(offer for offers in self._offers.values() for offer in offers)
        else:
            for name in free.gpu_changes:
                for offer in self._offers.pop(name, ()):
                    del self._sorted[bisect_left(self._sorted, offer)]
                if resources := free.with_gpus.get(name):
                    self._offers[name] = self._offers_of(resources)
                    for offer in self._offers[name]:
                        insort(self._sorted, offer)
        free.gpu_changes.clear()
        return self._sorted

    def _offers_of(self, resources: FreeResources) -> list[_Offer]:
        cores, memory_mib = self.for_one_gpu(resources)
        # A borrower gives its cores back only if walltimes allow, so those do not make a GPU ready.
        lent = resources.evictable_cores
        have = min(
            (resources.cores + lent) / max(1, cores),
            (resources.memory_mib + resources.evictable_mib) / max(1, memory_mib),
        )
        models = [gpu.model for gpu in resources.hardware.gpus if gpu.uuid in resources.gpu_milli]
        count = resources.free_gpus
        # Unless the site has fixed the headroom, none is saved up for a GPU that lacks most.
        most = count if self.policy.cores_per_gpu else min(count, int(have + 0.5))
        return [
            (model, max(0, n - have), min(cores, max(0, n * cores - lent)), -count, resources.node)
            for n, model in enumerate(models[:most], 1)
        ]
