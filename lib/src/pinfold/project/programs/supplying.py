"""Installing what a node needs beside the experiment's own packages, on the machine where it runs.

`store/supplies.py` starts this as a program. It only moves checked bytes, so it is in no id.
"""

import dataclasses
import json
import logging
import sys
from pathlib import Path

from pinfold.project.lab.building import WheelBuilder
from pinfold.project.lab.wheels import SOURCE_FILE, Wheel
from pinfold.project.locks.lock import Lock
from pinfold.project.packages.cache import PackageCache
from pinfold.project.packages.platforms import HERE
from pinfold.project.programs.conda import Conda
from pinfold.project.programs.environments import python_of, python_version_of
from pinfold.project.project import LOCK
from pinfold.spec.declarations import InstalledTool
from pinfold.spec.errors import PinfoldError
from pinfold.store.location import Location
from pinfold.store.objects import read_object
from pinfold.store.runs import Store
from pinfold.store.supplies import Supplies, SupplyOrder


def supply(order: SupplyOrder) -> Supplies:
    lock, near = Lock.parse(order["lock"], LOCK), Path(order["experiment"])
    caches = [PackageCache(Location.parse(url)) for url in order.get("caches", ())]
    conda = Conda(lock, caches, near, order.get("uv_settings", ""))
    supplies = Supplies(tools={}, python=None, wheels={}, folders=[])
    for name in order["tools"]:
        if package := lock.tool_providing(name):
            tool = lock.entries["tools"][package]
            prefix = conda.prefix_of(package, tool)
            programs = tool["programs"] if name == package else [name]
            supplies["tools"][name] = InstalledTool(prefix=str(prefix), programs=programs)
            supplies["folders"].append(str(prefix))
    platform, python = HERE, Path(sys.executable)
    if name := order.get("environment", ""):
        python = python_of(conda, name, Lock.parse(order["environment_lock"], LOCK))
        version = python_version_of(lock.entries["environments"][name])
        platform, supplies["python"] = dataclasses.replace(HERE, python=version), str(python)
        supplies["folders"] += [str(python.parents[1]), str(python.resolve().parents[1])]
    for package, (file, sha256) in order.get("compiled", {}).items():
        if not platform.suitable([file]):
            wheel = Wheel.read(read_object(Store.open(order["store"]), sha256))
            builder = WheelBuilder(lock, caches, near, str(python))
            built = builder.from_source(package, wheel.metadata(SOURCE_FILE) or b"")
            supplies["wheels"][package] = str(built)
            supplies["folders"].append(str(built.parent))
    return supplies


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    try:
        print(json.dumps(supply(json.load(sys.stdin))))
    except (PinfoldError, OSError) as error:
        sys.exit(str(error))
