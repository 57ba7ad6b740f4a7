"""Which experiments a `pinfold` command is about."""

from pathlib import Path

from pinfold.project.project import Project, discover
from pinfold.spec.errors import InputError


def choose_projects(names: list[str], every: bool, skip_frozen: bool = False) -> list[Project]:
    if not every:
        return [Project.find(name) for name in names or ["."]]
    if names:
        raise InputError("Give either names or --all.")
    projects = [Project.load(folder) for folder in discover(Path.cwd())[1]]
    return [project for project in projects if not (skip_frozen and project.frozen)]
