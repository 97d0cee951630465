"""Saves memory by making freshly decoded records share the field values that are equal."""

from functools import lru_cache
from typing import Any

from msgspec.structs import force_setattr

from cosched.core.state.node import NodeRecord
from cosched.model.hardware import shared_cores
from cosched.model.job import JobRecord

_OF_SPEC = (
    *("name", "program", "walltime_s", "queue", "qos", "account"),
    *("command", "workdir", "stdout", "stderr"),
)


def _same(value: Any) -> Any:
    return value


# Each returns the first of equal values. Names are often unique, and must not push requests out.
_first, _first_struct = lru_cache(1024, typed=True)(_same), lru_cache(8192)(_same)


def share_node(record: NodeRecord) -> NodeRecord:
    force_setattr(record.hardware, "cores", shared_cores(record.hardware.cores)[0])
    return record


def share_job(record: JobRecord) -> JobRecord:
    spec, queued = record.spec, record.queued
    record.owner, record.requested = _first_struct(record.owner), _first_struct(record.requested)
    record.checksum = _first(record.checksum)
    force_setattr(spec, "request", _first_struct(spec.request))
    for field in _OF_SPEC:
        if value := getattr(spec, field):
            force_setattr(spec, field, _first(value))
    if queued:
        queued.urgency = queued.urgency or 0
        if queued.since == record.submitted_at:
            queued.since = record.submitted_at
    return record
