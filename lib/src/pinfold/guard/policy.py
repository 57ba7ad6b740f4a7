"""What the experiment's code may use in one process."""

import functools
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

POLICY_VARIABLE = "PINFOLD_GUARD"
"""The environment variable that names the policy's file, by which a Python child guards itself."""


@dataclass(frozen=True)
class Policy:
    """The paths, programs, environment variables and network that guarded code may use."""

    code: list[str]
    """The experiment's modules, or the folder that holds them."""
    folder: str
    """The guard's own scratch folder, with the private home, temporary folder and PATH."""
    readable: list[str] = field(default_factory=list)
    writable: list[str] = field(default_factory=list)
    library_caches: list[str] = field(default_factory=list)
    """The caches that libraries may read and write, but the experiment's own code may not."""
    tools: dict[str, str] = field(default_factory=dict)
    """Each declared program's path, by name."""
    tool_prefixes: list[str] = field(default_factory=list)
    """The folders in which the locked tools are installed, with all that they need."""
    python: str | None = None
    """The interpreter of the node's second environment, if it has one."""
    lab_files: list[str] = field(default_factory=list)
    """The top-level files and folders of the lab's packages, which lie beside the modules."""
    variables: list[str] = field(default_factory=list)
    """The names of the declared environment variables."""
    hidden_variables: list[str] = field(default_factory=list)
    """The names of the environment variables that are set outside the guard, and not declared."""
    experiment_files: list[str] = field(default_factory=list)
    """The names in the experiment's folder, where the launcher is."""
    outer_path: str = ""
    """The PATH outside the guard, which tells an undeclared program from one not installed."""
    network: bool = False
    shares_process: bool = False
    """Whether the harness also works in this process, as in training. Its reads are not checked."""
    harness_modules: list[str] | None = None
    hidden_packages: list[str] = field(default_factory=list)
    """`harness_modules` and `hidden_packages` say what a Python child process may import."""

    @property
    def file(self) -> str:
        return f"{self.folder}/policy.json"

    @property
    def scratch(self) -> str:
        """The worker's scratch folder, which holds the guard's own and the copies of the inputs."""
        return os.path.dirname(self.folder)

    @property
    def denials(self) -> str:
        """The file to which every guarded process adds a line for each denial."""
        return f"{self.folder}/denials"

    @property
    def programs(self) -> str:
        """The folder on the PATH, with a link to each program that may be run."""
        return f"{self.folder}/bin"

    @property
    def stand_ins(self) -> str:
        """The folder that follows `programs` on the PATH of programs that the experiment starts."""
        return f"{self.folder}/undeclared"

    @property
    def harness_copy(self) -> str:
        """The folder from which a second environment imports the harness."""
        return f"{self.folder}/harness"

    @property
    def home(self) -> str:
        return f"{self.folder}/home"

    @property
    def temporary(self) -> str:
        # Short, because multiprocessing puts sockets there, whose paths have at most 104 bytes.
        return f"{self.folder}/t"

    def save(self) -> None:
        Path(self.file).write_text(json.dumps(vars(self)))

    @classmethod
    def load(cls, file: str) -> "Policy":
        return cls(**json.loads(Path(file).read_bytes()))


@functools.cache
def real_root(path: str) -> str:
    """Return where one of a policy's files or folders really lies. Most are named many times."""
    return os.path.realpath(path)


class Roots:
    """A set of files and folders, which holds a path if that is one of them or lies in one."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(map(real_root, paths))

    def hold(self, real_path: str) -> bool:
        while real_path:
            if real_path in self._paths:
                return True
            real_path = real_path.rpartition("/")[0]
        return False


def with_link_targets(path: str) -> list[str]:
    """Return a file or a folder, with all that symbolic links in it lead to."""
    targets, waiting = {os.path.realpath(path): None}, [path]
    while waiting:
        if not os.path.isdir(folder := waiting.pop()):
            continue
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.is_symlink():
                    waiting += [entry.path] if entry.is_dir() else []
                elif (target := os.path.realpath(entry.path)) not in targets:
                    targets[target] = None
                    waiting.append(target)
    return list(targets)
