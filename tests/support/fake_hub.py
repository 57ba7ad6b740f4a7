"""A stand-in for Hugging Face's server, for the real client to upload to."""

import base64
import hashlib
import http.server
import json
import re
import threading


class FakeHub(http.server.ThreadingHTTPServer):
    """Keeps `repositories`, each with `private` and `files`, by `TYPE/OWNER/NAME`."""

    token = "hf_planted0123456789"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.large_files, self.requests = {}, {}, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": self.token,
            "HF_HUB_DISABLE_XET": "1",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def _handle(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(path := self.path.partition("?")[0])
        status, answer = self._answer(path, body)
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = _handle

    def _answer(self, path, body):
        hub = self.server
        if path.startswith("/large/"):
            hub.large_files[path.removeprefix("/large/")] = body
            return 200, {}
        if path == "/api/validate-yaml":
            return 200, {}
        if self.headers.get("Authorization") != f"Bearer {hub.token}":
            return 401, {"error": "Invalid credentials"}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for one in objects:
                one["actions"] = {"upload": {"href": f"{hub.url}/large/{one['oid']}"}}
            return 200, {"transfer": "basic", "objects": objects}
        if asked := re.fullmatch(r"(/datasets)?/([^/]+/[^/]+)/resolve/main/(.+)", path):
            repository = hub.repositories[f"{'dataset' if asked[1] else 'model'}/{asked[2]}"]
            return 200, repository["files"][asked[3]]
        kind, name, action = re.match(r"/api/(\w+)s/([^/]+/[^/]+)/?(\w*)", path).groups()
        repository = hub.repositories[f"{kind}/{name}"]
        if action == "tree":
            listed = repository["files"].items()
            return 200, [{"type": "file", "path": p, "size": len(c), "oid": "0"} for p, c in listed]
        if action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            files = [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]
            return 200, {"files": files}
        if action == "commit":
            self._commit(repository["files"], map(json.loads, body.splitlines()))
            return 200, {"commitUrl": f"{hub.url}/{name}/commit/{'a' * 40}", "commitOid": "a" * 40}
        return 200, {"id": name, "private": repository["private"]}

    def _create(self, asked):
        name, kind = f"{asked['organization']}/{asked['name']}", asked.get("type") or "model"
        is_new = f"{kind}/{name}" not in self.server.repositories
        is_private = asked.get("visibility") == "private" or asked.get("private", False)
        self.server.repositories.setdefault(f"{kind}/{name}", {"private": is_private, "files": {}})
        url = f"{self.server.url}/{'datasets/' * (kind == 'dataset')}{name}"
        return 200 if is_new else 409, {"url": url}

    def _commit(self, files, operations):
        for operation in operations:
            kind, value = operation["key"], operation["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]

    def log_message(self, *_):
        pass
