"""What makes a bare `mpirun` start the job's ranks through the agents, with no ssh."""

from collections.abc import Sequence
from pathlib import Path

_HYDRA_HOSTS = "hosts.hydra"
_OPEN_MPI_HOSTS = "hosts.openmpi"

# Emulated nodes are 127.0.0.x on one machine, so all their traffic belongs on loopback.
LOOPBACK_VARIABLES = {
    "HYDRA_IFACE": "lo",
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp,self,sm",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_btl": "tcp,self",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_if_base_do_not_resolve": "1",
}
# The site has allowed root's jobs already.
ROOT_VARIABLES = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def host_files(slots: Sequence[tuple[str, int]]) -> dict[str, str]:
    return {
        _HYDRA_HOSTS: "".join(f"{host}:{count}\n" for host, count in slots),
        _OPEN_MPI_HOSTS: "".join(f"{host} slots={count}\n" for host, count in slots),
    }


def launch_variables(folder: Path, launcher: Path) -> dict[str, str]:
    """For MPICH (HYDRA), Open MPI 4 (OMPI) and Open MPI 5 (PRTE).

    Other schedulers' components are switched off, or PBS_ and SLURM_ variables would select them.
    Open MPI's own binding is off too, since it would leave an affinity mask. Hydra must not
    copy the head's environment over each rank's, or ranks would get the head's GPUs and TMPDIR;
    the launcher carries the environment instead.
    """
    return {
        "HYDRA_RMK": "user",
        "HYDRA_ENV": "none",
        "HYDRA_LAUNCHER": "rsh",
        "HYDRA_LAUNCHER_EXEC": str(launcher),
        "HYDRA_HOST_FILE": str(folder / _HYDRA_HOSTS),
        "OMPI_MCA_plm": "rsh",
        "OMPI_MCA_ras": "^slurm,tm,gridengine",
        "OMPI_MCA_ess": "^slurm,tm",
        "OMPI_MCA_plm_rsh_agent": str(launcher),
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
        "OMPI_MCA_orte_default_hostfile": str(folder / _OPEN_MPI_HOSTS),
        "OMPI_MCA_orte_keep_fqdn_hostnames": "1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_plm": "ssh",
        "PRTE_MCA_ras": "^slurm,pbs",
        "PRTE_MCA_ess": "^slurm",
        "PRTE_MCA_plm_ssh_agent": str(launcher),
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
        "PRTE_MCA_prte_default_hostfile": str(folder / _OPEN_MPI_HOSTS),
        "PRTE_MCA_prte_keep_fqdn_hostnames": "1",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
    }
