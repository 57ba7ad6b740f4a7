"""An experiment's folder, as its `pyproject.toml` describes it."""

import dataclasses
import re
import shutil
import sys
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfold.machine import canonical_name
from pinfold.project.pins.harness import Pin
from pinfold.spec.errors import InputError, list_choices
from pinfold.tools import git

MANIFEST = "pyproject.toml"
LOCK = "requirements.lock"
ACCELERATORS = ("gpu", "tpu")
FULL_HASH = re.compile("[0-9a-f]{40}")
_MAX_TEXT_BYTES = 2**24


@dataclass(frozen=True)
class Project:
    folder: Path
    text: str
    manifest: dict[str, Any]
    interpreter: str = sys.executable
    """The Python with which uv resolves the project."""

    @classmethod
    def load(cls, folder: Path) -> "Project":
        file = folder.resolve() / MANIFEST
        if not file.is_file():
            raise InputError(f"{folder} is not an experiment: it has no {MANIFEST}.")
        text = read_text(file)
        return cls(file.parent, text, parse_toml(text, file))

    @classmethod
    def find(cls, name: str) -> "Project":
        """Load an experiment by its path, or by its name from anywhere in the monorepo."""
        root = monorepo_root(Path.cwd())
        if (Path(name) / MANIFEST).is_file() or root is None:
            return cls.load(Path(name))
        folders = {folder.name: folder for folder in experiment_folders(root)}
        if name not in folders:
            raise InputError(f"There is no experiment {name!r}. {list_choices(name, folders)}")
        return cls.load(folders[name])

    @property
    def name(self) -> str:
        return self.folder.name

    def with_text(self, text: str) -> "Project":
        manifest = parse_toml(text, self.folder / MANIFEST)
        return dataclasses.replace(self, text=text, manifest=manifest)

    def setting(self, *keys: str) -> Any:
        value: Any = self.manifest
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    @property
    def pin(self) -> Pin | None:
        """The harness's pin, or None outside the monorepo, where a wheel or git URL supplies it."""
        pin = self.setting("tool", "uv", "config-settings-package", "pinfold")
        return Pin(str(pin.get("rev")), str(pin.get("tree"))) if isinstance(pin, dict) else None

    @property
    def python_version(self) -> str | None:
        """The one minor version of Python that the project allows, as `3.12`, if there is one."""
        match = re.fullmatch(r"==(3\.\d+)\.\*", str(self.setting("project", "requires-python")))
        return match and match[1]

    @property
    def frozen(self) -> bool:
        return bool(self.setting("tool", "pinfold", "frozen"))

    def require_unfrozen(self) -> None:
        if self.frozen:
            raise InputError(
                f"{self.name} is frozen: its pin, lock and results never move. Work in a copy, "
                f"made with `pinfold new DIR --from {self.name}`."
            )

    @property
    def accelerators(self) -> dict[str, list[str]]:
        """Each accelerator's requirements, if it has any, with those from `uv add --optional`."""
        listed = self.setting("tool", "pinfold", "accelerators") or {}
        if not isinstance(listed, dict) or not all(
            name in ACCELERATORS
            and isinstance(entries, list)
            and all(isinstance(r, str) for r in entries)
            for name, entries in listed.items()
        ):
            raise InputError(
                f"[tool.pinfold.accelerators] in {self.folder / MANIFEST} takes gpu and tpu, each "
                'with a list of requirements, as in gpu = ["pinfold[gpu]"].'
            )
        combined = {}
        for name in ACCELERATORS:
            in_extra = self.setting("project", "optional-dependencies", name) or []
            combined[name] = list(dict.fromkeys([*listed.get(name, []), *in_extra]))
        return {name: requirements for name, requirements in combined.items() if requirements}

    @property
    def requirements(self) -> list[str]:
        """The requirements of the project, its extras, accelerators and dependency groups."""
        groups = [self.setting("project", "dependencies")]
        for table in (
            self.setting("project", "optional-dependencies"),
            self.setting("tool", "pinfold", "accelerators"),
            self.setting("dependency-groups"),
        ):
            groups += table.values() if isinstance(table, dict) else []
        return [
            r for group in groups if isinstance(group, list) for r in group if isinstance(r, str)
        ]

    @property
    def requested(self) -> tuple[str, ...]:
        return tuple(sorted({requirement_name(text) for text in self.requirements}))

    def files(self) -> list[Path]:
        """List the experiment's files, without its environment, runs, archives or hidden files."""
        paths = []
        for folder, folders, names in self.folder.walk(follow_symlinks=True):
            derived = ("runs", "uv.lock") if folder == self.folder else ()
            folders[:] = [f for f in folders if f not in (*derived, "__pycache__") and f[0] != "."]
            # A link back up the tree would be walked for ever.
            folders[:] = [
                f for f in folders if not folder.resolve().is_relative_to((folder / f).resolve())
            ]
            kept = (
                n for n in names if n == ".python-version" or (n not in derived and n[0] != ".")
            )
            paths += [folder / name for name in kept if not (derived and name.endswith(".tar"))]
        return sorted(filter(Path.is_file, paths))

    def copy_to(self, folder: Path, leaving_out: Collection[Path] = ()) -> None:
        for file in set(self.files()) - set(leaving_out):
            target = folder / file.relative_to(self.folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)

    def text_with_pin(self, pin: Pin) -> str:
        line = f'pinfold = {{ rev = "{pin.rev}", tree = "{pin.tree}" }}'
        text, count = re.subn(r"(?m)^[ \t]*pinfold\s*=\s*\{[^}]*\btree\s*=[^}]*\}", line, self.text)
        if count != 1:
            raise InputError(
                f"{self.folder / MANIFEST} has no pin to move. Add this under "
                f"[tool.uv.config-settings-package]:\n{line}"
            )
        return text


def lock_file_of(environment: str) -> str:
    """Return the name of the lock file of one of an experiment's second environments."""
    return f"requirements-{environment}.lock"


def requirement_name(requirement: str) -> str:
    return canonical_name(re.split(r"[^\w.-]", requirement.strip(), maxsplit=1)[0])


def pin_of(folder: Path, revision: str, path: str = "lib") -> Pin:
    """Return the pin of `lib/`, or of another folder of the monorepo, at a commit.

    For HEAD, use the last commit that changed the folder.
    """
    root = monorepo_root(folder) or folder
    if revision == "HEAD" and git(root, "status", "--porcelain", "--", path):
        raise InputError(
            f"{path}/ has uncommitted changes, which no pin can name. Commit them first."
        )
    paths = ["--", path] if revision == "HEAD" else ["--"]
    rev = git(root, "rev-list", "-1", "--end-of-options", f"{revision}^{{commit}}", *paths)
    tree = trees_of(root, [rev], path)[0] if rev else None
    if not rev or not tree:
        raise InputError(f"{revision!r} is not a commit of {root} that has a {path}/ folder.")
    return Pin(rev, tree)


def tree_of(folder: Path, rev: str) -> str | None:
    """Return the hash of `lib/` at a commit, or None if this copy's history lacks the commit."""
    return trees_of(monorepo_root(folder) or folder, [rev])[0]


def commits_between(root: Path, pin: Pin, revision: str, path: str = "lib") -> list[str] | None:
    """Return the later commits that changed a folder, oldest first.

    Return None if the history lacks the pin.
    """
    commits = (git(root, "rev-list", "--first-parent", revision, "--", path) or "").split()
    trees = trees_of(root, commits, path)
    return commits[: trees.index(pin.tree)][::-1] if pin.tree in trees else None


def trees_of(root: Path, commits: Sequence[str], path: str = "lib") -> list[str | None]:
    """Return the hash of a folder at each commit, with one call of git."""
    queries = "".join(f"{commit}:./{path}\n" for commit in commits)
    lines = (git(root, "cat-file", "--batch-check=%(objectname)", given=queries) or "").splitlines()
    answers = lines if len(lines) == len(commits) else [""] * len(commits)
    return [answer if FULL_HASH.fullmatch(answer) else None for answer in answers]


def monorepo_root(start: Path) -> Path | None:
    start = start.resolve()
    return next((p for p in (start, *start.parents) if (p / "shared/pin").is_dir()), None)


def shipped_profiles(near: Path) -> dict[str, Path]:
    root = monorepo_root(near)
    return {file.stem: file for file in root.glob("shared/clusters/*.toml")} if root else {}


def discover(start: Path) -> tuple[Path, list[Path]]:
    """Return the root and the experiments: the monorepo's, or those in or just below a folder."""
    if not start.is_dir():
        raise InputError(f"There is no folder {start}.")
    if root := monorepo_root(start):
        return root, experiment_folders(root)
    start = start.resolve()
    launchers = [
        *start.glob("launch.py"),
        *start.glob("*/launch.py"),
        *start.glob("experiments/*/launch.py"),
    ]
    if not launchers:
        raise InputError(f"There is no experiment in {start}. Run this inside the monorepo.")
    return start, sorted(file.parent for file in launchers)


def experiment_folders(root: Path) -> list[Path]:
    """Find the experiments on disk. No list of them is kept, so none can be forgotten."""
    files = (
        file for name in (MANIFEST, "launch.py") for file in root.glob(f"experiments/*/{name}")
    )
    return sorted({file.parent for file in files if not file.parent.name.startswith(".")})


def read_text(file: Path) -> str:
    """Read a hand-edited text file, with or without a byte-order mark, with any line ends."""
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_TEXT_BYTES + 1)
        if len(content) > _MAX_TEXT_BYTES:
            raise InputError(f"{file} is over the limit of {_MAX_TEXT_BYTES:,} bytes.")
        text = content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        )
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(text: str, file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid TOML: {error}.") from None
