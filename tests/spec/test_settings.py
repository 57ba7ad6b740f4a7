import dataclasses

import pytest

import pinfold as pf
from pinfold.nodes.train.spec.run import parse_overrides
from support.tiny import tiny_run

RUN = tiny_run()


def overridden(*assignments):
    return RUN.override(parse_overrides(assignments))


def test_specs_are_frozen_and_round_trip():
    with pytest.raises(dataclasses.FrozenInstanceError):
        RUN.optimizer.lr = 1
    assert pf.Run.from_dict(RUN.to_dict()) == RUN
    assert dataclasses.replace(RUN.optimizer, lr=1).lr == 1.0


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: pf.AdamW(lr=1, weight_decya=0), ["'weight_decay'?", "beta1", "skip_nonfinite"]),
        (lambda: pf.AdamW(lr=1, a=0, b=0), ["'optimizer.a'", "'optimizer.b'"]),
        (lambda: pf.AdamW(), ["needs a value for optimizer.lr"]),
        (lambda: pf.AdamW(1e-3), ["named settings", "lr"]),
        (lambda: pf.AdamW(lr="1e-3"), ["optimizer.lr must be a number"]),
        (lambda: pf.AdamW(lr=True), ["must be a number"]),
        (lambda: pf.AdamW(lr=float("nan")), ["finite"]),
        (lambda: pf.AdamW(lr=1, beta2=1), ["below 1"]),
        (lambda: pf.Schedule(shape="cosin"), ["cosine, linear, constant"]),
        (lambda: pf.Schedule(warmup=100), ["at most 1"]),
        (lambda: pf.Schedule(warmup=0.6, decay=0.6), ["together"]),
        (lambda: pf.Schedule(shape="constant", floor=0.1), ["has no decay"]),
        (lambda: RUN.model.replace(layers=2.0), ["whole number"]),
        (lambda: RUN.model.replace(kv_heads=3), ["Choose from: 1, 2, 4."]),
        (lambda: RUN.model.replace(head_size=None, heads=6), ["1, 2, 4, 8, 16"]),
        (lambda: RUN.model.replace(head_size=7), ["even head size"]),
        (lambda: RUN.replace(model={}), ["Transformer(...)"]),
        (lambda: RUN.replace(name="../x"), ["letters, digits"]),
        (lambda: RUN.override({"execution.microbatch": 3}), ["Choose from: 1, 2, 4."]),
        (lambda: RUN.train.replace(steps=1, epochs=1), ["exactly one"]),
        (lambda: pf.Source(path="hf://datasets/a/b@main/x.parquet"), ["fixed revision"]),
        (lambda: pf.sweep(RUN, {"optimizer.lr": 1e-3}), ["list of values"]),
        (lambda: overridden("optimizer.learning_rate=1"), ["optimizer.lr", "optimizer.beta1"]),
        (lambda: overridden("lr=1"), ["Elsewhere there is optimizer.lr"]),
        (lambda: overridden("optimizer.lr.x=1"), ["is one value"]),
        (lambda: overridden("optimizer=1"), ["is a section", "optimizer.lr"]),
        (lambda: overridden("optimizer.lr"), ["PATH=VALUE"]),
        (lambda: overridden("optimizer.lr=0,001"), ["must be a number"]),
        (lambda: overridden("train.steps=1.5"), ["whole number"]),
        (lambda: overridden("train.steps=" + "9" * 400), ["too large"]),
        (lambda: overridden("train.steps=1", "train.steps=2"), ["set twice"]),
        (lambda: overridden("train.init.step=3"), ["needs a value for train.init.run"]),
    ],
)
def test_a_mistake_names_its_cause_and_the_choices(build, words):
    with pytest.raises(pf.InputError) as error:
        build()
    assert all(word in str(error.value) for word in words), error.value


@pytest.mark.parametrize(
    "url",
    [
        "sftp://me:hunter2@host/a",
        "s3://KEY:a/hunter2@b/x",
        "https://hunter2@host/a",
        "https://host/a?x=1&password=hunter2",
        "https://host/a?X-Signature=hunter2",
    ],
)
def test_a_credential_in_a_url_is_refused_without_repeating_it(url):
    with pytest.raises(pf.InputError, match="credential") as error:
        pf.Source(path=url)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "path", "value"),
    [
        ("train.steps=1e3", "train.steps", 1000),
        ("train.steps=1_000", "train.steps", 1000),
        (" Train.Batch-Size = 8 ", "train.batch_size", 8),
        ("optimizer.clip=None", "optimizer.clip", None),
        ("optimizer.skip_nonfinite=YES", "optimizer.skip_nonfinite", True),
        ("schedule.shape=Linear", "schedule.shape", "linear"),
        ("execution.trackers=wandb, tensorboard", "execution.trackers", ("wandb", "tensorboard")),
        ("execution.profiler.start=5", "execution.profiler", pf.Profiler(start=5)),
        ("data.train=a=b.jsonl", "data.train.path", "a=b.jsonl"),
        ("data.validation=none", "data.validation", None),
        ("suffix=007", "suffix", "007"),
    ],
)
def test_command_line_text_is_read_as_the_settings_type(text, path, value):
    assert overridden(text).get(path) == value


def test_overrides_apply_at_once():
    assert overridden("model.heads=3", "model.kv_heads=3").model.heads == 3


def test_steps_and_epochs_replace_each_other():
    in_epochs = overridden("train.epochs=2")
    assert in_epochs.train.steps is None
    assert in_epochs.override({"train.steps": 5}).train.epochs is None


def test_another_path_keeps_the_column_and_drops_what_described_the_old_files():
    source = pf.Source(path="a", column="document", tokens=9, sha256="0" * 64)
    moved = RUN.override({"data.train": source}).override({"data.train": "b"})
    assert moved.data.train == pf.Source(path="b", column="document")


def test_a_sweep_names_every_combination():
    runs = pf.sweep(RUN, {"optimizer.lr": [5e-4, 3.75e-6], "train.seed": range(2)})
    assert [run.name for run in runs] == [
        "tiny-lr5e-4-seed0",
        "tiny-lr5e-4-seed1",
        "tiny-lr3.75e-6-seed0",
        "tiny-lr3.75e-6-seed1",
    ]
    assert (runs[3].optimizer.lr, runs[3].train.seed) == (3.75e-6, 1)


@pytest.mark.parametrize(
    ("epochs", "rows", "batch", "steps"), [(1, 9, 4, 3), (16, 9, 4, 48), (1.1, 10, 1, 11)]
)
def test_epochs_become_steps(epochs, rows, batch, steps):
    assert pf.Training(epochs=epochs, batch_size=batch, seq_len=8).steps_for(rows) == steps


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.architecture": "gpt2"}, 'levanter lacks .gpt2.. engine="torch"'),
        ({"model.architecture": "qwen4"}, "Did you mean 'qwen3'"),
        ({"lora.targets": ["c_attn"]}, "lora.targets cannot be 'c_attn'"),
        ({"lora.rank": 2, "sft.lora.rank": 2}, "lora and sft.lora are one setting"),
        ({"sft.replies": "all", "dpo.beta": 0.1}, "one objective"),
        ({"sft.replies": "all", "data.packing": "chunks"}, "never cut"),
        ({"dpo.beta": 0.1, "data.transform": "mine:mask"}, "does not apply to DPO"),
        ({"jax": "mine:build"}, "architecture=custom"),
    ],
)
def test_sections_that_do_not_go_together(changes, message):
    with pytest.raises(pf.InputError, match=message):
        RUN.override({"model.rope_scaling": None, "model.rope_theta": 1e4} | changes)


def test_an_option_keeps_its_letter_case_and_a_configs_value_is_json():
    assert parse_overrides(["Loss.Options.T=2", "model.config.n=2", "model.config.act=gelu"]) == {
        "loss.options.T": "2",
        "model.config.n": 2,
        "model.config.act": "gelu",
    }
