"""Builds the JSON of nodes, partitions and reservations, for `scontrol show` and `sinfo`."""

from collections.abc import Sequence

from cosched.base import hostlist
from cosched.compat.slurm import nodes, values
from cosched.compat.slurm.fields import reservations
from cosched.compat.slurm.nodes import NodeGroup
from cosched.compat.slurm.schema.parts import INFINITE, UNSET, Json, blank, minutes, number
from cosched.jobscript.slurm import SLURM_VERSION
from cosched.protocol.site import CLUSTER_NAME, QueueView, SiteView
from cosched.protocol.views import LicenseView, NodeView, ReservationView

# In a partition's memory, this bit says that the amount is for each CPU.
_PER_CPU = -(1 << 63)


def ping(host: str, latency_s: float | None) -> Json:
    """The latency is None if the daemon did not answer."""
    return {
        "hostname": host,
        "pinged": "DOWN" if latency_s is None else "UP",
        "responding": latency_s is not None,
        "latency": round(1e6 * (latency_s or 0)),
        "mode": "primary",
        "primary": True,
    }


def _drained_by(view: NodeView) -> tuple[str, int]:
    return (order.user, int(order.at)) if (order := view.drain_order) else ("", 0)


def node(view: NodeView, site: SiteView) -> Json:
    sockets, cores, threads = nodes.layout(view)
    user, at = _drained_by(view)
    return {
        "name": view.name,
        "hostname": view.name,
        "address": view.address or view.name,
        "cluster_name": "",
        "state": nodes.flags(view),
        "reason": nodes.reason(view) or "",
        "reason_set_by_user": user,
        "reason_changed_at": number(at),
        "partitions": [queue.name for queue in nodes.queues_of(view, site)],
        **blank("features active_features", list(view.features)),
        "boards": 1,
        "sockets": sockets,
        "cores": cores,
        "threads": threads,
        **blank("cpus effective_cpus", view.cores),
        "alloc_cpus": view.cores_allocated,
        "alloc_idle_cpus": view.cores - view.cores_allocated,
        "cpu_load": round(100 * (view.cores_used or 0)),
        "real_memory": view.memory_mib,
        "alloc_memory": view.memory_allocated_mib,
        "free_mem": number(nodes.free_memory_mib(view)),
        "gres": nodes.gres(view) or "",
        "gres_used": nodes.gres(view, used=True) or "",
        "gres_drained": "N/A",
        "tres": nodes.tres([view]),
        "tres_used": nodes.allocated_tres(view),
        "tres_weighted": float(view.cores_allocated),
        "version": SLURM_VERSION if view.version else "",
        "operating_system": "Linux",
        "weight": 1,
        "next_state_after_reboot": ["INVALID"],
        "energy": {
            **blank("average_watts base_consumed_energy consumed_energy last_collected", 0),
            "previous_consumed_energy": 0,
            "current_watts": UNSET,
        },
        **blank("external_sensors power", {}),
        **blank("boot_time last_busy resume_after slurmd_start_time", number(0)),
        **blank("cpu_binding port res_cores_per_gpu specialized_cores specialized_memory", 0),
        "temporary_disk": view.tmp_mib or 0,
        **blank(
            "architecture burstbuffer_network_address comment extra gpu_spec instance_id "
            "instance_type mcs_label owner specialized_cpus"
        ),
        "reservation": view.reservation or "",
    }


def partition(queue: QueueView, site: SiteView, all_nodes: Sequence[NodeView]) -> Json:
    members = nodes.members(queue, all_nodes)
    core_mib = nodes.core_memory_mib(queue, site)
    most_nodes = nodes.most_for_a_job(queue, "nodes")
    most_core_mib = nodes.most_for_a_job(queue, "memory_per_core_mib")
    return {
        "name": queue.name,
        "cluster": "",
        "partition": {"state": [nodes.queue_state(queue)]},
        "nodes": {
            "allowed_allocation": "",
            "configured": hostlist.compress(each.name for each in members),
            "total": len(members),
        },
        "cpus": {"task_binding": 0, "total": sum(each.cores for each in members)},
        "tres": {"billing_weights": "", "configured": nodes.tres(members, counted=True)},
        "accounts": {"allowed": ",".join(sorted(queue.access.accounts)), "deny": ""},
        "groups": {"allowed": ",".join(sorted(queue.access.groups))},
        "qos": {"allowed": ",".join(queue.qos), "deny": "", "assigned": ""},
        "defaults": {
            "memory_per_cpu": _PER_CPU + core_mib,
            "partition_memory_per_cpu": number(core_mib),
            "partition_memory_per_node": UNSET,
            "time": minutes(queue.default_walltime_s) if queue.default_walltime_s else UNSET,
            "job": "",
        },
        "maximums": {
            **blank("cpus_per_node cpus_per_socket", INFINITE),
            "nodes": number(most_nodes) if most_nodes else INFINITE,
            "over_time_limit": UNSET,
            "partition_memory_per_cpu": number(most_core_mib),
            "partition_memory_per_node": UNSET if most_core_mib else number(0),
            "memory_per_cpu": _PER_CPU + most_core_mib if most_core_mib else 0,
            "shares": 1,
            "oversubscribe": {"jobs": 1, "flags": []},
            "time": minutes(queue.max_walltime_s),
        },
        "minimums": {"nodes": 0},
        "priority": {"job_factor": 1, "tier": queue.priority},
        "grace_time": 0,
        "timeouts": blank("resume suspend", UNSET),
        "suspend_time": UNSET,
        "select_type": [],
        **blank("alternate node_sets"),
    }


def reservation(view: ReservationView, all_nodes: Sequence[NodeView]) -> Json:
    cores = reservations.cores(view, all_nodes)
    return {
        "name": view.name,
        "start_time": number(view.start),
        "end_time": number(view.end),
        "flags": reservations.flags(view),
        "node_list": reservations.hosts(view, all_nodes),
        "node_count": view.node_count,
        "core_count": cores,
        "tres": f"cpu={cores}",
        "users": ",".join(view.users),
        "groups": ",".join(view.groups),
        "accounts": ",".join(view.accounts),
        "licenses": values.counts(view.licenses) or "",
        "core_specializations": [],
        "max_start_delay": 0,
        "purge_completed": {"time": number(0)},
        "watts": UNSET,
        **blank("burst_buffer features partition"),
    }


def license_(view: LicenseView) -> Json:
    use = reservations.license_use(view)
    return {"LicenseName": view.name, "Total": view.total, **use, "Remote": False}


def node_group(group: NodeGroup, site: SiteView, all_nodes: Sequence[NodeView]) -> Json:
    """Builds one entry of `sinfo --json`: a partition's nodes that look alike."""
    members, first = list(group.members.values()), group.node

    user, at = _drained_by(first)

    def span(amounts: Sequence[int]) -> Json:
        return {"minimum": min(amounts), "maximum": max(amounts)}

    def tally(*, cores: bool) -> Json:
        return dict(zip(("allocated", "idle", "other", "total"), group.tally(cores), strict=True))

    sockets, cores, threads = zip(*map(nodes.layout, members), strict=True)
    free = [mib for mib in map(nodes.free_memory_mib, members) if mib is not None]
    return {
        "port": 0,
        "node": {"state": nodes.flags(first)},
        "nodes": {
            **tally(cores=False),
            "hostnames": list(group.members),
            "addresses": [each.address or each.name for each in members],
            "nodes": list(group.members),
        },
        "cpus": {
            **tally(cores=True),
            **span([each.cores for each in members]),
            "load": span([round(100 * (each.cores_used or 0)) for each in members]),
            "per_node": {"max": INFINITE},
        },
        "sockets": span(sockets),
        "cores": span(cores),
        "threads": span(threads),
        "disk": span([0]),
        "memory": {
            **span([each.memory_mib for each in members]),
            "free": {
                "minimum": number(min(free, default=None)),
                "maximum": number(max(free, default=None)),
            },
            "allocated": first.memory_allocated_mib,
        },
        "weight": span([1]),
        "features": blank("total active", ",".join(first.features)),
        "gres": {"total": nodes.gres(first) or "", "used": nodes.gres(first, used=True) or ""},
        "cluster": CLUSTER_NAME,
        **blank("comment extra"),
        "reservation": first.reservation or "",
        "reason": {"description": nodes.reason(first) or "", "time": at, "user": user},
        "partition": partition(group.queue, site, all_nodes),
    }
