"""Jobs that could start, grouped by request so that one failed placement rules out all alike."""

import heapq
from collections.abc import Iterator

from cosched.core.job import Job
from cosched.core.request import Request

_Entry = tuple[int, int, Job]


class Queue:
    def __init__(self) -> None:
        self._heaps: dict[Request, list[_Entry]] = {}
        self._members: set[int] = set()
        # The shapes that have not failed to fit since capacity last grew.
        self._awake: set[Request] = set()

    @property
    def restless(self) -> bool:
        """Whether a scheduling pass might start something."""
        return bool(self._awake)

    def offer(self, job: Job) -> None:
        """Call whenever a job may have become able to start. One that cannot drops out lazily."""
        if job.number in self._members or job.next_to_start() is None:
            return
        shape = job.spec.request
        if shape not in self._heaps:
            self._heaps[shape] = []
            self._awake.add(shape)
        self._members.add(job.number)
        heapq.heappush(self._heaps[shape], (-job.spec.priority, job.number, job))

    def wake(self) -> None:
        self._awake = set(self._heaps)

    def sleep(self, shape: Request) -> None:
        self._awake.discard(shape)

    def in_order(self) -> Iterator[Job]:
        """Jobs by priority, then age. A job repeats until it cannot start or its shape sleeps."""
        heads = [self._heaps[shape][0] for shape in self._awake]
        heapq.heapify(heads)
        while heads:
            *_, job = heapq.heappop(heads)
            shape = job.spec.request
            heap = self._heaps[shape]
            if job.next_to_start() is not None:
                yield job
            else:
                heapq.heappop(heap)
                self._members.remove(job.number)
            if not heap:
                del self._heaps[shape]
                self._awake.discard(shape)
            elif shape in self._awake:
                heapq.heappush(heads, heap[0])
