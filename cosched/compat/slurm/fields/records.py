"""Builds the KEY=VALUE records of `scontrol show`."""

from collections.abc import Mapping, Sequence

from cosched.base import hostlist
from cosched.base.output import printable
from cosched.compat.common import format_numbers
from cosched.compat.slurm import nodes, values
from cosched.compat.slurm.reasons import slurm_reason
from cosched.compat.slurm.rows import Row, path
from cosched.compat.slurm.values import NULL, duration, moment
from cosched.jobscript.slurm import SLURM_VERSION
from cosched.model.spec import MAX_ARRAY_INDEX
from cosched.protocol.site import QueueView, SiteView
from cosched.protocol.views import LicenseView, NodeView

# A key whose value is None is left out.
Record = list[dict[str, object]]


def render(record: Record, *, one_line: bool) -> str:
    """Scripts split lines at spaces, so spaces become `_` except in a line's last value."""
    lines = []
    for line in record:
        pairs = [(key, printable(str(value))) for key, value in line.items() if value is not None]
        last = "" if one_line or not pairs else pairs[-1][0]
        texts = [f"{key}={text if key == last else text.replace(' ', '_')}" for key, text in pairs]
        lines += [" ".join(texts)] if pairs else []
    return " ".join(lines) if one_line else "\n   ".join(lines) + "\n"


def _unused(text: str) -> dict[str, object]:
    """Reads `KEY=VALUE ...`: what Slurm shows for settings that cosched does not have."""
    return {key: value for key, _, value in (pair.partition("=") for pair in text.split())}


def _suspension(row: Row) -> dict[str, object]:
    """Gives when the job was last suspended or resumed, and how long it had run by then."""
    job = row.view
    at = job.frozen_at or (sum(job.freezes[-1]) if job.freezes else None)
    if at is None:
        return {"SuspendTime": "None", "SecsPreSuspend": 0}
    ran_s = row.time_used_s if job.frozen_at else at - (job.started_at or at) - job.frozen_s
    return {"SuspendTime": moment(at), "SecsPreSuspend": max(0, int(ran_s))}


def job_record(row: Row, gpu_nodes: Mapping[str, NodeView] | None) -> Record:
    """`gpu_nodes` is given for --details."""
    job, (group, gid) = row.view, row.group
    per_core = row.core_memory_mib
    return [
        {
            "JobId": row.number,
            "ArrayJobId": row.tasks and row.job_id.job,
            "ArrayTaskId": row.tasks,
            "ArrayTaskThrottle": row.throttle,
            "JobName": job.name,
        },
        {
            "UserId": f"{job.user}({job.uid})",
            "GroupId": f"{group or NULL}({gid})",
            "MCS_label": "N/A",
        },
        {
            "Priority": row.priority,
            "Nice": -job.priority,
            "Account": job.account or NULL,
            "QOS": row.qos,
        },
        {
            "JobState": values.state(job),
            "Reason": slurm_reason(job),
            "Dependency": row.dependency or NULL,
        },
        {
            "Requeue": int(job.requeue),
            "Restarts": row.restarts,
            "BatchFlag": int(row.is_batch),
            "Reboot": 0,
            "ExitCode": values.exit_code(job),
        },
        {
            "DerivedExitCode": None
            if gpu_nodes is None
            else values.exit_code(job, with_signal=False)
        },
        {
            "RunTime": duration(row.time_used_s),
            "TimeLimit": duration(job.walltime_s),
            "TimeMin": "N/A",
        },
        {"SubmitTime": moment(job.submitted_at), "EligibleTime": moment(row.eligible_at)},
        {"AccrueTime": moment(row.accrues_at)},
        {
            "StartTime": moment(row.starts_at),
            "EndTime": moment(row.ends_at),
            "Deadline": moment(job.deadline, "N/A"),
        },
        {
            **_suspension(row),
            "LastSchedEval": moment(row.evaluated_at),
            "Scheduler": "Main",
        },
        {"Partition": job.queue, "AllocNode:Sid": f"{NULL}:0"},
        {"ReqNodeList": row.required_hosts or NULL, "ExcNodeList": row.excluded_hosts or NULL},
        {"NodeList": row.hosts},
        {"BatchHost": next(iter(job.nodes), None)},
        {
            "NumNodes": row.node_count,
            "NumCPUs": row.allocated.cores,
            "NumTasks": job.ranks,
            "CPUs/Task": row.cores_per_task,
            "ReqB:S:C:T": "0:0:*:*",
        },
        {"ReqTRES": row.requested_tres()},
        {"AllocTRES": row.tres() if job.nodes else NULL},
        {"Socks/Node": "*", "NtasksPerN:B:S:C": f"{row.tasks_per_node}:0:*:*", "CoreSpec": "*"},
        *([] if gpu_nodes is None else _holdings(row, gpu_nodes)),
        {
            "MinCPUsNode": row.least_node_cores,
            "MinMemoryCPU" if per_core else "MinMemoryNode": values.size(
                per_core or row.node_memory_mib
            ),
            "MinTmpDiskNode": values.size(row.tmp_mib),
        },
        {"Features": row.features or NULL, "DelayBoot": "00:00:00"},
        {"Reservation": row.reservation},
        {
            "OverSubscribe": row.oversubscribe,
            "Contiguous": 0,
            "Licenses": row.licenses or NULL,
            "Network": NULL,
        },
        {"Command": path(job.command) or NULL},
        {"WorkDir": path(job.workdir) or NULL},
        {"Comment": job.comment or None},
        {"StdErr": path(job.stderr) or NULL},
        {"StdIn": path(row.stdin) or NULL},
        {"StdOut": path(job.stdout) or NULL},
        {"TresPerJob": row.job_gres},
        {"TresPerNode": row.gres},
        {"TresPerTask": row.task_gres},
    ]


def _holdings(row: Row, gpu_nodes: Mapping[str, NodeView]) -> Record:
    """Lists a started job's cores, memory and GPUs. Nodes with equal ones share a line."""
    alike: dict[tuple[str, int, str], list[str]] = {}
    for share in row.view.allocation:
        gres = nodes.gres_of_share(share, gpu_nodes.get(share.node))
        alike.setdefault((format_numbers(share.cores), share.memory_mib, gres), []).append(
            share.node
        )
    gpus = sum(len(share.gpu_milli) for share in row.view.allocation)
    total: Record = [{"JOB_GRES": f"gpu:{gpus}" if gpus else NULL}] if alike else []
    return total + [
        {"  Nodes": hostlist.compress(names), "CPU_IDs": cores, "Mem": memory_mib, "GRES": gres}
        for (cores, memory_mib, gres), names in alike.items()
    ]


def node_record(node: NodeView, site: SiteView, *, details: bool) -> Record:
    sockets, cores, threads = nodes.layout(node)
    features, free_mib = ",".join(node.features) or NULL, nodes.free_memory_mib(node)
    order = node.drain_order
    signed = f" [{order.user}@{values.moment(order.at)}]" if order else ""
    used: Record = [{"GresDrain": "N/A"}, {"GresUsed": nodes.gres(node, used=True) or NULL}]
    return [
        {"NodeName": node.name, "CoresPerSocket": cores},
        {
            "CPUAlloc": node.cores_allocated,
            "CPUEfctv": node.cores,
            "CPUTot": node.cores,
            "CPULoad": nodes.cpu_load(node),
        },
        {"AvailableFeatures": features},
        {"ActiveFeatures": features},
        {"Gres": nodes.gres(node) or NULL},
        *(used if details else []),
        {
            "NodeAddr": node.address or node.name,
            "NodeHostName": node.name,
            "Version": node.version and SLURM_VERSION,
        },
        {"OS": "Linux"},
        {
            "RealMemory": node.memory_mib,
            "AllocMem": node.memory_allocated_mib,
            "FreeMem": "N/A" if free_mib is None else free_mib,
            "Sockets": sockets,
            "Boards": 1,
        },
        {
            "State": "+".join(nodes.flags(node)),
            "ThreadsPerCore": threads,
            "TmpDisk": node.tmp_mib or 0,
            **_unused("Weight=1 Owner=N/A MCS_label=N/A"),
        },
        {"Partitions": ",".join(queue.name for queue in nodes.queues_of(node, site)) or None},
        _unused("BootTime=None SlurmdStartTime=None"),
        _unused("LastBusyTime=Unknown ResumeAfterTime=None"),
        {"CfgTRES": nodes.tres([node])},
        {"AllocTRES": nodes.allocated_tres(node)},
        _unused("CurrentWatts=0 AveWatts=0"),
        {"Reason": (reason := nodes.reason(node)) and reason + signed},
        {"ReservationName": node.reservation},
    ]


def partition_record(queue: QueueView, site: SiteView, all_nodes: Sequence[NodeView]) -> Record:
    members = nodes.members(queue, all_nodes)
    core_mib = nodes.most_for_a_job(queue, "memory_per_core_mib")
    defaults = {"DefCpuPerGPU": queue.cores_per_gpu, "DefMemPerGPU": queue.memory_per_gpu_mib}
    return [
        {"PartitionName": queue.name},
        {
            "AllowGroups": ",".join(sorted(queue.access.groups)) or "ALL",
            "AllowAccounts": ",".join(sorted(queue.access.accounts)) or "ALL",
            "AllowQos": ",".join(queue.qos) or "ALL",
        },
        {"AllocNodes": "ALL", "Default": "YES" if queue.default else "NO", "QoS": "N/A"},
        {
            "DefaultTime": duration(queue.default_walltime_s)
            if queue.default_walltime_s
            else "NONE",
            **_unused("DisableRootJobs=NO ExclusiveUser=NO GraceTime=0 Hidden=NO"),
        },
        {
            "MaxNodes": nodes.most_for_a_job(queue, "nodes") or "UNLIMITED",
            "MaxTime": duration(queue.max_walltime_s),
            **_unused("MinNodes=0 LLN=NO MaxCPUsPerNode=UNLIMITED MaxCPUsPerSocket=UNLIMITED"),
        },
        {"Nodes": hostlist.compress(node.name for node in members) or NULL},
        {
            "PriorityJobFactor": 1,
            "PriorityTier": queue.priority,
            **_unused("RootOnly=NO ReqResv=NO OverSubscribe=NO"),
        },
        {"OverTimeLimit": "NONE", "PreemptMode": "REQUEUE" if queue.preemptible else "OFF"},
        {
            "State": nodes.queue_state(queue),
            "TotalCPUs": sum(node.cores for node in members),
            "TotalNodes": len(members),
            "SelectTypeParameters": "NONE",
        },
        {"JobDefaults": ",".join(f"{key}={n}" for key, n in defaults.items() if n) or NULL},
        {
            "DefMemPerCPU": nodes.core_memory_mib(queue, site),
            "MaxMemPerCPU": core_mib,
            "MaxMemPerNode": None if core_mib else "UNLIMITED",
        },
        {"TRES": nodes.tres(members, counted=True)},
    ]


def configuration(site: SiteView, licenses: Sequence[LicenseView]) -> dict[str, object]:
    """Returns the settings that tools read: the site's, or those of a Slurm that behaves alike."""
    enforced = ["associations"] * bool(site.accounts) + ["limits"] + ["qos"] * bool(site.qos)
    half_life_s = site.scheduling and site.scheduling.usage_half_life_s
    preempts = any(queue.preemptible for queue in site.queues)
    return {
        "AccountingStorageEnforce": ",".join([*enforced, "safe"]),
        "AccountingStorageTRES": "cpu,mem,energy,node,billing,gres/gpu",
        "AccountingStorageType": "accounting_storage/slurmdbd",
        "AccountingStoreFlags": "job_comment",
        "ClusterName": site.name,
        "COSCHED_VERSION": site.version,
        "DefMemPerCPU": site.default_memory_per_core_mib,
        "EnforcePartLimits": "ANY",
        "FirstJobId": 1,
        "GresTypes": "gpu",
        "JobAcctGatherType": "jobacct_gather/cgroup",
        "JobFileAppend": 0,
        "JobRequeue": 1,
        "KillWait": f"{site.grace_s} sec",
        "Licenses": values.counts({each.name: each.total for each in licenses}) or NULL,
        "MaxArraySize": MAX_ARRAY_INDEX + 1,
        "MaxMemPerNode": "UNLIMITED",
        "MinJobAge": f"{values.MIN_JOB_AGE_S} sec",
        "OverTimeLimit": "0 min",
        "PreemptMode": "REQUEUE" if preempts else "OFF",
        "PriorityDecayHalfLife": duration(half_life_s or 0),
        "PriorityType": "priority/multifactor",
        "SchedulerType": "sched/backfill",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CORE_MEMORY" if site.whole_cores else "CR_CPU_MEMORY",
        "SLURM_VERSION": SLURM_VERSION,
    }
