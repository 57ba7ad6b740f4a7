import shutil
import sys

import pytest

from pinfold.project.audit.code import code_findings, script_findings
from pinfold.project.audit.secrets import credential_findings, home_findings
from pinfold.project.pins.harness import Pin
from pinfold.project.project import pin_of
from support.launching import call
from support.repos import AUTHOR, commit, git, pinfold, repin, replace_in

# Joined here, so that this file holds nothing that looks like a key.
KEY = "hf_" + "aB3" * 12
COMMIT = "ab" * 20


def faults(root, code=1):
    found = pinfold(root, "audit", code=code).json["findings"]
    for finding in found:
        assert finding["fix"] and (root / finding["file"]).parent.exists()
    return found


def rules(root):
    return sorted((f["file"].split("/")[1], f["rule"]) for f in faults(root))


def variant(root, name):
    return shutil.copytree(root / "experiments/exp108", root / "experiments" / name)


def test_every_fault_of_every_experiment_in_one_go(monorepo):
    assert faults(monorepo, code=0) == []
    pin = pin_of(monorepo, "HEAD")
    (monorepo / "lib/extra").touch()
    later = commit(monorepo, "Move on")
    repin(variant(monorepo, "short"), Pin(pin.rev[:7], pin.tree))
    repin(variant(monorepo, "mixed"), Pin(later, pin.tree))
    edits = {
        "unpinned": ('pinfold = { path = "../../shared/pin" }', ""),
        "raised": ("gemmi>=0.7,<0.8", "gemmi>=9,<10"),
        "removed": (', "gemmi>=0.7,<0.8"', ""),
        "added": ('"gemmi>=0.7,<0.8"', '"gemmi>=0.7,<0.8", "cowsay>=6,<7"'),
        "unbounded": ("gemmi>=0.7,<0.8", "gemmi>=0.7"),
        "constraint": ('    "six==', '    "six==0.'),
        "broken": ("[project]", "\n\n[project"),
    }
    for name, edit in edits.items():
        replace_in(variant(monorepo, name) / "pyproject.toml", *edit)
    (variant(monorepo, "lockless") / "requirements.lock").unlink()
    (variant(monorepo, "bare") / "pyproject.toml").unlink()
    (monorepo / "shared/clusters/mine.toml").write_text(f'\n\nkey = "{KEY}"')
    assert rules(monorepo) == [
        ("added", "unlocked"),
        ("bare", "unreadable"),
        ("broken", "unreadable"),
        ("clusters", "credential"),
        ("constraint", "lock-mismatch"),
        ("lockless", "unlocked"),
        ("mixed", "pin-tree"),
        ("raised", "lock-mismatch"),
        ("removed", "lock-mismatch"),
        ("short", "pin-short"),
        ("unbounded", "unbounded"),
        ("unpinned", "pin-missing"),
    ]
    found = {f["file"].split("/")[1]: f for f in faults(monorepo)}
    for name, text in {
        "short": "rev =",
        "raised": "gemmi",
        "constraint": "six==",
        "broken": "[project",
        "clusters": KEY,
    }.items():
        assert (
            text
            in (monorepo / found[name]["file"]).read_text().split("\n")[found[name]["line"] - 1]
        )
    assert KEY not in str(found)


def test_a_pin_into_a_deleted_branch_is_unreachable_until_it_is_tagged(monorepo):
    git(monorepo, "checkout", "-q", "-b", "topic")
    (monorepo / "lib/extra").touch()
    commit(monorepo, "On a branch")
    pin = pin_of(monorepo, "HEAD")
    repin(monorepo / "experiments/exp108")
    assert faults(monorepo, code=0) == []
    git(monorepo, "checkout", "-q", "main")
    (monorepo / "lib/other").touch()
    commit(monorepo, "Main moves too")
    git(monorepo, "checkout", "-q", "topic")
    repin(monorepo / "experiments/exp108")
    assert rules(monorepo) == [("exp108", "pin-unreachable")]
    git(monorepo, "checkout", "-q", "--force", "main")
    git(monorepo, "branch", "-D", "topic")
    assert rules(monorepo) == [("exp108", "pin-unreachable")]
    git(monorepo, "tag", "kept", pin.rev)
    assert faults(monorepo, code=0) == []


def test_a_harness_that_needs_what_the_lock_lacks(monorepo):
    replace_in(monorepo / "lib/pyproject.toml", '"numpy>=2,<3"', '"numpy>=9"')
    commit(monorepo, "Need more")
    repin(monorepo / "experiments/exp108")
    assert "The pinned harness needs numpy>=9" in faults(monorepo)[0]["message"]


def test_a_frozen_pin_that_moves_is_found_even_if_it_is_thawed_first(monorepo):
    manifest = monorepo / "experiments/exp108/pyproject.toml"
    replace_in(manifest, "[tool.uv]\n", "[tool.pinfold]\nfrozen = true\n[tool.uv]\n")
    (monorepo / "lib/extra").touch()
    commit(monorepo, "Freeze")
    assert faults(monorepo, code=0) == []
    repin(manifest.parent)
    assert rules(monorepo) == [("exp108", "frozen-moved")]
    replace_in(manifest, "frozen = true", "")
    commit(monorepo, "Thaw and move")
    assert rules(monorepo) == [("exp108", "frozen-moved")]


def test_a_download_is_audited_as_far_as_it_can_be(monorepo):
    shutil.rmtree(monorepo / ".git")
    assert "lacks its git history" in pinfold(monorepo, "audit").json["notes"][0]
    (monorepo / "experiments/exp108/bad.py").write_text("import sys\nsys.path.append('..')")
    assert rules(monorepo) == [("exp108", "sys-path")]


def test_the_hook_stops_a_commit(monorepo):
    git(monorepo, "config", "core.hooksPath", ".githooks")
    (monorepo / "experiments/exp108/run.sh").write_text(f"export HF_TOKEN={KEY}")
    git(monorepo, "add", "-A")
    # In the development environment that is running this test, so that none is installed.
    env = AUTHOR | {"UV_NO_SYNC": "1", "UV_PROJECT_ENVIRONMENT": sys.prefix}
    refused = call(["git", "commit", "-m", "Leak"], monorepo, env)
    assert refused.code and "run.sh:1: credential" in refused.err


def check(tmp_path, name, text):
    file = tmp_path / name
    file.write_bytes(("# é\n" + text + "\n").replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "tokenizer").mkdir()
    found = [*credential_findings(file), *home_findings(file)]
    found += (
        code_findings(file, tmp_path, {"exp75"}) if name.endswith(".py") else script_findings(file)
    )
    return {(finding.rule, finding.line) for finding in found}


@pytest.mark.parametrize(
    ("name", "text", "rule"),
    [
        ("a.py", "sys.path.insert(0, '..')", "sys-path"),
        ("a.py", "import sys as s; s.path += ['..']", "sys-path"),
        ("a.py", "from sys import path; path[:0] = ['..']", "sys-path"),
        ("a.py", "site.addsitedir('..')", "sys-path"),
        ("a.py", "import exp75.launch", "cross-import"),
        ("a.py", "from experiments.exp75 import launch", "cross-import"),
        ("a.py", "from .. import exp75", "cross-import"),
        ("a.py", "importlib.import_module('exp75.launch')", "cross-import"),
        ("a.py", "Data(tokenizer='../exp75/tokenizer')", "cross-import"),
        ("a.py", "Source(path='hf://datasets/a/b/x.parquet')", "no-revision"),
        ("a.py", "N = 'a/b'; Source(path=f'hf://datasets/{N}@main/x')", "no-revision"),
        ("a.py", "AutoModel.from_pretrained('gpt2')", "no-revision"),
        ("a.py", "load_dataset('a/b', revision='main')", "no-revision"),
        ("a.py", "Data(tokenizer='Qwen/Qwen3-0.6B')", "no-revision"),
        ("a.py", "get('https://huggingface.co/a/b/resolve/main/x')", "no-revision"),
        ("a.py", "load_dataset('allenai/c4', data_files='en/*')", "no-revision"),
        ("a.py", f"A = 'hf://q/a'; B = 'hf://q/a-base@{COMMIT}'", "no-revision"),
        ("a.py", "model_id: str = 'Qwen/Qwen3-0.6B'", "no-revision"),
        ("a.py", "HERE.parent / 'exp75' / 'tokenizer'", "cross-import"),
        ("a.sh", "PYTHONPATH=../exp75 uv run launch.py", "sys-path"),
        ("a.sh", "WANDB_KEY=${WANDB_KEY:-abc}", "credential"),
        ("a.sh", "export WANDB_KEY=" + "0a1b" * 10, "credential"),
        ("a.sh", "wandb login " + "0a1b" * 10, "credential"),
        ("a.py", "wandb.login(key='" + "0a1b" * 10 + "')", "credential"),
        ("a.py", "def broken(:", "unreadable"),
        ("a.py", "DATA = '/home/ada/corpus'", "home-path"),
        ("a.toml", "store = 'file:///Users/ada/runs'", "home-path"),
        ("a.sh", "cd ~ada/runs", "home-path"),
        ("a.md", r"C:\Users\ada\data", "home-path"),
        ("a.py", f"login('{KEY}')", "credential"),
        ("a.py", "os.environ.get('HF_TOKEN', 'abc')", "credential"),
        ("a.py", "os.getenv('WANDB_API_KEY') or 'abc'", "credential"),
        ("a.py", "os.environ['WANDB_API_KEY'] = '" + "0a1b" * 10 + "'", "credential"),
        ("a.sh", 'export WANDB_API_KEY="${WANDB_API_KEY:-abc}"', "credential"),
        ("a.sh", ": ${AWS_SECRET_ACCESS_KEY:='abc'}", "credential"),
        ("a.toml", "password = 'opensesame'", "credential"),
        ("a.toml", "url = 'sftp://ada:opensesame@host/x'", "credential"),
    ],
)
def test_a_fault_is_found_on_its_line(tmp_path, name, text, rule):
    assert check(tmp_path, name, text) == {(rule, 2)}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", "print(sys.path); items.path.append(1)"),
        ("a.py", '"""Unlike ../exp75/launch.py, this reads hf://datasets/a/b."""'),
        ("a.py", f"R = '{COMMIT}'; Source(path=f'hf://datasets/a/b@{{R}}/x')"),
        ("a.py", f"B = 'hf://datasets/a/b'; Source(path=B + '@{COMMIT}/x')"),
        ("a.py", "Source(path='hf://buckets/a/b/x')"),
        ("a.py", f"load_dataset('a/b', revision='{COMMIT}'); X.from_pretrained('tokenizer')"),
        (
            "a.py",
            "token = os.environ['HF_TOKEN']; eos_token = '<eos>'; key = os.getenv('A_TOKEN', '')",
        ),
        ("a.py", "eos_token = 'reserved_special_token_0'; sort_key = 'eval_loss_at_100'"),
        ("a.py", "load_dataset('json', data_dir='data'); X.from_pretrained('runs/abc')"),
        ("a.py", "'hf://a/b@{}/x'.format(revision); f'hf://{repository}'"),
        ("a.py", "flops_per_token = compute_flops_v2_total(model)"),
        ("a.py", "DATA = '/home/ada/corpus'  # audit: allow"),
        ("a.sh", 'export HF_TOKEN="${HF_TOKEN:?}" A_TOKEN=${A_TOKEN:-} B_TOKEN=${B_TOKEN:-$C}'),
        ("a.md", "See https://example.com/home/page, http://localhost:80/a@b and ~/runs."),
    ],
)
def test_what_is_fine_passes(tmp_path, name, text):
    assert check(tmp_path, name, text) == set()
