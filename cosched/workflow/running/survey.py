"""Decides which tasks are done, which are in hand, and which must run."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from cosched.core.job import State
from cosched.net.views import JobView
from cosched.workflow.formats.native import missing_input
from cosched.workflow.model import Task, Workflow, assemble
from cosched.workflow.running.ledger import Ledger, Receipt, digest
from cosched.workflow.running.tags import Tag

Fingerprint = Callable[[str], str | None]


class Survey(NamedTuple):
    tags: dict[str, Tag]
    done: set[str]
    # Open jobs of an earlier run: those that still do what is wanted, and those that do not.
    adopted: dict[str, JobView]
    obsolete: list[JobView]
    # The tasks to submit, each with the reason.
    due: dict[str, str]


def survey(workflow: Workflow, ledger: Ledger, jobs: Sequence[tuple[Tag, JobView]]) -> Survey:
    """List the jobs first: one that ends meanwhile has then left its receipt, or is adopted."""
    assert workflow.path
    fingerprint = cache(ledger.fingerprint)
    found = Survey({}, set(), {}, [], {})
    by_task: dict[str, list[tuple[Tag, JobView]]] = {}
    for tag, job in jobs:
        by_task.setdefault(tag.task, []).append((tag, job))
    for task in workflow.tasks.values():
        recipe = _recipe(workflow, task, found.tags, fingerprint)
        found.tags[task.id] = Tag.of(workflow.path, task, recipe)
        own = by_task.get(task.id, [])
        redone = next((parent for parent in task.parents if parent in found.due), None)
        if redone is None and len(own) == 1 and _still_serves(*own[0], task, found):
            found.adopted[task.id] = by_task.pop(task.id)[0][1]
            continue
        reason = _outdated(ledger.receipt(task.id), task, recipe, fingerprint)
        ahead = next((parent for parent in task.parents if parent not in found.done), None)
        if reason or ahead or own:
            cause = f"it follows {ahead!r}" if ahead else "its job is ending"
            found.due[task.id] = cause if not reason or (ahead and reason == _EDITED) else reason
        else:
            found.done.add(task.id)
    found.obsolete.extend(job for own in by_task.values() for _, job in own)
    return found


def remainder(workflow: Workflow, due: Mapping[str, str]) -> Workflow:
    """The tasks that are due. To them, what the others write is given."""
    tasks = [
        replace(
            task,
            parents=tuple(parent for parent in task.parents if parent in due),
            paced_by=tuple(parent for parent in task.paced_by if parent in due),
        )
        for task in workflow.tasks.values()
        if task.id in due
    ]
    files = (workflow.given | workflow.generated).values()
    return assemble(workflow.name, tasks, files, workflow.path)


_EDITED = "it was edited"


def _recipe(
    workflow: Workflow, task: Task, tags: Mapping[str, Tag], fingerprint: Fingerprint
) -> str:
    """Stands for all that decides the task's result, its ancestors included. Resources do not."""
    files = (workflow.given[name] for name in task.inputs if name in workflow.given)
    given = {file.id: fingerprint(file.id) for file in files if not file.awaited}
    for name in (name for name, found in given.items() if found is None):
        raise missing_input(task, name)
    commands = [variant and variant.command for variant in (task.cpu, task.gpu)]
    parents = sorted(tags[parent].recipe for parent in task.parents)
    return digest([commands, task.inputs, task.outputs, given, parents])


def _still_serves(tag: Tag, job: JobView, task: Task, found: Survey) -> bool:
    if job.state in (State.RUNNING, State.FROZEN):
        return tag.recipe == found.tags[task.id].recipe and not job.reason.startswith("ending")
    # It would be cancelled with any job that it waits for.
    return tag == found.tags[task.id] and not any(other in found.due for other in task.paced_by)


def _outdated(
    receipt: Receipt | None, task: Task, recipe: str, fingerprint: Fingerprint
) -> str | None:
    if not receipt:
        return "it has not completed"
    for name in task.outputs + task.inputs:
        if name in receipt.files and fingerprint(name) != receipt.files[name]:
            return f"{name!r} {'has changed' if fingerprint(name) else 'is missing'}"
    return None if receipt.recipe == recipe else _EDITED
