"""Plans a job without queueing it, for `sbatch --test-only`."""

from cosched.core.operations.submit import checked_record
from cosched.core.scheduling.forecast import Forecast
from cosched.core.state.job import Job
from cosched.core.state.shape import Entry
from cosched.model.job import Caller
from cosched.net.tickets import Asker
from cosched.protocol.calls import Reply
from cosched.protocol.trial import Trial, TrySubmit
from cosched_daemon.access import check_may_submit
from cosched_daemon.plugins.plugin import Plugin


class Trials(Plugin):
    answers = (TrySubmit,)

    def answer(self, call: TrySubmit, caller: Caller, asker: Asker, now: float) -> None:
        cluster = self.host.cluster
        check_may_submit(self.host.settings, caller)
        hook = self.host.hook
        spec = hook.submitted("", call.spec, None, caller)[0] if hook else call.spec
        job = Job(checked_record(cluster, spec, caller, now))
        forecast = Forecast(cluster, now)
        forecast.starts()
        shape, begin_at = cluster.queue.shape_of(job), max(now, job.spec.begin_at or 0)
        order = cluster.order.if_submitted(job, shape, begin_at)
        plan = forecast.plan(Entry(job, shape, order, job.length), begin_at)
        trial = Trial(
            number=job.number,
            queue=job.spec.queue,
            cores=sum(each.cores for each in plan.holds.values()) if plan else 0,
            start=plan.start if plan else None,
            nodes=tuple(plan.holds) if plan else (),
            warnings=(*job.spec.warnings, *spec.hints[len(call.spec.hints) :]),
        )
        asker.reply(Reply.of(trial))
