"""Querying the index for a package's files, through uv so that its settings and logins apply."""

import contextlib
import netrc
import os
import re
import shutil
import sys
import tempfile
import tomllib
import urllib.parse
from dataclasses import dataclass
from pathlib import Path

from pinfold.project.locks.lock import Locked
from pinfold.project.packages.platforms import Platform
from pinfold.project.project import MANIFEST, Project
from pinfold.spec.errors import PinfoldError, describe_error
from pinfold.tools import uv, uv_reason

_REFUSAL = re.compile(
    r"\S+ was not found in the (package registry|provided package locations|cache)"
    r"|there (is|are) no versions? of \S+|\S+ ha(s|ve) no (\S+ ){0,2}?wheels"
    r"|\S+ ha(s|ve) no `[^`]+`-compatible wheels|\((403 Forbidden|404 Not Found)\)"
)
_INDEX_SETTINGS = ("index", "index-url", "extra-index-url", "index-strategy", "no-index")
_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL")
_TIMEOUT_SECONDS = 300


class IndexUnreachableError(PinfoldError):
    pass


@dataclass(frozen=True)
class Listed:
    name: str
    url: str
    hash: str
    """The file's hash as a lock writes it: `sha256:HEX`."""


def refusal_in(uv_error: str) -> str | None:
    """Return what the index lacks or withholds, in uv's words, or None for any other failure."""
    match = _REFUSAL.search(" ".join(uv_error.split()))
    if match and match[0].startswith("("):  # The package is named elsewhere in the message.
        return uv_reason(uv_error)
    return match[0] if match else None


def list_files(project: Project, package: Locked, platform: Platform) -> list[Listed]:
    """Return the index's files of this version, with one request for the package's page.

    Where the index gives no hashes, uv downloads the files to compute them.
    """
    import tomlkit

    settings = {key: project.setting("tool", "uv", key) for key in _INDEX_SETTINGS}
    if project.setting("tool", "uv", "sources", package.name, "index"):
        settings["sources"] = {package.name: project.setting("tool", "uv", "sources", package.name)}
    requirement = f"{package.name}=={package.version}"
    manifest = {
        "project": {"name": "pinfold-query", "version": "0", "dependencies": [requirement]},
        "tool": {"uv": {key: value for key, value in settings.items() if value}},
    }
    options = ["--quiet", "--no-deps", "--format=pylock.toml", "--python", sys.executable]
    if platform.target:
        options += ["--python-platform", platform.target]
    if platform.python:
        options += ["--python-version", platform.python]
    with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
        Path(scratch, MANIFEST).write_text(tomlkit.dumps(manifest), "utf-8")
        # uv would leave out the wheels for any macOS after 13.
        newest = {"MACOSX_DEPLOYMENT_TARGET": "99.0"}
        result = uv(Path(scratch), "pip", "compile", *options, MANIFEST, variables=newest)
    if result.returncode and refusal_in(result.stderr):
        return []
    if result.returncode:
        raise IndexUnreachableError(f"The index could not be asked: {uv_reason(result.stderr)}")
    (entry,) = tomllib.loads(result.stdout)["packages"]
    files = [*entry.get("wheels", []), *filter(None, [entry.get("sdist")])]
    urls = [file.get("url") or Path(scratch, file["path"]).resolve().as_uri() for file in files]
    return [
        Listed(file_name(url), url, f"sha256:{file['hashes'].get('sha256')}")
        for file, url in zip(files, urls, strict=True)
    ]


def download(file: Listed, target: Path) -> None:
    import http.client
    import urllib.request

    address, logins = urllib.parse.urlsplit(file.url), urllib.request.HTTPPasswordMgrWithPriorAuth()
    url = address._replace(netloc=address.netloc.rpartition("@")[2]).geturl()
    if login := _login(address):
        logins.add_password(None, url, *login, is_authenticated=True)
    opener = urllib.request.build_opener(urllib.request.HTTPBasicAuthHandler(logins))
    try:
        with opener.open(url, timeout=_TIMEOUT_SECONDS) as body, target.open("wb") as out:
            shutil.copyfileobj(body, out)
    except (OSError, http.client.HTTPException) as error:
        raise PinfoldError(f"Could not download {file.name}: {describe_error(error)}") from error


def _login(address: urllib.parse.SplitResult) -> tuple[str, str] | None:
    """Return the user and password for this host, from an index's URL or from `~/.netrc`."""
    indexes = [urllib.parse.urlsplit(os.environ.get(name, "")) for name in _INDEX_VARIABLES]
    for url in (address, *indexes):
        if url.username and url.hostname == address.hostname:
            return urllib.parse.unquote(url.username), urllib.parse.unquote(url.password or "")
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        if entry := netrc.netrc(os.environ.get("NETRC")).authenticators(address.hostname or ""):
            return entry[0], entry[2]
    return None


def file_name(url: str) -> str:
    return urllib.parse.unquote(urllib.parse.urlsplit(url).path.rpartition("/")[2])
