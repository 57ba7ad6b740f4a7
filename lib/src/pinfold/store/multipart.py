"""Uploading to S3 in parts. boto3's own transfer cannot resume an interrupted upload."""

import base64
import hashlib
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from typing import Any

_SMALLEST_PART = 16 * 2**20
_MOST_PARTS = 10_000


def part_size(file_size: int) -> int:
    return max(_SMALLEST_PART, -(-file_size // _MOST_PARTS))


class Uploader:
    """A resumable uploader. The server checks each part against its MD5, and refuses a mismatch."""

    def __init__(self, client: Any, pool: Executor, parts_in_flight: int) -> None:
        self._client = client
        self._pool = pool
        self._room = threading.Semaphore(parts_in_flight)

    def upload(self, url: str, parts: Iterator[bytes], size: int) -> None:
        bucket, _, key = url.removeprefix("s3://").partition("/")
        where = {"Bucket": bucket, "Key": key}
        if size <= part_size(size):
            self._client.put_object(**where, **_checked(b"".join(parts)))
            return
        upload, stored = self._take_up(where)
        sent: list[Future[str] | str] = []
        for number, part in enumerate(parts, 1):
            # A part's ETag is its MD5. Where it is not, as with KMS, the part is sent again.
            if stored.get(number, "").strip('"') == _md5(part).hex():
                sent.append(stored[number])
                continue
            self._room.acquire()
            sent.append(self._pool.submit(self._send, upload, number, part))
        tags = [tag if isinstance(tag, str) else tag.result() for tag in sent]
        listed = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(tags, 1)]
        self._client.complete_multipart_upload(**upload, MultipartUpload={"Parts": listed})

    def _take_up(self, where: dict[str, str]) -> tuple[dict[str, str], dict[int, str]]:
        """Resume or start an upload of this key. Return it, with the ETags of the parts it has."""
        listing = self._client.list_multipart_uploads(Bucket=where["Bucket"], Prefix=where["Key"])
        earlier = [entry for entry in listing.get("Uploads", []) if entry["Key"] == where["Key"]]
        started = earlier[-1] if earlier else self._client.create_multipart_upload(**where)
        upload = where | {"UploadId": started["UploadId"]}
        pages = self._client.get_paginator("list_parts").paginate(**upload)
        return upload, {p["PartNumber"]: p["ETag"] for page in pages for p in page.get("Parts", [])}

    def _send(self, upload: dict[str, str], number: int, part: bytes) -> str:
        try:
            answer = self._client.upload_part(**upload, PartNumber=number, **_checked(part))
            return str(answer["ETag"])
        finally:
            self._room.release()


def _checked(content: bytes) -> dict[str, object]:
    return {"Body": content, "ContentMD5": base64.b64encode(_md5(content)).decode()}


def _md5(content: bytes) -> bytes:
    return hashlib.md5(content, usedforsecurity=False).digest()
