"""The examples of docs/extending.md, each applied to a copy of the harness."""

import re
import shutil

from support import ROOT
from support.launching import curve, on_levanter, record
from support.pipeline import nodes, pipeline, rewrite
from support.repos import replace_in


def section(title):
    text = (ROOT / "docs/extending.md").read_text().partition(f"## {title}\n")[2].partition("\n## ")
    return text[0], re.findall(r"(?s)```python\n(.*?)```", text[0])


def extended(title, folder):
    """The variables with which a launcher runs on a harness that has the example."""
    text, (source, line) = section(title)
    package = shutil.copytree(ROOT / "lib/src/pinfold", folder / "src/pinfold")
    (package / re.search(r"as `(\S+\.py)`", text)[1]).write_text(source)
    table, file = re.search(r"line to `(\w+)` in `(\S+)`", text).groups()
    replace_in(package / file, f"{table} = {{\n", f"{table} = {{\n{line}")
    return {"PYTHONPATH": str(folder / "src")}


@on_levanter
def test_an_objective(experiment, finished, tmp_path):
    run = experiment("--set", "objective=late", env=extended("An objective", tmp_path)).run
    late, usual = (curve(one["path"])[0]["train/loss"] for one in (run, finished.outcome.run))
    assert 0.3 * usual < late < 0.6 * usual and "hf" in run["exports"]


def test_a_back_end(experiment, finished, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    cluster, env = experiment.profile('backend = "detached"'), extended("A back end", tmp_path)
    assert experiment(*cluster, "--detach", env=env).run["job"]["backend"] == "detached"
    run = experiment(*cluster, env=env).run
    assert run["weights_sha256"] == finished.outcome.run["weights_sha256"]
    assert run["job"]["submission"] == 1


def test_a_kind_of_node(tmp_path):
    experiment, env = pipeline(tmp_path / "exp"), extended("A kind of node", tmp_path)
    (use,) = re.findall(r"`(pf\.head.*?)`", section("A kind of node")[0])
    rewrite(experiment, f'return tiny.override({{"data.train": {use}}})')
    found = nodes(experiment(env=env))
    assert found["sample"]["final"] == {"lines": 5}
    assert record(found["tiny"]["path"])["data"]["train"]["documents"] == 5
