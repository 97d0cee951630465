"""Runs a scheduling pass: frozen jobs resume, then queued jobs start in order, then fillers."""

import math

from cosched.core.execution import dependencies, lending, separate_jobs
from cosched.core.scheduling import filling, switches, window_changes, within_limits
from cosched.core.scheduling.preemption import release_cleared
from cosched.core.scheduling.scheduling_pass import SchedulingPass
from cosched.core.state.cluster import Cluster

# Work, not time, bounds a pass, so that a run can be repeated exactly. See `Cluster.work`.
WORK_PER_STAGE = 6_000
RELEASES_PER_PASS = 250
# How often time alone can let a job start: headroom fades, or a borrower's return comes in reach.
_REVIEW_EVERY_S = 120


def schedule(cluster: Cluster, now: float) -> None:
    """Runs one pass. Call again soon while `cluster.queue.needs_pass`, and at `next_review`."""
    # Queue the jobs that have become eligible, and bring the pass's inputs up to date.
    cluster.survey()
    queue = cluster.queue
    queue.begin_pass(now)
    cluster.headroom.count_stranded(cluster.stranding.by_cpu_jobs, now)
    releases_left = dependencies.propagate(cluster, now, RELEASES_PER_PASS)
    more_begin = cluster.release_deferred(now, RELEASES_PER_PASS)
    # A full batch of releases takes about as long as a stage, so less is left for starts.
    work = WORK_PER_STAGE // 2 if more_begin or cluster.reviews else WORK_PER_STAGE
    within_limits.lift_limits(cluster, now)
    within_limits.favour_guaranteed(cluster)
    cluster.timeline.extend_overruns(now)
    if cluster.cleared:
        release_cleared(cluster, now)
    window_changes.follow(cluster, now)
    if cluster.switch_waits:
        switches.end_waits(cluster, now)
    separate_jobs.keep_apart(cluster, now)
    if not cluster.reviewed_at <= now < cluster.reviewed_at + _REVIEW_EVERY_S:
        cluster.reviewed_at = now
        queue.freed.update(dict.fromkeys(_lending_nodes(cluster)))

    # Hand out resources, in order of precedence.
    if cluster.frozen:
        lending.thaw(cluster, now)
    if cluster.fillers:
        SchedulingPass(cluster, now).reserve_for_all()
        filling.promote(cluster, now)
    SchedulingPass(cluster, now).run(work)
    separate_jobs.keep_apart(cluster, now)
    if cluster.fillers or queue.fillers:
        SchedulingPass(cluster, now).reserve_for_all()
        filling.fill(cluster, now, cluster.work + WORK_PER_STAGE)

    # Account for what changed, and release the jobs that waited for these starts.
    cluster.stranding.settle(cluster.touched, queue.gpu_changes, now)
    queue.gpu_changes.clear()
    cluster.touched.clear()
    dependencies.propagate(cluster, now, releases_left)
    reordered = within_limits.favour_guaranteed(cluster)
    cluster.work_at_pass = cluster.work
    queue.releasing = more_begin or reordered or bool(cluster.reviews)


def next_review(cluster: Cluster) -> float:
    """Returns when a pass could next start a job although nothing has happened."""
    waits = cluster.queue.index.all and (cluster.headroom.ready or cluster.borrowers)
    review_at = cluster.reviewed_at + _REVIEW_EVERY_S if waits else math.inf
    change_at = cluster.timeline.windows.next_change if cluster.jobs else math.inf
    return min(
        review_at, change_at, within_limits.next_renewal(cluster), *cluster.switch_waits.values()
    )


def _lending_nodes(cluster: Cluster) -> list[str]:
    """The nodes where more may be lent, or taken back, once the walltimes there are nearer."""
    waits = cluster.borrowers and cluster.queue.index.with_gpus
    with_gpus = cluster.free.with_gpus if waits else {}
    lent = [name for name, free in with_gpus.items() if free.freezable_cores]
    return [*lent, *cluster.headroom.ready] if cluster.borrowers else []
