"""A worker's error as one line for the record."""

import errno
import os

from pinfold.spec.errors import PinfoldError, describe_error
from pinfold.spec.job import Job
from pinfold.spec.secrets import redact, secret_values


def explain(error: BaseException, job: Job) -> str:
    secrets = secret_values(job.secrets)
    if isinstance(error, PinfoldError):
        return redact(str(error), secrets)
    text = redact(describe_error(error), secrets)
    if isinstance(error, ImportError):
        return (
            f"{text.rstrip('.')}. A worker sees only what is in its id: the locked packages and "
            "the modules beside launch.py that its code names in an import statement."
        )
    if any(os.strerror(code) in f"{text} {error}" for code in (errno.ENOSPC, errno.EDQUOT)):
        return "The disk is full. Free some space and launch again: it will go on."
    if "RESOURCE_EXHAUSTED" in text or "OutOfMemoryError" in text:
        return f"A device ran out of memory. Lower --microbatch, or add nodes. {text}"
    return text
