"""Installing locked packages by hash, and whole environments of them."""

import contextlib
import dataclasses
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from pinfold.project.locks.lock import Lock, Locked
from pinfold.project.locks.manifest import wheels_folder
from pinfold.project.packages.cache import PackageCache, links_page
from pinfold.project.packages.copying import Need, describe_missing, for_each
from pinfold.project.packages.index import refusal_in
from pinfold.project.packages.platforms import HERE, Platform
from pinfold.spec.errors import PinfoldError
from pinfold.store.documents import digest
from pinfold.store.leases import exclusive, lease
from pinfold.store.location import Location
from pinfold.tools import uv, uv_or_fail, uv_reason

_log = logging.getLogger(__name__)


def install(
    folder: Path,
    environment: Path,
    packages: Collection[Locked],
    links: Sequence[str] = (),
    indexes: Sequence[str] | None = (),
    reinstall: bool = False,
) -> str | None:
    """Install each package from a file with a locked hash. Return why that failed, if it did.

    Files at hand come first: the `links`, and those that the manifest in `folder` points at. The
    index is asked only if they are not enough, after any `indexes`; with None, never. `reinstall`
    replaces what is installed already, and has uv download the files again.
    """
    lock = Lock(tuple(dataclasses.replace(package, marker="") for package in packages))
    with (
        tempfile.TemporaryDirectory(prefix="pinfold-") as scratch,
        _linking(links, Path(scratch)) as find_links,
    ):
        requirements = Path(scratch, "requirements.txt")
        requirements.write_text(str(lock))
        command = ["pip", "install", "--python", str(environment), "--no-compile-bytecode"]
        command += [*lock.install_options, f"--requirements={requirements}", *find_links]
        if reinstall:
            command += [f"--reinstall-package={package.name}" for package in packages]
        result = at_hand = uv(folder, *command, "--no-index")
        if result.returncode and indexes is not None:
            result = uv(folder, *command, *(f"--index={url}" for url in indexes))
    if not result.returncode:
        return None
    # If the index did not answer, only the offline attempt names the missing package.
    lacking = None if refusal_in(result.stderr) else refusal_in(at_hand.stderr)
    return uv_reason(result.stderr) + (f" Without the index, {lacking}." if lacking else "")


@contextlib.contextmanager
def _linking(links: Sequence[str], scratch: Path) -> Iterator[list[str]]:
    """Yield the options with which uv finds these files.

    uv caches an unpacked wheel under the address of the page that linked to it. So the page always
    has the same path: with a new one, each install would leave another copy of torch on the disk.
    """
    if not links:
        yield []
        return
    with contextlib.ExitStack() as stack:
        folder = scratch
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            folder = stack.enter_context(exclusive("scratch", "links"))
        folder.mkdir(exist_ok=True)
        (page := folder / "links.html").write_bytes(links_page(links))
        yield [f"--find-links={page}"]


def locked_environment(
    lock: Lock,
    wheels: Sequence[tuple[str, bytes]],
    extra: str,
    caches: Sequence[PackageCache],
    near: Path,
) -> Path:
    """Return a Python with exactly this lock and these wheels. Equal requests share it.

    The wheels, each a name and its content, are the harness's and those of the lab's packages.
    `near` is the experiment, or a folder of the monorepo, whose pulled wheels may be used.
    """

    def fill(folder: Path, environment: Path) -> None:
        _install_locked(folder, environment, lock.needed_here(extra), caches, near)
        for name, wheel in wheels:
            (folder / name).write_bytes(wheel)
        options = ["--python", str(environment), "--no-deps", "--no-index", *dict(wheels)]
        uv_or_fail(folder, "install the harness", "pip", "install", *options)

    hashes = [digest(wheel.hex()) for _, wheel in wheels]
    return cached_environment([lock.sha256, *hashes, extra], fill)


def environment_with(
    packages: Sequence[Locked],
    caches: Sequence[PackageCache],
    near: Path,
    uv_settings: str = "",
    base: str = sys.executable,
) -> Path:
    """Return a Python with exactly these packages and no harness, made from the Python `base`."""

    def fill(folder: Path, environment: Path) -> None:
        (folder / "uv.toml").write_text(uv_settings)
        _install_locked(folder, environment, packages, caches, near)

    key = [Lock(tuple(packages)).sha256, os.path.realpath(base), HERE.machine]
    return cached_environment(key, fill, base)


def _install_locked(
    folder: Path,
    environment: Path,
    packages: Sequence[Locked],
    caches: Sequence[PackageCache],
    near: Path,
) -> None:
    _log.info("Installing %d locked package(s)", len(packages))
    (library,) = environment.glob("lib/python3.*")
    here = dataclasses.replace(HERE, python=library.name.removeprefix("python"))
    links = [*cached_links(packages, caches, here), *pulled_links(near)]
    if why := install(folder, environment, packages, links):
        raise PinfoldError(f"The locked packages could not be installed: {why}")


def cached_environment(
    key: list[str], fill: Callable[[Path, Path], None], base: str = sys.executable
) -> Path:
    """Return the Python of a cached environment, which is made on first use.

    `fill` is called with a scratch folder and the new environment.
    """
    with exclusive("environments", digest([*key, sys.base_prefix])[:32]) as folder:
        python, ready = folder / "env/bin/python", folder / "ready"
        if not (ready.exists() and python.exists()):
            Location.parse(folder).remove()
            # Not in the cache, which may lie below a project whose settings uv would take.
            with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
                options = ["--no-project", "--python", base, str(folder / "env")]
                uv_or_fail(Path(scratch), "make an environment", "venv", *options)
                fill(Path(scratch), folder / "env")
            ready.touch()
    return python


def pulled_links(near: Path) -> list[str]:
    return [file.as_uri() for file in wheels_folder(near).glob("*.whl")]


def cached_links(
    packages: Iterable[Locked], caches: Sequence[PackageCache], platform: Platform = HERE
) -> list[str]:
    """Return local URLs of the packages' cached files, fetching those in a remote cache."""
    local_cache = PackageCache.on_this_machine()
    needs = [Need(package, platform) for package in packages]
    files = {n: next(filter(None, map(n.among, [*caches, local_cache])), []) for n in needs}
    links = []

    def link(need: Need) -> None:
        for file in files[need]:
            path = file.location.local or Path(
                local_cache.place(file.name, file.hash).location.path
            )
            lease(path.parent)
            if not os.path.exists(path):
                file.copy_to(path)
            links.append(f"{path.as_uri()}#{file.hash.replace(':', '=')}")

    if missing := for_each(needs, link):
        raise PinfoldError("\n".join(describe_missing(missing)))
    return links
