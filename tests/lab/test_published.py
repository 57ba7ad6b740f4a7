"""One experiment publishes a data set and a model, and another reads them."""

import dataclasses
import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from pinfold.project.locks.lock import Lock
from support import ROOT, tiny
from support.fake_hub import FakeHub
from support.lab import Pinned, files_of, new_lab, record_of, without_a_network, write
from support.launching import switch_to_numpy
from support.pipeline import nodes, pipeline
from support.repos import commit, git, pinfold, replace_in, uv

pytestmark = pytest.mark.system
SMOKE = ["--scale", "smoke"]
TINY = """
    import json, pathlib
    tiny = pf.Run.from_dict(json.loads(pathlib.Path(__file__).with_name("run.json").read_text()))
"""
MAKER = (
    TINY
    + """
    corpus = own("corpus", inputs={"raw": "train.jsonl"})
    base = tiny.override({"name": "base", "data.train": corpus / "train.jsonl", "train.steps": 3})
    return [pf.best([base], name="winner")]
"""
)
MAKING = """
    from labkit.text import greeting

    def corpus(out, raw):
        (out / "train.jsonl").write_bytes(raw.read_bytes())
        (out / "note.txt").write_text(greeting())
        return {"files": 2}
"""
USER = (
    TINY
    + """
    corpus, model = pf.published("maker/corpus"), pf.published("maker/model")
    shared = {"data.train": corpus / "train.jsonl", "data.tokenizer": model, "train.steps": 2}
    return [
        own("shout", inputs={"note": corpus / "note.txt"}),
        tiny.override(shared | {"name": "further", "train.init": pf.Init(run=model)}),
    ]
"""
)
USING = "def shout(out, note):\n    (out / 'loud').write_text(note.read_text().upper())"


def training(root, name, body, module):
    experiment = Pinned.create(root, name, body, {"mine.py": module})
    tiny.write_data(experiment.folder)
    (experiment.folder / "run.json").write_text(json.dumps(tiny.tiny_run().to_dict()))
    switch_to_numpy(experiment.folder)
    return experiment


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    root = new_lab(tmp_path_factory.mktemp("published") / "repo")
    maker, user = training(root, "maker", MAKER, MAKING), training(root, "user", USER, USING)
    uv(maker.folder, "add", "--frozen", "../../shared/packages/labkit")
    maker.lock()
    assert "has not been published" in user.lock(code=2).err
    assert "only a finished node" in pinfold(root, "publish", "maker", "base", *SMOKE, code=2).err
    maker.launch(*SMOKE)
    pinfold(root, "publish", "maker", "corpus", *SMOKE)
    pinfold(root, "publish", "maker", "winner", *SMOKE, "--as", "model")
    user.lock()
    commit(root, "Publish, and use")
    return root


@pytest.fixture
def root(origin, tmp_path):
    """The monorepo with its stores, moved to another place."""
    derived = shutil.ignore_patterns(".venv", "uv.lock")
    return shutil.copytree(origin, tmp_path / "repo", ignore=derived)


@pytest.fixture
def user(root):
    return Pinned(root / "experiments/user")


def published(root, name):
    return json.loads((root / f"experiments/maker/published/{name}.json").read_text())


def weights(made):
    return {name: (node["id"], node.get("weights_sha256")) for name, node in made.items()}


def change_the_greeting(root):
    """Edit the package, move the maker to it, and publish the new corpus."""
    write(root / "shared/packages/labkit", {"labkit/word.txt": "goodbye"})
    commit(root, "Say goodbye")
    maker = Pinned(root / "experiments/maker")
    maker.lock("--upgrade-package", "labkit")
    maker.launch(*SMOKE)
    assert pinfold(root, "publish", "maker", "corpus", *SMOKE).json["behind"] == ["user"]
    commit(root, "Publish again")


def test_a_result_is_an_input_anywhere_and_only_a_bump_moves_it(root, user):
    model = published(root, "model")
    assert [ancestor["name"] for ancestor in model["lineage"]] == ["corpus", "base"]
    assert model["store"] == "experiments/maker/runs" and str(root.parent) not in json.dumps(model)
    first = user.nodes(*SMOKE)
    assert files_of(first["shout"]) == {"loud": b"HELLO!"}
    assert record_of(first["further"])["lineage"]["id"] == model["id"]
    assert pinfold(root, "audit").json["findings"] == []

    change_the_greeting(root)
    user.lock("--upgrade-package", "six")
    assert weights(user.nodes(*SMOKE)) == weights(first)
    moved = Path(shutil.move(root, root.with_name("moved")))
    shutil.rmtree(moved / "experiments/user/.venv")
    shout = first["shout"]["path"].replace(str(root), str(moved))
    verdicts = pinfold(moved, "reproduce", shout, "--chain").runs
    assert [(v["name"], v["verdict"]) for v in verdicts] == [
        (name, "identical") for name in ("corpus", "shout")
    ]
    user = Pinned(moved / "experiments/user")
    report = user.bump("--package", "maker/corpus", "--accept")
    assert (report["reruns"], report["other_outputs"]) == (["shout"], ["shout"])
    assert files_of(user.nodes(*SMOKE)["shout"]) == {"loud": b"GOODBYE!"}


@pytest.mark.engine
def test_a_published_model_is_scored_tuned_and_a_candidate(root, user):
    body = """
        scores = pf.Evaluate(name="scores", model=model, texts={"held": "validation.jsonl"})
        start = {"model": pf.pretrained(model), "data.tokenizer": model, "train.steps": 1}
        return [scores, tiny.override(start), made("size", "measure", {"model": pf.best([model])})]
    """
    live = pipeline(root / "experiments/live", body, "levanter")
    replace_in(live.folder / "launch.py", "tiny = ", 'model = pf.published("maker/model")\ntiny = ')
    assert "Run `uv run pinfold lock`" in live(code=2).err
    lock = dataclasses.replace(Lock.read(live.folder), entries=Lock.read(user.folder).entries)
    (live.folder / "requirements.lock").write_text(str(lock))
    made = nodes(live())
    loss = made["scores"]["final"]["eval/texts/held/loss"]
    assert loss == pytest.approx(published(root, "model")["final"]["eval/loss"], rel=1e-4)
    assert record_of(made["tiny"])["needs"]["model.weights"]["id"] == made["maker.model"]["id"]
    assert made["size"]["final"] == {"layers": 2}
    assert all("maker.model" in live.text(verb).out for verb in ("plan", "status"))
    for verb in ("logs", "stop", "report"):
        live(verb)


def test_lost_bytes_are_rebuilt_under_their_own_pin_and_changed_ones_are_refused(root, user):
    first, old = user.nodes(*SMOKE), published(root, "corpus")["id"]
    change_the_greeting(root)
    pinfold(root, "gc", "--days", 0, "--delete", env={"PINFOLD_CACHE": str(root.parent / "cache")})
    assert weights(user.nodes(*SMOKE)) == weights(first)

    note = root / f"experiments/maker/runs/artifacts/{old}/out/note.txt"
    note.write_text("jello!")
    assert "is not what was published: out/note.txt" in user.launch(*SMOKE, code=2).err
    shutil.rmtree(root / "experiments/maker")
    commit(root, "Delete the experiment")
    assert user.nodes("status", *SMOKE, code=None)["maker.corpus"]["state"] == "failed"
    for _ in ("corpus", "model"):
        (command,) = re.findall("`uv (run pinfold restore .*)`", user.launch(*SMOKE, code=2).err)
        assert uv(user.folder, *command.split(), "--json").json["rebuilt"]
    assert note.read_text() == "hello!" and weights(user.nodes(*SMOKE)) == weights(first)


def test_an_archive_holds_the_results_that_it_reads(root, user, tmp_path):
    first = user.nodes(*SMOKE)
    assert pinfold(root, "archive", "user", "--output", tmp_path / "a.tar").json["left_out"] == {}
    shutil.rmtree(root)
    with tarfile.open(tmp_path / "a.tar") as archive:
        archive.extractall(tmp_path, filter="data")
    unpacked = Pinned(tmp_path / "user/experiments/user")
    assert weights(unpacked.nodes(*SMOKE, env=without_a_network(tmp_path))) == weights(first)


def test_a_model_that_the_archive_trains_again_is_not_listed_as_left_out(root, user, tmp_path):
    replace_in(
        user.folder / "launch.py",
        'own("shout", inputs={"note": corpus / "note.txt"})',
        'tiny.override({"name": "second", "model.weights": tiny.as_path()})',
    )
    user.launch(*SMOKE, "--only", "tiny")
    assert pinfold(root, "archive", "user", "--output", tmp_path / "a.tar").json["left_out"] == {}


def test_a_result_on_s3(root, user, s3):
    Pinned(root / "experiments/maker").launch(*SMOKE, "--store", s3, "--only", "corpus")
    pinfold(root, "publish", "maker", "corpus", *SMOKE, "--store", s3)
    assert published(root, "corpus")["store"] == s3
    user.lock("--upgrade-package", "maker/corpus")
    shout = user.nodes(*SMOKE, "--only", "shout")["shout"]
    assert files_of(shout) == {"loud": b"HELLO!"}
    assert record_of(shout)["spec"]["inputs"]["note"].startswith(s3)


def test_an_upload_is_private_has_a_card_and_replaces_only_our_own_files(root):
    with FakeHub() as hub:

        def upload(*arguments, code=0, **variables):
            return pinfold(root, "upload", *arguments, code=code, env=hub.environment | variables)

        assert upload("maker/model", "lab/tiny").json["private"]
        files, model = hub.repositories["model/lab/tiny"]["files"], published(root, "model")
        export = root / "experiments/maker/runs" / model["id"] / "hf"
        assert all(files[file.name] == file.read_bytes() for file in export.iterdir())
        card = files["README.md"].decode()
        assert f"| eval/loss | {model['final']['eval/loss']:.5g} |" in card
        assert re.search(rf"\| base \| {model['id']} \| maker \| \w{{12}} \| corpus \|", card)
        assert not any(text.encode() in b"".join(files.values()) for text in (hub.token, str(root)))
        earlier = json.loads(files["pinfold.json"]) | {"files": ["stale.safetensors"]}
        files |= {
            "stale.safetensors": b"",
            "LICENSE": b"",
            "pinfold.json": json.dumps(earlier).encode(),
        }
        upload("maker/model", "lab/tiny")
        assert "stale.safetensors" not in files and "LICENSE" in files

        hub.repositories["dataset/lab/open"] = {"private": False, "files": {}}
        assert "anyone can read it" in upload("maker/corpus", "lab/open", code=2).err
        assert hub.repositories["dataset/lab/open"]["files"] == {}
        assert not upload("maker/corpus", "lab/open", "--public").json["private"]
        assert hub.repositories["dataset/lab/open"]["files"]["note.txt"] == b"hello!"
        hub.repositories["dataset/lab/theirs"] = {"private": True, "files": {"paper.pdf": b""}}
        assert "holds paper.pdf" in upload("maker/corpus", "lab/theirs", code=2).err
        assert "401" in upload("maker/corpus", "lab/new", code=1, HF_TOKEN="hf_wrong").err


def test_the_labs_page(root, user, browser):
    user.launch(*SMOKE, "--only", "shout")
    change_the_greeting(root)
    hostile = "<img src=x onerror=alert(1)> & </td>"
    replace_in(user.folder / "pyproject.toml", "What does user find?", hostile)
    (file,) = root.glob("experiments/maker/runs/*/record.json")
    record = json.loads(file.read_text())
    times = {"started": "2027-01-01T00:00:00+00:00", "ended": "2027-01-01T01:30:00+00:00"}
    record["attempts"][0] |= times | {"hardware": {"platform": "gpu", "devices": 8}}
    file.write_text(json.dumps(record))
    shutil.copytree(ROOT / "experiments/exp108/results", user.folder / "results")
    browser.get(Path(pinfold(root, "report").json["output"]).as_uri())
    assert "report.html" not in git(root, "status", "--porcelain")

    def rows():
        found = browser.find_elements("css selector", "tbody tr")
        cells = (row.find_elements("css selector", "th, td") for row in found if row.is_displayed())
        return {row[0].text: [cell.text for cell in row[1:]] for row in cells}

    shown = rows()
    assert shown["maker"][:4] == ["What does maker find?", "", "3 done", "12.00"]
    assert shown["user"][:3] == [hostile, "wide-lr2e-3: eval/loss 5.3210 (laptop scale)", "1 done"]
    assert shown["user"][5] == "maker/corpus (an earlier version)\nmaker/model"
    assert shown["maker/model"][-1] == "user" and not browser.find_elements("css selector", "img")
    browser.find_element("css selector", "input").send_keys("ONERROR")
    assert list(rows()) == ["user"]
    browser.find_element("link text", "maker/model").click()
    assert browser.find_element("css selector", "tr:target th").text == "maker/model"
    assert browser.get_log("browser") == []
