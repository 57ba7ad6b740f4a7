"""The real Levanter, in this process."""

import dataclasses
import itertools
import math

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pinfold as pf
from pinfold.data.rows import read_rows
from pinfold.train.engine import open_engine
from pinfold.train.levanter import config, optimizer
from pinfold.train.levanter.examples import TrainingExamples, ValidationExamples
from support.tiny import prepared


def train(run, steps=2):
    splits = prepared(run)
    with open_engine(run.override({"data.seed": run.data.seed or run.train.seed})) as engine:
        engine.initialize()
        rows = list(itertools.islice(engine.updates(splits["train"], 0), steps))
        return rows, engine.evaluate(splits["validation"], 0), engine.hugging_face_weights()


# A value for each setting, and where Levanter must then have it.
REACHES_CONFIG = {
    "model.architecture": ("llama", lambda c: type(c.model).__name__, "LlamaConfig"),
    "model.layers": (3, lambda c: c.model.num_layers, 3),
    "model.width": (24, lambda c: c.model.hidden_dim, 24),
    "model.mlp_width": (48, lambda c: c.model.intermediate_dim, 48),
    "model.heads": (8, lambda c: c.model.num_heads, 8),
    "model.kv_heads": (1, lambda c: c.model.num_kv_heads, 1),
    "model.head_size": (6, lambda c: c.model.attention_config().head_size, 6),
    "model.tie_embeddings": (True, lambda c: c.model.tie_word_embeddings, True),
    "model.norm_eps": (1e-3, lambda c: c.model.norm_config.eps, 1e-3),
    "model.rope_theta": (99, lambda c: c.model.rope.theta, 99),
    "model.rope_scaling.factor": (3, lambda c: c.model.rope.factor, 3),
    "model.rope_scaling.low_frequency": (2, lambda c: c.model.rope.low_freq_factor, 2),
    "model.rope_scaling.high_frequency": (5, lambda c: c.model.rope.high_freq_factor, 5),
    "model.rope_scaling.original_length": (
        7,
        lambda c: c.model.rope.original_max_position_embeddings,
        7,
    ),
    "optimizer.beta1": (0.5, lambda c: c.adam.beta1, 0.5),
    "optimizer.beta2": (0.6, lambda c: c.adam.beta2, 0.6),
    "optimizer.eps": (1e-4, lambda c: c.adam.epsilon, 1e-4),
    "optimizer.weight_decay": (0.3, lambda c: c.adam.weight_decay, 0.3),
    "optimizer.clip": (None, lambda c: c.adam.max_grad_norm, math.inf),
    "schedule.shape": ("linear", lambda c: c.adam.lr_schedule, "linear"),
    "schedule.warmup": (0.5, lambda c: c.adam.warmup, 0.5),
    "schedule.decay": (0.25, lambda c: c.adam.decay, 0.25),
    "schedule.floor": (0.3, lambda c: c.adam.min_lr_ratio, 0.3),
    "train.steps": (7, lambda c: c.trainer.num_train_steps, 7),
    "train.batch_size": (6, lambda c: c.trainer.train_batch_size, 6),
    "train.seq_len": (48, lambda c: c.model.max_seq_len, 48),
    "train.seed": (5, lambda c: c.trainer.seed, 5),
    "train.precision": ("bfloat16", lambda c: c.trainer.mp.compute_dtype, jnp.bfloat16),
    "execution.attention": (
        "vanilla",
        lambda c: c.model.attention_config().attn_backend,
        "vanilla",
    ),
    "execution.gradient_checkpointing": (False, lambda c: c.model.gradient_checkpointing, False),
    "execution.microbatch": (2, lambda c: c.trainer.per_device_parallelism, 2),
}
# The settings that pinfold acts on itself, by the test that shows their effect.
SHOWN_ELSEWHERE = {
    "train/test_engine.py": "model.vocab_size optimizer.lr optimizer.skip_nonfinite data.seed "
    "data.packing train.count_padding train.eval_rows",
    "data/": "data.tokenizer data.long_documents data.max_unknown data.allow_overlap "
    + " ".join(f"data.{s}.{f}" for s in ("train", "validation") for f in pf.Source.kinds()),
    "train/test_divergence.py": "divergence.margin divergence.patience",
    "train/test_lineage.py": "train.init.run train.init.step train.init.load",
    "train/test_knobs.py": "execution.profiler.start execution.profiler.steps execution.trackers "
    "checkpoints.minutes",
    "train/test_mesh.py": "execution.mesh.data execution.mesh.fsdp execution.mesh.tensor",
    "cli/": "name suffix train.epochs train.eval_every checkpoints.every checkpoints.keep",
}


def test_no_setting_is_left_without_a_test():
    assert set(pf.Run.paths()) == {*REACHES_CONFIG, *" ".join(SHOWN_ELSEWHERE.values()).split()}


@pytest.mark.parametrize("path", REACHES_CONFIG)
def test_each_setting_reaches_levanter(run, tmp_path, path):
    @dataclasses.dataclass
    class Configs:
        model: object
        adam: object
        trainer: object

    def configs(run):
        model, adam = config.model_config(run, "cpu"), config.adam_config(run)
        return Configs(model, adam, config.trainer_config(run, tmp_path))

    value, read, expected = REACHES_CONFIG[path]
    assert read(configs(run)) != expected
    assert read(configs(run.override({path: value}))) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"model.vocab_size": 40},
        {"model.architecture": "llama", "model.tie_embeddings": True, "model.head_size": None},
    ],
)
def test_the_parameter_count_is_that_of_levanters_model(run, changes):
    run = run.override(changes)
    with open_engine(run) as engine:
        model = eqx.filter_eval_shape(engine._fresh_state).model
    assert run.model.parameters == sum(leaf.size for leaf in jax.tree.leaves(model))


def test_the_microbatch_and_the_kernel_change_a_result_by_rounding_alone(run):
    # Without warmup, and with rows whose numbers of targets differ widely.
    run = run.override({"schedule.warmup": 0, "data.packing": "in_order"})
    rows, evaluation, weights = train(run)
    other = {"execution.microbatch": 1, "execution.attention": "vanilla"}
    other_rows, other_evaluation, other_weights = train(
        run.override(other | {"execution.gradient_checkpointing": False})
    )
    for ours, theirs in zip([*rows, evaluation], [*other_rows, other_evaluation], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)
    for name, weight in weights.items():
        np.testing.assert_allclose(weight, other_weights[name], atol=2e-4)


def test_losses_are_means_over_the_targets_of_documents_read_alone(run):
    """So no attention crosses documents, and neither padding nor filler rows count."""
    run = run.override({"data.packing": "in_order", "schedule.warmup": 0.5})
    packing = prepared(run)["validation"]
    rows = read_rows(packing, range(packing.rows), 0)
    assert packing.rows % run.train.batch_size and max(row.segments.max() for row in rows) > 0
    whole_batch = run.override({"train.batch_size": packing.rows, "execution.microbatch": 1})
    with open_engine(run) as engine:
        engine.initialize()
        losses = []
        for row in rows:
            for segment in range(row.segments.max() + 1):
                tokens = row.tokens[row.segments == segment]
                logits = engine.logits(np.resize(tokens, run.train.seq_len))
                losses += list(-jax.nn.log_softmax(logits)[np.arange(len(tokens) - 1), tokens[1:]])
        assert engine.evaluate(packing, 0) == {
            "eval/loss": pytest.approx(np.mean(losses), rel=1e-5)
        }
    with open_engine(whole_batch) as engine:
        engine.initialize()
        assert next(engine.updates(packing, 0))["train/loss"] == pytest.approx(
            np.mean(losses), rel=1e-5
        )


def test_counting_padding_trains_on_it_and_reports_both_losses(run):
    run = run.override({"data.packing": "in_order", "train.count_padding": True, "train.steps": 40})
    _, evaluation, _ = train(run, steps=40)
    assert evaluation["eval/loss_with_padding"] < evaluation["eval/loss"] - 0.1


def test_data_settings_reach_the_batches(run):
    def first_batch(run):
        examples = TrainingExamples(run, prepared(run)["train"], 0).as_sync_dataset()
        return [example.tokens.array.tolist() for example in examples.get_batch(range(4))]

    batches = [
        first_batch(run.override(c)) for c in ({}, {"data.seed": 1}, {"data.packing": "in_order"})
    ]
    assert batches[0] == first_batch(run) and batches[0] not in batches[1:]
    limited = run.override({"train.eval_rows": 2})
    assert len(ValidationExamples(limited, prepared(run)["validation"], 0).as_sync_dataset()) == 2


@pytest.mark.parametrize(("asked", "seq_len"), [("auto", 32), ("jax_flash", 300), ("vanilla", 32)])
def test_the_recorded_kernel_is_the_one_in_the_traced_program(run, asked, seq_len):
    run = run.override({"execution.attention": asked, "train.seq_len": seq_len})
    with open_engine(run) as engine:
        model = eqx.filter_eval_shape(engine._fresh_state).model
        tokens = hax.zeros({"batch": 1, "position": seq_len}, jnp.int32)
        jaxpr = eqx.filter_make_jaxpr(lambda model: model(tokens))(model)[0]
        traced = "_flash_attention" in jaxpr.pretty_print(name_stack=True, use_color=False)
        assert engine.describe()["attention"] == ("jax_flash" if traced else "vanilla")
        assert traced == (asked != "vanilla")


@pytest.mark.parametrize("kernel", ["nvte", "splash"])
def test_a_kernel_that_is_missing_is_an_error_in_the_worker_too(run, kernel):
    with pytest.raises(pf.InputError, match="JAX found a CPU"):
        config.model_config(run.override({"execution.attention": kernel}), "cpu")


def updates_of(transformation, state, gradients):
    weights = {"w": jnp.ones(2)}
    for gradient in gradients:
        update, state = transformation.update({"w": jnp.array(gradient)}, state, weights, loss=1.0)
        yield np.asarray(update["w"]), state


def ours(run, gradients):
    transformation = optimizer.build(run)
    state = optimizer.with_peak_lr(transformation.init({"w": jnp.ones(2)}), run.optimizer.lr)
    return list(updates_of(transformation, state, gradients))


def test_the_optimizer_is_levanters_adamw_on_the_stated_schedule(run):
    run = run.override({"train.steps": 10})
    gradients = [[step, -0.3] for step in np.linspace(0, 2, 10)]
    bare = dataclasses.replace(config.adam_config(run), learning_rate=1e-2).build(10)
    theirs = updates_of(bare, bare.init({"w": jnp.ones(2)}), gradients)
    cosine = [0.1 + 0.9 * (1 + math.cos(math.pi * step / 8)) / 2 for step in range(8)]
    for (update, state), (expected, _), share in zip(
        ours(run, gradients), theirs, [0, 0.5, *cosine], strict=True
    ):
        np.testing.assert_allclose(update, expected, rtol=1e-5)
        assert state.lr == pytest.approx(1e-2 * share, rel=1e-5)


def test_a_skipped_step_changes_nothing_but_the_schedule(run):
    run = run.override({"optimizer.skip_nonfinite": True})
    clean = ours(run, [[1.0, 2.0]] * 3)
    (_, before), (skipped, after), (update, last) = ours(
        run, [[1.0, 2.0], [math.inf, 0], [1.0, 2.0]]
    )
    assert not skipped.any()
    assert eqx.tree_equal(before.adam.inner_state, after.adam.inner_state)
    assert np.isfinite(update).all() and update.any()
    assert last.lr == clean[2][1].lr
