"""Moving a pin or a dependency, after seeing in a scratch copy what that does to the numbers."""

import bisect
import contextlib
import logging
import re
import signal
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import Requirement

from pinfold.project.locks.locking import Resolution, moved_packages, resolve
from pinfold.project.locks.manifest import OWN_WHEELS
from pinfold.project.pins.harness import Pin
from pinfold.project.project import (
    LOCK,
    MANIFEST,
    Project,
    commits_between,
    monorepo_root,
    pin_of,
    requirement_name,
)
from pinfold.project.reproduce import contracts
from pinfold.project.reproduce.results import Outcome, encode_results, read_results, results_file
from pinfold.project.reproduce.verdict import Verdict, compare_sweeps
from pinfold.spec.errors import PinfoldError
from pinfold.store.location import Location
from pinfold.tools import git, uv_or_fail

_log = logging.getLogger(__name__)


@dataclass
class Bump:
    name: str
    old_pin: Pin | None
    new_pin: Pin | None
    packages: dict[str, list[str | None]]
    changed: bool = False
    runs: list[Verdict] = field(default_factory=list)
    stale: list[Verdict] = field(default_factory=list)
    """The committed results that the experiment failed to reproduce even before the bump."""
    culprit: str | None = None
    """The commit that moved the numbers, and its subject."""
    notes: tuple[str, ...] = ()
    wrote_results: bool = False

    @property
    def moved(self) -> bool:
        return any(run.verdict != "identical" for run in self.runs)


def bump(
    project: Project,
    pin: Pin | None,
    packages: Mapping[str, str | None],
    accept: bool,
    find_culprit: bool,
) -> Bump:
    """Try a new pin or packages in a scratch copy, and keep them if the numbers stay the same.

    `accept` keeps them regardless. `packages` maps names to a version, or to None for the newest
    that the manifest allows.
    """
    if pin and project.pin and pin.tree == project.pin.tree:
        pin = None
    original_files = _snapshot(project.folder)
    committed = read_results(project.folder, "smoke", with_scores=True)
    exact = {name: version for name, version in packages.items() if version}
    manifest = _allowing(project, project.text_with_pin(pin) if pin else project.text, exact)
    resolution = resolve(project, manifest, list(packages), exact=exact)
    moved = moved_packages(resolution.previous, resolution.lock)
    report = Bump(project.name, project.pin, pin or project.pin, moved, notes=resolution.notes)
    if not (pin or moved):
        return report
    with _scratch_copy(project) as scratch:
        _log.info("%s: before", project.name)
        before = contracts.train(scratch, "smoke")
        if committed:
            checked = compare_sweeps(committed, before, None, ids_must_match=False)
            report.stale = [verdict for verdict in checked if verdict.verdict == "different"]
        _log.info("%s: after", project.name)
        after = _train_with(resolution, scratch)
        report.runs = compare_sweeps(before, after, 0.0, ids_must_match=False)
        if report.moved and find_culprit and pin:
            report.culprit = _bisect(project, pin, scratch, before, bool(packages))
    if accept or not (report.moved or report.stale):
        if _snapshot(project.folder) != original_files:
            raise PinfoldError(
                f"{project.name} was edited during the bump, so nothing was written."
            )
        # Results that still hold stay as they are, though their runs have new ids.
        report.wrote_results = bool(report.moved or report.stale or not committed)
        with _all_or_nothing(project.folder):
            resolution.write(project.folder)
            if report.wrote_results:
                file = results_file(project.folder, "smoke")
                Location.parse(file).write(encode_results("smoke", after))
        report.changed = True
    return report


def _allowing(project: Project, manifest: str, exact: Mapping[str, str]) -> str:
    """Return the manifest, with any bounds that rule out a wanted version replaced."""
    for text in project.requirements:
        version = exact.get(requirement_name(text))
        if version and not Requirement(text).specifier.contains(version, prereleases=True):
            rewritten = re.sub(r"\s*[<>=!~][^;]*?(?=\s*(;|$))", f"=={version}", text, count=1)
            manifest = manifest.replace(f'"{text}"', f'"{rewritten}"')
    return manifest


def _train_with(resolution: Resolution, scratch: Path) -> list[Outcome]:
    resolution.write(scratch)
    # Unlike `uv run`, this also removes the packages that are no longer locked.
    uv_or_fail(scratch, "install the new lock", "sync", "--no-compile-bytecode")
    return contracts.train(scratch, "smoke")


def _bisect(
    project: Project, pin: Pin, scratch: Path, before: list[Outcome], packages_moved: bool
) -> str | None:
    """Find the commit that changed the numbers, assuming like `git bisect` that they stay so."""
    root = monorepo_root(project.folder) or project.folder
    commits = commits_between(root, project.pin, pin.rev) if project.pin else None
    if not commits:
        _log.warning("warning: the new pin does not descend from the old, so there is no bisect.")
        return None
    broken = set()

    def has_moved(commit: str) -> bool:
        _log.info("%s: trying %s", project.name, commit[:12])
        try:
            resolution = resolve(project, project.text_with_pin(pin_of(root, commit)))
            verdicts = compare_sweeps(before, _train_with(resolution, scratch), 0.0, False)
        except PinfoldError as error:
            _log.warning("warning: skipping %s, which does not run: %s", commit[:12], error)
            broken.add(commit)
            raise
        return any(verdict.verdict != "identical" for verdict in verdicts)

    tried: dict[str, bool] = {} if packages_moved else {commits[-1]: True}

    def remembered(commit: str) -> bool:
        return tried[commit] if commit in tried else tried.setdefault(commit, has_moved(commit))

    while True:
        runnable = [commit for commit in commits if commit not in broken]
        with contextlib.suppress(PinfoldError):
            at = bisect.bisect_left(runnable, True, key=remembered)
            break
    if at == len(runnable):
        return None
    start = commits.index(runnable[at - 1]) + 1 if at else 0
    suspects = commits[start : commits.index(runnable[at]) + 1]
    return " or ".join(git(root, "log", "-1", "--format=%H (%s)", c) or c for c in suspects)


@contextlib.contextmanager
def _scratch_copy(project: Project) -> Iterator[Path]:
    """Yield a copy of the experiment amid symlinks to its surroundings, for relative paths."""
    root = monorepo_root(project.folder) or project.folder.parent
    with tempfile.TemporaryDirectory(prefix="pinfold-bump-") as name:
        real, scratch = root, Path(name)
        for part in project.folder.relative_to(root).parts:
            for entry in real.iterdir():
                if entry.name not in (part, ".git", MANIFEST):
                    (scratch / entry.name).symlink_to(entry)
            real, scratch = real / part, scratch / part
            scratch.mkdir()
        project.copy_to(scratch)
        if (project.folder / OWN_WHEELS).exists():
            (scratch / OWN_WHEELS).symlink_to(project.folder / OWN_WHEELS)
        yield scratch


def _snapshot(folder: Path) -> dict[Path, bytes | None]:
    files = [folder / MANIFEST, folder / LOCK, results_file(folder, "smoke")]
    return {file: file.read_bytes() if file.exists() else None for file in files}


@contextlib.contextmanager
def _all_or_nothing(folder: Path) -> Iterator[None]:
    saved = _snapshot(folder)
    previous_mask = signal.pthread_sigmask(
        signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    )
    try:
        yield
    except BaseException:
        for file, content in saved.items():
            file.unlink(missing_ok=True) if content is None else file.write_bytes(content)
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
