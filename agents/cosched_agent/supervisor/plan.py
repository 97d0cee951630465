"""The plan that the agent sends a supervisor, and the records that a supervisor leaves on disk.

A supervisor may outlive an upgrade of the agent, so these are JSON and only ever gain keys.
Bytes travel as Latin-1 text, which maps each byte to one character whatever the locale.
"""

import json
import os
from typing import Any, Literal, NotRequired, TypedDict

CONTROL = "control"
CLAIM = "claim"
EXIT = "exit"
LEADER = "leader"
SCRIPT = "script"
PROGRESS = "progress"
# The job's variables, for steps and logins that start from outside it.
VARIABLES = "variables"
# The seconds that the job has been frozen, for anyone to read. Missing means none.
FROZEN_S = "frozen_s"
# What `cosched run` calls its process. It passes signals on to its tasks.
STEP_PROCESS_NAME = b"cosched-run"
# Holds the cgroups' name in a job's environment, to find its processes on a node without cgroups.
MARKER = "COSCHED_PARTITION"
THREADS = "COSCHED_THREADS_PER_RANK"
# How long a user lookup may take, and the job's first process until its exec.
LAUNCH_TIMEOUT_S = 60
# As a private folder it is in memory, and brings private System V objects and message queues.
SHM = "/dev/shm"
# As a private folder it is in memory too, and has an empty folder for the owner. That hides the
# owner's `systemd --user`, to which Podman and others would move their processes out of the job.
RUNTIME_DIRS = "/run/user"
IN_MEMORY = (SHM, RUNTIME_DIRS)

Feature = Literal["cpuset", "memory", "devices", "freezer", "cpu", "pids"]
# For each feature in use, the cgroup version and the directory that jobs' groups are made in.
Parents = dict[Feature, tuple[int, str]]


class Hook(TypedDict):
    path: str
    timeout_s: int
    environment: dict[str, str]


class Claim(TypedDict):
    """The first record that an attempt writes. It has all that cleaning up needs."""

    # The name of the job's cgroups.
    partition: str
    parents: Parents
    # The job's TMPDIR, as the node sees it.
    tmpdir: str
    uid: int
    # As in the plan.
    owner: NotRequired[list[Any]]
    epilog: NotRequired[Hook]
    # For a job under MPS: the control program, and its daemon's pipe directory.
    mps: NotRequired[tuple[str, str]]
    # The folder that holds the files of the job's private folders, if it has any.
    private_root: NotRequired[str]
    # The device file of the job's IMEX channel, with its major and minor numbers.
    imex_channel: NotRequired[tuple[str, int, int]]


class PrivateDirsPlan(TypedDict):
    folders: list[str]
    # Paths in those folders that stay the node's. A named one must be the job's owner's or root's.
    needed: list[str]
    named: list[str]


class Limits(TypedDict):
    cpus: list[int]
    memory_bytes: int
    # Processes and threads together. None is the node's default for a job of this size.
    max_processes: int | None
    # As "c" or "b", major, minor.
    denied_devices: list[tuple[str, int, int]]
    # It gets only the cycles that other jobs leave.
    filling: bool


class Plan(TypedDict):
    claim: Claim
    limits: Limits
    private_dirs: NotRequired[PrivateDirsPlan]
    # The job's TMPDIR as the job sees it, if that is not the claim's.
    tmpdir: NotRequired[str]
    label: str
    user: str
    # The fields of its `Owner`, or else the cause and the reason of the lookup's failure.
    owner: NotRequired[list[Any]]
    lookup_failure: NotRequired[tuple[str, str]]
    # The job's `LiveAttempt`, which is sent to each agent that connects.
    brief: dict[str, Any]
    prolog: Hook | None
    # Whether this is the batch host, where the script runs. Other nodes only run steps.
    head: bool
    script: str | None
    argv: list[str]
    # The words before the script's command line that start it in its container.
    container: NotRequired[list[str]]
    shell: str | None
    login: bool
    environment: dict[str, str]
    # These describe this node, so they also replace a step's own.
    node_variables: dict[str, str]
    # TMPDIR and OMP_NUM_THREADS. They replace a step's own only where the user has not set them.
    node_defaults: NotRequired[dict[str, str]]
    # Written into the attempt's folder, for the job to read.
    files: dict[str, str]
    # Symbolic links to make in TMPDIR: each one's path, and its target.
    links: dict[str, str]
    umask: int
    # Soft limits and the primary group, as in `cosched.model.payload.Payload`.
    soft_limits: dict[str, int]
    gid: int | None
    # What the job asked for and did not get, for the top of its log.
    warnings: list[str]
    # More warnings, found on this node and unknown to the daemon.
    node_warnings: NotRequired[list[str]]
    workdir: str
    stdin: str | None
    stdout: str
    stderr: str
    truncate: bool
    make_log_folders: bool
    walltime_s: int | None
    # The signal, how long before the end, and its target.
    warning: tuple[int, int, str] | None
    grace_s: int
    # How the job's dialect asks for memory, such as "--mem".
    memory_option: NotRequired[str]
    # On the clock of `permit.uptime_s`. Without it, the permit never runs out.
    permit_until: NotRequired[float]
    # For a warm-up, which is not in the spool, so that no later agent would stop it.
    ends_with_agent: NotRequired[bool]
    launch_timeout_s: NotRequired[float]


class Exit(TypedDict):
    cause: str
    exit_code: int | None
    message: str
    cpu_s: float
    peak_memory_mib: int
    ended_at: float
    fault: str
    # Where a launch failed, as in `cosched.model.attempt.Ending`.
    stage: NotRequired[str]
    # Sentences for `why`, about limits that the job hit.
    notes: NotRequired[list[str]]


def as_text(data: bytes) -> str:
    return data.decode("latin-1")


def as_bytes(text: str) -> bytes:
    return text.encode("latin-1")


def as_environment(variables: dict[str, str]) -> dict[bytes, bytes]:
    return {name.encode("latin-1"): value.encode("latin-1") for name, value in variables.items()}


def read_record(path: str) -> Any:
    """Reads a JSON record. Returns None if it is missing, or was cut short by a crash."""
    try:
        with open(path, "rb") as file:
            return json.load(file)
    except (FileNotFoundError, ValueError):
        return None


def write_file(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def create_file(path: str, text: str, mode: int, *, replace: bool = False) -> str:
    """Writes a new file and returns its path. Without `replace`, it must not exist."""
    file = os.open(path, os.O_WRONLY | os.O_CREAT | (os.O_TRUNC if replace else os.O_EXCL), mode)
    try:
        write_file(file, as_bytes(text))
    finally:
        os.close(file)
    return path
