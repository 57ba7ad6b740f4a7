"""A monorepo with a package of the lab's own, and experiments that need no framework."""

import json
import shutil
import textwrap
from dataclasses import dataclass
from pathlib import Path

from support import ROOT
from support.pipeline import nodes
from support.repos import commit, fresh_monorepo, git, pinfold, repin, uv

MANIFEST = """\
[project]
name = "NAME"
version = "0"
description = "What does NAME find?"
requires-python = "==3.12.*"
dependencies = ["pinfold"]

[tool.uv.sources]
pinfold = { path = "../../shared/pin" }

[tool.uv.config-settings-package]
pinfold = { rev = "", tree = "" }

[tool.uv]
required-version = ">=0.13"
environments = [
    "(sys_platform == 'linux' and platform_machine == 'x86_64') or (sys_platform == 'linux' and platform_machine == 'aarch64') or (sys_platform == 'darwin' and platform_machine == 'arm64')",
]
"""  # noqa: E501
LAUNCH = """\
import pinfold as pf


def own(function, module="mine", **settings):
    return pf.Artifact(name=function, function=f"{{module}}:{{function}}", **settings)


def runs(scale: str):
{body}


pf.launch(runs)
"""
WORKING_COPY = ["--with-editable", "../../shared/packages/labkit"]
LABKIT = {
    "pyproject.toml": """
        [build-system]
        requires = ["setuptools>=77"]
        build-backend = "setuptools.build_meta"

        [project]
        name = "labkit"
        version = "0.1.0"
        dependencies = ["six"]

        [tool.setuptools]
        packages = ["labkit"]
        package-data = { labkit = ["*.txt"] }
        ext-modules = [{ name = "labkit._fast", sources = ["fast.c"] }]
    """,
    "fast.c": """
        #include <Python.h>
        static PyObject *answer(PyObject *self, PyObject *none) { return PyLong_FromLong(42); }
        static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS, NULL}, {NULL}};
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_fast", NULL, -1, methods};
        PyMODINIT_FUNC PyInit__fast(void) { return PyModule_Create(&module); }
    """,
    "labkit/__init__.py": "",
    "labkit/word.txt": "hello",
    "labkit/marks.py": 'MARK = "!"',
    "labkit/text.py": """
        from pathlib import Path

        import six

        from .marks import MARK

        def greeting():
            return six.ensure_str(Path(__file__).with_name("word.txt").read_text().strip()) + MARK
    """,
    "labkit/unused.py": "VALUE = 1",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text).lstrip("\n") + "\n")


def launch_file(body):
    return LAUNCH.format(body=textwrap.indent(textwrap.dedent(body).strip(), "    "))


def new_lab(destination):
    """Return a monorepo with labkit committed, and with no experiment."""
    root = fresh_monorepo(destination)
    shutil.rmtree(root / "experiments/exp108")
    write(root / "shared/packages/labkit", LABKIT)
    commit(root, "Add labkit")
    return root


def clone(origin, destination):
    git(origin, "clone", "-q", origin, destination)
    return destination


@dataclass
class Pinned:
    """An experiment that runs as a user runs it: with uv, on its own pin."""

    folder: Path

    @classmethod
    def create(cls, root, name, body, modules, settings=""):
        folder = root / "experiments" / name
        write(folder, {"launch.py": launch_file(body), ".python-version": "3.12", **modules})
        manifest = MANIFEST.replace("NAME", name) + textwrap.dedent(settings)
        (folder / "pyproject.toml").write_text(manifest)
        repin(folder)
        # The versions of the development environment are in uv's cache already.
        shutil.copy(ROOT / "requirements.lock", folder)
        return cls(folder)

    @property
    def root(self):
        return self.folder.parents[1]

    def lock(self, *options, code=0):
        return pinfold(self.root, "lock", self.folder.name, *options, code=code)

    def bump(self, *options, code=0):
        (report,) = pinfold(self.root, "bump", self.folder.name, *options, code=code).json[
            "experiments"
        ]
        return report

    def launch(self, *arguments, code=0, env=None, with_uv=()):
        command = ["run", *with_uv, "launch.py", *arguments, "--json"]
        return uv(self.folder, *command, code=code, env=env)

    def nodes(self, *arguments, **options):
        return nodes(self.launch(*arguments, **options))


def record_of(node):
    return json.loads(Path(node["path"].removesuffix("/out"), "record.json").read_text())


def files_of(node):
    out = Path(node["path"])
    return {str(f.relative_to(out)): f.read_bytes() for f in out.rglob("*") if f.is_file()}


def without_a_network(scratch):
    """Return the variables of a machine with empty caches, whose index and channel are gone."""
    nowhere = "http://127.0.0.1:9"
    return {
        "UV_DEFAULT_INDEX": f"{nowhere}/simple",
        "UV_CACHE_DIR": str(scratch / "uv-cache"),
        "UV_HTTP_RETRIES": "0",
        "CONDA_CHANNEL_ALIAS": nowhere,
        "PINFOLD_CACHE": str(scratch / "cache"),
    }
