"""Whole runs on a real MinIO of their own, which they may lose."""

import threading
import time

import pytest

from pinfold.store import s3
from pinfold.store.s3 import configure_fsspec
from support.launching import finish, wait_for
from support.relay import Relay
from support.servers import Minio

STORE = "s3://bucket/runs"


@pytest.fixture
def server(tmp_path):
    with Minio(tmp_path / "minio") as minio:
        yield minio


@pytest.fixture
def relay(server):
    made = Relay(server.port)
    yield made
    made.close()


def test_a_framework_uploads_equal_parts_with_none_of_the_newer_checksums(s3, monkeypatch):
    import fsspec
    from aiobotocore.httpsession import AIOHTTPSession

    configure_fsspec()
    files, sent = fsspec.filesystem("s3", skip_instance_cache=True), []
    send = AIOHTTPSession.send

    def noting(session, request):
        sent.extend([request.headers] * ("partNumber" in request.url))
        return send(session, request)

    monkeypatch.setattr(AIOHTTPSession, "send", noting)
    with files.open(f"{s3}/checkpoint", "wb", block_size=5 * 2**20) as file:
        for mebibytes in (6, 11, 2):
            file.write(bytes(mebibytes * 2**20))
    assert [int(headers["Content-Length"]) // 2**20 for headers in sent] == [5, 5, 5, 4]
    assert not any("checksum" in name.lower() for headers in sent for name in headers)


def profile(experiment, relay, addressing):
    settings = f'endpoint = "http://localhost:{relay.port}"\naddressing = "{addressing}"'
    return experiment.profile(f'store = "{STORE}"\n[s3]\n{settings}')


@pytest.mark.engine
def test_a_server_that_goes_away_in_the_middle_of_a_checkpoint(experiment, finished, server, relay):
    cluster, gone = profile(experiment, relay, "path"), threading.Event()

    def lose_server_during(step):
        def before(method, path):
            if method == "PUT" and f"step-{step}/d/" in path and not gone.is_set():
                server.__exit__()
                gone.set()

        gone.clear()
        relay.before = before

    lose_server_during(6)
    impatient = server.environment | {"PINFOLD_STORE_PATIENCE": "2"}
    assert "does not answer" in finish(experiment.start(*cluster, env=impatient), code=1).err
    server.__enter__()
    assert experiment("status", *cluster, env=server.environment).run["state"] == "stopped"

    lose_server_during(9)
    launcher = experiment.start(*cluster, env=server.environment)
    wait_for(lambda: gone.is_set() or launcher.poll() is not None)
    time.sleep(5)
    server.__enter__()
    run = finish(launcher).run
    assert run["weights_sha256"] == finished.outcome.run["weights_sha256"]
    log = experiment("logs", *cluster, env=server.environment).run["log"]
    assert "Starting after step 3" in log and "Exported step 12" in log
    assert run["path"] == f"{STORE}/{run['id']}" and not (experiment.folder / "runs").exists()
    assert {host for _, host, _ in relay.requests} == {f"localhost:{relay.port}"}
    assert all(
        path.startswith("/bucket/runs/") for verb, _, path in relay.requests if verb == "PUT"
    )


@pytest.mark.engine
def test_two_hosts_with_virtual_addressing_in_every_client_and_a_server_that_stumbles(
    experiment, finished, server, relay, hooks
):
    cluster = profile(experiment, relay, "virtual")
    # Ours, Levanter's and TensorStore's.
    codes = {"metrics.jsonl": 502, "metadata.json": 500, "manifest.ocdbt": 503}

    def stumble(method, path):
        if method == "PUT" and (code := codes.pop(path.rpartition("/")[2], None)):
            return f"HTTP/1.1 {code} No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode()
        return None

    relay.before = stumble
    run = experiment(*cluster, "--nodes", 2, env=server.environment | hooks.env).run
    assert run["final"]["eval/loss"] == pytest.approx(
        finished.outcome.run["final"]["eval/loss"], 1e-4
    )
    assert "hf" in run["exports"] and not codes
    assert {host for _, host, _ in relay.requests} == {f"bucket.localhost:{relay.port}"}
    assert any(path.endswith("manifest.ocdbt") for _, _, path in relay.requests)


@pytest.mark.parametrize(
    ("style", "endpoint"), [("path", "https://s3.example"), ("virtual", "https://data.s3.example")]
)
def test_one_setting_gives_boto3_and_tensorstore_the_same_address(style, endpoint, monkeypatch):
    monkeypatch.setattr("fsspec.config.conf", {})
    settings = {"AWS_ENDPOINT_URL": "https://s3.example", "PINFOLD_S3_ADDRESSING": style}
    for name, value in (
        settings | {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
    ).items():
        monkeypatch.setenv(name, value)
    spec = s3.tensorstore_spec("s3://data/key")
    assert (spec["endpoint"], "bucket" in spec) == (endpoint, style == "path")
    url = s3.client().generate_presigned_url("get_object", {"Bucket": "data", "Key": "key"})
    assert url.startswith(f"{endpoint}{'/data' * (style == 'path')}/key?")
