"""Any experiment that was ever committed, with its harness, ready to run with no resolution."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold.project.locks.lock import BUILDER
from pinfold.project.packages.cache import PackageCache, links_page
from pinfold.project.packages.installing import cached_links, pulled_links
from pinfold.project.pins import harness
from pinfold.project.project import MANIFEST, Project, monorepo_root
from pinfold.spec.errors import InputError
from pinfold.store.documents import digest
from pinfold.store.leases import cached_folder
from pinfold.tools import git, uv, uv_or_fail


@dataclass(frozen=True)
class Checkout:
    project: Project
    home: Path
    """The experiment's folder in the working tree, even if deleted. It holds the default store."""

    @classmethod
    def find(cls, name: str, near: Path | None = None) -> "Checkout":
        """Find `EXP@COMMIT`, or `EXP` in the working tree or, if deleted, in its last commit."""
        root = monorepo_root(near or Path.cwd())
        plain, at, revision = name.partition("@")
        path = f"experiments/{Path(plain).name}"
        if root and not (Path(name) / MANIFEST).exists():
            if not at and not (root / path / MANIFEST).exists():
                deletion = git(root, "rev-list", "-1", "HEAD", "--", f":(literal){path}/{MANIFEST}")
                revision = f"{deletion}^" if deletion else ""
            if at or revision:
                return cls(Project.load(_unpacked(root, revision, path)), root / path)
        project = Project.load(root / path) if near and root else Project.find(name)
        return cls(project, project.folder)

    def harness_wheel(self, caches: Sequence[PackageCache]) -> Path:
        project, source = self.project, self.project.setting("tool", "uv", "sources", "pinfold")
        source = source if isinstance(source, dict) else {}
        if str(source.get("path")).endswith(".whl"):
            return project.folder / str(source["path"])
        if pin := project.pin:
            # Use the working tree's build back end, since only it has the git history.
            backend = (monorepo_root(self.home) or self.home) / "shared/pin"
            build_target = [str(backend), f"-Crev={pin.rev}", f"-Ctree={pin.tree}"]
        elif "git" in source and "rev" in source:
            inner = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
            build_target = [f"git+{source['git']}@{source['rev']}{inner}"]
        else:
            raise InputError(f"{project.name} pins no harness. `pinfold audit` says how to pin it.")

        def build(folder: Path) -> None:
            links = [*cached_links([BUILDER], caches), *pulled_links(self.home)]
            with tempfile.TemporaryDirectory(prefix="pinfold-") as temporary:
                scratch = Path(temporary)
                (scratch / "links.html").write_bytes(links_page(links))
                (scratch / "builder.txt").write_text(str(BUILDER))
                command = ["pip", "install", "--no-deps", "--python", sys.executable, *build_target]
                command += ["--target=site", "-flinks.html", "--build-constraints=builder.txt"]
                if uv(scratch, *command, "--no-index").returncode:
                    uv_or_fail(scratch, "build the harness", *command)
                name, content = harness.wheel(scratch / "site")
            (folder / name).write_bytes(content)

        return next(cached_folder("harnesses", digest(build_target[-2:])[:32], build).glob("*.whl"))


def _unpacked(root: Path, revision: str, path: str) -> Path:
    """Unpack an experiment with the same commit's `shared/`, which its relative paths reach."""
    commit = git(root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    if not commit or git(root, "cat-file", "-e", f"{commit}:./{path}/{MANIFEST}") is None:
        raise InputError(f"{revision!r} is not a commit that has {path}. See `git log -- {path}`.")

    def unpack(folder: Path) -> None:
        command = ["git", "-C", os.fspath(root), "archive", commit, path, "shared"]
        content = subprocess.run(command, capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            archive.extractall(folder, filter="data")

    return cached_folder("checkouts", f"{commit}-{Path(path).name}", unpack) / path
