"""Holding an experiment's smoke scale against its committed curves and scores."""

from pinfold.project.reproduce.results import read_outcome, read_results, scores_among
from pinfold.project.reproduce.verdict import compare_sweeps
from pinfold.store.runs import NodeFolder


def outcomes_of(launched):
    """Return the curves and scores of all that a launch has made."""
    curves = [read_outcome(NodeFolder.open(run["path"])) for run in launched.runs]
    return curves + scores_among(launched.json["artifacts"])


def assert_are_committed(experiment, outcomes):
    committed = read_results(experiment, "smoke", with_scores=True)
    verdicts = compare_sweeps(committed, outcomes, None, False)
    assert verdicts and [str(one) for one in verdicts if one.verdict == "different"] == []
