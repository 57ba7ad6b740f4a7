"""Checking for a cloud store's credentials, before any request is made.

Only a metadata server knows a machine's own role, so that role counts only if the user opts in.
"""

import os
from pathlib import Path


def credentials_problem(url: str) -> str | None:
    if url.startswith("s3://") and not _has_aws_keys():
        return (
            f"There are no credentials for {url}. Export AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY. For this machine's role, set AWS_EC2_METADATA_DISABLED=false."
        )
    if url.startswith("gs://") and not _has_google_keys():
        return (
            f"There are no credentials for {url}. Run `gcloud auth application-default login`. "
            "For this machine's service account, set NO_GCE_CHECK=false."
        )
    return None


def _has_google_keys() -> bool:
    gcloud = Path(os.environ.get("CLOUDSDK_CONFIG") or Path.home() / ".config/gcloud")
    login = gcloud / "application_default_credentials.json"
    file = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or login
    return os.path.isfile(file) or os.environ.get("NO_GCE_CHECK", "").lower() == "false"


def _has_aws_keys() -> bool:
    import botocore.exceptions
    import botocore.session
    import fsspec.config

    if {"key", "anon", "profile"} & fsspec.config.conf.get("s3", {}).keys():
        return True
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "false":
        return True
    session = botocore.session.Session()
    try:
        session.get_component("credential_provider").remove("iam-role")
        return session.get_credentials() is not None
    except botocore.exceptions.BotoCoreError:
        return False
