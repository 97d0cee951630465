"""The options: one table for the command line, `#PBS` lines and the help text."""

import re
from collections.abc import Callable

from msgspec import Struct

from cosched.core.errors import BadInputError
from cosched.core.spec import Dependency
from cosched.jobscript import pbs_lists, values
from cosched.jobscript.origin import Origin, shown
from cosched.jobscript.settings import Said, Settings

Action = Callable[[Settings, str, Origin], None]


class Option(Struct, frozen=True):
    # The spellings, with spaces between.
    flags: str
    # What the value is called in the help text. Empty for an option that takes none.
    value: str
    action: Action
    help: str = ""
    # Why the option cannot be in a directive, if it cannot.
    not_in_script: str = ""


def _set(field: str, read: Callable[[str], object]) -> Action:
    return lambda settings, text, origin: setattr(settings, field, read(text))


def _switch(field: str) -> Action:
    return _set(field, lambda text: True)


def _path(field: str) -> Action:
    def action(settings: Settings, text: str, origin: Origin) -> None:
        if not text:
            raise BadInputError("the path is empty")
        setattr(settings, field, Said(text, origin))

    return action


def _workdir(*, pbs: bool) -> Action:
    def action(settings: Settings, text: str, origin: Origin) -> None:
        _path("workdir")(settings, text, origin)
        settings.workdir_is_pbs = pbs

    return action


def _array(separator: str, *, pbs: bool) -> Action:
    def action(settings: Settings, text: str, origin: Origin) -> None:
        settings.array = values.array(text)
        if settings.array.throttle:
            settings.array_throttle = None
        settings.index_separator = separator
        settings.wants_pbs_variables |= pbs

    return action


def _time(settings: Settings, text: str, origin: Origin) -> None:
    pbs_lists.set_resource(settings, "walltime", Said(str(values.duration_s(text)), origin))


def _after(settings: Settings, text: str, origin: Origin) -> None:
    for job_id in values.job_ids(text):
        settings.dependencies[Dependency("afterok", job_id)] = None


def _device(settings: Settings, text: str, origin: Origin) -> None:
    settings.rank_devices.update([values.device(text)])


def _filler(settings: Settings, text: str, origin: Origin) -> None:
    settings.filler = True
    settings.warn(origin, "--filler is recorded, but the job runs as an ordinary one")


def _checkpoint(settings: Settings, text: str, origin: Origin) -> None:
    if text.isdigit():
        raise BadInputError("this is PBS's checkpoint flag; --cores N or -l ncpus=N asks for cores")
    if text not in ("n", "none"):
        settings.warn(origin, "-c is ignored: jobs are not checkpointed")


def _ignored(flag: str, value: str, reason: str, unless: str = "(?!)") -> Option:
    """`unless` matches the values that ask for what happens anyway."""

    def action(settings: Settings, text: str, origin: Origin) -> None:
        if hidden := re.search(rf"\b({'|'.join(pbs_lists.RESOURCES)})=", text):
            raise BadInputError(f"{hidden[1]} is a resource; write -l before {shown(text)}")
        if not re.fullmatch(unless, text):
            settings.warn(origin, f"{flag} is ignored: {reason}")

    return Option(flag, value, action)


def _refused(flag: str, value: str, reason: str) -> Option:
    def action(settings: Settings, text: str, origin: Origin) -> None:
        raise BadInputError(reason)

    return Option(flag, value, action)


def _nothing(settings: Settings, text: str, origin: Origin) -> None:
    pass


_USE_L = "in a directive, give the size with -l, as in -l select=2:ncpus=4:ngpus=1:mem=8gb"
_TYPE_IT = "it belongs on the command line"

HELP = Option("--help", "", _nothing, "Show this help", _TYPE_IT)

# fmt: off
SECTIONS: dict[str, tuple[Option, ...]] = {
    "Size": (
        Option("--ranks", "N", _set("ranks", values.count), "MPI ranks (default 1)", _USE_L),
        Option("--ranks-per-node", "N", _set("ranks_per_node", values.count),
               "Put this many ranks on each node", _USE_L),
        Option("--nodes", "N", _set("nodes", values.count),
               "Spread the ranks over this many nodes", _USE_L),
        Option("--cores", "N", _set("rank_cores", values.count),
               "Cores for each rank (default 1)", _USE_L),
        Option("--gpus", "N", _set("rank_gpu_milli", values.gpu_milli),
               "GPUs for each rank; 0.25 is a share of one", _USE_L),
        Option("--mem", "SIZE", _set("rank_memory_mib", values.memory_mib),
               "Memory for each rank, as in 512M or 4G", _USE_L),
        Option("--gpu-model", "MODEL", _set("gpu_model", values.label), "Only GPUs of this model"),
        Option("--device", "KIND[=N]", _device, "Named devices for each rank"),
        Option("-n --exclusive", "", _switch("exclusive"), "Share no node with another job"),
        Option("--time", "DURATION", _time, "Walltime: 90s, 30m, 2h or HH:MM:SS"),
        Option("-l", "RESOURCES", pbs_lists.add_resources,
               "PBS resources, as in nodes=2:ppn=4:gpus=1 or select=2:ncpus=4,walltime=1:00:00"),
    ),
    "Scheduling": (
        Option("-N --name", "NAME", _set("name", values.label), "The job's name"),
        Option("-q --queue", "QUEUE", _set("queue", values.queue), "The queue"),
        Option("-A --account", "NAME", _set("account", values.label), "The account to charge"),
        Option("-P", "PROJECT", _set("project", values.label), "The account, where -A is absent"),
        Option("-p --priority", "N", _set("priority", values.priority), "From -1024 to 1023"),
        Option("--array", "INDICES", _array(".", pbs=False),
               "An array: 1-100, 0-20:5 or 1,3,7; add %10 to run ten at a time"),
        Option("-J", "INDICES", _array(".", pbs=True), "An array, with PBS Pro's variables"),
        Option("-t", "INDICES", _array("-", pbs=True), "An array, with Torque's variables"),
        Option("--after", "ID", _after, "Start after that job succeeds; repeatable"),
        Option("--depend", "LIST", pbs_lists.add_dependencies,
               "As in afterok:1:2,afterany:3; also after, afternotok and aftercorr"),
        Option("-W", "ATTRIBUTES", pbs_lists.add_attributes,
               "depend=LIST, block=true, umask=MASK or max_run_subjobs=N"),
        Option("-h --hold", "", _switch("hold"), "Do not start until released"),
        Option("--requeue", "", _switch("requeue"), "Run again if a node fails under the job"),
        Option("-r", "y|n", _set("requeue", values.boolean), "Whether to requeue"),
        Option("--warn", "SIGNAL@TIME", _set("warning_signal", values.warning_signal),
               "Signal the job before its walltime ends: USR1@5m"),
        Option("--filler", "", _filler, "Recorded; the job runs as an ordinary one"),
        Option("--no-freeze", "", _switch("no_freeze"), "Never borrow cores, so never be frozen"),
        Option("--preemptible", "", _switch("preemptible"), "May be requeued to make room"),
    ),
    "Files and environment": (
        Option("-o --output", "PATH", _path("stdout"),
               "Standard output; %j is the job's number, %a the task's index, %x the name"),
        Option("-e --error", "PATH", _path("stderr"), "Standard error, likewise"),
        Option("-j", "oe|eo|n", _set("join", values.join),
               "Both streams to the output file, both to the error file, or apart"),
        Option("--chdir", "DIR", _workdir(pbs=False), "Start in this directory"),
        Option("-d -w", "DIR", _workdir(pbs=True), "The same, and set PBS_O_WORKDIR to it"),
        Option("-V", "", _switch("export_all"), "Give a PBS job your whole environment"),
        Option("-v", "NAME[=VALUE],...", pbs_lists.add_variables, "Pass or set variables"),
        Option("-S", "PATH", _set("shell", values.shell), "The shell for a script with no #! line"),
        Option("-F", "ARGUMENTS", _set("script_arguments", values.words),
               "The script's arguments"),
        Option("-C", "PREFIX", _set("directive_prefix", str),
               "Read directives after this instead of #PBS; '' reads none", _TYPE_IT),
    ),
    "This command": (
        Option("-K --wait", "", _switch("wait"), "Block, and exit with the job's status"),
        Option("--dry-run", "", _switch("dry_run"),
               "Show how the job was understood; submit nothing", _TYPE_IT),
        Option("--json", "", _switch("json"), "Print JSON", _TYPE_IT),
        HELP,
    ),
}
# fmt: on

# qsub's other flags. Those whose loss would change what the job does are refused.
_UNSUPPORTED = (
    _refused("-a", "TIME", "a start time is not supported; submit with --hold and release it then"),
    _refused("-I", "", "interactive jobs are not supported; submit a script or -- COMMAND"),
    _refused("-G", "", "graphical jobs are not supported; submit a script or -- COMMAND"),
    _refused("-D", "DIR", "a job cannot have its own root directory; -d sets where it starts"),
    _refused("-L", "TASKS", "Torque's task syntax is not read; write -l nodes=N:ppn=N"),
    _ignored("-m", "EVENTS", "no mail is sent", unless="n|p"),
    _ignored("-M", "USERS", "no mail is sent"),
    _ignored("-k", "STREAMS", "output goes straight to its files", unless="n|[oe]*d[oe]*"),
    _ignored("-R", "STREAMS", "output files are always kept"),
    _ignored("-u", "USER", "a job runs as the user who submits it"),
    _ignored("-T", "SCRIPT", "no prologue or epilogue is run"),
    _ignored("-b", "SECONDS", "it has no meaning here"),
    _ignored("-f", "", "it has no meaning here"),
    _ignored("-x", "", "it is for interactive jobs"),
    _ignored("-X", "", "X11 is not forwarded"),
    _ignored("-z", "", "the job's id is always printed"),
    Option("-c", "WHEN", _checkpoint),
)

OPTIONS = {
    flag: option
    for options in (*SECTIONS.values(), _UNSUPPORTED)
    for option in options
    for flag in option.flags.split()
}
