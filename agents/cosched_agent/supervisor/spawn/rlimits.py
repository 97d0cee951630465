"""Sets a job's soft resource limits: the submitter's, within this node's hard limits."""

import resource
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

# By resource, the soft and the hard limit.
Rlimits = dict[int, tuple[int, int]]

_UNLIMITED = resource.RLIM_INFINITY
# The lowest limits that the supervisor can set on itself for a moment. It accepts none on its
# memory, CPU time or file size.
_SUPERVISOR_MINIMUM = {
    resource.RLIMIT_CORE: 0,
    resource.RLIMIT_MEMLOCK: 0,
    resource.RLIMIT_NPROC: 0,
    resource.RLIMIT_RSS: 0,
    resource.RLIMIT_NOFILE: 128,
    resource.RLIMIT_STACK: 1 << 20,
}
# Each running step holds a descriptor of the supervisor's.
_FILES_FOR_STEPS = 65_536


@cache
def ordinary(kind: int) -> tuple[int, int]:
    """Returns the supervisor's original limit. If that changes, it takes no more jobs."""
    return resource.getrlimit(kind)


def for_job(soft_limits: Mapping[str, int]) -> tuple[Rlimits, list[str]]:
    """Returns the limits that differ from the supervisor's, and a warning for each that is cut."""
    limits, warnings = {}, []
    for name, wanted in soft_limits.items():
        if (kind := getattr(resource, f"RLIMIT_{name}", None)) is None:
            warnings.append(f"this node has no limit called {name}")
            continue
        usual, hard = ordinary(kind)
        soft = wanted if 0 <= wanted < 1 << 63 else _UNLIMITED
        if hard != _UNLIMITED and not 0 <= soft <= hard:
            asked = "unlimited" if soft == _UNLIMITED else soft
            warnings.append(
                f"its {name} limit is {hard}, the node's hard limit, and not {asked} as submitted"
            )
            soft = hard
        if soft != usual:
            limits[kind] = soft, hard
    return limits, warnings


def raise_file_limit(limits: Rlimits) -> Rlimits:
    """Lets the supervisor open more files. Returns `limits`, with what undoes that in a step."""
    soft, hard = usual = ordinary(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _FILES_FOR_STEPS)), hard))
    return {resource.RLIMIT_NOFILE: usual} | limits


def supervisor_can_apply(limits: Rlimits) -> bool:
    """Whether the supervisor can take them itself, for a child of posix_spawn to inherit."""
    return all(
        soft == _UNLIMITED or (kind in _SUPERVISOR_MINIMUM and soft >= _SUPERVISOR_MINIMUM[kind])
        for kind, (soft, _) in limits.items()
    )


def apply(limits: Rlimits) -> None:
    for kind, pair in limits.items():
        resource.setrlimit(kind, pair)


def restore(limits: Rlimits) -> None:
    for kind in limits:
        # If someone has lowered the hard limit meanwhile, this supervisor takes no other job.
        with suppress(OSError, ValueError):
            resource.setrlimit(kind, ordinary(kind))
