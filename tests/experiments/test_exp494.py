import pytest

import pinfold as pf
from support import ROOT
from support.launching import on_this_harness

# N, target batch, batch, devices, accumulation, rate, warmup steps; then the checkpoints.
PUBLISHED = """
190M 190354176 478126 524288 8 1 1.9455e-3 363 3267 3631 6898 7261 13796 14523 27593 29046
370M 371262464 746371 786432 16 1 1.5571e-3 472 4248 4721 8969 9442 17938 18883 35878 37767
600M 547964160 967540 983040 24 1 1.3676e-3 557 5016 5574 10590 11148 21182 22297 42363 44593
760M 758220288 1201428 1310720 32 1 1.2273e-3 578 5206 5785 10991 11570 21982 23139 43964 46278
1B 1279395840 1702828 1572864 48 1 1.0309e-3 813 7320 8134 15454 16268 30910 32537 61819 65073
3B 3169537280 3117679 3145728 64 3 7.6186e-4 1007 9068 10076 19143 20151 38287 40303 76575 80606
7B 6887575552 5230522 5242880 64 10 5.8819e-4 1313 11823 13137 24960 26274 49920 52548 99841 105096
13B 13202396160 8071160 8388608 64 16 4.7351e-4 1573 14164 15738 29903 31477 59806 62954 119612 125908
"""  # noqa: E501
FULL = ["plan", "--scale", "full"]


@pytest.fixture(scope="module")
def exp(tmp_path_factory):
    return on_this_harness("exp494", tmp_path_factory.mktemp("ladder") / "exp494")


@pytest.mark.parametrize("cluster", ["local", "slurm"])
def test_the_full_scale_has_every_published_value(exp, cluster):
    runs = exp(*FULL, "--cluster", ROOT / f"shared/clusters/{cluster}.toml").runs
    for run, (size, *values) in zip(
        runs, map(str.split, PUBLISHED.strip().splitlines()), strict=True
    ):
        count = run["non_embedding_parameters"]
        found = [count, pf.rules.batch_tokens(count), run["batch_tokens"], run["devices"]]
        found += [run["accumulation"], float(f"{run['lr']:.4e}"), run["warmup_steps"]]
        assert [*found, *run["milestones"]] == list(map(float, values))
        assert (run["rung"]["size"], run["steps"]) == (size, run["milestones"][-1])
        assert cluster == "local" or (run["fits"] and run["nodes"] == run["devices"] / 8)
    smallest = pf.Run.from_dict(runs[0]["spec"])
    rates = [5.3583e-4, 7.0189e-4, 0, 1.9455e-3]
    assert list(map(smallest.lr_at, (100, 3500, 3631, 3632))) == pytest.approx(rates, rel=1e-4)


def test_each_rung_asks_its_scheduler_for_its_own_nodes(exp):
    flags = ["--cluster", ROOT / "shared/clusters/slurm.toml", "--max-size", "1b", "--show"]
    scripts = [run["submission"]["files"]["batch.sh"] for run in exp(*FULL, *flags).runs]
    assert all(
        f"--nodes={n}\n" in script for n, script in zip((1, 2, 3, 4, 6), scripts, strict=True)
    )


def test_plan_prints_the_ladder_and_plots_it(exp, tmp_path):
    text = exp.text(*FULL, "--plot", tmp_path / "rates.svg").out
    assert "13,202,396,160" in text and "▁█" in text and "Stage OLMo-mix-0925" in text
    assert "olmo3-13B" in (tmp_path / "rates.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--multiple", 3], "Choose from: 0.5, 1, 2, 4"),
        (["--max-devices", 16], "olmo3-13B: This size needs at least 32 devices"),
        (["--max-size", "big"], "one of 190M, 370M"),
        (["--max-size", "1M"], "No rung is as small"),
    ],
)
def test_bad_options(exp, flags, message):
    assert message in exp(*FULL, *flags, code=2).err


def test_settling_tunes_both_optimizers_on_the_smallest_rung(exp):
    planned = exp("plan", "--settle")
    optimizers = [pf.Run.from_dict(run["spec"]).optimizer for run in planned.runs]
    assert [type(optimizer) for optimizer in optimizers] == [pf.AdamW] * 3 + [pf.Muon] * 3
    assert {run["spec"]["model"]["width"] for run in planned.runs} == {16}
    assert planned.json["artifacts"][-1]["most"]["nodes"] == 2 * 30 + 2 * 5
