"""Jobs that are read from the store share their equal parts, which halves their memory."""

from typing import Any

from msgspec.structs import force_setattr

from cosched.core.job import JobRecord

_FIELDS = ("name", "request", "queue", "account", "command", "workdir", "stdout", "stderr")


class Sharing:
    def __init__(self) -> None:
        self._first: dict[object, Any] = {}

    def apply(self, record: JobRecord) -> JobRecord:
        """Only to a record that has just been decoded. Its value stays the same."""
        first, spec = self._first.setdefault, record.spec
        record.owner = first(record.owner, record.owner)
        for field in _FIELDS:
            if (value := getattr(spec, field)) is not None:
                force_setattr(spec, field, first(value, value))
        return record
