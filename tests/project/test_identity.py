import contextlib
import functools
import shutil

import pytest

import pinfold as pf
from pinfold.graph.context import LaunchContext
from pinfold.graph.planning.hashing import InputHasher
from pinfold.nodes.train.plan.planning import RunPlanner
from pinfold.project.locks.lock import Lock
from pinfold.project.project import Project
from pinfold.spec.walking import settings_in_id
from support import ROOT, tiny

LOCK = "a==1 --hash=sha256:aa\nb==2 --hash=sha256:bb\n"


def id_of(run, lock=LOCK, store="runs"):
    context = LaunchContext.open(Project.load(ROOT), "local", store, {})
    context.lock = Lock.parse(lock, "lock")
    return RunPlanner(context, InputHasher(context, "read"), reads_store=True).plan(run).id


BY_CONTENT = (
    ".all_files",
    ".path",
    ".tokens",
    ".pairs",
    ".sha256",
    ".tokenizer",
    ".weights",
    ".reference",
    ".teacher",
    ".run",
    ".inputs",
    ".env",
    ".tools",
)
PLACEMENT = ("name", "derived.", "data.max_dropped", "rung.", "checkpoints.", "execution.")
PLACEMENT += ("rl.max_gap", "rl.timeout", "rl.stored_mib")


def nested(settings):
    spec = {}
    for path, value in settings.items():
        *sections, name = path.split(".")
        value = {"some": value} if name == "options" else value
        functools.reduce(lambda part, key: part.setdefault(key, {}), sections, spec)[name] = value
    return spec


@pytest.mark.parametrize("optimizer", pf.Run.field_types()["optimizer"].classes)
def test_every_setting_is_in_the_id_unless_it_is_placement_or_stands_for_content(optimizer):
    settings = {
        path: 1
        for path in pf.Run.paths()
        if not path.startswith("optimizer.") or path.split(".")[1] in optimizer.field_types()
    }
    usual = settings_in_id(pf.Run, nested(settings))
    deciding = {
        path for path in settings if settings_in_id(pf.Run, nested(settings | {path: 2})) != usual
    }
    assert deciding - {"train.tokens"} == {
        path
        for path in settings
        if not path.endswith(BY_CONTENT) and not path.startswith(PLACEMENT)
    }


def another(kind, value):
    if kind.choices:
        return next(choice for choice in kind.choices if choice != value)
    if kind.base is bool:
        return not value
    return (value or 2) * 2 if kind.base is int else (value or 0.5) * 1.01


def test_planning_drops_none_on_the_way(run):
    moved = {}
    for path in pf.Run.paths():
        kind = pf.Run.type_at(path)
        if not path.startswith(PLACEMENT) and (kind.choices or kind.base in (bool, int, float)):
            with contextlib.suppress(pf.InputError):  # It does not suit this run.
                moved[path] = id_of(run.override({path: another(kind, run.get(path))})) != id_of(
                    run
                )
    assert len(moved) > 40
    assert [path for path in moved if not moved[path]] == [
        "data.train.tokens",
        "data.train.all_files",
        "data.validation.tokens",
        "data.validation.all_files",
        "engine",  # From none to the one that it had.
    ]


def test_placement_labels_and_spelling_do_not(run, tmp_path):
    shutil.copytree(tmp_path / "tokenizer", tmp_path / "renamed")
    same = {
        "name": "other",
        "checkpoints": pf.Checkpoints(keep=9),
        "execution": pf.Execution(microbatch=1, attention="vanilla", trackers=("wandb",)),
        "data.train": str(shutil.copy(tmp_path / "train.jsonl", tmp_path / "copy.jsonl")),
        "data.tokenizer": str(tmp_path / "renamed"),
        "data.seed": 0,
        "optimizer.clip": 1,
        "divergence.patience": 5,
    }
    respelled = "# note\nB==2 \\\n  --hash=sha256:bb\n\na==1 --hash=sha256:aa"
    assert id_of(run.override(same), respelled, "elsewhere") == id_of(run)


def test_content_and_the_lock_move_the_id(run, tmp_path):
    ids = [
        id_of(run),
        id_of(run, LOCK.replace("a==1", "a==3")),
        id_of(run, LOCK.replace("bb", "bc")),
    ]
    for name in ("train.jsonl", "validation.jsonl"):
        tiny.write_jsonl(tmp_path / name, ["w1"])
        ids.append(id_of(run))
    tiny.write_tokenizer(tmp_path / "tokenizer", tiny.WORDS[::-1])
    assert len({*ids, id_of(run)}) == 6
