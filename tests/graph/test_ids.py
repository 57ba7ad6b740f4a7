"""What moves an id, and that a worker can import nothing that does not."""

import json
import re
import shutil

import pytest

import pinfold as pf
from pinfold.data.sources.inputs import Input
from pinfold.graph.kind import kind_of
from pinfold.nodes.function.plan import FunctionKind
from pinfold.project.ids.imports import ImportFinder
from pinfold.project.ids.modules import Modules
from pinfold.project.locks.lock import Lock
from support import ROOT
from support.launching import record
from support.pipeline import nodes, pipeline, rewrite
from support.repos import replace_in

BOTH = 'return [tiny, made("loud", "upper", {"text": "words.txt"})]'


@pytest.fixture(scope="module")
def copied(tmp_path_factory):
    """An experiment on its own copy of the harness, and its ids before any edit."""
    folder = tmp_path_factory.mktemp("ids")
    shutil.copytree(ROOT / "lib/src/pinfold", folder / "src/pinfold")
    experiment = pipeline(folder / "exp", BOTH, "levanter")

    def ids():
        planned = nodes(experiment("plan", env={"PYTHONPATH": str(folder / "src")}))
        return {name: one["id"] for name, one in planned.items()}

    return folder, ids, ids()


def locked(name):
    return f"{name}=={Lock.read(ROOT).versions[name]}"


@pytest.mark.parametrize(
    ("file", "old", "new", "moved"),
    [
        ("src/pinfold/cli/verbs.py", "# fmt: on", "# fmt: on\nNEW = 1", []),
        ("src/pinfold/analysis/ranking.py", "\n_DERIVED =", "\nNEW = 1\n_DERIVED =", []),
        ("src/pinfold/spec/cluster.py", "\n_VARIABLE =", "\nNEW = 1\n_VARIABLE =", []),
        ("src/pinfold/backends/slurm/backend.py", "\n_TOOLS =", "\nNEW = 1\n_TOOLS =", []),
        ("src/pinfold/engines/levanter/engine.py", '"""', '# A note.\n"""More words. ', []),
        ("src/pinfold/engines/torch/engine.py", "\nclass ", "\nNEW = 1\nclass ", []),
        ("src/pinfold/engines/levanter/engine.py", "\nfrom ", "\nNEW = 1\nfrom ", ["tiny"]),
        ("src/pinfold/nodes/function/work/attempt.py", "\nclass ", "\nNEW = 1\nclass ", []),
        ("src/pinfold/runner/calling.py", "\n_WHAT", "\nNEW = 1\n_WHAT", ["loud"]),
        ("src/pinfold/nodes/train/spec/run.py", "\nclass ", "\nNEW = 1\nclass ", ["tiny"]),
        ("src/pinfold/store/location.py", "\ndef ", "\nNEW = 1\ndef ", ["tiny"]),
        (
            "exp/requirements.lock",
            "\n# absl-py needs:",
            "\nseaborn==0.13.2 --hash=sha256:aa\n# seaborn needs: numpy\n# absl-py needs:",
            [],
        ),
        ("exp/requirements.lock", f"\n{locked('modal')}", "\nmodal==99", []),
        ("exp/requirements.lock", f"\n{locked('jax')}", "\njax==99", ["tiny"]),
        ("exp/requirements.lock", f"\n{locked('fsspec')}", "\nfsspec==99", ["tiny"]),
        ("exp/requirements.lock", f"\n{locked('psutil')}", "\npsutil==99", ["loud", "tiny"]),
    ],
)
def test_an_edit_moves_only_the_ids_that_it_can_reach(copied, file, old, new, moved):
    folder, ids, before = copied
    text = (folder / file).read_text()
    assert old in text
    (folder / file).write_text(text.replace(old, new, 1))
    try:
        assert sorted(name for name, now in ids().items() if now != before[name]) == moved
    finally:
        (folder / file).write_text(text)


def test_a_functions_id_is_small_and_a_maps_holds_neither_the_store_nor_a_run(tmp_path):
    (tmp_path / "own.py").write_text("def f(out): pass")
    (tmp_path / "framed.py").write_text("import pandas\ndef f(out): pass")
    finder = ImportFinder(Modules(tmp_path), Lock.read(ROOT))

    def imports(node):
        return finder.find(kind_of(node).code_of(node))

    plain = imports(pf.Artifact(name="a", function="own:f"))
    assert len(plain.harness) < 40 and list(plain.packages) == ["psutil"]
    mapped = imports(pf.Map(name="a", function="own:f", source="rows.jsonl"))
    outside = ("pinfold.store.location", "pinfold.store.runs", "pinfold.nodes.train")
    assert not [name for name in (*plain.harness, *mapped.harness) if name.startswith(outside)]
    assert "pinfold.data.formats.readers" in mapped.harness and "s3fs" not in mapped.packages
    # pandas loads these by itself, to read Parquet or a URL.
    assert {"pyarrow", "s3fs"} <= imports(
        pf.Artifact(name="a", function="framed:f")
    ).packages.keys()
    assert "s3fs" in imports(pf.Artifact(name="a", function="own:f", network=True)).packages


SNEAKING = """
import importlib


def imports(out, names: list[str]):
    found = {}
    for name in names:
        try:
            found[name] = bool(importlib.import_module(name))
        except ImportError:
            found[name] = False
    return found
"""


def test_a_function_cannot_import_what_is_outside_its_id(tmp_path):
    names = ["json", "fsspec", "selenium", "pinfold.cli.main", "stages", "elsewhere"]
    body = f'return pf.Artifact(name="a", function="own:imports", options={{"names": {names}}})'
    experiment = pipeline(tmp_path / "exp", body)
    (tmp_path / "elsewhere.py").touch()
    (own := experiment.folder / "own.py").write_text(SNEAKING)
    first = nodes(experiment(env={"PYTHONPATH": str(tmp_path)}))["a"]
    assert [name for name in names if first["final"][name]] == ["json"]
    replace_in(own, "import importlib", "import importlib\nimport selenium")
    why = nodes(experiment("plan"))["a"]["why"][0]
    assert re.search(r"the lock changed \(.* none -> ", why) and "(own.py)" in why
    second = nodes(experiment())["a"]
    assert second["final"]["selenium"]
    imports = record(second["path"].removesuffix("/out"))["imports"]
    assert {"selenium", "trio"} <= imports["packages"].keys() and "jax" not in imports["packages"]
    own.write_text("import seaborn\n" + SNEAKING)
    assert "own.py imports seaborn, which is not installed" in experiment("plan", code=2).err


def test_spelling_out_a_default_or_renaming_moves_nothing(tmp_path):
    experiment = pipeline(tmp_path, 'return made("a", "upper", {"text": "words.txt"})')
    first = nodes(experiment("plan"))["a"]["id"]
    rewrite(
        experiment,
        """
        node = made("b", "upper", {"text": Path("./words.txt")}, times=1)
        return node.replace(resources=pf.Resources(cpus=2))
        """,
    )
    assert nodes(experiment("plan"))["b"]["id"] == first


@pytest.mark.parametrize("name", ["exp108", "exp4634", "exp494", "exp46", "exp16"])
def test_no_experiments_lock_counts_as_a_whole_for_want_of_an_entry(name):
    lock = Lock.read(ROOT / "experiments" / name)
    accelerated = {p.name for p in lock.packages if p.extra in ("gpu", "tpu")}
    assert "plotly" not in lock.with_all_they_need({"numpy", *accelerated})


def test_a_later_change_to_the_callers_options_does_not_reach_a_node():
    options = {"limits": {"most": [7]}}
    node = pf.Artifact(name="a", function="own:f", options=options)
    options["limits"]["most"].append(8)
    assert node.options == {"limits": {"most": [7]}}


def test_an_adapters_base_counts_by_its_id_in_a_store_and_else_by_its_name(tmp_path):
    def digest_with(base):
        (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
        return Input(str(tmp_path)).digest()

    assert digest_with(f"/old/{'a' * 16}/hf") == digest_with(f"s3://new/{'a' * 16}/hf")
    assert len(set(map(digest_with, ["gpt2", "gpt2-xl", f"/old/{'b' * 16}/hf"]))) == 3


def test_a_word_that_names_a_module_is_no_import_and_a_docstring_that_is_read_counts(tmp_path):
    (tmp_path / "train.py").write_text("import launch")
    (tmp_path / "helper.py").touch()
    ids = []
    for words in ("One.", "Two."):
        lines = [f'def f(out):\n    "{words}"', "dict(split='train', description=f.__doc__)"]
        (tmp_path / "own.py").write_text("\n".join([*lines, "__import__('helper')"]))
        finder = ImportFinder(Modules(tmp_path), Lock.read(ROOT))
        imports = finder.find(FunctionKind().code_of(pf.Artifact(name="a", function="own:f")))
        assert list(imports.experiment) == ["helper.py", "own.py"]
        ids.append(imports.inputs["code"])
    assert ids[0] != ids[1]
