"""What `why` prints after a pending job's reason: what is in its way, and its planned start."""

from collections.abc import Iterator
from itertools import islice, takewhile

from cosched.base.units import format_duration, plural
from cosched.core.reasons import fillers, node_faults, suggestions
from cosched.core.reasons.running import prediction_and_deadline
from cosched.core.reasons.shortage import MOST_NAMED, first_few
from cosched.core.scheduling import deadlines
from cosched.core.scheduling.availability import Availability
from cosched.core.scheduling.forecast import Forecast
from cosched.core.state.cluster import Cluster
from cosched.core.state.eligibility import Ineligible, why_ineligible
from cosched.core.state.job import Job
from cosched.core.state.node import NodeAllocation
from cosched.core.state.shape import Shape
from cosched.core.state.timeline import Reservation


def about_start(cluster: Cluster, job: Job, now: float) -> Iterator[str]:
    yield from prediction_and_deadline(job, now)
    yield from node_faults.about_waiting(cluster, job)
    forecast = Forecast(cluster, now)
    yield from _about_plan(cluster, job, now, forecast)
    if warning := deadlines.warning(cluster, job, now, forecast):
        yield f"Warning: {warning}."


def _about_plan(cluster: Cluster, job: Job, now: float, forecast: Forecast) -> Iterator[str]:
    entry = cluster.queue.entry_of(job)
    if entry is None or cluster.over_limit(job, entry.shape):
        return
    yield from islice(_nodes_out_of_service(cluster, entry.shape), MOST_NAMED)
    yield from fillers.about_withheld(cluster, job)
    if job.may_fill:
        yield from fillers.about_waiting(Availability(cluster, entry, now), job)
    if plan := forecast.reservation(job):
        if tasks := list(dict.fromkeys(each.task.id for each in _in_the_way(cluster, plan, now))):
            yield f"In its way: {plural(len(tasks), 'job')} ({first_few(tasks)})."
        yield f"{_position(forecast, job)} {_planned_start(forecast, plan, now)}"
        yield from suggestions.looser_layout(cluster, forecast, entry, plan, now)
    elif not forecast.has_reached(job):
        yield f"It has no planned start yet: more than {forecast.jobs_ahead(job)} jobs are ahead."
    yield from suggestions.to_start_now(cluster, entry, now)


def _in_the_way(cluster: Cluster, plan: Reservation, now: float) -> Iterator[NodeAllocation]:
    """Yields the jobs that hold what the plan needs, unless it waits longer for a reservation."""
    changes = cluster.timeline.windows.changes(now) if cluster.timeline.windows.all else ()
    if plan.start in takewhile(lambda at: at <= plan.start, changes):
        return
    for alloc in plan.waits_for:
        holds, free = plan.holds.get(alloc.share.node), cluster.nodes[alloc.share.node].resources
        has_license = dict(plan.licenses).keys() & dict(alloc.job.spec.licenses)
        if has_license or (holds and not free.covers(holds)):
            yield alloc


def _nodes_out_of_service(cluster: Cluster, shape: Shape) -> Iterator[str]:
    """Names those that could run some part of the job."""
    for name, resources in cluster.installed.node_resources.items():
        node = cluster.nodes[name]
        groups = shape.request.groups if name not in cluster.free.node_resources else ()
        fitting = (group for group in groups if resources.capacity(group))
        if any(why_ineligible(group, node) is Ineligible.OUT_OF_SERVICE for group in fitting):
            cause = node.drain_reason or (node.record.lease and node.record.lease.note)
            yield f"Node {name} is {node.state}{f' ({cause})' if cause else ''}."


def _position(forecast: Forecast, job: Job) -> str:
    if ahead := forecast.jobs_ahead(job):
        return f"Ahead of it in the queue: {plural(ahead, 'job')}."
    return f"{'Its array' if job.spec.array else 'It'} is first in the queue."


def _planned_start(forecast: Forecast, plan: Reservation, now: float) -> str:
    if not forecast.is_known(plan):
        return "No planned start: a job in its way has no walltime."
    predicted = any(alloc.expected_at < alloc.ends_at for alloc in plan.waits_for)
    basis = "end as similar ones did" if predicted else "use their full walltime"
    return f"Planned start: in {format_duration(plan.start - now)}, if jobs {basis}."
