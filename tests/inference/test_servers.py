"""llama.cpp's real server, and a stand-in for vLLM's, on loopback."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from scipy import stats

from pinfold.data.sets.prompts import Prompt
from pinfold.data.tokens.questions import Option
from pinfold.engines.servers.server import PATIENCE_VARIABLE
from pinfold.inference.journal import Journal
from pinfold.inference.resumable import Resumable
from pinfold.sampling import Sampler
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.spec.sampling import Sampling
from pinfold.store.location import Location
from support import ROOT, sampling
from support.launching import is_alive, record, wait_for
from support.pipeline import nodes
from support.scoring import rows_of, with_sets
from support.servers import need

pytestmark = pytest.mark.system


@pytest.fixture
def model(tmp_path):
    need("llama-server")
    return sampling.random_export(tmp_path, "llama")


def pid_of(sampler):
    return sampler._loaded.runtime._server._process.pid


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_llama_cpp_scores_and_writes_as_a_plain_forward_pass_does(architecture, tmp_path):
    need("llama-server")
    plain = {"llama": {}, "qwen2": {"model.head_size": None}, "qwen3": {"model.rope_scaling": None}}
    model = sampling.random_export(tmp_path, architecture, plain[architecture])
    with Sampler(model, engine="llama.cpp") as sampler:
        sampling.check_against_the_reference(sampler, model, tolerance=1e-3)
        server = psutil.Process(pid_of(sampler))
        assert {one.laddr.ip for one in server.net_connections()} == {"127.0.0.1"}
    assert not server.is_running()


def test_llama_cpp_draws_from_the_whole_distribution(tmp_path, monkeypatch):
    """Its own top-k of 40 and min-p of 0.05 would leave out most of these tokens."""
    need("llama-server")
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "not a number")
    model = sampling.random_export(tmp_path, "llama", {"model.vocab_size": 100})
    with Sampler(model, engine="llama.cpp") as sampler:
        drawing = {"max_tokens": 1, "temperature": 3}
        samples = sampler.sample([[5, 6]], count=2000, **drawing)
        tokens = [(one.tokens or [one.stop_token])[0] for one in samples]
        again = sampler.sample([[5, 6]], count=20, log_probs=False, **drawing)
    assert [one.tokens for one in again] == [one.tokens for one in samples[:20]]
    weights = np.exp(sampling.reference_log_probs(model, [5, 6])[-1].astype(float) / 3)
    expected = 2000 * weights / weights.sum()
    assert stats.chisquare(np.bincount(tokens, minlength=100), expected).pvalue > 0.01


def test_llama_cpp_in_bfloat16_and_what_it_refuses(tmp_path):
    need("llama-server")
    model = sampling.random_export(tmp_path, "llama", spread=0.1)
    with Sampler(model, engine="llama.cpp", dtype="bfloat16") as sampler:
        sampling.check_bfloat16_is_near(sampler, model)
        with pytest.raises(InputError, match="offers no process"):
            sampler.sample([[5]], process=lambda _, logits: logits)
        with pytest.raises(InputError, match="offers no hidden states"):
            sampler.score([[5]], layers=[0])
    for family in ("mistral", "olmo3", "qwen2", "qwen3"):
        unusual = sampling.random_export(tmp_path / family, family)
        with pytest.raises(InputError, match=f"cannot run this {family}, because of its"):
            Sampler(unusual, engine="llama.cpp").sample([[5]])


@pytest.mark.parametrize(
    ("blow", "message"), [(signal.SIGKILL, "died of signal 9"), (signal.SIGSTOP, "hangs")]
)
def test_a_server_that_dies_or_hangs_is_named_and_finished_rows_are_kept(
    model, tmp_path, monkeypatch, blow, message
):
    sampler, folder = Sampler(model, engine="llama.cpp"), Location.parse(tmp_path / "journal")
    prompts, drawing = [Prompt("w1")], Sampling(temperature=1, max_tokens=30, count=300)
    sampler.sample(["w1"], max_tokens=1)
    sampler._loaded.runtime._server._patience = 3
    journal, server, kept = Journal(folder), pid_of(sampler), []

    def add_then_strike(key, result, add=journal.add):
        add(key, kept.append(key) or result)
        if len(kept) == 10:
            os.kill(server, blow)

    monkeypatch.setattr(journal, "add", add_then_strike)
    with pytest.raises(
        PinfoldError, match=f"(?s)llama.cpp server {message}.*Its log ends:\n  .*slot"
    ):
        list(Resumable(sampler._loaded, journal).sample(prompts, drawing))
    assert not is_alive(server)
    with sampler:
        list(Resumable(sampler._loaded, journal := Journal(folder)).sample(prompts, drawing))
    assert journal.describe().endswith(f" {300 - len(kept)} made, {len(kept)} made before")


def test_the_server_ends_with_a_process_that_is_killed(model):
    script = (
        "import sys; from pinfold.sampling import Sampler\n"
        "(sampler := Sampler(sys.argv[1], engine='llama.cpp')).sample([[5]])\n"
        "print(sampler._loaded.runtime._server._process.pid, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, model], **pipes) as owner:
        server = int(owner.stdout.readline())
        assert is_alive(server)
        owner.kill()
        wait_for(lambda: not is_alive(server), seconds=30)


def test_nodes_and_functions_use_llama_cpp_with_its_program_in_their_ids(tmp_path, monkeypatch):
    need("llama-server")
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    body = """
        run = tiny.override({"model.rope_scaling": None})
        answers = {"next": pf.Answers(source="next.jsonl", max_tokens=3)}
        sets = {"answers": answers, "tasks": {"quiz": "quiz.jsonl"}}
        needs = {"inputs": {"model": run}, "tools": ["llama-server"], "network": True}
        return [
            pf.Evaluate(name="usual", model=run, **sets),
            pf.Evaluate(name="served", model=run, engine="llama.cpp", **sets),
            pf.Sample(name="rows", model=run, engine="llama.cpp", source="next.jsonl", max_tokens=3),
            pf.Artifact(name="own", function="writer:write", **needs),
        ]
    """  # noqa: E501
    experiment = with_sets(tmp_path / "exp", body)
    (experiment.folder / "writer.py").write_text(
        "from pinfold.sampling import Sampler\n"
        "def write(out, model):\n"
        "    with Sampler(model, engine='llama.cpp') as sampler:\n"
        "        (out / 'text').write_text(sampler.sample(['w0'], max_tokens=3)[0].text)\n"
    )
    made = nodes(experiment())
    assert not list(temporary.rglob("*.gguf"))
    assert made["served"]["final"] == pytest.approx(made["usual"]["final"], abs=1e-3)
    texts = [row["texts"][0] for row in rows_of(made["usual"], "answers/next")]
    lines = Path(made["rows"]["path"], "next.jsonl").read_text().splitlines()
    assert [json.loads(line)["completion"] for line in lines] == texts
    assert Path(made["own"]["path"], "text").read_text() == texts[0] != ""
    for name in ("served", "rows"):
        assert "tools.llama-server" in record(Path(made[name]["path"]).parent)["inputs"]


def vllm_with(model, tmp_path, script):
    """Return a sampler whose environment's Python is this shell script."""
    (python := tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    sampler = Sampler(model, engine="vllm")
    sampler._loaded.model.supplies = {"python": str(python)}
    return sampler


def test_vllms_replies_are_read_as_its_source_writes_them(tmp_path):
    model = sampling.random_export(tmp_path, "llama")
    script = f'shift 2; PYTHONPATH="{ROOT}/tests" exec "{sys.executable}" -m support.fake_vllm "$@"'
    with vllm_with(model, tmp_path, script) as sampler:
        sampling.check_against_the_reference(sampler, model)
        assert len(sampler.score([[5] * 256])[0].log_probs) == 255
        full = Option(np.full(257, 5), np.arange(257) == 256)  # As a benchmark's request is.
        assert len(sampler._loaded.score([full])[0].log_probs) == 1


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo no GPU $VLLM_API_KEY; exit 3", "exited with code 3"),
        ("echo no GPU ...; sleep 60", "hangs"),
    ],
)
def test_a_server_that_does_not_start_shows_its_log(tmp_path, monkeypatch, script, message):
    monkeypatch.setenv(PATIENCE_VARIABLE, "1")
    sampler = vllm_with(sampling.random_export(tmp_path, "llama"), tmp_path, script)
    with pytest.raises(PinfoldError, match=rf"(?s)The vLLM server {message}.*\n  no GPU \.\.\.$"):
        sampler.sample([[5]])
