"""The verb `bump`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Required, TypedDict, cast

from pinfold.analysis.tables import listed
from pinfold.project.pins import bump as bumping
from pinfold.project.pins.bump import Bump
from pinfold.project.project import Project, pin_of
from pinfold.project.reproduce.results import results_file
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.workspace.projects import choose_projects, parse_move
from pinfold.workspace.result import Result

_MOST_NAMES = 20


class BumpReport(TypedDict, total=False):
    """The fields of an experiment's `Bump`, or the `error` that left it as it was."""

    name: Required[str]
    changed: Required[bool]
    error: str
    old_pin: dict[str, str] | None
    new_pin: dict[str, str] | None
    packages: dict[str, list[str | None]]
    moved: bool
    runs: list[dict[str, Any]]
    """The fields of each run's `Verdict`, as are those in `stale`."""
    stale: list[dict[str, Any]]
    culprit: str | None
    notes: tuple[str, ...]
    wrote_results: bool
    was_tried: bool
    changes: dict[str, list[str]]
    reruns: list[str]
    other_outputs: list[str]


@dataclass(frozen=True, kw_only=True, repr=False)
class Bumps(Result):
    experiments: list[BumpReport]


def bump(
    experiments: Sequence[str] = (),
    *,
    every: bool = False,
    to: str | None = None,
    packages: Sequence[str] = (),
    accept: bool = False,
    bisect: bool = False,
) -> Bumps:
    """Move experiments' pins or `packages`, if that leaves their numbers as they were.

    `accept` takes new numbers, and `bisect` names the commit that moved them.
    """
    versions = dict(map(parse_move, packages))
    target = to or (None if versions else "HEAD")
    projects = choose_projects(experiments, every, skip_frozen=True)
    for project in projects:
        project.require_unfrozen()
        if target and project.pin is None:
            raise InputError(
                f"{project.name} takes its harness from a wheel or a git URL. Change that source "
                "in its pyproject.toml, then run `pinfold lock` and `pinfold reproduce` on it."
            )
    pins = [pin_of(project.folder, target) if target else None for project in projects]
    reports, lines = list[BumpReport](), []
    for project, pin in zip(projects, pins, strict=True):
        try:
            outcome = bumping.bump(project, pin, versions, accept, bisect)
        except PinfoldError as error:
            if len(projects) == 1:
                raise
            reports.append({"name": project.name, "changed": False, "error": str(error)})
            lines.append(f"{project.name}: failed, and left as it was. {error}")
            continue
        reports.append(cast(BumpReport, dataclasses.asdict(outcome) | {"moved": outcome.moved}))
        lines += _describe(outcome, project, bisect)
    held_back = any((r.get("was_tried") or r.get("error")) and not r["changed"] for r in reports)
    return Bumps(experiments=reports, text="\n".join(lines), succeeded=not held_back)


def _some(names: Sequence[str]) -> str:
    return listed(names, _MOST_NAMES)


def _describe(outcome: Bump, project: Project, bisected: bool) -> list[str]:
    if not outcome.was_tried:
        return [f"{outcome.name}: already up to date."]
    lines = [f"{outcome.name}: the numbers {'moved' if outcome.moved else 'did not move'}."]
    if outcome.old_pin and outcome.new_pin and outcome.old_pin != outcome.new_pin:
        lines.append(f"  pin: {outcome.old_pin.rev[:12]} -> {outcome.new_pin.rev[:12]}")
    lines += [
        f"  {n}: {old or 'added'} -> {new or 'removed'}"
        for n, (old, new) in outcome.packages.items()
    ]
    lines += [f"  In {name}: {_some(files)}" for name, files in outcome.changes.items()]
    lines += [f"  {note}" for note in outcome.notes]
    lines.append(f"  To be made again, at the smoke scale: {_some(outcome.reruns) or 'nothing'}")
    lines += [f"  {name}: its files or its metrics differ" for name in outcome.other_outputs]
    lines += [f"  {str(run).splitlines()[0]}" for run in outcome.runs]
    lines += [
        f"  Before the bump, against results/: {str(run).splitlines()[0]}" for run in outcome.stale
    ]
    if outcome.moved and bisected:
        lines.append(f"  Moved by {outcome.culprit or 'no commit that could be tried'}.")
    if not outcome.changed:
        return [*lines, "  Nothing was changed. Pass --accept to take the new numbers."]
    if not outcome.wrote_results:
        return [*lines, "  Wrote pyproject.toml and requirements.lock. Its results still hold."]
    lines.append("  Wrote pyproject.toml, requirements.lock and results/smoke.json.")
    if (outcome.moved or outcome.stale) and results_file(project.folder, "laptop").exists():
        lines.append(f"  Next: pinfold reproduce {outcome.name} --scale laptop --update")
    return lines
