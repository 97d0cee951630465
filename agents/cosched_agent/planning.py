"""Turns the daemon's launch order into a supervisor's plan: limits, files and environment."""

import os
import secrets
import shlex
from collections.abc import Mapping

import msgspec

from cosched.config.settings import AgentSettings
from cosched.core.attempt import Share
from cosched.core.units import MIB
from cosched.log_paths import expand_path
from cosched.net.link import LaunchOrder
from cosched.payload import JOB_VARIABLES, Payload
from cosched_agent import dialects, mpi
from cosched_agent.machine import Machine
from cosched_agent.spool import Spool
from cosched_agent.supervisor.owner import LaunchError
from cosched_agent.supervisor.plan import MARKER, THREADS, Claim, Limits, Parents, Plan, as_text

_NODEFILE = "nodefile"
_LOOPBACK = "127."


class Planner:
    def __init__(
        self, settings: AgentSettings, machine: Machine, parents: Parents, spool: Spool
    ) -> None:
        self._settings = settings
        self.machine = machine
        self._parents = parents
        self._spool = spool

    def plan(self, order: LaunchOrder) -> Plan:
        spec, task_id = order.spec, order.attempt.task
        share, payload = self._accept(order)
        head, head_name = share is order.shares[0], order.shares[0].node
        partition = f"cosched-{self._spool.identity.spool_id}-{order.attempt}"
        # Unguessable, so that no other user can put something at the path first.
        tmpdir = self._settings.tmp_dir / f"cosched-{task_id}-{secrets.token_hex(4)}"
        node_variables = self._node_variables(order, share)
        node_variables |= {"TMPDIR": str(tmpdir), MARKER: partition}
        # No MPI takes an emulated node's address for its own machine, as it does a host name.
        alone = len(order.shares) == 1 and order.addresses[0].startswith(_LOOPBACK)
        hosts = ["localhost"] if alone else order.addresses
        slots = [(host, s.ranks) for host, s in zip(hosts, order.shares, strict=True)]
        files = mpi.host_files(slots)
        files[_NODEFILE] = "".join(f"{host}\n" * ranks for host, ranks in slots)
        folder = self._spool.folder(order.attempt)
        foreign = dialects.provide(order, share, payload, folder, node_variables, slots)
        files |= foreign.files
        node_variables |= foreign.node_variables
        launcher, links = self._spool.launcher, {}
        if shlex.quote(str(launcher)) != str(launcher) or ":" in str(launcher):
            # Launchers split this path at spaces and colons, and hand it to a shell unquoted.
            launcher = tmpdir / f".{launcher.name}"
            links[str(launcher)] = str(self._spool.launcher)
        facts = _job_variables(order) | foreign.job_variables
        facts |= mpi.launch_variables(folder, launcher)
        warning = spec.warning_signal
        return Plan(
            claim=Claim(
                partition=partition, parents=self._parents, tmpdir=str(tmpdir), uid=order.owner.uid
            ),
            limits=Limits(
                cpus=self.machine.cpus(share.cores),
                memory_bytes=share.memory_mib * MIB,
                denied_devices=self.machine.denied_devices(share),
            ),
            label=str(task_id),
            user=order.owner.name,
            gpus=list(share.gpu_milli),
            head=head,
            script=as_text(payload.script) if head and payload.script is not None else None,
            argv=[as_text(word) for word in payload.argv],
            shell=as_text(payload.shell) if payload.shell else None,
            login=payload.login,
            environment=self._environment(order, payload, facts | node_variables) if head else {},
            node_variables=_as_texts(node_variables),
            files=_as_texts(files),
            links=links,
            umask=payload.umask,
            workdir=as_text(spec.workdir),
            stdout=as_text(expand_path(spec.stdout, spec, task_id, head_name)),
            stderr=as_text(expand_path(spec.stderr or spec.stdout, spec, task_id, head_name)),
            truncate=order.attempt.number == 1,
            walltime_s=spec.walltime_s,
            warning=(warning.number, warning.before_s) if warning else None,
            grace_s=order.grace_s,
        )

    def _accept(self, order: LaunchOrder) -> tuple[Share, Payload]:
        name = self._settings.name
        if order.owner.uid == 0 and not self._settings.allow_root_jobs:
            raise LaunchError("user_fault", f"{name} does not run root's jobs (allow_root_jobs)")
        share = next((share for share in order.shares if share.node == name), None)
        if share is None or not self.machine.has(share):
            raise LaunchError("node_fault", "the node no longer has the hardware it was promised")
        try:
            return share, msgspec.msgpack.decode(order.payload, type=Payload)
        except msgspec.DecodeError:
            raise LaunchError("user_fault", "the job's stored script is damaged") from None

    def _node_variables(self, order: LaunchOrder, share: Share) -> dict[str, str]:
        folder = self._spool.folder(order.attempt)
        visible = self.machine.cuda_visible_devices(share, "devices" in self._parents)
        return {
            "COSCHED_NODE": share.node,
            "COSCHED_CORES": ",".join(map(str, share.cores)),
            "COSCHED_GPUS": ",".join(share.gpu_milli),
            "COSCHED_DEVICES": ",".join(device.id for device in share.devices),
            "COSCHED_MEMORY_MIB": str(share.memory_mib),
            "COSCHED_NODEFILE": str(folder / _NODEFILE),
            "COSCHED_SOCKET": str(self._settings.socket),
            THREADS: str(share.threads_per_rank),
            "CUDA_VISIBLE_DEVICES": visible,
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        }

    def _environment(
        self, order: LaunchOrder, payload: Payload, facts: dict[str, str]
    ) -> dict[str, str]:
        """The submitter's environment, over our defaults and under our facts."""
        submitted = {as_text(name): as_text(value) for name, value in payload.environment.items()}
        defaults = {"OMP_NUM_THREADS": facts[THREADS]}
        if order.addresses[0].startswith(_LOOPBACK):
            defaults |= mpi.LOOPBACK_VARIABLES
        if order.owner.uid == 0:
            defaults |= mpi.ROOT_VARIABLES
        ours = " ".join(sorted((defaults.keys() - submitted) | facts.keys()))
        return defaults | submitted | _as_texts(facts) | {JOB_VARIABLES: ours}


def _job_variables(order: LaunchOrder) -> dict[str, str]:
    spec, task_id = order.spec, order.attempt.task
    variables = {
        "COSCHED_JOB_ID": str(task_id),
        "COSCHED_JOB_NAME": spec.name,
        "COSCHED_ATTEMPT": str(order.attempt.number),
        "COSCHED_NODES": ",".join(share.node for share in order.shares),
        "COSCHED_RANKS": str(spec.request.ranks),
    }
    if task_id.task is not None:
        variables["COSCHED_ARRAY_ID"] = str(task_id.job)
        variables["COSCHED_ARRAY_INDEX"] = str(task_id.task)
    return variables


def _as_texts(values: Mapping[str, str]) -> dict[str, str]:
    return {name: as_text(os.fsencode(value)) for name, value in values.items()}
