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
from pinfold.data.batching.rows import read_rows
from pinfold.engines.engine import open_engine
from pinfold.engines.levanter import config, optimizer
from pinfold.engines.levanter.examples import TrainingExamples, ValidationExamples
from pinfold.preflight.kernels import attention_kernel
from support.tiny import prepared

pytestmark = pytest.mark.engine


def train(run, steps=2):
    data = prepared(run)
    with open_engine(run.override({"data.seed": run.data.seed or run.train.seed})) as engine:
        engine.initialize()
        rows = list(itertools.islice(engine.updates(data), steps))
        return rows, engine.evaluate(data), engine.hugging_face_weights()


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
    "optimizer.skip_outliers": (8, lambda c: c.adam.skip_bad_steps, 8),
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
    "execution.gradient_checkpointing": (
        False,
        lambda c: c.model.gradient_checkpointing is True,
        False,
    ),
    "execution.microbatch": (2, lambda c: c.trainer.per_device_parallelism, 2),
}
# The settings that pinfold acts on itself, by the test that shows their effect.
SOURCES = ("train", "validation", "mixture.NAME", "texts.NAME", "tasks.NAME")
SHOWN_ELSEWHERE = {
    "work/test_engine.py": "model.vocab_size optimizer.lr optimizer.skip_nonfinite data.seed "
    "data.packing train.count_padding train.eval_rows",
    "data/": "data.tokenizer data.long_documents data.max_unknown data.allow_overlap "
    + " ".join(f"data.{s}.{f}" for s in SOURCES for f in pf.Source.field_types()),
    "data/test_preferences.py": "data.chat_template dpo.holdout dpo.one_per_prompt dpo.long_pairs",
    "spec/test_schedule.py": " ".join(f"schedule.{name}" for name in pf.Schedule.field_types())
    + " train.tokens train.evaluations",
    "work/test_dpo.py": "dpo.beta dpo.reference dpo.lora.rank dpo.lora.alpha dpo.lora.targets "
    "execution.live_reference model.weights checkpoints.export_every",
    "work/test_ladder.py": "rung.ladder rung.size benchmark model.sliding_window train.z_loss",
    "experiments/test_exp494.py": "execution.devices",
    "work/test_divergence.py": "divergence.margin divergence.patience",
    "work/test_lineage.py": "train.init.run train.init.step train.init.load",
    "work/test_knobs.py": "execution.profiler.start execution.profiler.steps execution.trackers "
    "checkpoints.minutes",
    "work/test_mesh.py": "execution.mesh.data execution.mesh.fsdp execution.mesh.tensor",
    "work/test_torch.py": "torch.task torch.options torch.tolerance execution.compile "
    "execution.capture_step torch.inputs",
    "experiments/test_exp16.py": "execution.loader_workers",
    "work/test_objectives.py": "objective.name objective.options dpo.loss.function "
    "dpo.loss.options dpo.loss.reference_free",
    "work/test_ideas.py": " ".join(
        f"{section}.{name}"
        for section in ("optimizer", "data.transform", "loss", "jax")
        for name in ("function", "options")
    ),
    "work/test_optimizers.py": "optimizer.momentum optimizer.scaling optimizer.adam_lr "
    + " ".join(f"optimizer.groups.NAME.{name}" for name in pf.Group.field_types()),
    "data/test_conversations.py": "sft.replies sft.holdout sft.long_transcripts "
    "data.special_tokens data.max_dropped",
    "work/test_sft.py": " ".join(
        f"{at}.{name}"
        # All four are read as `Run.adapter`.
        for at in ("lora", "sft.lora", "dpo.lora", "rl.lora")
        for name in pf.Lora.field_types()
    ),
    "in_torch/test_families.py": "engine model.config",
    "work/test_fast_steps.py": "execution.loss_kernel execution.recompute execution.reduce_once "
    "execution.overlap execution.deterministic",
    "work/test_long_runs.py": "execution.stall_minutes checkpoints.export_on",
    "work/test_supervisor.py": "checkpoints.overhead",
    "guard/": " ".join(
        f"{section}.{name}"
        for section in (
            "optimizer",
            "data.transform",
            "loss",
            "jax",
            "torch",
            "objective",
            "dpo.loss",
        )
        for name in ("inputs", "env", "tools", "network")
    ),
    "work/test_rl.py": "rl.holdout rl.group_size rl.max_tokens rl.temperature rl.stop rl.chat "
    "rl.log_kl rl.updates rl.max_gap rl.timeout rl.stored_mib "
    + " ".join(
        f"rl.{at}.{name}"
        for at, section in {
            "reward": pf.Reward,
            "rewards.NAME": pf.Reward,
            "rollout": pf.Rollout,
            "loss": pf.RlLoss,
        }.items()
        for name in section.field_types()
    ),
    "work/test_rl_beside_trl.py": "rl.clip rl.clip_high rl.mask_cut rl.kl",
    "work/test_rl_parts.py": "rl.average rl.scale_rewards",
    "work/test_distill.py": "distill.teacher distill.weight distill.top_k",
    "graph/test_winners.py": "derived.best derived.changed",
    "cli/": "name suffix train.epochs train.eval_every checkpoints.every checkpoints.keep",
}


def test_no_setting_is_left_without_a_test():
    assert set(pf.Run.paths()) == {*REACHES_CONFIG, *" ".join(SHOWN_ELSEWHERE.values()).split()}


def test_without_recomputation_no_product_is_repeated_and_no_weight_is_copied(run):
    def scans(run):
        model_config = config.model_config(run, "cpu", "vanilla")
        model = eqx.filter_eval_shape(
            model_config.build, hax.Axis("vocab", 8), key=jax.random.key(0)
        )
        ids = hax.named(np.zeros((1, 5), np.int32), ("batch", "position"))
        gradient = jax.grad(lambda model: model.activations(ids, None).array.sum())
        return [eqn for eqn in jax.make_jaxpr(gradient)(model).eqns if eqn.primitive.name == "scan"]

    forward, backward = scans(run.override({"execution.gradient_checkpointing": False}))
    assert str(backward).count("dot_general") == 2 * str(forward).count("dot_general")
    # An activation has an axis for the five tokens, and a weight has none.
    assert all(5 in kept.aval.shape for kept in forward.outvars)


@pytest.mark.parametrize("path", REACHES_CONFIG)
def test_each_setting_reaches_levanter(run, tmp_path, path):
    @dataclasses.dataclass
    class Configs:
        model: object
        adam: object
        trainer: object

    def configs(run):
        model, adam = (
            config.model_config(run, "cpu", attention_kernel(run, "cpu", [])),
            config.adam_config(run),
        )
        return Configs(model, adam, config.trainer_config(run, tmp_path))

    value, read, expected = REACHES_CONFIG[path]
    assert read(configs(run)) != expected
    assert read(configs(run.override({path: value}))) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"model.vocab_size": 40},
        {"model.architecture": "olmo3", "model.rope_scaling": None, "model.sliding_window": 4},
        {"model.architecture": "llama", "model.tie_embeddings": True, "model.head_size": None},
    ],
)
def test_the_parameter_count_is_that_of_levanters_model(run, changes):
    run = run.override(changes)
    with open_engine(run) as engine:
        model = engine._models.shape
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
    data = prepared(run)
    packing = data.texts["validation"]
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
        assert engine.evaluate(data) == {"eval/loss": pytest.approx(np.mean(losses), rel=1e-5)}
    with open_engine(whole_batch) as engine:
        engine.initialize()
        swapped = dataclasses.replace(data, texts={"train": packing})
        assert next(engine.updates(swapped))["train/loss"] == pytest.approx(
            np.mean(losses), rel=1e-5
        )


def test_counting_padding_trains_on_it_and_reports_both_losses(run):
    run = run.override({"data.packing": "in_order", "train.count_padding": True, "train.steps": 40})
    _, evaluation, _ = train(run, steps=40)
    assert evaluation["eval/loss_with_padding"] < evaluation["eval/loss"] - 0.1


def test_data_settings_reach_the_batches(run):
    def first_batch(run):
        examples = TrainingExamples(run, prepared(run).texts, 0).as_sync_dataset()
        return [example.tokens.array.tolist() for example in examples.get_batch(range(4))]

    batches = [
        first_batch(run.override(c)) for c in ({}, {"data.seed": 1}, {"data.packing": "in_order"})
    ]
    assert batches[0] == first_batch(run) and batches[0] not in batches[1:]
    limited = run.override({"train.eval_rows": 2})
    assert (
        len(ValidationExamples(limited, prepared(run).texts["validation"], 0).as_sync_dataset())
        == 2
    )


@pytest.mark.parametrize(("asked", "seq_len"), [("auto", 32), ("jax_flash", 300), ("vanilla", 32)])
def test_the_recorded_kernel_is_the_one_in_the_traced_program(run, asked, seq_len):
    run = run.override({"execution.attention": asked, "train.seq_len": seq_len})
    with open_engine(run) as engine:
        model = engine._models.shape
        tokens = hax.zeros({"batch": 1, "position": seq_len}, jnp.int32)
        jaxpr = eqx.filter_make_jaxpr(lambda model: model(tokens))(model)[0]
        traced = "_flash_attention" in jaxpr.pretty_print(name_stack=True, use_color=False)
        assert engine.describe()["attention"] == ("jax_flash" if traced else "vanilla")
        assert traced == (asked != "vanilla")


@pytest.mark.parametrize("kernel", ["nvte", "splash"])
def test_a_kernel_that_is_missing_is_an_error_in_the_worker_too(run, kernel):
    asked = run.override({"execution.attention": kernel})
    with pytest.raises(pf.InputError, match=f"{kernel} needs a [GT]PU"), open_engine(asked):
        pass


def updates_of(transformation, state, gradients):
    weights = {"w": jnp.ones(2)}
    for gradient in gradients:
        update, state = transformation.update({"w": jnp.array(gradient)}, state, weights, loss=1.0)
        yield np.asarray(update["w"]), state


def ours(run, gradients):
    transformation = optimizer.build(run, None)
    state = transformation.init({"w": jnp.ones(2)})._replace(lr=jnp.float32(run.optimizer.lr))
    return list(updates_of(transformation, state, gradients))


def test_the_optimizer_is_levanters_adamw(run):
    gradients = [[step, -0.3] for step in np.linspace(0, 2, 10)]
    bare = dataclasses.replace(config.adam_config(run), learning_rate=1e-2).build(10)
    theirs = updates_of(bare, bare.init({"w": jnp.ones(2)}), gradients)
    for (update, _), (expected, _) in zip(ours(run, gradients), theirs, strict=True):
        np.testing.assert_allclose(update, expected, rtol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"shape": "cosine", "warmup": 0.2, "floor": 0.1},
        {"shape": "cosine", "warmup": 0.13, "decay": 0.5},
        {"shape": "linear", "warmup": 0, "decay": 0.15, "floor": 0.01},
        {"shape": "linear", "warmup": 0.3},
        {"shape": "constant", "warmup": 0.25},
    ],
)
def test_the_schedules_are_levanters(run, settings):
    schedule = pf.Schedule(**settings)
    theirs = dataclasses.replace(
        config.adam_config(run),
        lr_schedule=schedule.shape,
        warmup=schedule.warmup,
        decay=schedule.decay,
        min_lr_ratio=schedule.floor or 0.0,
    ).lr_scheduler(23)
    shares = [schedule.share(step, 23, 1) for step in range(1, 24)]
    assert shares == pytest.approx([float(theirs(done)) for done in range(23)], abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "bad"),
    [
        ({"optimizer.skip_nonfinite": True}, math.inf),
        ({"optimizer.skip_outliers": 8}, 100.0),
        ({"optimizer.skip_outliers": 8, "optimizer.skip_nonfinite": True}, math.nan),
    ],
)
def test_a_skipped_step_leaves_the_weights_and_the_moments(run, settings, bad):
    usual = [[1.0, 2.0], [1.1, 2.0]] * 3
    *_, (expected, _) = ours(run, [*usual, [1.0, 2.0]])
    steps = ours(run.override(settings), [*usual, [bad, 0], [1.0, 2.0]])
    assert [float(state.skipped) for _, state in steps] == [0] * 6 + [1, 0]
    assert not steps[-2][0].any()
    np.testing.assert_allclose(steps[-1][0], expected, rtol=1e-6)
