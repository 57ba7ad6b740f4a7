import pytest

import pinfold as pf
from pinfold.analysis.comparable import unlike
from pinfold.analysis.ranking import ranking, ranking_text
from pinfold.project.ids.differences import facts
from pinfold.project.ids.identity import recipe_id
from pinfold.store.metrics import steady_speed
from support.tiny import tiny_run

INPUTS = {"train": "t", "validation": "v", "tokenizer": "k", "lock": "l", "harness": "h"}
DPO = {"dpo": pf.Dpo()}


def run(name, loss, changes=(), inputs=(), state="done", accuracy=None):
    node, inputs = tiny_run().override(dict(changes)), INPUTS | dict(inputs)
    return {
        "name": name,
        "id": name,
        "recipe": recipe_id(node, inputs),
        "state": state,
        "final": {"eval/loss": loss} | ({"eval/dpo_accuracy": accuracy} if accuracy else {}),
        "rung": None,
        "facts": facts({"spec": node.to_dict(), "inputs": inputs}),
    }


def test_seeds_are_taken_together():
    def tuned(rate, seed, accuracy, loss, state="done"):
        changes = DPO | {"optimizer.lr": rate, "train.seed": seed}
        return run(f"lr{rate}-seed{seed}", loss, changes, state=state, accuracy=accuracy)

    runs = [tuned(1, 0, 0.9, 0.1), tuned(1, 2, 0.7, 0.3), tuned(2, 0, 0.85, 0.5)]
    text = ranking_text(ranking([*runs, tuned(3, 0, 1, 0, "diverged")]))
    assert [line.split() for line in text.splitlines()[1:3]] == [
        ["1", "lr2-seed0", "1", "0.8500", "0.5000"],
        ["2", "lr1", "2", "0.8000", "±", "0.1414", "0.2000", "±", "0.1414"],
    ]


@pytest.mark.parametrize(
    ("changes", "inputs", "why"),
    [
        (DPO, {}, "objective"),
        ({}, {"tokenizer": "other"}, "tokenizer"),
        ({}, {"validation": "other"}, "scored on"),
        ({"data.validation.column": "title"}, {}, "scored on"),
        ({"train.eval_rows": 2}, {}, "scored on"),
        ({"data.validation.max_tokens": 9}, {}, "scored on"),
        ({"data.packing": "chunks"}, {}, "scored on"),
    ],
)
def test_only_like_is_ranked_against_like(changes, inputs, why):
    odd = run("odd", 0.1, changes, inputs)
    alone = ranking_text(ranking([run("a", 2.0), odd]))
    assert why in alone and "Best" not in alone
    ranked = ranking([run("a", 2.0), odd, run("b", 1.0, {"train.seq_len": 16}, {"train": "more"})])
    assert [(r["name"], r["group"], r["rank"]) for r in ranked] == [
        ("b", 1, 1),
        ("a", 1, 2),
        ("odd", 2, 1),
    ]
    assert ranking_text(ranked).startswith("Best of a, b: b, with eval/loss 1.0000.")


def test_a_named_set_is_compared_by_its_own_data():
    def with_sets(**inputs):
        sets = {"data.texts.news": "n.txt", "data.tasks.quiz/a": "a.jsonl"}
        return run("a", 1, sets, {"texts.news": "n", "tasks.quiz/a": "q"} | inputs)["facts"]

    first, other = with_sets(), with_sets(validation="other", tokenizer="other")
    assert unlike(first, other, "eval/texts/news/loss") == ["their tokenizer"]
    assert unlike(first, other, "eval/tasks/quiz/accuracy") == []
    assert unlike(first, with_sets(**{"tasks.quiz/a": "other"}), "eval/tasks/quiz/accuracy")


@pytest.mark.parametrize(
    ("losses", "end"),
    [((3, 2, 1), "highest"), ((1, 2, 3), "lowest"), ((2, 1, 3), None), ((2, 1, None), None)],
)
def test_a_best_value_at_the_end_of_its_range_is_said_to_be(losses, end):
    runs = [
        run(f"lr{rate}", loss, {"optimizer.lr": rate}, state="done" if loss else "diverged")
        for rate, loss in zip((0.001, 0.002, 0.004), losses, strict=True)
    ]
    ranked = ranking(runs)
    assert [edge["end"] for edge in ranked[0]["at_edge"]] == [end] * bool(end)
    assert (f"is the {end} that was tried" in ranking_text(ranked)) == bool(end)


def test_a_later_stage_is_not_at_the_end_of_an_earlier_ones_sweep():
    more = run("more", 1, {"optimizer.lr": 0.001}, {"init": "w"})
    assert ranking([more, run("base", 2, {"optimizer.lr": 0.002})])[0]["at_edge"] == []


def test_nothing_lies_beyond_a_weight_decay_of_zero():
    runs = [run(str(decay), 1 + decay, {"optimizer.weight_decay": decay}) for decay in (0, 0.1)]
    assert ranking(runs)[0]["at_edge"] == []


def test_the_steady_speed_leaves_out_compiling_and_a_slow_last_step():
    speeds = [5, 1000, 1010, 7, 990, 1000, 200]
    rows = [{"step": n, "throughput/tokens_per_second": s} for n, s in enumerate(speeds, 1)]
    assert steady_speed(rows, {1, 4}) == 1000 and steady_speed(rows[:1], {1}) is None


def test_dpo_losses_of_two_betas_are_unlike_and_their_accuracies_are_ranked_together():
    runs = [run(f"b{beta}", 0.5, {"dpo": pf.Dpo(beta=beta)}, accuracy=beta) for beta in (0.1, 0.6)]
    both = [one["facts"] for one in runs]
    assert unlike(*both, "eval/loss") and not unlike(*both, "eval/dpo_accuracy")
    assert [(one["name"], one["group"]) for one in ranking(runs)] == [("b0.6", 1), ("b0.1", 1)]


def test_a_recipe_with_a_diverged_seed_ranks_last_and_says_so():
    def seeded(rate, seed, loss, state="done"):
        changes = {"optimizer.lr": rate, "train.seed": seed}
        return run(f"lr{rate}-seed{seed}", loss, changes, state=state)

    runs = [seeded(1, 0, 3.1), seeded(1, 1, 3.1), seeded(2, 0, 3.0), seeded(2, 1, 9, "diverged")]
    ranked = ranking(runs)
    assert [one["name"] for one in ranked] == ["lr1", "lr2-seed0"]
    assert "1, and 1 diverged" in ranking_text(ranked) and "highest" not in ranking_text(ranked)


LR, WARMUP, DECAY = "optimizer.lr", "schedule.warmup", "schedule.decay"


@pytest.mark.parametrize(
    ("best", "others", "edges"),
    [
        (
            {LR: 2, WARMUP: 0.1},
            [{LR: rate, WARMUP: share} for rate in (1, 2, 4) for share in (0.1, 0.2)],
            {WARMUP: "lowest"},
        ),
        (
            {LR: 2, "model.width": 32},
            [{LR: 1, "model.width": 32}, {LR: 2}, {LR: 4}],
            {LR: "highest", "model.width": "highest"},
        ),
        ({LR: 2}, [{LR: 1}, {"optimizer": pf.Muon(lr=4)}], {LR: "highest"}),
        ({LR: 2}, [{"optimizer": pf.Muon(lr=1)}], {}),
        ({LR: 1, WARMUP: 0.1}, [{LR: 2, WARMUP: 0.3}], {}),
        ({DECAY: 1, WARMUP: 0}, [{DECAY: 0.5, WARMUP: 0}], {}),
        ({"optimizer.clip": 1}, [{"optimizer.clip": 0.5}, {"optimizer.clip": None}], {}),
    ],
)
def test_an_edge_is_one_along_which_the_best_has_neighbours_on_one_side(best, others, edges):
    rest = [run(f"other{n}", 2.0, one) for n, one in enumerate(others) if one != best]
    first, *_ = ranking([run("best", 1.0, best), *rest])
    assert {edge["setting"]: edge["end"] for edge in first["at_edge"]} == edges


def test_no_edge_is_named_for_a_tie_or_before_a_run_that_has_yet_to_finish():
    low, high = run("low", 2.0, {LR: 1}), run("high", 1.0, {LR: 2})
    assert ranking([low, high, run("higher", None, {LR: 4}, state="running")])[0]["at_edge"] == []
    assert ranking([run("low", 1.0, {LR: 1}), high])[0]["at_edge"] == []
