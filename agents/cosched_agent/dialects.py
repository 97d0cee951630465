"""The variables and files that a script written for another scheduler expects."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cosched.core.attempt import Share
from cosched.net.link import LaunchOrder
from cosched.payload import Payload

_GPUFILE = "gpufile"


class Provisions(NamedTuple):
    # For the script. Steps inherit them from their caller.
    job_variables: dict[str, str]
    # These describe one node, so they also replace a step's own.
    node_variables: dict[str, str]
    # By name, to be written into the attempt's folder.
    files: dict[str, str]


def provide(
    order: LaunchOrder,
    share: Share,
    payload: Payload,
    folder: Path,
    native: Mapping[str, str],
    slots: Sequence[tuple[str, int]],
) -> Provisions:
    """`native` holds cosched's own variables for this node, and `slots` each host's ranks."""
    if payload.dialect != "pbs":
        return Provisions({}, {}, {})
    spec, task_id = order.spec, order.attempt.task
    job_variables = {
        "PBS_JOBID": str(task_id),
        "PBS_JOBNAME": spec.name,
        "PBS_QUEUE": spec.queue or "",
        "PBS_ENVIRONMENT": "PBS_BATCH",
        "PBS_NP": str(spec.request.ranks),
        "PBS_NUM_NODES": str(len(slots)),
    }
    if task_id.task is not None:
        job_variables["PBS_ARRAY_ID"] = str(task_id.job)
        job_variables["PBS_ARRAYID"] = job_variables["PBS_ARRAY_INDEX"] = str(task_id.task)
    node_variables = {
        "PBS_NODEFILE": native["COSCHED_NODEFILE"],
        "PBS_GPUFILE": str(folder / _GPUFILE),
        "PBS_NUM_PPN": str(share.ranks),
        "NCPUS": str(len(share.cores)),
    }
    gpus = filter(None, native["CUDA_VISIBLE_DEVICES"].split(","))
    gpufile = "".join(f"{share.node}-gpu{gpu}\n" for gpu in gpus)
    return Provisions(job_variables, node_variables, {_GPUFILE: gpufile})
