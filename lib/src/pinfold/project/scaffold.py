"""`pinfold new`: the files of an experiment, from the template or from another experiment."""

import re
import shutil
from pathlib import Path

from pinfold.machine import installed_versions
from pinfold.project.locks.lock import Lock, Locked
from pinfold.project.locks.locking import Resolution, resolve
from pinfold.project.pins.sourcing import harness_source
from pinfold.project.project import LOCK, MANIFEST, Project, monorepo_root, read_text
from pinfold.project.published.catalog import PUBLISHED
from pinfold.spec.errors import InputError
from pinfold.store.location import Location

_TEMPLATE = Path(__file__).with_name("template")
_PINS = "[tool.uv.config-settings-package]"
_SHARED_DATA = re.compile(r"(?<=[\"'])(?:\.\./)+(shared/data/[^/\"']+)")


def create_experiment(
    folder: Path, original: Project | None, engine: str = "levanter"
) -> Resolution:
    """Create and lock a new experiment, leaving nothing behind if that fails."""
    name = re.sub(r"[^a-z0-9]+", "-", folder.name.lower()).strip("-") or "experiment"
    if name == "pinfold":
        raise InputError("An experiment cannot share the harness's name. Choose another folder.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists already. Choose a new folder, or an empty one.")
    created = next((path for path in (*folder.parents[::-1], folder) if not path.exists()), None)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        manifest = _copy(original, folder) if original else _fill_from_template(folder, engine)
        manifest = re.sub(r"(?m)^name\s*=.*", f'name = "{name}"', manifest, count=1)
        (folder / MANIFEST).write_text(_with_source(manifest, harness_source(folder)), "utf-8")
        (folder / ".python-version").write_text("3.12\n")
        origin = f"A variant of {original.name}. " if original else ""
        readme = (
            f"# {folder.name}\n\n{origin}State the question here.\n\n```sh\nuv run launch.py\n```\n"
        )
        (folder / "README.md").write_text(readme, "utf-8")
        if not monorepo_root(folder):
            (folder / ".gitignore").write_text("uv.lock\n.venv/\nruns/\n__pycache__/\n")
        # The versions that this harness is running on are the ones known to work with it.
        known = [Locked(n, v, "", ()) for n, v in installed_versions().items() if n != "pinfold"]
        resolution = resolve(
            Project.load(folder), previous=None if original else Lock(tuple(known))
        )
        resolution.write(folder)
    except BaseException:
        for path in [created] if created else list(folder.iterdir()):
            Location.parse(path).remove()
        raise
    return resolution


def _with_source(manifest: str, source: str) -> str:
    """Return the manifest with its harness from `source`, and no old pin or frozen mark."""
    line, has_pin, pin = (part.strip() for part in source.partition(_PINS))
    manifest = re.sub(
        r"(?m)^[ \t]*frozen\s*=.*\n|^[ \t]*pinfold\s*=\s*\{[^}]*\btree\s*=.*\n", "", manifest
    )
    manifest, count = re.subn(r"(?m)^[ \t]*pinfold\s*=\s*\{.*\}", lambda _: line, manifest)
    if count != 1:
        raise InputError("The original needs a line `pinfold = {...}` under [tool.uv.sources].")
    if has_pin and _PINS not in manifest:
        sources = r"(?ms)^\[tool\.uv\.sources\].*?(?=\n*^\[|\n*\Z)"
        manifest = re.sub(sources, lambda table: f"{table[0]}\n\n{_PINS}", manifest)
    manifest = manifest.replace(_PINS, f"{_PINS}\n{pin}") if has_pin else manifest
    return re.sub(r"(?m)^\[tool\.(pinfold|uv\.config-settings-package)\]\n+(?=\[|\Z)", "", manifest)


def _copy(original: Project, folder: Path) -> str:
    not_copied = [original.folder / name for name in ("results", "harness", PUBLISHED)]
    original.copy_to(
        folder, [f for f in original.files() if any(map(f.is_relative_to, not_copied))]
    )
    shutil.copy(original.folder / LOCK, folder)

    def reachable(match: re.Match[str]) -> str:
        """Return a working path to shared data, which is copied if the old path would miss it."""
        source = (original.folder / match[0]).resolve()
        if (folder / match[0]).resolve() == source or not source.exists():
            return match[0]
        target = folder / "data" / source.name
        target.parent.mkdir(exist_ok=True)
        if not target.exists():
            shutil.copytree(source, target) if source.is_dir() else shutil.copy(source, target)
        return f"data/{source.name}"

    for file in folder.glob("*.py"):
        file.write_text(_SHARED_DATA.sub(reachable, read_text(file)), "utf-8")
    return original.text


def _fill_from_template(folder: Path, engine: str) -> str:
    shutil.copyfile(_TEMPLATE / engine / "launch.py.in", folder / "launch.py")
    sums = [f"{a} + {b} = {a + b}\n" for a in range(50) for b in range(50)]
    (folder / "data").mkdir()
    (folder / "data/validation.txt").write_text("".join(sums[::17]))
    (folder / "data/train.txt").write_text("".join(s for n, s in enumerate(sums) if n % 17))
    return read_text(_TEMPLATE / engine / "pyproject.toml.in")
