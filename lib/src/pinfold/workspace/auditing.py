"""The verb `audit`."""

from dataclasses import dataclass
from pathlib import Path

from pinfold.analysis.tables import printable
from pinfold.project.audit import audit as checks
from pinfold.project.project import discover
from pinfold.workspace.result import Result


@dataclass(frozen=True, kw_only=True, repr=False)
class Audit(Result):
    experiments: list[str]
    findings: list[dict[str, str | int]]
    """The faults, each with a `file`, a `line`, a `rule`, a `message` and a `fix`."""
    notes: list[str]
    packages: dict[str, dict[str, list[str]]]
    """The experiments that pin each lab package, by the package's name and then by its commit."""


def audit(folder: str | Path = ".") -> Audit:
    """Report everything that could keep the experiments in a folder from reproducing."""
    root, folders = discover(Path(folder))
    faults, notes, users = checks.audit(root, folders)
    findings = [vars(fault) | {"file": fault.file.relative_to(root).as_posix()} for fault in faults]
    line = "{file}:{line}: {rule}: {message} {fix}"
    lines = [printable(line.format(**finding).rstrip()) for finding in findings]
    uses = [
        printable(f"{package} at {commit[:12]}: {', '.join(names)}")
        for package, by_commit in sorted(users.items())
        for commit, names in by_commit.items()
    ]
    count = {0: "No faults", 1: "1 fault"}.get(len(findings), f"{len(findings)} faults")
    closing = f"{count} in {len(folders)} experiment{'s' if len(folders) != 1 else ''}."
    return Audit(
        experiments=[experiment.name for experiment in folders],
        findings=findings,
        notes=notes,
        packages=users,
        text="\n".join([*uses, *lines, *notes, closing]),
        succeeded=not findings,
    )
