import numpy as np
import pytest
from scipy import stats

from pinfold.analysis.estimates import mean
from pinfold.inference.generation import Generation, choose
from pinfold.spec.sampling import Sampling

SHARES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])
LOGITS = np.log(SHARES).astype("f4")


def draft(limit, stop_ids=(), **sampling):
    return Generation(
        [0], limit, Sampling(**sampling), 0, stop_ids, lambda ids: "".join(map(str, ids))
    )


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({"temperature": 1}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 1, "top_p": 0.7}, SHARES * (SHARES > 0.15)),
        ({"temperature": 1, "top_p": 0.6}, SHARES * (SHARES > 0.22)),
    ],
)
def test_draws_follow_the_tempered_nucleus(sampling, weights):
    one = draft(4000, **sampling)
    while not one.is_done:
        one.extend(LOGITS)
    counts, kept = np.bincount(one.written, minlength=5), weights > 0
    assert not counts[~kept].any()
    assert stats.chisquare(counts[kept], 4000 * weights[kept] / weights.sum()).pvalue > 0.01


def test_it_stops_at_a_token_or_at_text_across_tokens_and_leaves_that_out():
    for one in (draft(9, stop_ids={2}), draft(9, stop=["23"])):
        for token in (0, 1, 2, 3, 4):
            if not one.is_done:
                one.extend(np.eye(5, dtype="f4")[token])
        assert (one.read().text, one.has_stopped) == ("01", True)


def test_rounding_changes_no_choice_that_is_not_called_close():
    draws, sampling, changed = np.random.default_rng(0), Sampling(temperature=1, top_p=0.8), 0
    for _ in range(2000):
        logits, noise = draws.normal(size=8).astype("f4"), draws.gumbel(size=8).astype("f4")
        token, is_close = choose(logits, noise, sampling, margin=0.1)
        other, _ = choose(logits + draws.uniform(-0.05, 0.05, 8).astype("f4"), noise, sampling)
        assert token == other or is_close
        changed += token != other
    assert changed > 10


def test_the_error_of_a_weighted_mean_is_the_bootstraps():
    draws = np.random.default_rng(0)
    values, weights = draws.normal(size=400), draws.integers(1, 50, 400)
    picks = draws.integers(400, size=(2000, 400))
    spread = np.average(values[picks], 1, weights[picks]).std()
    assert mean(list(zip(values, weights, strict=True))).stderr == pytest.approx(spread, rel=0.06)
