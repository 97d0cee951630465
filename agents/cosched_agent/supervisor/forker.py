"""Forks supervisors. It is small, warm and single-threaded, which the agent is not.

Each request is an attempt's folder and its listening socket. It ends when the agent does.
"""

import gc
import os
import signal
import socket
import sys
import traceback

from cosched_agent.supervisor import cleanup, kernel
from cosched_agent.supervisor.attempt import Attempt
from cosched_agent.supervisor.control import Control


def supervise(folder: str, listener: socket.socket) -> None:
    os.setsid()
    listener.set_inheritable(False)
    kernel.set_process_name(b"cosched-super")
    control = Control(listener)
    if messages := control.first_messages():
        if "plan" in messages[0]:
            Attempt(control, folder, messages[0]["plan"]).run(messages[1:])
        else:
            cleanup.sweep(control, folder)


def main() -> None:
    requests = socket.socket(fileno=int(sys.argv[1]))
    os.chdir("/")
    os.umask(0o022)
    # The kernel then reaps the supervisors.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # A collection would write to every object's page, and so copy it for each supervisor.
    gc.freeze()
    while True:
        folder, descriptors, _, _ = socket.recv_fds(requests, 8192, 1)
        if not folder:
            return
        if not os.fork():
            try:
                requests.close()
                supervise(os.fsdecode(folder), socket.socket(fileno=descriptors[0]))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.close(descriptors[0])


if __name__ == "__main__":
    main()
