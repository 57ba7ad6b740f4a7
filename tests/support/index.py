"""A package index on loopback, as bare as a company's mirror: no dates, and 403 for all else."""

import functools
import hashlib
import html
import http.server
import re
import threading
import zipfile
from pathlib import Path

from packaging.utils import canonicalize_name

from pinfold.project.locks.lock import BUILDER, Lock
from pinfold.project.packages.copying import Need, collect_wheels
from pinfold.project.packages.platforms import HERE
from pinfold.project.project import Project


class Index:
    """Serves `files`. A test may change them, and its other attributes, as it goes."""

    def __init__(self, files=()):
        self.files = {Path(file).name: Path(file) for file in files}
        self.yanked, self.gives_hashes, self.requests = set(), True, []
        self.authorization = None
        handler = functools.partial(_Handler, self)
        self._server = _Server(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/simple"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def variables(self, scratch):
        """With which uv knows only this index, and starts with an empty cache in `scratch`."""
        return {
            "UV_DEFAULT_INDEX": self.url,
            "UV_CACHE_DIR": str(scratch / "uv-cache"),
            "UV_PYTHON_DOWNLOADS": "never",
            "UV_HTTP_RETRIES": "0",
        }

    def add(self, file):
        self.files[file.name] = file

    def lose(self, name):
        self.files = {k: file for k, file in self.files.items() if _project(k) != name}

    @property
    def names_asked(self):
        return {path.split("/")[2] for path in self.requests if path.startswith("/simple/")}

    def page(self, name):
        def link(file):
            fragment = f"#sha256={sha256(file)}" if self.gives_hashes else ""
            yanked = ' data-yanked=""' if file.name in self.yanked else ""
            return f'<a href="/files/{html.escape(file.name)}{fragment}"{yanked}>{file.name}</a>'

        return "".join(link(file) for k, file in self.files.items() if _project(k) == name)


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256  # uv opens 50 connections at once.

    def handle_error(self, *_):
        """uv hangs up once it has what it wants of a file."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def __init__(self, index, *arguments):
        self._index = index
        super().__init__(*arguments)

    def do_GET(self):
        self._index.requests.append(self.path)
        if self.headers.get("Authorization") != self._index.authorization:
            return self._begin(401, 0, {"WWW-Authenticate": 'Basic realm="index"'})
        _, section, name, *_ = [*self.path.replace("%2B", "+").split("/"), ""]
        if section == "simple" and (page := self._index.page(name).encode()):
            self._begin(200, len(page), {"Content-Type": "text/html"})
            self.wfile.write(page)
        elif section == "files" and name in self._index.files:
            self._send(self._index.files[name])
        else:
            self._begin(403, 0, {})
        return None

    def do_HEAD(self):
        file = self._index.files.get(self.path.rpartition("/")[2])
        size = file.stat().st_size if file else 0
        self._begin(200 if file else 403, size, {"Accept-Ranges": "bytes"})

    def _send(self, file):
        """With ranges, by which uv reads a wheel's metadata without the rest of it."""
        size = file.stat().st_size
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        start, end = int(first), min(int(last or size), size - 1)
        if "Range" in self.headers:
            self._begin(206, end + 1 - start, {"Content-Range": f"bytes {start}-{end}/{size}"})
        else:
            self._begin(200, size, {})
        with file.open("rb") as content:
            self.connection.sendfile(content, start, end + 1 - start)

    def _begin(self, status, length, headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


def sha256(file):
    return _sha256(file, file.stat().st_mtime_ns)


@functools.cache
def _sha256(file, _modified):
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _project(file_name):
    return canonicalize_name(file_name.partition("-")[0])


def cpu_wheels(*folders, only=None):
    """This machine's wheels for these projects' CPU runs, and the builder, from the real index."""
    packages = {p.pin: p for folder in folders for p in Lock.read(folder).needed_here()}
    chosen = [package for package in packages.values() if only is None or package.name in only]
    return collect_wheels(
        Project.load(folders[0]), [Need(p, HERE) for p in (BUILDER, *chosen)], None
    )


def make_wheel(folder, name, version="1.0", requires=(), tag="py3-none-any", text="locked"):
    """Its one module has `TEXT`, which shows which file was installed."""
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {one}\n" for one in requires)
    members = {
        f"{module}.py": f"TEXT = {text!r}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    members[f"{info}/RECORD"] = "".join(f"{one},,\n" for one in [*members, f"{info}/RECORD"])
    file = Path(folder, text, f"{module}-{version}-{tag}.whl")
    file.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(file, "w") as wheel:
        for member, content in members.items():
            wheel.writestr(zipfile.ZipInfo(member), content)
    return file


def hollow_wheel(folder, installed):
    """Write a wheel with an installed package's metadata and no code, for uv to resolve."""
    tag = re.findall(r"(?m)^Tag: (\S+)", installed.read_text("WHEEL"))[-1]
    stem = f"{canonicalize_name(installed.name).replace('-', '_')}-{installed.version}"
    with zipfile.ZipFile(file := Path(folder, f"{stem}-{tag}.whl"), "w") as wheel:
        for name in ("METADATA", "WHEEL"):
            wheel.writestr(f"{stem}.dist-info/{name}", installed.read_text(name))
    return file
