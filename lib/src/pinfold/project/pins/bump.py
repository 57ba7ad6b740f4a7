"""Moving a pin or a dependency, after seeing in a scratch copy what that does to the numbers."""

import bisect
import contextlib
import functools
import logging
import re
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import Requirement

from pinfold.machine import canonical_name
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
from pinfold.project.published.restoring import restore_small_results
from pinfold.project.reproduce import contracts
from pinfold.project.reproduce.contracts import Trained
from pinfold.project.reproduce.results import encode_results, read_results, results_file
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
    was_tried: bool = False
    """Whether there was anything to move, and so a trial."""
    changes: dict[str, list[str]] = field(default_factory=dict)
    """The files that differ in each lab package that moves."""
    reruns: list[str] = field(default_factory=list)
    """The nodes of the smoke scale that get another id, and so would be made again."""
    other_outputs: list[str] = field(default_factory=list)
    """The artifacts among those whose files or metrics came out otherwise."""

    @property
    def moved(self) -> bool:
        return bool(self.other_outputs) or any(run.verdict != "identical" for run in self.runs)


def bump(
    project: Project,
    pin: Pin | None,
    packages: Mapping[str, str | None],
    accept: bool,
    find_culprit: bool,
) -> Bump:
    """Try a new pin or packages in a scratch copy, and keep them if the numbers stay the same.

    `accept` keeps them regardless. `packages` maps names to a version or a commit, or to None for
    the newest that the manifest allows.
    """
    if pin and project.pin and pin.tree == project.pin.tree:
        pin = None
    original_files = _snapshot(project)
    committed = read_results(project.folder, "smoke", with_scores=True)
    exact = {canonical_name(name): version for name, version in packages.items() if version}
    manifest = _allowing(project, project.text_with_pin(pin) if pin else project.text, exact)
    resolution = resolve(project, manifest, packages)
    moved = moved_packages(resolution.previous, resolution.lock)
    report = Bump(project.name, project.pin, pin or project.pin, moved, notes=resolution.notes)
    if not (pin or moved):
        return report
    report.was_tried, report.changes = True, _lab_changes(resolution)
    for lock in (resolution.previous, resolution.lock):
        restore_small_results(project, lock)
    with _scratch_copy(project) as scratch:
        _log.info("%s: before", project.name)
        before = contracts.train(scratch, "smoke")
        if committed:
            checked = compare_sweeps(committed, before.outcomes, None, ids_must_match=False)
            report.stale = [verdict for verdict in checked if verdict.verdict == "different"]
        _log.info("%s: after", project.name)
        after = _train_with(resolution, scratch)
        report.runs = compare_sweeps(before.outcomes, after.outcomes, 0.0, ids_must_match=False)
        report.reruns = [name for name in after.ids if after.ids[name] != before.ids.get(name)]
        report.other_outputs = _other_outputs(before, after)
        if report.moved and find_culprit:
            report.culprit = _find_culprit(resolution, report, scratch, before)
    if accept or not (report.moved or report.stale):
        if _snapshot(project) != original_files:
            raise PinfoldError(
                f"{project.name} was edited during the bump, so nothing was written."
            )
        # Results that still hold stay as they are, though their runs have new ids.
        is_outdated = report.moved or report.stale or not committed
        report.wrote_results = bool(is_outdated and after.outcomes)
        with _all_or_nothing(_snapshot(project, resolution.files)):
            resolution.write(project.folder)
            if report.wrote_results:
                file = results_file(project.folder, "smoke")
                Location.parse(file).write(encode_results("smoke", after.outcomes))
        report.changed = True
    return report


def _allowing(project: Project, manifest: str, exact: Mapping[str, str]) -> str:
    """Return the manifest, with any bounds that rule out a wanted version replaced."""
    for text in project.requirements:
        version = exact.get(requirement_name(text))
        allowed = Requirement(text).specifier
        if version and allowed and not allowed.contains(version, prereleases=True):
            rewritten = re.sub(r"\s*[<>=!~][^;]*?(?=\s*(;|$))", f"=={version}", text, count=1)
            manifest = manifest.replace(f'"{text}"', f'"{rewritten}"')
    return manifest


def _train_with(resolution: Resolution, scratch: Path) -> Trained:
    resolution.write(scratch)
    # Unlike `uv run`, this also removes the packages that are no longer locked.
    uv_or_fail(scratch, "install the new lock", "sync", "--no-compile-bytecode")
    return contracts.train(scratch, "smoke")


def _other_outputs(before: Trained, after: Trained) -> list[str]:
    """Return the artifacts that have both another id and another output."""
    return [
        name
        for name, output in after.outputs.items()
        if after.ids[name] != before.ids.get(name) and output != before.outputs.get(name)
    ]


def _lab_changes(resolution: Resolution) -> dict[str, list[str]]:
    old, changes = resolution.previous.entries.get("lab", {}), {}
    root = monorepo_root(resolution.project.folder) or resolution.project.folder
    for name, pin in resolution.lock.entries.get("lab", {}).items():
        if name in old and old[name]["tree"] != pin["tree"]:
            listed = git(
                root, "diff-tree", "-r", "-z", "--name-only", old[name]["tree"], pin["tree"]
            )
            changes[name] = list(filter(None, (listed or "").split("\0")))
    return changes


def _find_culprit(
    resolution: Resolution, report: Bump, scratch: Path, before: Trained
) -> str | None:
    """Bisect the commits of the harness, and then those of each lab package that has moved."""
    project = resolution.project
    root = monorepo_root(project.folder) or project.folder
    # Each suspect is a folder, its two pins, and a function that locks it at a commit.
    suspects: list[tuple[str, Pin, str, Callable[[str], Resolution]]] = []
    if report.old_pin and report.new_pin and report.old_pin != report.new_pin:

        def with_harness(commit: str) -> Resolution:
            return resolve(project, project.text_with_pin(pin_of(root, commit)))

        suspects.append(("lib", report.old_pin, report.new_pin.rev, with_harness))

    def with_package(name: str, commit: str) -> Resolution:
        return resolve(project, None, {name: commit})

    for name in report.changes:
        old, new = (lock.entries["lab"][name] for lock in (resolution.previous, resolution.lock))
        lock_at = functools.partial(with_package, name)
        suspects.append((old["path"], Pin(old["rev"], old["tree"]), new["rev"], lock_at))
    is_only_suspect = len(suspects) == 1 and report.packages.keys() <= report.changes.keys()
    for path, old_pin, revision, resolve_at in suspects:
        if not (commits := commits_between(root, old_pin, revision, path)):
            _log.warning("warning: the new %s does not descend from the old: no bisect.", path)
        elif culprits := _bisect(commits, resolve_at, scratch, before, is_only_suspect):
            return " or ".join(git(root, "log", "-1", "--format=%H (%s)", c) or c for c in culprits)
    return None


def _bisect(
    commits: list[str],
    resolve_at: Callable[[str], Resolution],
    scratch: Path,
    before: Trained,
    has_last_moved: bool,
) -> list[str]:
    """Return the commits that may have changed the numbers, which are assumed to stay changed."""
    broken = set()

    def has_moved(commit: str) -> bool:
        _log.info("%s: trying %s", scratch.name, commit[:12])
        try:
            after = _train_with(resolve_at(commit), scratch)
        except PinfoldError as error:
            _log.warning("warning: skipping %s, which does not run: %s", commit[:12], error)
            broken.add(commit)
            raise
        verdicts = compare_sweeps(before.outcomes, after.outcomes, 0.0, False)
        return any(v.verdict != "identical" for v in verdicts) or bool(
            _other_outputs(before, after)
        )

    tried: dict[str, bool] = {commits[-1]: True} if has_last_moved else {}

    def remembered(commit: str) -> bool:
        return tried[commit] if commit in tried else tried.setdefault(commit, has_moved(commit))

    while True:
        runnable = [commit for commit in commits if commit not in broken]
        with contextlib.suppress(PinfoldError):
            at = bisect.bisect_left(runnable, True, key=remembered)
            break
    if at == len(runnable):
        return []
    start = commits.index(runnable[at - 1]) + 1 if at else 0
    return commits[start : commits.index(runnable[at]) + 1]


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


def _snapshot(project: Project, others: Iterable[str] = ()) -> dict[Path, bytes | None]:
    files = [project.folder / name for name in (MANIFEST, LOCK, *others)]
    files.append(results_file(project.folder, "smoke"))
    return {file: file.read_bytes() if file.exists() else None for file in files}


@contextlib.contextmanager
def _all_or_nothing(saved: Mapping[Path, bytes | None]) -> Iterator[None]:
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
