"""The placeholders in the stored paths of a job's logs."""

import re

from cosched.core.spec import JobId, JobSpec


def expand_path(pattern: bytes, spec: JobSpec, job_id: JobId, node: str) -> bytes:
    """Fill in `%j` (the job's number), `%a` (the task's index, or 0) and `%%`.

    `node` is where the script runs, or empty before it has started.
    """
    values = {b"j": b"%d" % job_id.job, b"a": b"%d" % (job_id.task or 0), b"%": b"%"}
    return re.sub(rb"%([ja%])", lambda match: values[match[1]], pattern)
