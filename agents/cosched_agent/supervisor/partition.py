"""A job's cgroups, on v1, v2 or a mixture. With no parents, it has none and every call is idle."""

import os
from contextlib import suppress

from cosched_agent.supervisor.device_filter import deny_devices
from cosched_agent.supervisor.plan import Feature, Limits, Parents

# By cgroup version: the file, and the weights that are least, one task's and most.
_WEIGHTS = {1: ("cpu.shares", 2, 1024, 262_144), 2: ("cpu.weight", 1, 100, 10_000)}


def read(path: str) -> str:
    with open(path) as file:
        return file.read()


def write(path: str, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)


class Partition:
    def __init__(self, parents: Parents, name: str) -> None:
        self._groups: dict[Feature, tuple[int, str]] = {
            feature: (version, f"{parent}/{name}") for feature, (version, parent) in parents.items()
        }
        self._folders = list(dict.fromkeys(folder for _, folder in self._groups.values()))

    def enforces(self, feature: Feature) -> bool:
        return feature in self._groups

    def create(self, limits: Limits) -> None:
        for folder in self._folders:
            os.mkdir(folder)
        for feature, (version, folder) in self._groups.items():
            if feature == "cpuset":
                _limit_cpus(version, folder, limits["cpus"])
            elif feature == "memory":
                _limit_memory(version, folder, limits["memory_bytes"])
            elif feature == "devices" and limits["denied_devices"]:
                _limit_devices(version, folder, limits["denied_devices"])
        self.set_priority(len(limits["cpus"]), filling=limits["filling"])

    def enter(self) -> None:
        """Move the calling process in."""
        for folder in self._folders:
            write(f"{folder}/cgroup.procs", 0)

    def pids(self) -> set[int]:
        pids: set[int] = set()
        for top in self._folders[:1]:
            for folder, _, _ in os.walk(top):
                with suppress(OSError):
                    pids.update(map(int, read(f"{folder}/cgroup.procs").split()))
        return pids - {0}

    def set_frozen(self, frozen: bool) -> None:
        if "freezer" in self._groups:
            version, folder = self._groups["freezer"]
            with suppress(OSError):
                if version == 1:
                    write(f"{folder}/freezer.state", "FROZEN" if frozen else "THAWED")
                else:
                    write(f"{folder}/cgroup.freeze", int(frozen))

    def is_frozen(self) -> bool:
        version, folder = self._groups["freezer"]
        if version == 1:
            return read(f"{folder}/freezer.state").strip() == "FROZEN"
        return "frozen 1" in read(f"{folder}/cgroup.events")

    def set_cpus(self, cpus: list[int]) -> None:
        if "cpuset" in self._groups:
            _limit_cpus(*self._groups["cpuset"], cpus)

    def set_priority(self, cpus: int, *, filling: bool) -> None:
        """The kernel spreads a group's weight over its busy CPUs, so it grows with their number.

        Otherwise a wide job would hold each core with little more weight than a filler has.
        """
        if "cpu" not in self._groups:
            return
        version, folder = self._groups["cpu"]
        name, least, for_one, most = _WEIGHTS[version]
        # Linux before 5.15 has no idle groups; there the least weight does as well.
        can_idle = os.path.exists(f"{folder}/cpu.idle")
        if can_idle:
            write(f"{folder}/cpu.idle", int(filling))
        if not (filling and can_idle):
            write(f"{folder}/{name}", least if filling else min(most, cpus * for_one))

    def oom_killed(self) -> bool:
        events = self._read_memory("memory.oom_control", "memory.events").splitlines()
        return any(line.startswith("oom_kill ") and line != "oom_kill 0" for line in events)

    def peak_memory_bytes(self) -> int | None:
        peak = self._read_memory("memory.max_usage_in_bytes", "memory.peak")
        return int(peak) if peak else None

    def remove(self) -> None:
        """Raises while a process is still inside."""
        for top in self._folders:
            for folder, _, _ in os.walk(top, topdown=False):
                with suppress(FileNotFoundError):
                    os.rmdir(folder)

    def _read_memory(self, v1_name: str, v2_name: str) -> str:
        if "memory" in self._groups:
            version, folder = self._groups["memory"]
            with suppress(OSError):
                return read(f"{folder}/{v1_name if version == 1 else v2_name}")
        return ""


def _limit_cpus(version: int, folder: str, cpus: list[int]) -> None:
    if version == 1:
        write(f"{folder}/cpuset.mems", read(f"{os.path.dirname(folder)}/cpuset.mems"))
    write(f"{folder}/cpuset.cpus", ",".join(map(str, cpus)))


def _limit_memory(version: int, folder: str, limit_bytes: int) -> None:
    """Swap is closed off too, where the kernel accounts for it, or the limit would not bite."""
    if version == 1:
        write(f"{folder}/memory.limit_in_bytes", limit_bytes)
        optional = {"memory.memsw.limit_in_bytes": limit_bytes, "memory.swappiness": 0}
    else:
        write(f"{folder}/memory.max", limit_bytes)
        optional = {"memory.swap.max": 0, "memory.oom.group": 1}
    for name, value in optional.items():
        with suppress(OSError):
            write(f"{folder}/{name}", value)


def _limit_devices(version: int, folder: str, denied: list[tuple[str, int, int]]) -> None:
    if version == 2:
        deny_devices(folder, denied)
        return
    for kind, major, minor in denied:
        write(f"{folder}/devices.deny", f"{kind} {major}:{minor} rwm")
