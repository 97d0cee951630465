"""Runs several policies on one trace, each in a process of its own."""

import multiprocessing
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from cosched.core.errors import CoschedError
from cosched.simulate import engine
from cosched.simulate.figures import Figures, measure
from cosched.simulate.progress import Report, throttled
from cosched.simulate.trace import Trace


def compare(trace: Trace, policies: Sequence[str], report: Report) -> list[Figures]:
    waiting = list(policies)
    running: dict[Connection, tuple[str, BaseProcess]] = {}
    results: dict[str, Figures] = {}
    try:
        while waiting or running:
            while waiting and len(running) < len(os.sched_getaffinity(0)):
                policy = waiting.pop(0)
                pipe, process = _start(trace, policy)
                running[pipe] = policy, process
            ready = wait(list(running))
            for pipe in [pipe for pipe in running if pipe in ready]:
                policy, process = running[pipe]
                message = _receive(pipe, policy)
                if isinstance(message, int):
                    report(policy, message)
                    continue
                results[policy] = message
                report(policy, len(trace.jobs))
                process.join()
                pipe.close()
                del running[pipe]
    finally:
        for pipe, (_, process) in running.items():
            process.kill()
            process.join()
            pipe.close()
    return [results[policy] for policy in policies]


def _start(trace: Trace, policy: str) -> tuple[Connection, BaseProcess]:
    """A forked worker has the trace without a copy being sent."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(trace, policy, reader, writer), daemon=True)
    process.start()
    writer.close()
    return reader, process


def _work(trace: Trace, policy: str, reader: Connection, writer: Connection) -> None:
    # Ctrl-C is the parent's to handle. If the parent dies, the broken pipe ends the work.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    reader.close()
    with suppress(BrokenPipeError):
        try:
            writer.send(measure(trace, policy, engine.run(trace, policy, throttled(writer.send))))
        except CoschedError as error:
            writer.send(error)


def _receive(pipe: Connection, policy: str) -> int | Figures:
    try:
        message: int | Figures | CoschedError = pipe.recv()
    except EOFError:
        raise CoschedError(f"the process that simulated {policy} died") from None
    if isinstance(message, CoschedError):
        raise message
    return message
