"""Chooses a job's environment. Values are bytes, and are never changed."""

import os
from collections.abc import Mapping

from cosched.core.errors import BadInputError
from cosched.jobscript.origin import shown, to_bytes, to_text
from cosched.jobscript.settings import Settings
from cosched.payload import JOB_VARIABLES, MAX_ENVIRONMENT_BYTES

# Linux refuses to start a program that has a longer argument or variable.
MAX_STRING_BYTES = 128 << 10

_CLUSTER = b"COSCHED_HOME"
# Only the node can know these.
_RESERVED = (b"CUDA_VISIBLE_DEVICES", JOB_VARIABLES.encode())
# These describe the job or the rank that is submitting, not the new job.
_INHERITED = {
    *_RESERVED,
    b"OMP_NUM_THREADS",
    b"MPI_LOCALNRANKS",
    b"MPI_LOCALRANKID",
    b"HYDI_CONTROL_FD",
    b"OMPI_APP_CTX_NUM_PROCS",
    b"OMPI_ARGV",
    b"OMPI_COMMAND",
    b"OMPI_FILE_LOCATION",
    b"OMPI_FIRST_RANKS",
    b"OMPI_NUM_APP_CTX",
    b"OMPI_UNIVERSE_SIZE",
    b"OMPI_WORLD_LOCAL_SIZE",
    b"OMPI_WORLD_SIZE",
}
_INHERITED_PREFIXES = (
    b"COSCHED_",
    b"PBS_",
    b"SLURM_",
    b"SLURMD_",
    b"PMI_",
    b"PMIX_",
    b"OMPI_COMM_WORLD_",
    b"OMPI_MCA_ess",
    b"OMPI_MCA_orte_",
)
# A user's or a site's own settings, which share a prefix with the above.
_SETTING_PREFIXES = (b"PMIX_MCA_", b"SLURM_CONF", b"SLURM_TIME_FORMAT")
_PBS_COPIES = (b"LANG", b"LOGNAME", b"MAIL", b"PATH", b"SHELL", b"TZ")


def job_environment(
    settings: Settings, ambient: Mapping[bytes, bytes], *, whole: bool, added: dict[bytes, bytes]
) -> dict[bytes, bytes]:
    """Even a minimal environment names the cluster, so that the job can submit others."""
    listed = set(ambient.get(JOB_VARIABLES.encode(), b"").split())
    environment = {
        name: value
        for name, value in ambient.items()
        if name == _CLUSTER or (whole and name not in listed and not _is_inherited(name))
    }
    environment |= added
    for text, (value, origin) in settings.variables.items():
        name = to_bytes(text)
        function = b"BASH_FUNC_" + name + b"%%"
        if name in _RESERVED:
            settings.warn(origin, f"-v {text} is ignored: the node sets it")
        elif value is not None:
            environment[name] = to_bytes(value)
        elif found := {key: ambient[key] for key in (name, function) if key in ambient}:
            environment |= found
        else:
            settings.warn(origin, f"-v {shown(text)} is ignored: no such variable is set")
    return environment


def _is_inherited(name: bytes) -> bool:
    return name in _INHERITED or (
        name.startswith(_INHERITED_PREFIXES) and not name.startswith(_SETTING_PREFIXES)
    )


def pbs_variables(
    settings: Settings, ambient: Mapping[bytes, bytes], *, cwd: bytes, home: bytes, workdir: bytes
) -> dict[bytes, bytes]:
    """The `PBS_O_` variables, which tell a job where it came from."""
    machine = os.uname()
    variables = {name: ambient[name] for name in _PBS_COPIES if name in ambient} | {
        b"HOME": home,
        b"HOST": os.fsencode(machine.nodename),
        b"SYSTEM": os.fsencode(machine.sysname),
        b"WORKDIR": workdir if settings.workdir_is_pbs else cwd,
    }
    if settings.workdir_is_pbs:
        variables[b"INITDIR"] = workdir
    if settings.queue:
        variables[b"QUEUE"] = settings.queue.encode()
    return {b"PBS_O_" + name: value for name, value in variables.items()}


def check_room(environment: dict[bytes, bytes], argv: tuple[bytes, ...]) -> None:
    """Sizes count the `=` and the closing NUL, as the kernel does."""
    sizes = [(len(name) + len(value) + 2, "variable", name) for name, value in environment.items()]
    sizes += [(len(argument) + 1, "argument", argument) for argument in argv]
    largest_bytes, kind, name = max(sizes, default=(0, "", b""))
    culprit = f"the {kind} {shown(to_text(name))}"
    if largest_bytes > MAX_STRING_BYTES:
        raise BadInputError(
            f"{culprit} is over Linux's limit of {MAX_STRING_BYTES >> 10} KiB; pass it in a file"
        )
    if sum(size for size, _, _ in sizes) > MAX_ENVIRONMENT_BYTES:
        raise BadInputError(
            f"the environment and arguments are over the limit of {MAX_ENVIRONMENT_BYTES >> 20} "
            f"MiB; pass data in files. The largest is {culprit}"
        )
