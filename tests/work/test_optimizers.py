"""Groups, Muon and Levanter's other families, in this process."""

import itertools

import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pinfold as pf
from pinfold.engines.engine import open_engine
from pinfold.engines.levanter import config, optimizer
from pinfold.engines.levanter.models import Models
from pinfold.preflight.memory import memory_by_part
from support import tiny

pytestmark = pytest.mark.engine
OLMO = {"model.architecture": "olmo3", "model.rope_scaling": None, "model.sliding_window": 4}
SHAPES = [
    {},
    OLMO,
    {"model.architecture": "qwen2", "model.tie_embeddings": True},
    {
        "model.architecture": "mistral",
        "lora": pf.Lora(rank=2, targets=["v", "down"], embeddings=True),
    },
    OLMO | {"lora": pf.Lora(rank=3)},
]


def models_of(run):
    return Models(run, config.model_config(run, "cpu", "vanilla"))


def moved(run, steps=1):
    run = run.override({"schedule.warmup": 0})
    with open_engine(run) as engine:
        engine.initialize()
        before = {name: np.array(one) for name, one in engine.hugging_face_weights().items()}
        rows = list(itertools.islice(engine.updates(tiny.prepared(run)), steps))
        after = engine.hugging_face_weights()
        return {name: after[name] - before[name] for name in before}, before, rows


@pytest.mark.parametrize("changes", SHAPES)
def test_plan_and_the_engine_know_the_same_parameters(run, changes):
    run = run.override(changes)
    theirs = {
        name: (np.prod(leaf.shape[leaf.is_stacked :]), leaf.role, leaf.decays)
        for leaf in models_of(run).leaves
        for name in leaf.names
    }
    ours = {
        n: (one.size, one.role, one.role in ("matrix", "head")) for n, one in run.trained.items()
    }
    assert theirs == ours and run.trained_parameters == sum(size for size, *_ in ours.values())


def test_a_group_changes_its_own_rate_and_decay_and_no_others(run):
    groups = {
        "a": pf.Group(match="*.1.mlp.*", lr_scale=0.25),
        "b": pf.Group(match="*.up_proj.*", weight_decay=3),
    }
    plain, before, rows = moved(run)
    grouped, _, other_rows = moved(run.override({"optimizer.groups": groups}))
    assert other_rows[0] == pytest.approx(rows[0])
    for name, change in plain.items():
        change = change - 1e-2 * (3 - 0.1) * before[name] * ("up_proj" in name)
        np.testing.assert_allclose(
            grouped[name], change * (0.25 if ".1.mlp." in name else 1), atol=1e-6
        )


@pytest.mark.parametrize(
    ("scaling", "size"), [("original", 2.5**0.5), ("match_adamw", 0.2 * 40**0.5)]
)
def test_muon_makes_each_layers_update_orthogonal(run, scaling, size):
    muon = pf.Muon(lr=0.01, scaling=scaling, weight_decay=0, adam_lr=1e-4)
    change, _, _ = moved(run.replace(optimizer=muon))
    for layer in (0, 1):
        sizes = np.linalg.svd(change[f"model.layers.{layer}.mlp.up_proj.weight"], compute_uv=False)
        assert sizes == pytest.approx(0.01 * size, rel=0.35)
    queries = np.linalg.svd(change["model.layers.0.self_attn.q_proj.weight"], compute_uv=False)
    assert queries.max() < 2 * np.median(queries)
    assert np.abs(change["lm_head.weight"]).max() == pytest.approx(1e-4, rel=1e-2)


@pytest.mark.parametrize("kind", [pf.AdamW, pf.Muon])
def test_the_memory_estimate_is_the_states_size_and_no_rate_is_compiled_in(run, kind):
    groups = {"a": pf.Group(match="*.embed_tokens.*,*.gate_proj.*,*.0.self_attn.*", frozen=True)}
    run = run.override({"optimizer": kind(lr=1e-2, groups=groups), "train.precision": "bfloat16"})
    programs = []
    for rate in (1e-2, 3e-2):
        with open_engine(run.override({"optimizer.lr": rate})) as engine:
            programs.append(engine._lowered_step().as_text())
            held = sum(leaf.size for leaf in jax.tree.leaves(engine._state_shape().opt_state))
    assert programs[0] == programs[1]
    estimate = memory_by_part(run, 1, False, 1, 1, "gpu")["optimizer"] * 2**30 / 4
    assert held - 16 < estimate <= held


def test_muon_skips_a_step_that_is_an_outlier_or_not_finite(run):
    run = run.replace(optimizer=pf.Muon(lr=0.01, skip_outliers=4, skip_nonfinite=True))
    models = models_of(run)
    weights, stepping = models.random(jax.random.key(0)), optimizer.build(run, models)
    state, update, seen = (
        stepping.init(weights)._replace(lr=jnp.ones(2)),
        jax.jit(stepping.update),
        [],
    )
    for loss in (1.0, 1.1, 0.9, 50.0, np.nan, 1.0):
        updates, state = update(weights, state, weights, loss=loss)
        seen.append((float(state.skipped), bool(hax.any(updates.lm_head.weight != 0))))
    assert seen == [(0, True)] * 3 + [(1, False)] * 2 + [(0, True)]
