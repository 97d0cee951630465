"""The daemon's settings, as the plain numbers that the core takes."""

from cosched.config.settings import DaemonSettings
from cosched.core.policy import Account, Policy, QueueRules


def policy_of(settings: DaemonSettings) -> Policy:
    return Policy(
        memory_per_core_mib=_plain(settings.default_memory_per_core),
        walltime_s=_plain(settings.default_time),
        queues={
            str(queue.name): QueueRules(
                priority=queue.priority,
                walltime_s=_plain(queue.default_time),
                max_walltime_s=_plain(queue.max_time),
                max_cores=queue.max_cores,
                max_gpus=queue.max_gpus,
                no_freeze=queue.no_freeze,
                preemptible=queue.preemptible,
            )
            for queue in settings.queues
        },
        accounts={
            str(account.name): Account(tuple(map(str, account.users)), account.weight)
            for account in settings.accounts
        },
        half_life_s=int(settings.usage_half_life),
        cores_per_gpu=settings.cores_per_gpu,
        max_frozen_s=int(settings.max_frozen),
    )


def _plain(amount: int | None) -> int | None:
    """The settings' own kinds of int cannot be stored."""
    return int(amount) if amount else None
