"""Running every audit check on every experiment."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pinfold.project.audit.code import code_findings, script_findings
from pinfold.project.audit.dependencies import dependency_findings
from pinfold.project.audit.findings import Finding
from pinfold.project.audit.history import GitHistory
from pinfold.project.audit.lab import entry_findings, publication_findings
from pinfold.project.audit.secrets import credential_findings, home_findings
from pinfold.project.lab.pinning import lab_pins
from pinfold.project.project import MANIFEST, Project
from pinfold.spec.errors import InputError
from pinfold.tools import git

_SCANNED = ("experiments", "shared", ".ci", ".github", ".githooks", ":(glob)*")


class AuditOutcome(NamedTuple):
    findings: list[Finding]
    notes: list[str]
    """What could not be checked."""
    users: dict[str, dict[str, list[str]]]
    """The experiments that pin each lab package, by the package's name and then by its commit."""


def audit(root: Path, folders: Sequence[Path]) -> AuditOutcome:
    findings, projects = [], []
    for folder in folders:
        try:
            projects.append(Project.load(folder))
        except InputError as error:
            at = re.search(r"at line (\d+)", str(error))
            message = str(error).replace(f"{root}/", "")
            findings.append(
                Finding(
                    folder / MANIFEST, int(at[1]) if at else 1, "unreadable", message, "Fix it."
                )
            )
    history = GitHistory(root, projects)
    users: dict[str, dict[str, list[str]]] = {}
    for project in projects:
        findings += history.findings(project)
        harness = history.harness_manifest(project.pin.tree) if project.pin else None
        findings += dependency_findings(project, harness)
        findings += entry_findings(project, history)
        for name, pin in lab_pins(project).items():
            users.setdefault(name, {}).setdefault(pin["rev"], []).append(project.name)
    findings += publication_findings(root)
    names, is_experiment = {folder.name for folder in folders}, set(folders).__contains__
    for file in _files(root, folders):
        findings += [*credential_findings(file), *home_findings(file)]
        experiment = next(filter(is_experiment, file.parents), None)
        if experiment and file.suffix == ".py":
            findings += code_findings(file, experiment, names - {experiment.name})
        elif experiment and file.suffix != ".md":
            findings += script_findings(file)
    notes = []
    if not history.complete and any(project.pin for project in projects):
        notes.append("This copy lacks its git history, so pins were not held against it.")
    return AuditOutcome(sorted(set(findings)), notes, users)


def _files(root: Path, folders: Sequence[Path]) -> Iterator[Path]:
    """Return the files that are or could be committed. Without git, list the experiments'."""
    scope = [*_SCANNED, *(str(folder.relative_to(root)) for folder in folders)]
    listed = git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *scope)
    if listed:
        files = [root / name for name in dict.fromkeys(listed.split("\0")) if name]
    else:
        files = [file for folder in folders for file in Project(folder, "", {}).files()]
        files += root.glob("shared/clusters/*")
    return (file for file in files if file.is_file())
