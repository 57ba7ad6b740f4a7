"""What a scheduler gets for a job: a few files, and one script that installs and starts it."""

import dataclasses
import hashlib
import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from pinfold.backends.node_packages import NodePackages, index_settings, node_packages
from pinfold.project.locks.lock import Lock
from pinfold.project.pins import harness
from pinfold.spec.cluster import Cluster
from pinfold.spec.job import ERROR_PREFIX, Job
from pinfold.store.documents import digest
from pinfold.store.runs import Store

JOB, START, REQUIREMENTS = "job.json", "start.sh", "requirements.txt"
LINKS, LINK_VARIABLES = "packages.html", "packages.sh"
STANDALONE = Path(__file__).with_name("standalone")
_LAUNCHER_NODE = "launcher_node.py"
UV_VERSION = "0.13.15"
"""The version of uv to install on a node that has none."""

_UV_SETTINGS = "uv.toml"
_MOST_NAMES = 10
"""How many missing packages a failed install names."""
_OPENING = f"""\
#!/bin/bash
set -eu
HOSTNAME=$(uname -n)
fail() {{ echo "{ERROR_PREFIX}$1" >&2; exit 1; }}
# The warning of a time limit must not kill a job that is still starting.
trap '' USR1
"""
# No lock: a rename that only one node can win also works where file locks do not.
_INSTALL = """\
unset PYTHONPATH PYTHONHOME VIRTUAL_ENV
home="${{PINFOLD_CACHE:-${{XDG_CACHE_HOME:-$HOME/.cache}}/pinfold}}/environments"
environment="$home/{key}-$(uname -m)"
if [[ ! -x $environment/bin/python ]]; then
    mkdir -p "$home" || fail "Cannot write $home. Set PINFOLD_CACHE to another folder."
    new=$(mktemp -d "$home/partial-XXXXXX")
    uv=$(command -v "${{UV:-uv}}" || command -v uv) || {{
        uv="$new/uv/bin/uv"
        python3 -m pip install --quiet --target "$new/uv" uv=={uv}
    }} || fail "$HOSTNAME has neither uv nor pip. Install uv there, or use an image that has it."
    base={python}
    [[ -x $base ]] || base={version}
    index_options="" cache_note=""
    case $(uname -m) in
{cache_cases}    esac
    # Away from the job's folder, which may lie in a project whose manifest has moved on.
    install() {{ "$uv" pip install --quiet --directory "$new" --python "$new/env" "$@"; }}
    install_lock() (
        locked=({options} $index_options --requirements {requirements})
        if [[ -e {links} ]]; then
            cp {links} "$new" && source ./{link_variables}
            locked+=(--find-links {links})
        fi
        [[ ! -e {settings} ]] || cp {settings} "$new"
        install "${{locked[@]}}"
    )
    why=$(exec 2>&1; "$uv" venv --quiet --no-project --relocatable --python "$base" "$new/env" &&
        cp {requirements} {wheel} "$new" &&
        install_lock && install --no-deps --no-index {wheel}) || {{
        rm -rf "$new"
        echo "$why" >&2
        why=$(sed -E '/^(hint|warning):/d' <<<"$why" | tr -s '[:space:]' ' ')
        fail "Could not install the lock on $HOSTNAME: ${{why:0:800}}$cache_note"
    }}
    # An environment whose Python has gone would stand in the way for ever.
    [[ ! -d $environment || -x $environment/bin/python ]] || rm -rf "$environment"
    # A worker needs uv too, to install a node's locked tools.
    [[ ! -d $new/uv ]] || mv "$new/uv" "$new/env"
    mv -T "$new/env" "$environment" 2>/dev/null || true
    rm -rf "$new"
fi
touch "$environment"
export PATH="$PATH:$environment/uv/bin"
python="$environment/bin/python"
"""
# Iris hands secrets over as files.
_KEYS_FROM_FILES = """\
for name in AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN; do
    file="${RIGGING_SECRETS_DIR:-}/$name"
    if [[ -n ${RIGGING_SECRETS_DIR:-} && -e $file ]]; then export "$name=$(<"$file")"; fi
done
"""
_LAUNCHERS_OWN = """\
python={python}
[[ -x $python ]] || fail "$HOSTNAME does not see $python. Set install = true in the profile."
"""


@dataclass(frozen=True)
class Bundle:
    job: Job
    files: dict[str, bytes]
    wheels: list[str]
    """The names of the wheels among the files, with the harness's first."""
    install_options: str
    arguments: list[str]
    """The arguments for Python, which is started in the folder with the files."""
    packages: NodePackages

    @property
    def name(self) -> str:
        """The job's name for a scheduler. It names the store too, since a run may be in two."""
        return f"pinfold-{self.job.id}-{digest(self.job.store)[:6]}-{self.job.placement.submission}"


def make_bundle(job: Job, cluster: Cluster, lock: Lock, dry: bool = False) -> Bundle:
    """Return the files that a job needs on its node. `dry` asks no remote package cache."""
    files = {JOB: json.dumps(job.to_dict(), indent=1).encode()}
    lab = {}
    if job.launcher:
        file = Path(job.launcher["wheel"])
        wheel_name, wheel, own_python = file.name, file.read_bytes(), job.launcher["python"]
        files[_LAUNCHER_NODE] = (STANDALONE / _LAUNCHER_NODE).read_bytes()
        # A worker takes the lab's packages from the store, but a launcher needs them installed.
        lab = {path.name: path.read_bytes() for path in map(Path, job.launcher["lab_wheels"])}
        arguments = ["-P", _LAUNCHER_NODE, JOB]
    else:
        (wheel_name, wheel), own_python = harness.wheel(), sys.executable
        arguments = ["-P", "-m", "pinfold.worker", JOB]
    needed, packages = _for_platform(lock, job.placement.platform or "cpu"), NodePackages()
    python = _LAUNCHERS_OWN.format(python=shlex.quote(own_python))
    wheels = {wheel_name: wheel, **lab}
    if cluster.installs:
        packages = node_packages(cluster, Store.open(job.store), needed, dry)
        files |= {REQUIREMENTS: str(needed).encode(), **wheels} | _link_files(packages)
        if settings := index_settings(lock, cluster):
            files[_UV_SETTINGS] = settings
        python = _install_script(cluster, needed, wheels, packages)
    if not cluster.builds_images:
        files[START] = f'{_OPENING}{python}exec "$python" {shlex.join(arguments)}\n'.encode()
    return Bundle(job, files, list(wheels), " ".join(needed.install_options), arguments, packages)


def _install_script(
    cluster: Cluster, lock: Lock, wheels: dict[str, bytes], packages: NodePackages
) -> str:
    image = cluster.image
    hashes = [hashlib.sha256(wheel).hexdigest() for wheel in wheels.values()]
    sees_our_python = cluster.sees_local_files and not image
    return _INSTALL.format(
        key=digest([lock.sha256, *hashes, image])[:32],
        uv=UV_VERSION,
        python=shlex.quote(f"{sys.base_prefix}/bin/python3" if sees_our_python else ""),
        version=f"{sys.version_info.major}.{sys.version_info.minor}",
        options=" ".join(lock.install_options),
        requirements=REQUIREMENTS,
        settings=_UV_SETTINGS,
        cache_cases="".join(_cache_case(*entry) for entry in packages.missing.items()),
        links=LINKS,
        link_variables=LINK_VARIABLES,
        wheel=shlex.join(wheels),
    )


def _cache_case(machine: str, missing: list[str]) -> str:
    """Return the branch of the install script that says whether this machine needs an index."""
    if not missing:
        # An index that is away would fail the install, even with nothing to get from it.
        return f"        {machine}) index_options=--no-index ;;\n"
    names = ", ".join(missing[:_MOST_NAMES]) + (", ..." if len(missing) > _MOST_NAMES else "")
    note = f" The package cache lacks {names}. `pinfold packages push` adds them."
    return f"        {machine}) cache_note={shlex.quote(note)} ;;\n"


def _link_files(packages: NodePackages) -> dict[str, bytes]:
    if not packages.page:
        return {}
    exports = "".join(f"export {k}={shlex.quote(v)}\n" for k, v in packages.variables.items())
    return {LINKS: packages.page, LINK_VARIABLES: (exports + _KEYS_FROM_FILES).encode()}


def _for_platform(lock: Lock, platform: str) -> Lock:
    """Return the lock with its extra decided. Other markers stay, for the node to evaluate."""
    packages = [
        dataclasses.replace(package, marker=package.marker_without_extra)
        for package in lock.packages
        if package.extra in (None, platform)
    ]
    return Lock(tuple(packages))
