"""Cluster profiles: TOML files that say where runs go."""

import re
from pathlib import Path
from typing import Literal

from pinfold.pins.project import monorepo_root, parse_toml, read_text
from pinfold.spec.base import Spec
from pinfold.spec.data import is_url
from pinfold.spec.errors import InputError, list_choices


class Cluster(Spec):
    name: str = "local"
    backend: Literal["local"] = "local"
    store: str | None = None
    """The default for `--store`. A relative path starts at the profile's folder."""
    secrets: tuple[str, ...] = ()
    """Names of environment variables that workers need. Never their values."""

    def _check(self) -> None:
        if not all(re.fullmatch("[A-Z_][A-Z0-9_]*", name) for name in self.secrets):
            raise InputError("secrets takes names of variables, such as HF_TOKEN, never values.")


def load_cluster(name: str, experiment: Path) -> Cluster:
    """By file, or by name from `shared/clusters/`. Outside the monorepo, `local` is built in."""
    root = monorepo_root(experiment)
    shipped = {file.stem: file for file in root.glob("shared/clusters/*.toml")} if root else {}
    file = shipped.get(name) or Path(name).expanduser()
    if not file.is_file():
        if name == "local":
            return Cluster()
        choices = list_choices(name, sorted({"local", *shipped}))
        raise InputError(f"There is no cluster profile or file {name!r}. {choices}")
    settings = parse_toml(read_text(file), file)
    try:
        cluster = Cluster.from_dict({"name": file.stem, **settings})
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    if cluster.store and not is_url(cluster.store):
        return cluster.replace(store=str(file.parent.resolve() / Path(cluster.store).expanduser()))
    return cluster
