"""Makes a trace from files, whose formats it tells by their content, or from the daemon."""

from cosched.client import Client
from cosched.core.errors import CoschedError
from cosched.core.hardware import Hardware
from cosched.simulate import history, native, openb, swf
from cosched.simulate.intake import Intake
from cosched.simulate.rows import find_table
from cosched.simulate.source import Source
from cosched.simulate.trace import Trace


def load_trace(jobs: Source, nodes: Source | None, *, timed: bool = True) -> Trace:
    """Untimed, a trace is good only for packing."""
    hardware = None
    if table := find_table(jobs, native.JOB_COLUMNS):
        intake = native.read_jobs(table)
    elif find_table(jobs, openb.NODE_COLUMNS) or find_table(jobs, native.NODE_COLUMNS):
        raise jobs.error("it lists nodes; name the jobs first, and this after --nodes")
    elif table := find_table(jobs, openb.POD_COLUMNS):
        intake = openb.read_pods(table, timed=timed)
    elif history.is_json(jobs):
        intake = history.read_jobs(jobs)
    elif swf.is_swf(jobs):
        intake = swf.read_jobs(jobs)
        if nodes is None:
            hardware = swf.read_machine(jobs)
            intake.remark("The machine is one node, so `exclusive` runs one job at a time.")
    else:
        raise jobs.error(
            f"it is not SWF, an openb pod list, the output of {history.SAVE_JOBS}, "
            f"or a table with the header {','.join(native.JOB_COLUMNS)}"
        )
    if not (found := intake.jobs()):
        raise jobs.error(_nothing(intake))
    if nodes is not None:
        hardware = load_nodes(nodes)
    if hardware is None:
        raise jobs.error("it does not describe the nodes; add --nodes FILE")
    return Trace(hardware, found, intake.notes())


def load_history(client: Client, since: float, nodes: Source | None) -> Trace:
    hardware = history.fetch_nodes(client) if nodes is None else load_nodes(nodes)
    intake = history.fetch_jobs(client, since)
    if not (found := intake.jobs()):
        raise CoschedError(f"the cluster's history: {_nothing(intake)}")
    if not hardware:
        raise CoschedError("the cluster has no nodes now; give some with --nodes FILE")
    return Trace(hardware, found, intake.notes())


def load_nodes(source: Source) -> dict[str, Hardware]:
    if table := find_table(source, native.NODE_COLUMNS):
        nodes = native.read_nodes(table)
    elif table := find_table(source, openb.NODE_COLUMNS):
        nodes = openb.read_nodes(table)
    elif history.is_json(source):
        nodes = history.read_nodes(source)
    else:
        raise source.error(
            f"it is not an openb node list, the output of {history.SAVE_NODES}, "
            f"or a table with the header {','.join(native.NODE_COLUMNS)}"
        )
    if not nodes:
        raise source.error("it lists no nodes")
    return nodes


def _nothing(intake: Intake) -> str:
    return " ".join(["it has no job to replay.", *intake.notes()])
