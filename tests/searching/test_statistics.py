"""The verdict of a comparison, against SciPy and in simulations."""

import collections
import random

import pytest
from scipy import stats

import pinfold as pf
from pinfold.analysis.paired import critical_t, paired_test, seeds_needed, two_sided_p
from pinfold.nodes.compare.plan import seeds_of
from pinfold.nodes.compare.verdicts import judge
from pinfold.nodes.search.climbing import Climb


@pytest.mark.parametrize("count", [2, 3, 5, 30, 1000])
@pytest.mark.parametrize("effect", [0, 0.5, -40])
def test_the_paired_test_is_scipys(count, effect):
    draws = random.Random(count)
    baseline = [draws.gauss(3, 1) for _ in range(count)]
    candidate = [value + draws.gauss(effect, 1) for value in baseline]
    theirs, ours = stats.ttest_rel(candidate, baseline), judge(baseline, candidate, False, 1)
    assert ours["p"] == pytest.approx(theirs.pvalue, rel=1e-8, abs=1e-300)
    assert (ours["low"], ours["high"]) == pytest.approx(tuple(theirs.confidence_interval()))
    corrected = judge(baseline, candidate, False, 4)
    assert corrected["p"] == pytest.approx(min(1, 4 * theirs.pvalue), rel=1e-8, abs=1e-300)
    assert corrected["low"] == pytest.approx(theirs.confidence_interval(1 - 0.05 / 4).low)


@pytest.mark.parametrize("degrees", [1, 2, 7, 999])
def test_students_t_is_scipys(degrees):
    for t in (0, 1e-9, 0.3, 1.7, 1.8, 5, 30):
        assert two_sided_p(t, degrees) == pytest.approx(2 * stats.t.sf(t, degrees), rel=1e-8)
    assert critical_t(0.0005, degrees) == pytest.approx(stats.t.isf(0.00025, degrees))


@pytest.mark.parametrize("differences", [[0.1, -0.3, 0.9], [1, -1, 0.5, -0.2, 0.1], [1.0, 3.0]])
def test_the_seeds_that_would_settle_it_have_about_four_chances_in_five(differences):
    count, effect = seeds_needed(differences), stats.tmean(differences) / stats.tstd(differences)
    power = stats.nct.sf(stats.t.isf(0.025, count - 1), count - 1, effect * count**0.5)
    assert 0.79 < power < 0.9


def test_after_a_search_about_one_verdict_in_twenty_is_wrong(run):
    """Every setting is as good as any other. Only the candidate is tuned, on five seeds a point."""
    found = pf.search(run, {"optimizer.lr": pf.Geometric(start=1e-3)}, seeds=5)
    comparison = pf.compare(baseline=run, candidate=found)
    searched = [node.train.seed for node in found.nodes_at((0,))]
    fresh = seeds_of(comparison, [run, found.nodes_at((0,))[0]])
    wrong = collections.Counter()
    for trial in range(1000):

        def losses(point, seeds, trial=trial):
            return [random.Random(f"{trial} {point} {seed}").gauss(0, 1) for seed in seeds]

        climb = Climb([None, None], lambda point: True)
        while points := climb.next_round():
            climb.record({point: sum(losses(point, searched)) for point in points})
        for name, seeds in {"fresh": fresh, "searched": searched}.items():
            verdict = judge(losses("baseline", seeds), losses(climb.best, seeds), False, 1)
            wrong[name] += verdict["verdict"] != "unclear"
    assert wrong["fresh"] < 65 and wrong["searched"] > 100


@pytest.mark.parametrize(("candidates", "seeds"), [(1, 2), (1, 5), (4, 5)])
def test_with_no_true_effect_about_one_verdict_in_twenty_is_wrong(candidates, seeds):
    draws, wrong, trials = random.Random(0), 0, 1000
    for _ in range(trials):
        luck = [draws.gauss(0, 3) for _ in range(seeds)]
        baseline, *others = ([v + draws.gauss(0, 1) for v in luck] for _ in range(candidates + 1))
        verdicts = {judge(baseline, other, False, candidates)["verdict"] for other in others}
        wrong += verdicts != {"unclear"}
    assert 0.025 < wrong / trials < 0.065


def test_the_direction_of_the_metric_decides_the_word():
    low, high = [1.0, 1.1, 0.9], [2.0, 2.2, 1.9]
    words = [
        judge(a, b, highest, 1)["verdict"]
        for a, b in [(low, high), (high, low)]
        for highest in (False, True)
    ]
    assert words == ["worse", "better", "better", "worse"]


@pytest.mark.parametrize(
    ("baseline", "candidate", "word"),
    [
        ([3, 3.1, 3.2, 3], [1, 1.2, 1.1, None], "unclear"),
        ([1, 1.2, 1.1, None], [3, 3.1, 3.2, 3], "unclear"),
        ([1, 1.2, 1.1, 1], [3, 3.1, 3.2, None], "worse"),
        ([3, 3.1, 3.2, None], [1, 1.2, 1.1, None], "better"),
        ([1, 2, 3], [None] * 3, "worse"),
        ([None] * 3, [1, 2, 3], "better"),
        ([1, 2], [None] * 2, "unclear"),
        ([None] * 3, [None] * 3, "unclear"),
    ],
)
def test_a_seed_that_diverged_counts_against_its_side(baseline, candidate, word):
    assert judge(baseline, candidate, False, 1)["verdict"] == word


def test_equal_differences_have_no_width():
    assert (paired_test([0, 0]), paired_test([1, 1])) == ((0, 0, 0, 1), (1, 1, 1, 0))
    assert seeds_needed([1, -1]) is None
