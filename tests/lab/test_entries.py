"""What a lock and an id hold of a lab's packages, tools and results, with nothing installed."""

import pytest

import pinfold as pf
from pinfold.project.ids.lab_code import LabModules
from pinfold.project.lab.wheels import SOURCE_FILE, Wheel, packed
from pinfold.project.locks.lock import Lock
from pinfold.project.programs.settings import channels_of, environments_of, tools_of
from pinfold.project.project import Project
from pinfold.project.published.catalog import names_used_by
from support import ROOT

PACKAGE = {
    "kit/__init__.py": "",
    "kit/a.py": "from . import b",
    "kit/b.py": "def late():\n    from .deep.c import x",
    "kit/deep/__init__.py": "",
    "kit/deep/c.py": "from ..d import x\nimport numpy",
    "kit/d.py": "x = 1",
    "kit/cli.py": "",
    "kit/plugins.py": "import importlib\ndef load(name): return importlib.import_module(name)",
    "kit/tasks.py": "names = Path(__file__).parent.glob('*')",
    "kit/registry.py": "import importlib.metadata as m\nm.entry_points(group='kit')",
    "kit-1.dist-info/entry_points.txt": "[kit]\nx = kit.d:x",
    "kit/table.json": "{}",
    "kit/_fast.cpython-312-x86_64-linux-gnu.so": "\x7fELF of Linux",
    "kit-1.dist-info/METADATA": "Name: kit\nRequires-Dist: Some_Thing>=1",
}


def reached(code, package=PACKAGE, c_source=b"int x;", builder="cython==3"):
    wheel = Wheel({path: text.encode() for path, text in package.items()})
    source = packed({"fast.c": c_source, "src/kit/d.py": package["kit/d.py"].encode()})
    modules = LabModules({"kit": wheel.with_metadata({SOURCE_FILE: source})}, {"kit": [builder]})
    return modules.reached_from({"mine.py": code.encode()}, "a harness")


@pytest.mark.parametrize(
    ("code", "modules"),
    [
        ("import json", ""),
        ("import kit.d", "__init__.py d.py table.json"),
        ("from kit import a", "__init__.py a.py b.py d.py deep/__init__.py deep/c.py table.json"),
        ("run(['python', '-m', 'kit.cli'])", "__init__.py cli.py table.json"),
        ("from kit._fast import f", "__init__.py _fast.extension table.json"),
    ],
)
def test_only_what_a_node_can_import_is_in_its_id(code, modules):
    assert list(reached(code)["files"]) == [f"kit/{name}" for name in modules.split()]


def test_a_computed_import_takes_the_whole_package_and_a_modules_packages_count():
    for module in ("plugins", "tasks"):
        assert len(reached(f"import kit.{module}")["files"]) == len(PACKAGE)
    another = PACKAGE | {"kit-1.dist-info/entry_points.txt": "[kit]\nx = kit.a:b"}
    assert reached("import kit.registry") != reached("import kit.registry", another)
    assert "numpy" in reached("import kit.a")["imported"]
    assert "numpy" not in reached("import kit.d")["imported"]


def test_an_extension_counts_by_its_source_on_every_platform():
    code = "import kit._fast"
    on_a_mac = {path.replace("x86_64-linux-gnu", "darwin"): t for path, t in PACKAGE.items()}
    on_a_mac["kit/_fast.cpython-312-darwin.so"] = "\x7fELF, and other machine code"
    assert reached(code, on_a_mac) == reached(code) == reached(code, PACKAGE | {"kit/d.py": "x=2"})
    assert reached(code, c_source=b"int y;") != reached(code) != reached(code, builder="cython==4")
    importing = reached(code, c_source=b'PyImport_ImportModule("kit.d");')
    assert "kit/d.py" in importing["files"] and importing["required"] == ["some-thing"]
    assert reached("import kit.d", c_source=b"int y;") == reached("import kit.d")


def test_a_locks_entries_are_comments_that_survive_other_line_ends():
    plain = Lock.read(ROOT)
    pin = {"path": "shared/packages/é", "rev": "1" * 40, "tree": "2" * 40, "build": []}
    text = str(Lock(plain.packages, plain.requested, plain.needs, {"lab": {"kit": pin}}))
    again = Lock.parse(text.replace("\n", "\r\n"), "lock")
    assert again.entries == {"lab": {"kit": pin}} and again.sha256 == plain.sha256
    assert all(line.startswith("#") for line in text.removeprefix(str(plain)).splitlines())
    for damaged in (text.replace('"tree"', '"trea"'), text[:-10]):
        with pytest.raises(pf.InputError, match="Restore it with git"):
            Lock.parse(damaged, "lock")


def test_versions_are_read_as_people_write_them(tmp_path):
    text = '[tool.pinfold.tools]\nJQ = "1.8"\nrg = ">=14"\nx = ""\n'
    text += '[tool.pinfold.environments.old]\npython = "==3.11.*"'
    project = Project(tmp_path, "", {}).with_text(text)
    assert tools_of(project) == {"jq": "1.8.*", "rg": ">=14", "x": "*"}
    assert environments_of(project) == {"old": ("3.11.*", [])}
    with pytest.raises(pf.InputError, match=r'"3\.10" or later'):
        environments_of(project.with_text(text.replace("3.11", "3.9")))


def test_a_channel_with_a_token_is_refused_and_not_shown(tmp_path):
    for url in ("https://example.org/t/planted/lab", "https://me:planted@example.org/lab"):
        project = Project(tmp_path, "", {}).with_text(f'[tool.pinfold]\nchannels = ["{url}"]')
        with pytest.raises(pf.InputError, match=r"token|credential") as refusal:
            channels_of(project)
        assert "planted" not in str(refusal.value)


def test_results_are_found_in_the_code_and_in_the_manifest(tmp_path):
    (tmp_path / "launch.py").write_text('pf.published("a/one")\npublished(name="b/two") / "x/y"')
    project = Project(tmp_path, "", {}).with_text('[tool.pinfold]\npublished = ["c/three"]')
    assert names_used_by(project) == ["a/one", "b/two", "c/three"]
    for name in ("one", "../one", "a/one/train.jsonl", 3):
        with pytest.raises(pf.InputError, match="is EXPERIMENT/NAME"):
            pf.published(name)
