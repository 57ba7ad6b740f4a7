"""What a scheduler gets for a job: a few files, and one script that installs and starts it."""

import dataclasses
import hashlib
import json
import shlex
import sys
from dataclasses import dataclass

from pinfold.pins import harness
from pinfold.pins.lock import Lock
from pinfold.spec.cluster import Cluster
from pinfold.spec.job import ERROR_PREFIX, Job
from pinfold.store.documents import digest

JOB, START, REQUIREMENTS = "job.json", "start.sh", "requirements.txt"
UV_VERSION = "0.13.15"
"""For nodes that have no uv of their own."""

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
    install=("$uv" pip install --python "$new/env" --no-deps)
    "$uv" venv --quiet --no-project --relocatable --python "$base" "$new/env" &&
        "${{install[@]}}" --quiet {hashes}--requirements {requirements} &&
        "${{install[@]}}" --quiet {wheel} || {{
        rm -rf "$new"
        fail "Could not install the lock on $HOSTNAME; \\`launch.py logs --job\\` says why."
    }}
    # An environment whose Python has gone would stand in the way for ever.
    [[ ! -d $environment || -x $environment/bin/python ]] || rm -rf "$environment"
    mv -T "$new/env" "$environment" 2>/dev/null || true
    rm -rf "$new"
fi
touch "$environment"
python="$environment/bin/python"
"""
_LAUNCHERS_OWN = """\
python={python}
[[ -x $python ]] || fail "$HOSTNAME does not see $python. Set install = true in the profile."
"""


@dataclass(frozen=True)
class Bundle:
    job: Job
    files: dict[str, bytes]
    wheel: str
    install_options: str

    @property
    def name(self) -> str:
        """One run may be in two stores."""
        return f"pinfold-{self.job.id}-{digest(self.job.store)[:6]}-{self.job.placement.submission}"


def make_bundle(job: Job, cluster: Cluster, lock: Lock) -> Bundle:
    files = {JOB: json.dumps(job.to_dict(), indent=1).encode()}
    wheel_name, wheel = harness.wheel()
    needed = _for_platform(lock, job.placement.platform or "cpu")
    # uv has no hash for a package from a git URL, and takes hashes for all or for none.
    hashes = "" if any(package.from_url for package in needed.packages) else "--require-hashes "
    image = cluster.get("slurm.container.image")
    if cluster.installs:
        files |= {REQUIREMENTS: str(needed).encode(), wheel_name: wheel}
        python = _INSTALL.format(
            key=digest([needed.sha256, hashlib.sha256(wheel).hexdigest(), image])[:32],
            uv=UV_VERSION,
            python=shlex.quote(
                f"{sys.base_prefix}/bin/python3" * (cluster.sees_local_files and not image)
            ),
            version=f"{sys.version_info.major}.{sys.version_info.minor}",
            hashes=hashes,
            requirements=REQUIREMENTS,
            wheel=shlex.quote(wheel_name),
        )
    else:
        python = _LAUNCHERS_OWN.format(python=shlex.quote(sys.executable))
    if cluster.backend != "modal":  # Whose image does the installing.
        files[START] = f'{_OPENING}{python}exec "$python" -P -m pinfold.train {JOB}\n'.encode()
    return Bundle(job, files, wheel_name, f"--no-deps {hashes}".strip())


def _for_platform(lock: Lock, platform: str) -> Lock:
    """With the extra decided. The other markers stay: the node is not this machine."""
    packages = [
        dataclasses.replace(package, marker=package.marker_without_extra)
        for package in lock.packages
        if package.extra in (None, platform)
    ]
    return Lock(tuple(packages))
