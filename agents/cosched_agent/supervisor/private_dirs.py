"""Gives a job its own /tmp, /var/tmp and /dev/shm, in a mount namespace and an IPC namespace.

The supervisor builds the namespaces, keeps a descriptor of each and returns to the node's own. The
script and every step enter them, so no mount is ever made on the node. The kernel frees the mounts,
the shared memory and the System V objects with the last process, even if the supervisor has died.
Only the folder on disk has to be removed.

Run as a program, it tries all this once, and prints why it failed.
"""

import json
import os
import stat
import sys
import time
from contextlib import ExitStack, suppress
from functools import cache, lru_cache

from cosched_agent.supervisor import kernel
from cosched_agent.supervisor.cgroups.job_cgroups import read, write
from cosched_agent.supervisor.owner import empty_tree, lock_folder
from cosched_agent.supervisor.plan import IN_MEMORY, RUNTIME_DIRS, SHM, PrivateDirsPlan, as_bytes

_OPEN_TO_ALL = 0o1777
_PIN = os.O_PATH | os.O_NOFOLLOW
_MQUEUE = "/dev/mqueue"
# A new IPC namespace starts with the kernel's limits, and not the site's.
_IPC_LIMITS = (
    *(f"kernel/{name}" for name in ("shmmax", "shmall", "shmmni", "sem")),
    *(f"kernel/{name}" for name in ("msgmax", "msgmnb", "msgmni")),
    *(f"fs/mqueue/{name}" for name in ("msg_max", "msgsize_max", "queues_max")),
)
# Each one is a mount, and users choose how many paths they name.
_MOST_ENTRIES = 100


def on_disk(root: str, folder: str) -> str:
    """Returns where the files of a job's private `folder` are kept."""
    return f"{root}/{folder.strip('/').replace('%', '%25').replace('/', '%2F')}"


class PrivateDirs:
    def __init__(self) -> None:
        # A descriptor of each of the job's namespaces, by its name in /proc/PID/ns.
        self.namespaces: dict[str, int] = {}
        self._lock: int | None = None

    def make_folders(self, root: str, folders: list[str]) -> None:
        """Makes `root`, which only root can enter, and in it a place for each private folder."""
        os.mkdir(root, 0o700)
        self._lock = lock_folder(root)
        for folder in set(folders).difference(IN_MEMORY):
            os.mkdir(store := on_disk(root, folder))
            os.chmod(store, _OPEN_TO_ALL)

    def make_namespaces(self, root: str, plan: PrivateDirsPlan, uid: int, shm_bytes: int) -> None:
        with_ipc = SHM in plan["folders"]
        kinds = ("mnt", "ipc") if with_ipc else ("mnt",)
        limits = _node_ipc_limits(int(time.monotonic())) if with_ipc else {}
        with ExitStack() as stack:
            for kind in kinds:
                stack.callback(os.close, own := _namespace(kind))
                stack.callback(kernel.setns, own)
            kernel.unshare(kernel.CLONE_NEWNS | kernel.CLONE_NEWIPC * with_ipc)
            # The node's later mounts, such as automounted homes, arrive here. Ours never leave.
            kernel.mount(None, "/", kernel.MS_REC | kernel.MS_SLAVE)
            _mount_folders(root, plan, uid, shm_bytes)
            if with_ipc and os.path.ismount(_MQUEUE):
                kernel.mount("mqueue", _MQUEUE, kernel.MS_NOSUID | kernel.MS_NODEV, "mqueue")
            for path, value in limits.items() - _new_ipc_limits() if limits else ():
                with suppress(OSError):  # /proc/sys is read-only in a container.
                    write(path, value)
            # As on the node, so that a container in the job gets those later mounts too.
            kernel.mount(None, "/", kernel.MS_REC | kernel.MS_SHARED)
            self.namespaces = {kind: _namespace(kind) for kind in kinds}

    def close(self) -> None:
        while self.namespaces:
            os.close(self.namespaces.popitem()[1])
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def remove(root: str) -> None:
    """Removes a job's folder on disk. Raises if any of it is left.

    Root does this, since a rootless container leaves files of other uids. That is safe because the
    job's processes are gone and nobody else can enter the folder.
    """
    try:
        status = os.lstat(root)
    except FileNotFoundError:
        return
    # Once a reboot has emptied /tmp, anyone may have put something else at this name.
    if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
        empty_tree(root)
        os.rmdir(root)


def _namespace(kind: str) -> int:
    return os.open(f"/proc/thread-self/ns/{kind}", os.O_RDONLY)


@lru_cache(maxsize=1)
def _node_ipc_limits(_second: int) -> dict[str, str]:
    """Call in the node's namespace. A stream of short jobs reads them once a second."""
    return _ipc_limits()


@cache
def _new_ipc_limits() -> frozenset[tuple[str, str]]:
    """Call in a namespace that has just been made."""
    return frozenset(_ipc_limits().items())


def _ipc_limits() -> dict[str, str]:
    limits = {}
    for name in _IPC_LIMITS:
        with suppress(OSError):
            limits[f"/proc/sys/{name}"] = read(f"/proc/sys/{name}")
    return limits


def _mount_folders(root: str, plan: PrivateDirsPlan, uid: int, shm_bytes: int) -> None:
    with ExitStack() as stack:

        def pin(path: str) -> int:
            stack.callback(os.close, descriptor := os.open(path, _PIN | os.O_DIRECTORY))
            return descriptor

        # All are opened first, since `root` may lie in a folder that is about to be covered.
        covered = {folder: pin(folder) for folder in plan["folders"]}
        stores = {each: pin(on_disk(root, each)) for each in covered if each not in IN_MEMORY}
        for folder, store in stores.items():
            kernel.mount(f"/proc/self/fd/{store}", folder, kernel.MS_BIND)
        for folder in covered.keys() & IN_MEMORY:
            options = f"mode={_OPEN_TO_ALL:o},size={shm_bytes}"
            kernel.mount("tmpfs", folder, kernel.MS_NOSUID | kernel.MS_NODEV, "tmpfs", options)
        wanted = [(path, {0, uid}) for path in plan["named"]]
        _keep_visible(covered, [*wanted, *((path, set()) for path in plan["needed"])])
        if RUNTIME_DIRS in covered:
            with suppress(FileExistsError):  # The job needs the node's.
                os.mkdir(own := f"{RUNTIME_DIRS}/{uid}", 0o700)
                os.chown(own, uid, -1)


def _keep_visible(covered: dict[str, int], wanted: list[tuple[str, set[int]]]) -> None:
    """Shows the node's /tmp/NAME in the job's /tmp, for each wanted path at or beneath it.

    Each path comes with the uids that may own /tmp/NAME, or with none if anyone may. Root goes no
    deeper than NAME and follows no link, so the job reaches only what its owner could on the node.
    """
    done: set[str] = set()
    while wanted and len(done) < _MOST_ENTRIES:
        text, owners = wanted.pop()
        path = os.fsdecode(as_bytes(text))
        folder = next((each for each in covered if path.startswith(f"{each}/")), None)
        if folder is None:
            continue
        name = path[len(folder) + 1 :].partition("/")[0]
        if name in ("", ".", "..") or (entry := f"{folder}/{name}") in done:
            continue
        try:
            pinned = os.open(name, _PIN, dir_fd=covered[folder])
        except (OSError, ValueError):
            continue
        try:
            try:
                status = os.fstat(pinned)
            except OSError:  # Such as a user's FUSE mount, which is closed to root.
                continue
            if owners and status.st_uid not in owners:
                continue
            done.add(entry)
            if stat.S_ISLNK(status.st_mode):
                os.symlink(target := os.readlink("", dir_fd=pinned), entry)
                reached = os.fsencode(os.path.normpath(os.path.join(folder, target)))
                wanted.append((reached.decode("latin-1"), owners))
                continue
            if stat.S_ISDIR(status.st_mode):
                os.mkdir(entry)
            else:
                os.mknod(entry)
            # Its owner may have just removed it, which must not count against the node.
            with suppress(FileNotFoundError):
                kernel.mount(f"/proc/self/fd/{pinned}", entry, kernel.MS_BIND | kernel.MS_REC)
        finally:
            os.close(pinned)


def main() -> None:
    root, folders = sys.argv[1], json.loads(sys.argv[2])
    trial, top = PrivateDirs(), os.stat("/")
    try:
        trial.make_folders(root, folders)
        trial.make_namespaces(root, PrivateDirsPlan(folders=folders, needed=[], named=[]), 0, 4096)
        if not os.path.samestat(top, os.stat("/")):
            print("the agent is in a chroot")
    except OSError as error:
        print(error)
    finally:
        trial.close()
        remove(root)


if __name__ == "__main__":
    main()
