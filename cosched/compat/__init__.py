"""Other schedulers' commands, as thin skins on the client."""

_MODULES = {
    "pbs": ("qsub", "qdel", "qhold", "qrls", "qsig", "qalter"),
    "pbs_status": ("qstat", "qselect"),
    "pbs_nodes": ("pbsnodes",),
    "slurm.sbatch": ("sbatch",),
    "slurm.squeue": ("squeue",),
    "slurm.scancel": ("scancel",),
    "slurm.sacct": ("sacct",),
    "slurm.sinfo": ("sinfo",),
    "slurm.scontrol": ("scontrol",),
    "slurm.sacctmgr": ("sacctmgr", "sshare"),
    "steps": ("srun", "salloc", "pbsdsh"),
}
# Each command is the function of its name in its module.
COMMANDS = {name: f"{__name__}.{module}" for module, names in _MODULES.items() for name in names}
