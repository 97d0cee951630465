"""The cores and memory that this process may hand out."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import psutil

from cosched.core.hardware import Core

_CPU_ID_LIMIT = 65_536
_CPU_RANGE = re.compile(r"([0-9]+)(?:-([0-9]+))?")


def parse_cpu_list(text: str) -> list[int]:
    """The sorted, distinct ids in a list such as "0-3,8". A blank list is empty."""
    if not text.strip():
        return []
    cpus: set[int] = set()
    for part in text.split(","):
        match = _CPU_RANGE.fullmatch(part.strip())
        if match is None:
            raise ValueError(f"{text.strip()!r} is not a list of CPUs such as 0-3,8")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise ValueError(f"the CPU range {match[0]} runs backwards")
        if last >= _CPU_ID_LIMIT:
            raise ValueError(f"CPU {last} is too high: ids end at {_CPU_ID_LIMIT - 1}")
        cpus.update(range(first, last + 1))
    return sorted(cpus)


def find_cores(allowed: Iterable[int], sysfs: Path = Path("/sys")) -> tuple[Core, ...]:
    """The CPUs in `allowed`, by id. Where sysfs is silent, a CPU is a whole core on node 0."""
    system = sysfs / "devices/system"
    numa_of = {
        cpu: int(node.name.removeprefix("node"))
        for node in system.glob("node/node[0-9]*")
        for cpu in _read_cpu_list(node / "cpulist")
    }
    cores = []
    for cpu in sorted(set(allowed)):
        # core_id will not do: it repeats on every socket.
        folder = system / f"cpu/cpu{cpu}/topology"
        siblings = _read_cpu_list(folder / "core_cpus_list") or _read_cpu_list(
            folder / "thread_siblings_list"
        )
        cores.append(Core(id=cpu, physical=min([cpu, *siblings]), numa=numa_of.get(cpu, 0)))
    return tuple(cores)


def find_memory_mib(proc: Path = Path("/proc")) -> int:
    """The host's memory, or the tightest cgroup limit on this process if that is less."""
    limits_bytes = [psutil.virtual_memory().total]
    for group in _memory_groups(proc):
        values = [_read(group / "memory.max"), _read(group / "memory.limit_in_bytes")]
        # On v1 this also covers the ancestors that a container's mount hides.
        values += re.findall(
            r"^hierarchical_memory_limit (\d+)$", _read(group / "memory.stat"), re.MULTILINE
        )
        limits_bytes += [int(value) for value in values if value.isdecimal()]
    return max(1, min(limits_bytes) >> 20)


def _memory_groups(proc: Path) -> Iterator[Path]:
    """The folders of this process's memory cgroup and of its visible ancestors."""
    own: dict[str, PurePosixPath] = {}
    for controllers, path in re.findall(
        r"^\d+:([^:]*):(.*)$", _read(proc / "self/cgroup"), re.MULTILINE
    ):
        if not controllers:
            own["cgroup2"] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            own["cgroup"] = PurePosixPath(path)

    for root, mount_point, kind, options in re.findall(
        r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$",
        _read(proc / "self/mountinfo"),
        re.MULTILINE,
    ):
        if kind not in own or (kind == "cgroup" and "memory" not in options.split(",")):
            continue
        # A container often mounts only its own subtree, while the path still starts at the top.
        subtree = _unescape(root)
        if not own[kind].is_relative_to(subtree):
            continue
        relative = own[kind].relative_to(subtree)
        # ".." means that the process sits outside its cgroup namespace, so not under this mount.
        if ".." not in relative.parts:
            for group in (relative, *relative.parents):
                yield Path(_unescape(mount_point), group)


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read_cpu_list(path: Path) -> list[int]:
    try:
        return parse_cpu_list(_read(path))
    except ValueError:
        return []


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
