"""Checking pins against the repository's git history."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from pinfold.project.audit.findings import Finding, line_of
from pinfold.project.locks.entries import LabPin
from pinfold.project.locks.lock import Lock
from pinfold.project.project import FULL_HASH, LOCK, MANIFEST, Project, parse_toml, trees_of
from pinfold.spec.errors import InputError
from pinfold.tools import git

_KEPT_BRANCHES = ("heads/main", "heads/master", "remotes/*/main", "remotes/*/master")


class GitHistory:
    """The history that pins are checked against, with each question put to git only once."""

    def __init__(self, root: Path, projects: Sequence[Project]) -> None:
        self._root = root
        self.complete = git(root, "rev-parse", "--is-shallow-repository") == "false"
        revs = sorted({p.pin.rev for p in projects if p.pin and FULL_HASH.fullmatch(p.pin.rev)})
        self._tree_of = dict(zip(revs, trees_of(root, revs), strict=True))
        self._kept_trees = functools.cache(self._read_kept_trees)
        self._tree_at = functools.cache(lambda rev, path: trees_of(root, [rev], path)[0])
        self.harness_manifest = functools.cache(self._read_harness_manifest)

    def findings(self, project: Project) -> Iterator[Finding]:
        file, pin = project.folder / MANIFEST, project.pin
        line = line_of(project.text, "pinfold = { rev", "tree =", "rev =", "pinfold =", "pinfold")
        fix = f"Run `pinfold lock {project.name} --pin COMMIT`."
        source = project.setting("tool", "uv", "sources", "pinfold")
        if not isinstance(source, dict) or (pin is None and not _pins_itself(source)):
            how = 'Take it from "../../shared/pin" with a rev and a tree, as `pinfold new` does.'
            yield Finding(file, line, "pin-missing", "The harness is not pinned.", how)
        elif pin is None:
            pass
        elif not str(source.get("path")).rstrip("/").endswith("shared/pin"):
            how = 'Set `pinfold = { path = "../../shared/pin" }` under [tool.uv.sources].'
            yield Finding(file, line, "pin-missing", "The harness's source bypasses the pin.", how)
        elif short := [key for key, value in vars(pin).items() if not FULL_HASH.fullmatch(value)]:
            message = f"The pin's {' and '.join(short)} must be all 40 hex digits."
            yield Finding(file, line, "pin-short", message, fix)
        elif self._tree_of[pin.rev] not in (None, pin.tree):
            message = f"lib/ at commit {pin.rev} is {self._tree_of[pin.rev]}, not the pinned tree."
            yield Finding(file, line, "pin-tree", message, fix)
        elif self.complete and pin.tree not in self._kept_trees("lib"):
            message = "The pinned tree is in no commit of the main branch or of a tag."
            yield Finding(file, line, "pin-unreachable", message, f"Merge or tag it. Or: {fix}")
        yield from self._frozen_findings(project, line)

    def fault_of_lab_pin(self, pin: LabPin) -> tuple[str, str] | None:
        """Return the rule that a lab package's pin breaks, and a message."""
        path, rev = pin["path"], pin["rev"]
        if not (FULL_HASH.fullmatch(rev) and FULL_HASH.fullmatch(pin["tree"])):
            return "pin-short", f"The rev and the tree of {path} must be all 40 hex digits."
        if (tree := self._tree_at(rev, path)) not in (None, pin["tree"]):
            return "pin-tree", f"{path} at commit {rev} is {tree}, not the pinned tree."
        if self.complete and pin["tree"] not in self._kept_trees(path):
            return "pin-unreachable", f"The pinned {path} is in no commit of main or of a tag."
        return None

    def _frozen_findings(self, project: Project, line: int) -> Iterator[Finding]:
        if project.folder not in self._frozen_at:
            return
        commit, frozen = self._frozen_at[project.folder]
        fix = f"Restore it from commit {commit[:12]}, and work in a copy: `pinfold new DIR --from`."
        if frozen.pin != project.pin:
            message = "This experiment was frozen, and its pin has moved since."
            yield Finding(project.folder / MANIFEST, line, "frozen-moved", message, fix)
        try:
            frozen_lock = Lock.parse(self._show(commit, project.folder / LOCK), LOCK)
            lock = Lock.read(project.folder)
            is_same = (frozen_lock.packages, frozen_lock.entries) == (lock.packages, lock.entries)
            moved = frozen_lock.packages and not is_same
        except InputError:
            return  # Reported with the lock's other faults.
        if moved:
            message = "This experiment was frozen, and its lock has changed since."
            yield Finding(project.folder / LOCK, 1, "frozen-moved", message, fix)

    def _read_kept_trees(self, path: str) -> set[str | None]:
        """Return the trees of a folder that the main branch or a tag keeps reachable.

        This branch's tip counts too, since any merge keeps it as long as main has not changed
        the folder.
        """
        patterns = [f"refs/{pattern}" for pattern in _KEPT_BRANCHES]
        branches = git(self._root, "for-each-ref", "--format=%(refname)", *patterns) or "HEAD"
        commits = git(
            self._root, "rev-list", "--full-history", "--tags", *branches.split(), "--", path
        )
        overtaken = git(self._root, "rev-list", "-1", *branches.split(), "^HEAD", "--", path)
        kept = [*(commits or "").split(), *(["HEAD"] if not overtaken else [])]
        return set(trees_of(self._root, kept, path))

    @functools.cached_property
    def _frozen_at(self) -> dict[Path, tuple[str, Project]]:
        """Each experiment that was ever frozen: the commit that froze it, and its manifest then."""
        options = ["--reverse", "--no-renames", "--relative", "--name-only", "--format=%H"]
        search = ["-G", "frozen *= *true", "--", f"experiments/*/{MANIFEST}"]
        log = git(self._root, "-c", "core.quotePath=false", "log", *options, *search) or ""
        frozen: dict[Path, tuple[str, Project]] = {}
        commit = ""
        for entry in filter(None, log.split("\n")):
            if FULL_HASH.fullmatch(entry):
                commit = entry
                continue
            file = self._root / entry
            text = self._show(commit, file)
            if not text:
                frozen.pop(file.parent, None)  # Deleted: its name is free again.
            elif file.parent not in frozen and (project := _project(file, text)) and project.frozen:
                frozen[file.parent] = (commit, project)
        return frozen

    def _read_harness_manifest(self, tree: str) -> Project | None:
        text = git(self._root, "show", f"{tree}:{MANIFEST}") if FULL_HASH.fullmatch(tree) else None
        return _project(self._root / "lib" / MANIFEST, text) if text else None

    def _show(self, commit: str, file: Path) -> str:
        text = git(self._root, "show", f"{commit}:./{file.relative_to(self._root).as_posix()}")
        return (text or "").removeprefix("\ufeff")


def _project(file: Path, text: str) -> Project | None:
    try:
        return Project(file.parent, text, parse_toml(text, file))
    except InputError:
        return None


def _pins_itself(source: dict[str, object]) -> bool:
    wheel = str(source.get("path") or source.get("url")).endswith(".whl")
    return wheel or ("git" in source and bool(FULL_HASH.fullmatch(str(source.get("rev")))))
