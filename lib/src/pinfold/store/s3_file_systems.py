"""The two ways in which s3fs is used, so that each request is retried by only one layer."""

import s3fs

from pinfold.store.outages import current_patience, is_transient


class SingleTry(s3fs.S3FileSystem):
    """The harness's own file system. `outages.patient` retries its requests."""

    retries = 1


class Retrying(s3fs.S3FileSystem):
    """The file system that other libraries get from fsspec, such as a framework's checkpointer.

    Retrying a framework's whole call would leave the other ranks behind, so s3fs retries here.
    """

    @property
    def retries(self) -> int:
        # s3fs's first ten pauses take 29 s together, and each later one 15.
        seconds = current_patience()
        return 10 + round(seconds / 15) if seconds >= 29 else 5


s3fs.set_custom_error_handler(is_transient)
