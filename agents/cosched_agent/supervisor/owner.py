"""A job's owner, and the file operations that run with the owner's privileges."""

import errno
import fcntl
import os
import pwd
import signal
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from cosched_agent.supervisor import kernel
from cosched_agent.supervisor.cgroups.job_cgroups import write

LOG_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY


class LaunchError(Exception):
    """A failed launch. `cause` is "user_fault" or "node_fault", and `stage` is as in `Exit`."""

    def __init__(self, cause: str, message: str, stage: str = "") -> None:
        super().__init__(message)
        self.cause = cause
        self.stage = stage


class Owner(NamedTuple):
    uid: int
    gid: int
    groups: list[int]
    name: str
    home: str
    shell: str

    @classmethod
    def of(cls, uid: int) -> "Owner":
        """Looks the user up, blocking as long as the name service does."""
        try:
            entry = pwd.getpwuid(uid)
        except KeyError:
            return cls.unnamed(uid)
        # The agent's own user keeps the groups that it has.
        own = uid == os.geteuid()
        gid = os.getegid() if own else entry.pw_gid
        groups = [] if own else kernel.group_list(entry.pw_name, gid)
        return cls(uid, gid, groups, entry.pw_name, entry.pw_dir, entry.pw_shell)

    @classmethod
    def unnamed(cls, uid: int) -> "Owner":
        """Returns an owner for a uid with no name, as the agent's may be in a container."""
        gid = os.getegid() if uid == os.geteuid() else 65_534
        return cls(uid, gid, [], str(uid), "/", "/bin/sh")

    @property
    def is_agent(self) -> bool:
        """Whether it has the agent's own user and primary group."""
        return self.uid == os.geteuid() and self.gid == os.getegid()

    def becoming(self, *, for_now: bool = False) -> Iterator[kernel.Call]:
        """Yields the calls that take the owner's identity. `for_now` keeps root as saved uid."""
        if self.is_agent:
            return
        if os.geteuid() != self.uid:
            yield partial(os.setgroups, self.groups)
        yield partial(os.setresgid, self.gid, self.gid, self.gid)
        yield partial(os.setresuid, self.uid, self.uid, 0 if for_now else self.uid)

    def give(self, path: str) -> None:
        if not self.is_agent:
            os.chown(path, self.uid, self.gid, follow_symlinks=False)

    def run(self, action: Callable[[], object], timeout_s: float) -> None:
        """Runs `action` as the owner, in a child that is killed if it hangs or is stopped."""
        try:
            child = os.fork()
        except OSError:
            return
        if not child:
            try:
                for call in (*leaving_supervisor(), *self.becoming(), action):
                    call()
            finally:
                os._exit(0)
        deadline, pause_s = time.monotonic() + timeout_s, 0.0005
        while time.monotonic() <= deadline:
            changed, status = os.waitpid(child, os.WNOHANG | os.WUNTRACED)
            if changed and os.WIFSTOPPED(status):
                break
            if changed:
                return
            time.sleep(pause_s := min(0.1, 2 * pause_s))
        os.kill(child, signal.SIGKILL)

    def make_folder(self, path: str, links: dict[str, str]) -> None:
        """Makes the owner's folder, by descriptor, since others may rename things above it."""
        os.mkdir(path, 0o700)
        if not (giving := not self.is_agent) and not links:
            return
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if giving and (os.fstat(folder).st_uid != os.geteuid() or os.listdir(folder)):
                raise OSError(f"{path} was replaced while it was being made")
            for link, target in links.items():
                os.symlink(target, os.path.basename(link), dir_fd=folder)
            if giving:
                os.fchown(folder, self.uid, self.gid)
        finally:
            os.close(folder)

    def remove_tree(self, path: str) -> None:
        """Removes a folder's contents as the owner, then the folder. Raises if any is left."""
        try:
            os.rmdir(path)
        except FileNotFoundError:
            pass
        except NotADirectoryError:
            os.unlink(path)
        except OSError:
            self.run(lambda: empty_tree(path), timeout_s=600)
            with suppress(FileNotFoundError):
                os.rmdir(path)


def lock_folder(path: str) -> int | None:
    """Locks a folder, so that systemd-tmpfiles spares its files while the descriptor is open."""
    try:
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(folder)
        return None  # Another process holds it for now, so the caller tries again.
    except OSError:
        pass
    return folder


def leaving_supervisor(*keep: int) -> Iterator[kernel.Call]:
    """Yields the calls by which a child drops OOM protection and all descriptors but `keep`."""
    yield partial(signal.set_wakeup_fd, -1)
    # A user's path could otherwise reach the agent's log, through /dev/stdout. A supervisor's
    # input is /dev/null, open for writing too.
    yield partial(os.dup2, 0, 1)
    yield partial(os.dup2, 0, 2)
    first = 3
    for kept in (*sorted(keep), os.sysconf("SC_OPEN_MAX")):
        yield partial(os.closerange, first, kept)
        first = kept + 1
    yield _drop_oom_protection


def _drop_oom_protection() -> None:
    """The agent's unit shields it from the OOM killer. A user's process must not inherit that."""
    try:
        write("/proc/self/oom_score_adj", 0)
    except OSError:
        return


def open_log(path: bytes, *, truncate: bool) -> int:
    """Opens a job's log. Call as the owner. A FIFO with no reader is an error, not a wait."""
    descriptor = os.open(path, LOG_FLAGS | os.O_NONBLOCK | (os.O_TRUNC if truncate else 0), 0o666)
    os.set_blocking(descriptor, True)
    return descriptor


def empty_tree(top: str) -> None:
    """Empties a tree, following no link and entering no mount.

    It has one folder open at a time, so depth costs no stack, descriptors or path.
    """
    here, status = _open_folder(top, None)
    try:
        stack = [(top, status, _remove_files(here))]
        while len(stack) > 1 or stack[0][2]:
            name, _, folders = stack[-1]
            if folders:
                try:
                    there, status = _open_folder(inner := folders.pop(), here)
                except OSError:
                    continue
                os.close(here)
                here = there
                stack.append((inner, status, _remove_files(here)))
            else:
                stack.pop()
                there = os.open("..", os.O_RDONLY, dir_fd=here)
                os.close(here)
                here = there
                # If the folder was moved meanwhile, its parent is no longer part of the tree.
                if not os.path.samestat(os.fstat(here), stack[-1][1]):
                    return
                with suppress(OSError):
                    os.rmdir(name, dir_fd=here)
    finally:
        os.close(here)


def _open_folder(name: str, parent: int | None) -> tuple[int, os.stat_result]:
    """Opens a folder and makes it writable: jobs leave read-only ones, such as Go's cache."""
    pinned = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        status = os.fstat(pinned)
        if ~status.st_mode & stat.S_IRWXU:
            with suppress(OSError):
                os.chmod(f"/proc/self/fd/{pinned}", stat.S_IRWXU)
        return os.open(".", os.O_RDONLY, dir_fd=pinned), status
    finally:
        os.close(pinned)


def _remove_files(folder: int) -> list[str]:
    """Removes a folder's files and empty subfolders, and returns the names of the others."""
    folders = []
    for name in os.listdir(folder):
        try:
            try:
                os.unlink(name, dir_fd=folder)
            except IsADirectoryError:
                os.rmdir(name, dir_fd=folder)
        except OSError as error:
            # A mount point gives EBUSY instead.
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                folders.append(name)
    return folders
