"""Compiled programs that Levanter's runs share without tracing them again."""

import pytest

import pinfold as pf
from support import tiny
from support.launching import curve, sets

pytestmark = pytest.mark.engine
OTHERWISE = {
    "name": "other",
    "suffix": "copy",
    "data.seed": 7,
    "data.validation": None,
    "schedule.warmup": 0.5,
    "checkpoints.every": 5,
    "divergence.margin": 3.0,
    "optimizer.lr": 0.3,
    "train.seed": 5,
    "train.steps": 9,
    "train.eval_every": 2,
    "train.eval_rows": 4,
}


def test_a_setting_that_is_left_out_of_the_key_is_in_no_program(run):
    from pinfold.engines.engine import open_engine
    from pinfold.engines.levanter.programs import NOT_COMPILED_IN

    def step_of(changes):
        changed = run.override(changes)
        with open_engine(changed) as engine:
            return engine.programs.settings, engine._lowered_step().as_text()

    assert all(path.startswith(NOT_COMPILED_IN) for path in OTHERWISE)
    usual = step_of({})
    assert step_of(OTHERWISE) == usual
    decayed = step_of({"optimizer.weight_decay": 0.3})
    assert decayed[0] != usual[0] and decayed[1] != usual[1]


def test_the_key_has_the_attention_block_that_a_dpo_runs_data_decides(run):
    from pinfold.engines.levanter.config import model_config
    from pinfold.engines.levanter.programs import Programs

    plain = run.override({"dpo": pf.Dpo(), "train.seq_len": 512})
    with_texts = plain.override({"data.texts.news": run.data.validation.path})
    keys = [Programs(r, model_config(r, "cpu", "jax_flash")).settings for r in (plain, with_texts)]
    assert keys[0] != keys[1]


def test_a_later_run_traces_nothing_and_loads_each_program_once(run, empty_cache, monkeypatch):
    from pinfold.engines.engine import RankInfo, open_engine
    from pinfold.engines.levanter import programs

    calls, usual = [], programs._load_or_compile

    def watched(key, lower):
        calls.append("load")
        return usual(key, lambda: calls.append("trace") or lower())

    def losses():
        calls.clear()
        with open_engine(run, RankInfo(code="the harness")) as engine:
            engine.initialize()
            return [row["train/loss"] for row in engine.updates(tiny.prepared(run))]

    monkeypatch.setattr(programs, "_load_or_compile", watched)
    first = losses()
    assert calls == ["load", "trace"] * 2
    assert losses() == first and calls == ["load"] * 2


def test_a_run_on_shared_programs_has_the_bits_of_one_that_traces_its_own(experiment, empty_cache):
    def programs():
        return {file: file.stat().st_ino for file in empty_cache.glob("xla/*/*.bin")}

    experiment()
    made = programs()
    damaged = max(made, key=lambda file: file.stat().st_size)
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    other = ["--rates", "3e-3", *sets({"train.seed": 5, "train.steps": 9})]
    shared = experiment(*other).run
    assert len(made) == 2 * 4 and programs().keys() == made.keys()
    assert [file for file in made if programs()[file] != made[file]] == [damaged]

    # What was compiled for a second time, or for other settings, must load too.
    for rate in ("1e-3", "2e-3"):
        experiment("--rates", rate, *sets({"optimizer.weight_decay": 0.3, "train.steps": 2}))
    experiment("--rates", "5e-3")

    uncached = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    alone = experiment(*other, "--store", experiment.folder / "other", env=uncached).run
    assert shared["weights_sha256"] == alone["weights_sha256"]
    assert curve(shared["path"]) == curve(alone["path"])
