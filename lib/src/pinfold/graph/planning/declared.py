"""The environment variables and programs that a node's functions declare, as they enter its id."""

import json
import os

from pinfold.backends.profiles import declared_secrets
from pinfold.data.sources.inputs import program_digest
from pinfold.nodes.function.spec import Artifact
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.cluster import Cluster
from pinfold.spec.declarations import SECRET, UNSET, find_tool, key_of
from pinfold.spec.errors import InputError


def tools_and_variables(node: Run | Artifact, cluster: Cluster) -> dict[str, str]:
    """Return each program's hash and each variable's value, which a worker takes from here too."""
    secrets, found = declared_secrets(cluster, node), {}
    values = {name: str(value) for name, value in (cluster.env or {}).items()} | dict(os.environ)
    for prefix, section in node.declarations.items():
        for name in section.env or ():
            value = json.dumps(values[name]) if name in values else UNSET
            found[key_of(f"{prefix}env.{name}")] = SECRET if name in secrets else value
        for name in section.tools or ():
            try:
                found[key_of(f"{prefix}tools.{name}")] = program_digest(find_tool(name))
            except InputError as error:
                raise InputError(f"{node.label}: {error}") from None
    return found
