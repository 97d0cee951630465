"""Puts a job together from its command line and its script."""

import os
from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from cosched.core.errors import BadInputError
from cosched.core.spec import MAX_DEPENDENCIES, ArraySpec, JobSpec
from cosched.core.units import format_duration
from cosched.jobscript import values
from cosched.jobscript.arguments import apply_directive, read_command_line
from cosched.jobscript.directives import read_header
from cosched.jobscript.environment import check_room, job_environment, pbs_variables
from cosched.jobscript.origin import COMMAND_LINE, shown, to_bytes, to_text
from cosched.jobscript.paths import Submitter, output_paths, start_directory
from cosched.jobscript.pbs_chunks import read_walltime_s
from cosched.jobscript.script import check_length, clean_script, read_script
from cosched.jobscript.settings import Command, Settings
from cosched.jobscript.size import Size, settle_size
from cosched.payload import Payload

# After the script's name, these are more likely misplaced than meant for the script.
_OFTEN_MISPLACED = ("--dry-run", "--wait", "--ranks", "--cores", "--gpus", "--mem", "--time", "-l")
# With a bare number, these flags are more likely meant as sbatch reads them.
_SLURM_HABITS = {
    "-N": "-N {0} names the job {0}; --nodes {0} asks for nodes",
    "-t": "-t {0} makes an array of one task; --time {0}m sets a walltime",
}


class Submission(Struct, frozen=True, kw_only=True):
    spec: JobSpec
    payload: Payload
    size: Size
    wait: bool
    dry_run: bool
    json: bool


class _Program(Struct, frozen=True, kw_only=True):
    name: str
    argv: list[str]
    script: bytes | None = None
    has_directives: bool = False


def parse_submission(
    argv: list[str],
    *,
    command: Command,
    environment: Mapping[bytes, bytes],
    cwd: bytes,
    home: bytes,
    umask: int,
    read_stdin: Callable[[], bytes],
) -> Submission:
    """Raises `BadInputError`, or `HelpRequested`. `argv` starts after the command's name."""
    statements, operands = read_command_line([_checked_word(word) for word in argv], command)
    # A trial run reports mistakes before anything waits on standard input.
    typed = Settings()
    for statement in statements:
        statement.apply(typed)

    settings = Settings(directive_prefix=typed.directive_prefix)
    program = _read_program(operands, settings, cwd, read_stdin)
    for statement in statements:
        statement.apply(settings)
        habit = _SLURM_HABITS.get(statement.flag)
        if habit and command == "submit" and statement.value.isdecimal():
            settings.warn(COMMAND_LINE, habit.format(statement.value))

    pbs = command == "qsub" or program.has_directives
    size = settle_size(settings)
    submitter = Submitter(cwd=cwd, home=home, environment=environment)
    workdir = start_directory(settings, submitter, pbs=pbs)
    name = settings.name or values.unicode(program.name)[: values.MAX_LABEL_CHARS] or "job"
    stdout, stderr = output_paths(settings, submitter, name, pbs=pbs)
    walltime_s = read_walltime_s(settings)
    _check_schedule(settings, walltime_s)
    array = _array(settings)
    payload = _payload(settings, program, submitter, workdir, umask, pbs=pbs)
    spec = JobSpec(
        name=name,
        request=size.request,
        walltime_s=walltime_s,
        warning_signal=settings.warning_signal,
        priority=settings.priority,
        array=array,
        dependencies=tuple(settings.dependencies),
        hold=settings.hold,
        requeue=settings.requeue,
        filler=settings.filler,
        no_freeze=settings.no_freeze,
        preemptible=settings.preemptible,
        queue=settings.queue,
        account=settings.account or settings.project,
        workdir=workdir,
        stdout=stdout,
        stderr=stderr,
        warnings=settings.kept_warnings(),
    )
    return Submission(
        spec=spec,
        payload=payload,
        size=size,
        wait=settings.wait,
        dry_run=settings.dry_run,
        json=settings.json,
    )


def dry_run_fields(submission: Submission) -> dict[str, object]:
    """Totals for one job, or one task. None is neither stated nor implied, or up to placement."""
    spec, request = submission.spec, submission.spec.request
    counted = submission.size.counts_stated
    return {
        "name": spec.name,
        "nodes": request.nodes if counted else None,
        "ranks": request.ranks if counted else None,
        "cores": request.cores if counted else None,
        "gpus": request.gpus,
        "memory_mib": submission.size.memory_mib,
        "walltime_s": spec.walltime_s,
        "array_size": spec.array.indices().bit_count() if spec.array else None,
        "warnings": list(spec.warnings),
    }


def _checked_word(word: str) -> str:
    """Decode again as scripts are decoded, whatever the locale."""
    try:
        if "\0" not in word:
            return to_text(os.fsencode(word))
    except UnicodeError:
        pass
    raise BadInputError(f"the argument {shown(word)} holds a character that no program can take")


def _read_program(
    operands: list[str], settings: Settings, cwd: bytes, read_stdin: Callable[[], bytes]
) -> _Program:
    """Also applies the script's directives."""
    source, *arguments = operands or ["-"]
    if source == "--":
        if not arguments or not arguments[0]:
            raise BadInputError("no command follows --; write, for example, -- python train.py")
        return _Program(name=os.path.basename(arguments[0]), argv=arguments)
    if not source:
        raise BadInputError("the script's name is empty; give a script, or a command after --")
    if source == "-":
        file, name, data = "standard input", "STDIN", read_stdin()
    else:
        file, name, data = source, os.path.basename(source), read_script(to_bytes(source), cwd)
    header = read_header(clean_script(data, file), file, settings)
    check_length(len(header.script), file)
    for directive in header.directives:
        apply_directive(settings, directive.words, directive.origin, exact=directive.continued)
    settings.wants_pbs_variables |= header.has_late_directives
    if misplaced := [word for word in arguments if word.partition("=")[0] in _OFTEN_MISPLACED]:
        settings.warn(
            COMMAND_LINE,
            f"{shown(misplaced[0])} goes to the script; the job's options go before its name",
        )
    return _Program(
        name=name, argv=arguments, script=header.script, has_directives=bool(header.directives)
    )


def _check_schedule(settings: Settings, walltime_s: int | None) -> None:
    if len(settings.dependencies) > MAX_DEPENDENCIES:
        raise BadInputError(
            f"a job may depend on at most {MAX_DEPENDENCIES:,} others; make those an array"
        )
    warning = settings.warning_signal
    if warning and walltime_s and warning.before_s >= walltime_s:
        raise BadInputError(
            "--warn: the signal would come before the job starts; give less than its walltime, "
            f"{format_duration(walltime_s)}"
        )


def _array(settings: Settings) -> ArraySpec | None:
    if settings.array and settings.array_throttle:
        return replace(settings.array, throttle=settings.array_throttle)
    return settings.array


def _payload(
    settings: Settings,
    program: _Program,
    submitter: Submitter,
    workdir: bytes,
    umask: int,
    *,
    pbs: bool,
) -> Payload:
    ambient = submitter.environment
    added = {}
    if with_pbs_variables := pbs or settings.wants_pbs_variables:
        added = pbs_variables(
            settings, ambient, cwd=submitter.cwd, home=submitter.home, workdir=workdir
        )
    whole = settings.export_all or not pbs
    environment = job_environment(settings, ambient, whole=whole, added=added)
    argv = tuple(map(to_bytes, program.argv or settings.script_arguments))
    check_room(environment, argv)
    return Payload(
        script=program.script,
        argv=argv,
        environment=environment,
        umask=(umask if settings.umask is None else settings.umask) & 0o777,
        dialect="pbs" if with_pbs_variables else "native",
        shell=settings.shell,
        login=not whole,
    )
