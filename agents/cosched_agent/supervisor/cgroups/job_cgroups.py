"""Creates, changes and removes a job's cgroups, on v1, v2 or both. With none, calls do nothing."""

import os
from contextlib import suppress
from functools import cache, partial
from os.path import dirname
from typing import Literal

from cosched_agent.supervisor import kernel
from cosched_agent.supervisor.cgroups.device_filter import deny_devices
from cosched_agent.supervisor.plan import Feature, Limits, Parents

# "low" has a quarter of the normal weight. "idle" gets only the cycles that others leave.
Priority = Literal["normal", "low", "idle"]

# By cgroup version: the file, and the minimum, default and maximum weights.
_WEIGHTS = {1: ("cpu.shares", 2, 1024, 262_144), 2: ("cpu.weight", 1, 100, 10_000)}
_OF_A_NEW_GROUP: tuple[int, Priority] = 1, "normal"
# A group of these controllers has charges, peaks or rules that would carry over to another job.
_ACCOUNTING = {"memory", "devices", "cpuacct", "blkio", "hugetlb"}
# Enough for a rank on each core whose libraries each start a thread for every core of a large node.
_PROCESSES_A_JOB, _PROCESSES_A_CORE = 4096, 512


def read(path: str) -> str:
    return kernel.read_file(path).decode()


def read_counters(path: str) -> dict[str, int]:
    """Parses lines of a name and a number. Returns nothing if there is no such file."""
    try:
        words = read(path).split()
    except OSError:
        return {}
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def hide_from_oomd(folder: str) -> None:
    """Keeps systemd-oomd from killing a whole v2 group when a job is at its own limit."""
    with suppress(OSError):
        os.setxattr(folder, "user.oomd_omit", b"1")


def process_limit(limits: Limits) -> int:
    """Returns the job's limit on processes and threads: by default, at most half the kernel's."""
    usual = _PROCESSES_A_JOB + _PROCESSES_A_CORE * len(limits["cpus"])
    return limits["max_processes"] or min(usual, _kernel_process_limit() // 2)


def write(path: str, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)


class JobCgroups:
    def __init__(self, parents: Parents, name: str, earlier: "JobCgroups | None" = None) -> None:
        """Takes over any groups that `earlier` has kept for reuse."""
        self._groups: dict[Feature, tuple[int, str]] = {
            feature: (version, f"{parent}/{name}") for feature, (version, parent) in parents.items()
        }
        versions = {folder: version for version, folder in self._groups.values()}
        self._folders = list(versions)
        self.v1_groups = [folder for folder, version in versions.items() if version == 1]
        self.v2_group = next((folder for folder, version in versions.items() if version == 2), None)
        # Empty groups under an earlier job's name, by their parent.
        self._kept: dict[str, str] = earlier._kept if earlier else {}
        self._priority: tuple[int, Priority] | None = earlier._priority if earlier else None
        self._fit_for_reuse = False

    def enforces(self, feature: Feature) -> bool:
        return feature in self._groups

    def group(self, feature: Feature) -> tuple[int, str] | None:
        """Returns the cgroup version and the folder for this feature."""
        return self._groups.get(feature)

    def create(self, limits: Limits) -> None:
        reused = {folder for folder in self._folders if self._make(folder)}
        for feature, (version, folder) in self._groups.items():
            if feature == "cpuset":
                if version == 1 and folder not in reused:
                    write(f"{folder}/cpuset.mems", read(f"{dirname(folder)}/cpuset.mems"))
                self.set_cpus(limits["cpus"])
            elif feature == "memory":
                _limit_memory(version, folder, limits["memory_bytes"])
            elif feature == "devices" and limits["denied_devices"]:
                _limit_devices(version, folder, limits["denied_devices"])
            elif feature == "pids":
                write(f"{folder}/pids.max", process_limit(limits))
            elif feature == "cpu" and folder not in reused:
                self._priority = _OF_A_NEW_GROUP
        self.set_priority(len(limits["cpus"]), "idle" if limits["filling"] else "normal")
        self._fit_for_reuse = True

    def entering(self, *, in_v2_group: bool) -> list[kernel.Call]:
        """Returns the calls that move a process with one thread into the cgroups.

        Moving a whole process waits some 10 ms for an RCU grace period. On v1 a thread that moves
        itself does not, and on v2 a process can be born inside.
        """
        files = [f"{folder}/tasks" for folder in self.v1_groups]
        if self.v2_group and not in_v2_group:
            files.append(f"{self.v2_group}/cgroup.procs")
        return [partial(write, file, 0) for file in files]

    def adopt(self, pid: int) -> None:
        for folder in self._folders:
            write(f"{folder}/cgroup.procs", pid)

    def pids(self) -> set[int]:
        pids: set[int] = set()
        for top in self._folders[:1]:
            for folder in _subtree(top):
                with suppress(OSError):
                    pids.update(map(int, read(f"{folder}/cgroup.procs").split()))
        return pids - {0}

    def set_frozen(self, frozen: bool) -> None:
        self._fit_for_reuse = False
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
            write(f"{self._groups['cpuset'][1]}/cpuset.cpus", ",".join(map(str, cpus)))

    def set_priority(self, cpus: int, priority: Priority) -> None:
        """Sets the job's CPU weight, in proportion to its number of CPUs.

        The kernel spreads a group's weight over its busy CPUs. With a fixed weight, a wide job
        would hold each core with little more weight than a filler has.
        """
        if "cpu" not in self._groups or self._priority == (cpus, priority):
            return
        self._priority = None
        version, folder = self._groups["cpu"]
        name, least, for_one, most = _WEIGHTS[version]
        # Linux before 5.15 has no idle groups; there the least weight does as well.
        can_idle = os.path.exists(f"{folder}/cpu.idle")
        idle = priority == "idle"
        if can_idle:
            write(f"{folder}/cpu.idle", int(idle))
        if not (idle and can_idle):
            weight = min(most, cpus * for_one) // (4 if priority == "low" else 1)
            write(f"{folder}/{name}", least if idle else weight)
        self._priority = cpus, priority

    def refused_a_fork(self) -> bool:
        if "pids" not in self._groups:
            return False
        refused = bool(read_counters(f"{self._groups['pids'][1]}/pids.events").get("max"))
        # The count would carry over to the next job.
        self._fit_for_reuse &= not refused
        return refused

    def peak_memory_bytes(self) -> int | None:
        """Returns None on cgroup v2 before Linux 5.19, which records no peak."""
        version, folder = self._groups["memory"]
        name = "memory.max_usage_in_bytes" if version == 1 else "memory.peak"
        try:
            return int(read(f"{folder}/{name}"))
        except OSError:
            return None

    def remove(self, *, keep_reusable: bool = False) -> None:
        """Removes the cgroups. Raises while a process is still inside.

        A v1 group that holds only settings can be kept, since renaming it is far cheaper.
        """
        for folder in self._folders:
            if keep_reusable and self._is_reusable(folder):
                self._kept[dirname(folder)] = folder
            else:
                _remove(folder)
        while self._kept and not keep_reusable:
            _remove(self._kept.popitem()[1])

    def _is_reusable(self, folder: str) -> bool:
        return (
            self._fit_for_reuse
            and folder != self.v2_group
            and not _keeps_accounts(dirname(folder))
            and _subtree(folder) == [folder]
        )

    def _make(self, folder: str) -> bool:
        """Creates the group, or renames a kept one. Returns whether it reused one."""
        if kept := self._kept.pop(dirname(folder), None):
            with suppress(FileNotFoundError):
                os.rename(kept, folder)
                return True
        os.mkdir(folder)
        return False


def _remove(top: str) -> None:
    try:
        os.rmdir(top)
    except OSError:
        for folder in _subtree(top):
            with suppress(FileNotFoundError):
                os.rmdir(folder)


def _subtree(top: str) -> list[str]:
    """Lists a group and those inside it, deepest first. A group with two links has none."""
    with suppress(OSError):
        if os.stat(top).st_nlink == 2:
            return [top]
    return [folder for folder, _, _ in os.walk(top, topdown=False)]


@cache
def _kernel_process_limit() -> int:
    try:
        return min(int(read(f"/proc/sys/kernel/{name}")) for name in ("pid_max", "threads-max"))
    except OSError:
        return 32_768


@cache
def _keeps_accounts(parent: str) -> bool:
    """Whether this hierarchy has an accounting controller, as cpu's often has cpuacct."""
    return any(name.partition(".")[0] in _ACCOUNTING for name in os.listdir(parent))


def _limit_memory(version: int, folder: str, limit_bytes: int) -> None:
    """Limits memory, and swap where the kernel accounts for it, or the job would just swap."""
    if version == 1:
        write(f"{folder}/memory.limit_in_bytes", limit_bytes)
        optional = {"memory.memsw.limit_in_bytes": limit_bytes, "memory.swappiness": 0}
    else:
        write(f"{folder}/memory.max", limit_bytes)
        optional = {"memory.swap.max": 0}
        hide_from_oomd(folder)
    for name, value in optional.items():
        with suppress(OSError):
            write(f"{folder}/{name}", value)


def _limit_devices(version: int, folder: str, denied: list[tuple[str, int, int]]) -> None:
    if version == 2:
        deny_devices(folder, denied)
        return
    for kind, major, minor in denied:
        write(f"{folder}/devices.deny", f"{kind} {major}:{minor} rwm")
