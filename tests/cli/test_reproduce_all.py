"""Which experiments `pinfold reproduce --all` checks. Other tests train each of them."""

import argparse

from pinfold.cli import reproduce
from pinfold.project.project import experiment_folders
from pinfold.project.reproduce.contracts import Trained
from pinfold.project.reproduce.results import read_results
from support import ROOT


def test_it_checks_every_experiment_and_the_frozen_ones_too(monkeypatch):
    def committed(folder, scale):
        return Trained(read_results(folder, scale, with_scores=True), {}, {})

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("pinfold.project.reproduce.contracts.train", committed)
    monkeypatch.setattr("pinfold.workspace.reproducing.restore_small_results", lambda _: None)
    reproduce.add_arguments(parser := argparse.ArgumentParser())
    result = reproduce.run(parser.parse_args(["--all"]))
    checked = [report["name"] for report in result.experiments]
    assert checked == [folder.name for folder in experiment_folders(ROOT)] and "exp75" in checked
    assert (result.verdict, result.succeeded) == ("identical", True)
