"""The real Hugging Face client, against a local stand-in for the hub."""

import http.server
import json
import threading
import urllib.parse

import pytest

from support.launching import sets

COMMIT = "c0ffee" * 6 + "0123"


@pytest.fixture
def hub(experiment):
    folder = experiment.folder
    files = {
        f"/datasets/lab/words/resolve/{COMMIT}/data/train.jsonl": folder / "train.jsonl",
        **{f"/lab/model/resolve/{COMMIT}/{f.name}": f for f in (folder / "tokenizer").iterdir()},
    }
    size = (folder / "train.jsonl").stat().st_size
    listing = [{"type": "file", "path": "data/train.jsonl", "size": size, "oid": "1"}]
    requests = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(urllib.parse.urlparse(self.path).path)
            requests.append(path)
            code, body = 200, b""
            if path in files:
                body = files[path].read_bytes()
            elif f"/lab/words/tree/{COMMIT}" in path:
                body = json.dumps(listing).encode()
            elif path.endswith(f"/lab/words/paths-info/{COMMIT}"):
                asked = self.rfile.read(int(self.headers["Content-Length"]))
                folder = [{"type": "directory", "path": "data", "oid": "2"}]
                body = json.dumps(listing if b"jsonl" in asked else folder).encode()
            elif path.endswith(f"/lab/words/revision/{COMMIT}"):
                body = json.dumps({"id": "lab/words", "sha": COMMIT}).encode()
            else:
                code = 404
            self.send_response(code)
            headers = {
                "Content-Length": len(body),
                "ETag": f'"{len(body)}"',
                "X-Repo-Commit": COMMIT,
            }
            # Like some mirrors, it gives no reason for the 404 of one of the optional files.
            if code == 404 and not path.endswith(".jinja"):
                headers["X-Error-Code"] = "EntryNotFound" if COMMIT in path else "RevisionNotFound"
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        yield {"HF_ENDPOINT": endpoint, "HF_HOME": str(folder / "hf-home")}, requests
        server.shutdown()


def test_a_data_set_at_a_revision_plans_offline_and_trains_as_the_local_copy(
    experiment, hub, finished
):
    env, requests = hub
    remote = sets(
        {
            "data.train": f"hf://datasets/lab/words@{COMMIT}/data/*.jsonl",
            "data.tokenizer": f"hf://lab/model@{COMMIT}",
        }
    )
    planned = experiment("plan", *remote, env=env).run
    assert requests == []
    trained = experiment(*remote, env=env).run
    assert trained["id"] == planned["id"]
    assert trained["weights_sha256"] == finished.outcome.run["weights_sha256"]


def test_a_revision_that_does_not_exist_is_bad_input(experiment, hub):
    missing = f"hf://datasets/lab/words@{'0' * 40}/data"
    assert missing in experiment("--set", f"data.train={missing}", env=hub[0], code=2).err
