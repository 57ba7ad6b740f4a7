"""Every command of the README and AGENTS.md, on the real pins, in a copy of the repository."""

import collections
import gzip
import json
import math
import re
import shutil

import pytest

from pinfold.project.reproduce.results import read_outcome, read_results
from pinfold.project.reproduce.verdict import compare_sweeps
from pinfold.store.runs import Store
from support.curves import assert_are_committed, outcomes_of
from support.launching import AS_USERS_RUN, call, record, sharing_compiled_programs
from support.repos import AUTHOR, copy_with_history, git, pinfold, uv

pytestmark = pytest.mark.system
_BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return copy_with_history(tmp_path_factory.mktemp("documented") / "pinfold")


def follow(document, root):
    """Runs each shell block from the repository's root, and returns what they printed."""
    text = (root / document).read_text()
    assert not re.findall(r"`(?:uv|git|cd) [^`]*`", _BLOCK.sub("", text)), (
        "a command outside a block"
    )
    blocks = _BLOCK.findall(text)
    assert {language for language, _ in blocks} <= {"sh", "text", "python"}
    scripts = [script for language, script in blocks if language == "sh"]
    assert scripts
    # The suite cannot run itself, so there pytest stops once it has collected the tests.
    env = (
        AUTHOR
        | (AS_USERS_RUN if document == "README.md" else sharing_compiled_programs())
        | {"PYTEST_ADDOPTS": "--collect-only -q --assert=plain --numprocesses=0"}
    )
    return [call(["bash", "-euxo", "pipefail", "-c", s], root, env).expect(0).out for s in scripts]


def unigram_loss(root):
    """On the same targets as eval/loss, with add-one smoothing."""
    (sample,) = root.glob("shared/data/contacts-v1-*")

    def targets(side):
        lines = gzip.decompress((sample / f"{side}.jsonl.gz").read_bytes()).splitlines()
        return [t for line in lines for t in [*json.loads(line)["document"].split()[1:], "<eos>"]]

    counts, held_out = collections.Counter(targets("train")), targets("validation")
    total = counts.total() + 2845
    return -sum(math.log((counts[token] + 1) / total) for token in held_out) / len(held_out)


def test_the_readme(copy):
    table = follow("README.md", copy)[0]
    records = [record(file.parent) for file in copy.glob("experiments/exp108/runs/*/record.json")]
    assert len(records) == 3
    for run in records:
        assert run["exports"]["hf"]["verified_tokens"] == 2048 and f"{run['id']}/hf" in table
    (shown,) = re.findall(r"(?s)```text\nname +id.*?```", (copy / "README.md").read_text())
    losses = {
        line.split()[0]: float(line.split()[5]) for line in shown.splitlines() if "/hf" in line
    }
    assert losses == pytest.approx({r["name"]: r["final"]["eval/loss"] for r in records}, abs=2e-3)
    folder = copy / "experiments/exp108"
    outcomes = [read_outcome(Store.open(str(folder / "runs")).run(run["id"])) for run in records]
    for verdict in compare_sweeps(read_results(folder, "laptop"), outcomes, None, False):
        assert verdict.verdict != "different", verdict
    assert min(run["final"]["eval/loss"] for run in records) < min(5.7, unigram_loss(copy))
    assert git(copy, "status", "--porcelain") == ""


def test_the_diff_of_exp75_and_the_deep_exp108_leads_with_depth(copy):
    found = pinfold(copy, "diff", "exp75", "exp108 --variant deep").json["differences"]
    settings = {d["name"]: (d["a"], d["b"]) for d in found if d["section"] == "settings"}
    assert list(settings) == ["parameters", "model.layers", "optimizer.lr", "train.steps"]
    assert settings["model.layers"] == (24, 48)
    assert not any(d["section"] == "data" for d in found)


def test_the_tutorial(copy):
    text, folder = (copy / "docs/tutorial.md").read_text(), copy / "experiments/exp901"
    printed = []
    for block in _BLOCK.finditer(text):
        language, content = block.groups()
        if language == "python":
            name = re.findall(r"this as `(\w+\.py)`", " ".join(text[: block.start()].split()))[-1]
            (folder / name).write_text(content)
        else:
            command = ["bash", "-euo", "pipefail", "-c", content]
            start = folder if folder.exists() else copy
            printed.append(call(command, start, AS_USERS_RUN).expect(0))
    _, launched, commented, changed = printed
    assert re.search(r"norms .* done .*largest_norm", launched.out)
    assert (
        "Already finished: corpus, bpe, small-lr3e-3, small-lr1e-2, more, norms." in commented.err
    )
    assert "the input raw changed" in changed.out
    shutil.rmtree(folder)


def test_the_runbooks(copy):
    """Last, since they change the copy."""
    printed = follow("AGENTS.md", copy)
    [trial] = [text for text in printed if "note     does an inverse-root" in text]
    assert re.search(r"changed  launch\.py, mine\.py.*\n  result .*verdict: .* over 3 seeds", trial)
    # They have trained exp5000 on its own pin, which test_fresh_machine.py therefore does not.
    folder = copy / "experiments/exp5000"
    said = uv(folder, "run", "launch.py", "--scale", "smoke", "--json")
    assert_are_committed(folder, outcomes_of(said))
