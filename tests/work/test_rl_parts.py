"""The settings, episodes and advantages of reinforcement learning, with no engine."""

import contextlib
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pinfold as pf
from pinfold.analysis.comparable import unlike
from pinfold.data.tokens.questions import Option
from pinfold.engines.tokenwise import in_passes
from pinfold.objectives.base import objective_of
from pinfold.objectives.numpy_ops import NUMPY_OPS
from pinfold.objectives.rl import losses
from pinfold.objectives.rl.batches import loss_weights
from pinfold.objectives.rl.episodes import Episode, Roller
from pinfold.objectives.rl.functions import Functions
from pinfold.objectives.rl.prompts import EncodedPrompt, RunPrompter
from pinfold.objectives.rl.rewards import advantages_of
from pinfold.objectives.tokenwise import Turn
from pinfold.project.ids.differences import facts
from pinfold.store.rollouts import RolloutShelf
from support import ROOT
from support.rl import rl_run

PROMPT = EncodedPrompt(1, [30, 4], "w1", False, {}, None, {})
END = 31


def turn(*tokens):
    return Turn(list(tokens), [-1.0] * len(tokens), "text", "text", is_cut=tokens[-1] != END)


def episode(length, reward, is_cut=False):
    tokens = [4] * (length - 1) + [4 if is_cut else END]
    return Episode(PROMPT, 0, [turn(*tokens)], rewards={"rl.reward": reward})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rl.reward": None}, "rl has nothing to learn from"),
        ({"rl.reward.weight": 0}, "rl has nothing to learn from"),
        ({"rl.group_size": 1}, "Set rl.group_size to 2 or more"),
        ({"rl.rewards": {"a": "mine:a"}}, "only one of rl.reward and rl.rewards"),
        ({"rl.loss": "ppo"}, "rl.loss cannot be 'ppo'"),
        ({"rl.loss": "cispo", "rl.clip_high": 0.2}, "the limit on the ratio itself"),
        ({"rl.top_k": 5}, "truncated distribution bias the gradient"),
        ({"rl.temperature": 0}, "rl.temperature must be at least 0.01"),
        ({"rl.kl": 0.1, "rl.log_kl": False}, "Unset rl.log_kl"),
        ({"lora": pf.Lora(dropout=0.1)}, "rl trains without dropout"),
        ({"train.z_loss": 1e-4}, "train.z_loss does not apply to RL"),
        ({"divergence.margin": 2}, "divergence.margin does not apply to RL"),
        ({"sft": pf.Sft()}, "A run has one objective"),
        ({"distill": "teacher", "distill.top_k": 4}, "distill.top_k does not apply to rl"),
        ({"distill": "teacher", "rl.temperature": 0.5}, "at a temperature of 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, changes, message):
    with pytest.raises(pf.InputError, match=re.escape(message)):
        rl_run(tmp_path).override(changes)


def test_top_p_is_refused_because_it_would_bias_the_ratio():
    with pytest.raises(pf.InputError, match="truncated distribution bias the gradient"):
        pf.Rl(reward="mine:reward", top_p=0.9)


def test_spelling_out_a_losss_own_settings_changes_nothing(tmp_path):
    run = rl_run(tmp_path)
    spelled = run.override({"rl.loss": "DAPO", "rl.clip_high": 0.28, "rl.average": "token"})
    other = run.override({"rl.clip_high": 0.2})
    resolved = [one.override(objective_of(one).defaults()) for one in (run, spelled, other)]
    assert resolved[0] == resolved[1] != resolved[2]


def test_advantages_and_the_three_averages():
    rl = pf.Rl(reward="mine:reward", max_tokens=10)
    group = [episode(1, 1.0), episode(3, 0.0, is_cut=True), episode(4, 0.5)]
    scaled = np.repeat([0.5, -0.5, 0], [1, 3, 4])
    assert np.concatenate(advantages_of(group, rl)) == pytest.approx(scaled / 0.5001)
    assert np.concatenate(advantages_of(group, rl.replace(loss="dr_grpo"))) == pytest.approx(scaled)
    expected = {"grpo": [1 / 3, 1 / 9, 1 / 12], "dapo": [1 / 8] * 3, "dr_grpo": [1 / 30] * 3}
    for loss, weights in expected.items():
        assert loss_weights(group, rl.replace(loss=loss)) == pytest.approx(
            np.repeat(weights, [1, 3, 4])
        )
    changed = rl.replace(average="fixed", scale_rewards=False)
    assert loss_weights(group, changed) == pytest.approx(1 / 30)
    assert np.concatenate(advantages_of(group, changed)) == pytest.approx(scaled)
    masked = loss_weights(group, rl.replace(mask_cut=True))
    assert masked == pytest.approx(np.repeat([1 / 5, 0, 1 / 5], [1, 3, 4]))


def test_equal_rewards_give_exactly_no_advantage():
    group = [episode(2, 0.1) for _ in range(3)]
    assert not np.concatenate(advantages_of(group, pf.Rl(reward="mine:reward"))).any()


def test_a_tokens_reward_moves_only_that_token_against_the_groups_mean():
    rl = pf.Rl(reward=pf.Reward(function="mine:reward", per="token", weight=2))
    group = [episode(2, 0), episode(2, 0)]
    group[0].token_rewards["rl.reward"], group[1].token_rewards["rl.reward"] = [1, 0], [0, 0]
    assert np.concatenate(advantages_of(group, rl)).tolist() == [1.5, -0.5, -0.5, -0.5]


@pytest.mark.parametrize("loss", [losses.clipped, losses.gspo, losses.cispo])
def test_a_small_gap_from_the_sampler_does_not_shrink_a_long_sample(loss):
    def first_tokens_loss(length):
        own = np.full(length, -1.0)
        mean = lambda values: np.full(length, values.mean())  # noqa: E731
        tokens = (own + 0.01, own, own + 0.02, None, np.ones(length), 0.2, 5.0, mean, NUMPY_OPS)
        return loss(losses.SampledTokens(*tokens))[0]

    assert first_tokens_loss(4000) == pytest.approx(first_tokens_loss(4))


@contextlib.contextmanager
def rolling(tmp_path, monkeypatch, rollout):
    monkeypatch.syspath_prepend(ROOT / "tests/support")
    run = rl_run(tmp_path, **{"rl.reward": "rewards:length", "rl.rollout": f"rewards:{rollout}"})
    with contextlib.closing(Functions(run.rl)) as functions:
        yield Roller(run.rl, RunPrompter(run), functions, 0)


def test_only_the_models_own_tokens_are_scored_and_they_stay_as_written(tmp_path, monkeypatch):
    # These turns' text has other tokens, which would show if it were encoded again.
    one, seen = Episode(PROMPT, 0), []
    with rolling(tmp_path, monkeypatch, "two_calls") as roller:
        roller.roll_out([one], lambda requests: [seen.append(requests[0].tokens) or turn(2, 9)])
    assert one.sequence().tokens.tolist() == [30, 4, 2, 9, 23, 24, 2, 9, 5, 6, 7, 2, 9]
    assert np.flatnonzero(one.sequence().scored).tolist() == [2, 3, 6, 7, 11, 12]
    assert seen[2] == one.sequence().tokens.tolist()[:-2] and one.returned == {"calls": 2}


def test_turns_follow_the_chat_template_until_the_context_is_full(tmp_path, monkeypatch):
    closed, left_open = Episode(PROMPT, 0), Episode(PROMPT, 1)
    with rolling(tmp_path, monkeypatch, "endless") as roller:
        written = {0: turn(9, END), 1: turn(9)}
        roller.roll_out([closed, left_open], lambda asked: [written[r.episode] for r in asked])
    for one in (closed, left_open):
        assert one.sequence().tokens.tolist()[:10] == [30, 4, 9, END, 28, 4, 5, END, 29, 9]
        assert one.is_cut and 32 - 7 < len(one.sequence().tokens) <= 32
    assert (closed.sequence().scored[3], left_open.sequence().scored[3]) == (True, False)


def test_a_secret_that_a_tool_prints_stops_the_rollout(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOL_TOKEN", "hunter2-hunter2")
    with (
        rolling(tmp_path, monkeypatch, "leaking") as roller,
        pytest.raises(pf.PinfoldError, match="holds the value of TOOL_TOKEN") as raised,
    ):
        roller.roll_out([Episode(PROMPT, 0)], lambda _: [turn(9)])
    assert "hunter2" not in str(raised.value)


@given(st.lists(st.integers(2, 20), min_size=1, max_size=30), st.integers(1, 5), st.booleans())
def test_every_sequence_is_in_one_pass_and_no_row_is_too_long(lengths, devices, shares):
    sequences = [
        Option(np.full(length, number, np.int32), np.arange(length) > 0)
        for number, length in enumerate(lengths)
    ]
    rows = [row for dealt in in_passes(sequences, devices, 20, shares) for row in dealt]
    assert sorted(number for row in rows for number in row) == list(range(len(lengths)))
    assert len(rows) % devices == 0 and all(sum(lengths[n] - 1 for n in row) <= 20 for row in rows)


@given(st.integers(1, 300), st.floats(0, 4), st.integers(1, 10**5))
def test_the_batches_allowances_add_up_to_no_more_than_the_limit(batches, mib, group_tokens):
    allowed = [RolloutShelf.allowance(n, batches, mib, group_tokens) for n in range(batches)]
    assert mib * 2**20 - batches <= sum(allowed) <= mib * 2**20 and allowed[-1] == max(allowed)


def test_rewards_compare_only_under_the_same_functions_and_files(tmp_path):
    run = rl_run(tmp_path, **{"rl.reward": None, "rl.rewards": {"right": "a:b", "short": "a:c"}})

    def differ(metric, changes, inputs=()):
        usual = {"lock": "", "harness": "", "validation": "", "teacher": "1"}
        sides = [(run, usual), (run.override(changes), usual | dict(inputs))]
        known = (facts({"spec": one.to_dict(), "inputs": hashes}) for one, hashes in sides)
        return bool(unlike(*known, metric))

    reweighted = {"rl.rewards.short.weight": 2, "rl.rewards.right.weight": 3}
    assert differ("eval/reward", reweighted) and not differ("eval/right_reward", reweighted)
    assert not differ("eval/reward", {"rl.loss": "gspo", "rl.kl": 0.1})
    assert differ("eval/reward", {"rl.temperature": 0.5})
    assert differ("eval/right_reward", {}, {"rl.rewards.right.inputs.judge": "other"})
    assert differ("eval/teacher_kl", {}, {"teacher": "2"})
