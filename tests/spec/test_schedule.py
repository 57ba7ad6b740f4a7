import hypothesis
import pytest
from hypothesis import strategies

import pinfold as pf
from pinfold.nodes.train.spec.run import parse_overrides


def training(**settings):
    return pf.Training(**{"batch_size": 64, "seq_len": 8} | settings)


@hypothesis.given(strategies.integers(1, 3000), strategies.integers(2, 40))
def test_there_are_exactly_as_many_evaluations_as_asked_for(steps, count):
    found = training(steps=steps, evaluations=count).evaluation_steps()
    assert len(found) == min(count, steps + 1) and (min(found), max(found)) == (0, steps)


@pytest.mark.parametrize(
    ("batch", "steps", "inside"), [(64, 1700, [425, 850, 1275]), (128, 850, [213, 426, 639])]
)
def test_the_published_dpo_steps(batch, steps, inside):
    assert training(epochs=1, batch_size=batch).steps_for_pairs(108_765) == steps
    assert sorted(training(steps=steps, evaluations=5).evaluation_steps()) == [0, *inside, steps]


def test_a_budget_of_tokens_is_never_passed():
    assert training(tokens=10**11, batch_size=128, seq_len=8192).total_steps == 95_367
    assert training(epochs=2).replace(tokens=1024).total_steps == 2
    with pytest.raises(pf.InputError, match="less than one step"):
        training(tokens=511)


def test_wsds_decays_in_each_period_and_warms_up_once():
    schedule = pf.Schedule(shape="wsds", warmup_tokens=20, decay=0.4, restarts=(50, 1000))
    shares = [schedule.share(step, 15, 10) for step in range(1, 16)]
    assert shares == [0.5, 1, 1, 0.5, 0, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0]
    assert schedule.milestones(15, 10) == [3, 5, 11, 15]
    assert schedule.resolved(5, 10).restarts is None
    assert schedule.replace(floor=0.5).share(5, 15, 10) == 0.5


def test_named_sources_are_set_changed_and_removed_by_path(run):
    texts = ["data.mixture.code=a", "data.mixture.code.weight=3", "data.tasks.logic/easy=b"]
    mixed = run.override(parse_overrides(texts))
    assert list(mixed.data.sources) == ["train", "validation", "mixture.code", "tasks.logic/easy"]
    assert mixed.get("data.mixture.code") == pf.Source(path="a", weight=3)
    assert pf.Run.from_dict(mixed.to_dict()) == mixed
    assert mixed.override(parse_overrides(["data.mixture.code=none", "data.tasks=none"])) == run


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["data.texts=a"], "data.texts.NAME"),
        (["data.texts.a b=a"], "cannot hold the name"),
        (["data.texts.a.colum=a"], "Did you mean 'data.texts.a.column'"),
        (["data.train.weight=2"], "would be ignored"),
        (["data.mixture.a=a", "train.epochs=1"], "no epochs"),
        (["data.tasks.a=a", "data.tasks.a/b=b"], "both a source and a group"),
        (["dpo.beta=1", "data.long_documents=refuse"], "dpo.long_pairs"),
        (["data.tasks.a=a", "data.tasks.a.column=b"], "column would be ignored"),
        (["data.train.pairs=5"], "pairs would be ignored"),
        (["dpo.beta=0.1", "train.z_loss=0.1"], "train.z_loss does not apply to DPO"),
        (["execution.live_reference=true"], "needs an objective with a reference"),
        (["dpo.holdout=0.1"], "only one of data.validation and dpo.holdout"),
        (["dpo.lora.rank=2", "dpo.reference=a"], "With LoRA"),
        (["schedule.restarts=5"], "Only the shape wsds"),
        (["schedule.shape=wsds", "schedule.decay=0.5"], "below 0.5"),
        (["model.sliding_window=4"], "Only olmo3"),
        (["model.weights=hf://a/b"], "without a fixed revision"),
        (["data.chat_template=template.jinja"], "Jinja text"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(run, texts, message):
    with pytest.raises(pf.InputError, match=message):
        run.override(parse_overrides(texts))
