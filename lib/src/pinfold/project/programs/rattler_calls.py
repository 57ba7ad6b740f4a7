"""Calls of py-rattler, which is large, and so has an environment of its own.

This script imports nothing of pinfold. It reads one request as JSON, and prints the answer.
"""

import asyncio
import contextlib
import json
import os
import sys
from typing import Any

import rattler
from rattler.exceptions import SolverError

_OLDEST_SYSTEMS = {
    "linux": {"__unix": "0", "__linux": "4.18", "__glibc": "2.28"},
    "osx": {"__unix": "0", "__osx": "13.0"},
}
"""The systems to solve for. This machine's own would make a lock that older nodes cannot run."""


def _channel(name: str) -> Any:
    alias = os.environ.get("CONDA_CHANNEL_ALIAS")
    return rattler.Channel(name, rattler.ChannelConfig(alias.rstrip("/") + "/") if alias else None)


async def addresses(channels: list[str]) -> dict[str, str]:
    return {name: _channel(name).base_url.rstrip("/") for name in channels}


async def solve(channels: list[str], spec: str, subdir: str, cache: str) -> dict[str, Any]:
    """Return the `records` that a spec needs on a platform, or `why` it cannot be solved."""
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in _OLDEST_SYSTEMS[subdir.partition("-")[0]].items()
    ]
    try:
        records = await rattler.solve(
            list(map(_channel, channels)),
            [spec],
            rattler.Gateway(cache),
            platforms=[subdir, "noarch"],
            virtual_packages=system,
            channel_relations="disabled",  # Only the user chooses channels.
        )
    except SolverError as error:
        return {"why": str(error)}
    names = {address: name for name, address in (await addresses(channels)).items()}
    return {
        "records": [
            {
                "name": record.name.normalized,
                "version": str(record.version),
                "path": f"{names[record.channel.rstrip('/')]}/{record.subdir}/{record.file_name}",
                "sha256": record.sha256 and record.sha256.hex(),
            }
            for record in records
        ]
    }


async def programs(file: str) -> list[str]:
    """Return the names of the programs that a package's file installs."""
    paths = [
        str(entry.relative_path) for entry in rattler.PathsJson.from_package_archive(file).paths
    ]
    folders = ("bin", "python-scripts")
    names = {os.path.basename(path) for path in paths if os.path.dirname(path) in folders}
    # A package in pure Python lists programs that are made as it is installed. Others have no list.
    with contextlib.suppress(Exception):
        noarch = rattler.LinkJson.from_package_archive(file).noarch
        names |= {point.command for point in noarch.entry_points or ()}
    return sorted(names)


async def install(files: list[str], prefix: str, cache: str) -> None:
    records = [await rattler.RepoDataRecord.from_package_archive(file) for file in files]
    await rattler.install(records, prefix, cache_dir=cache, show_progress=False)


if __name__ == "__main__":
    name, *arguments = json.load(sys.stdin)
    try:
        answer = {"value": asyncio.run(globals()[name](*arguments))}
    except Exception as error:  # It has a class of error for each of its crates.
        answer = {"error": str(error)}
    print(json.dumps(answer), flush=True)
    os._exit(0)  # Its threads may crash an interpreter that shuts down.
