"""How a token is chosen from logits, and when a text ends."""

import numpy as np
import pytest
from scipy import stats

from pinfold.analysis.estimates import mean
from pinfold.inference.choosing import extend
from pinfold.inference.generation import Generation
from pinfold.spec.errors import PinfoldError
from pinfold.spec.sampling import Sampling

SHARES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])
LOGITS = np.log(SHARES).astype("f4") + 7


def draft(limit, stop_ids=(), index=0, process=None, seq_len=10_000, **sampling):
    def decode(ids):
        return "".join(map(str, ids))

    more = {"max_tokens": limit, "seq_len": seq_len, "process": process}
    return Generation([0], index, Sampling(**sampling), stop_ids, decode, **more)


def written(one, logits=LOGITS):
    while not one.is_done:
        extend([one], logits[None])
    return one.completion()


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({"temperature": 1}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 1, "top_p": 0.7}, SHARES * (SHARES > 0.15)),
        ({"temperature": 1, "top_p": 0.6}, SHARES * (SHARES > 0.22)),
        ({"temperature": 0.5, "top_p": 0.9}, SHARES**2 * (SHARES > 0.15)),
    ],
)
def test_draws_follow_the_tempered_nucleus_and_log_probs_the_model(sampling, weights):
    found = written(draft(3000, log_probs=True, **sampling))
    counts, kept = np.bincount(found.tokens, minlength=5), weights > 0
    assert not counts[~kept].any()
    assert stats.chisquare(counts[kept], 3000 * weights[kept] / weights.sum()).pvalue > 0.01
    assert found.log_probs == pytest.approx(np.log(SHARES)[found.tokens], abs=1e-6)


def test_alternatives_are_the_models_likeliest_even_under_a_mask():
    def only_the_rarest(tokens, logits):
        seen.append(tokens)
        logits[1:] = -np.inf
        return logits

    seen = []
    found = written(draft(2, process=only_the_rarest, top_log_probs=2))
    assert (found.tokens, seen) == ([0, 0], [[0], [0, 0]])
    assert found.log_probs == pytest.approx([np.log(0.05)] * 2)
    assert np.array(found.top_log_probs[1]) == pytest.approx(np.c_[[1, 3], np.log([0.4, 0.25])])


@pytest.mark.parametrize(
    ("process", "message"),
    [
        (lambda _, logits: None, "It must return 5 logits"),
        (lambda _, logits: logits[:4], "It must return 5 logits"),
        (lambda _, logits: logits > 6, "To forbid a token, set its logit to -inf"),
        (lambda _, logits: logits - np.inf, "Leave at least one finite"),
        (lambda _, logits: logits * np.nan, "make none NaN"),
    ],
)
def test_a_process_that_returns_no_usable_logits_is_named(process, message):
    with pytest.raises(PinfoldError, match=message):
        written(draft(2, process=process))


@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5}])
def test_logits_that_are_not_finite_give_no_text(fault, sampling):
    with pytest.raises(PinfoldError, match="not finite"):
        written(draft(2, **sampling), np.r_[LOGITS, fault].astype("f4"))


def test_it_says_why_it_stopped_and_leaves_out_what_it_stopped_at():
    drafts = {
        "stop_token": draft(9, stop_ids={2}, log_probs=True),
        "stop_text": draft(9, stop=["23"]),
        "max_tokens": draft(2),
        "context": draft(9, seq_len=3),
    }
    for reason, one in drafts.items():
        for token in (0, 1, 2, 3, 4):
            if not one.is_done:
                extend([one], np.eye(5, dtype="f4")[token][None])
        assert (one.completion().text, one.completion().stop_reason) == ("01", reason)
    ended = drafts["stop_token"].completion()
    assert (ended.stop_token, len(ended.log_probs)) == (2, 2)
    assert ended.stop_log_prob == pytest.approx(1 - np.log(np.e + 4))


def test_rounding_changes_hardly_any_draw_from_a_large_vocabulary():
    draws = np.random.default_rng(0)
    logits = np.tile(draws.normal(size=50_000).astype("f4"), (100, 1))
    shifted = logits + np.linspace(0, 1e-5, 50_000, dtype="f4")
    tokens = []
    for rows in (logits, shifted):
        extend(drafts := [draft(1, index=n, temperature=1) for n in range(100)], rows)
        tokens.append([one.written[0] for one in drafts])
    assert tokens[0] == tokens[1] and len(set(tokens[0])) > 90


def test_the_error_of_a_weighted_mean_is_the_bootstraps():
    draws = np.random.default_rng(0)
    values, weights = draws.normal(size=400), draws.integers(1, 50, 400)
    picks = draws.integers(400, size=(2000, 400))
    spread = np.average(values[picks], 1, weights[picks]).std()
    assert mean(list(zip(values, weights, strict=True))).stderr == pytest.approx(spread, rel=0.06)
