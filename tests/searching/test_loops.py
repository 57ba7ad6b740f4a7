"""`pf.Loop`, whose rounds an experiment decides."""

import pytest

from support.launching import is_alive, record, wait_for
from support.pipeline import nodes, pipeline, rewrite
from support.surfaces import attempts_in, surface

LOOPS = """\
import random

import pinfold as pf


def ladder(base, widths: list[int]):
    rate = 2e-3
    for width in widths:
        rung = base.override({"options.width": width})
        axes = {"options.rate": pf.Geometric(start=rate)}
        found = yield pf.search(rung, axes, "loss", name=f"width{width}", max_runs=5)
        rate = found.node.options["rate"]
    return found


def stages(base):
    run = base
    for stage in range(3):
        [result] = yield [run]
        assert "eval/loss" in result.final and not any("throughput" in n for n in result.final)
        run = base.override({"name": f"stage{stage}", "train.init": pf.Init(run=result.node)})
    return run


def endless(base):
    for n in range(1, 10**9):
        yield base.override({"name": f"n{n}", "options.size": n})


def idle(base):
    while True:
        yield []


def lucky(base):
    yield base.override({"options.shift": random.random()})


def unnamed(base):
    for size in (1, 2):
        yield base.override({"options.size": size})


def broken(base):
    result = yield base
    result.final["accurate"]


def nested(base, depth: int = 0):
    given = {"nodes": {"base": base}, "options": {"depth": depth + 1}}
    yield pf.Loop(name=f"d{depth}", function="loops:nested", max_nodes=3, **given)


def cyclic(base):
    yield base.override({"inputs.own": "node://loop"})


def wordy(base):
    yield "base"


def plain(base):
    return base


def silent(base):
    yield base
"""


def loop_of(function, limit=3):
    given = f'function="loops:{function}", nodes={{"base": bowl()}}, max_nodes={limit}'
    return f'pf.Loop(name="loop", {given})'


def with_loops(experiment):
    (experiment.folder / "loops.py").write_text(LOOPS)
    return experiment


def test_each_rung_of_a_ladder_starts_at_the_last_ones_optimum(tmp_path):
    body = """
        given = {"nodes": {"base": bowl()}, "options": {"widths": [4, 5]}}
        ladder = pf.Loop(name="ladder", function="loops:ladder", max_nodes=10, **given)
        return [made("read", "count", {"text": ladder / "rate.txt"})]
    """
    experiment = with_loops(surface(tmp_path, body))
    planned = nodes(experiment("plan"))
    assert planned["ladder"]["most"]["nodes"] == 10 and "width5" not in planned
    launcher = experiment("--detach").json["launcher"]["pid"]
    (tmp_path / "loops.py").write_text("edited while the launcher works")
    wait_for(lambda: not is_alive(launcher))
    before = attempts_in(tmp_path / "runs")
    made = nodes(with_loops(experiment)())
    assert attempts_in(tmp_path / "runs") == before and len(before) == 5 + 3 + 1
    assert made["width5"]["grown"] == ["width5-rate8e-3", "width5-rate4e-3", "width5-rate1.6e-2"]
    assert (made["ladder"]["winner"], made["ladder"]["rounds"]) == ("width5-rate8e-3", 2)
    needs = record(made["read"]["path"].removesuffix("/out"))["needs"]
    assert [need["id"] for need in needs.values()] == [made["width5"]["winner_id"]]


def test_runs_of_a_loop_take_the_overrides_and_read_each_other(tmp_path):
    body = 'return pf.Loop(name="l", function="loops:stages", nodes={"base": tiny}, max_nodes=4)'
    runs = with_loops(pipeline(tmp_path, body))("--set", "train.steps=2", "--suffix", "x").runs
    assert [(run["steps"], run["state"]) for run in runs] == [(2, "done")] * len(runs)
    assert len({run["id"] for run in runs}) == len(runs) == 4
    assert record(runs[-1]["path"])["lineage"]["id"] == runs[-2]["id"]


def test_a_loop_stops_at_its_limit_and_goes_on_when_that_is_raised(tmp_path):
    body = f"return {loop_of('endless', 'times')}"
    experiment = with_loops(surface(tmp_path, body))
    stopped = nodes(experiment("--times", 2, code=1))["loop"]
    assert "stopped at its limit: round 3 could bring it to 3 nodes" in stopped["message"]
    assert nodes(experiment("status", "--times", 2))["loop"]["message"] == stopped["message"]
    experiment("--times", 3, code=1)
    assert list(attempts_in(tmp_path / "runs").values()) == [1] * 3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("idle", "limit of 10,000 rounds"),
        ("lucky", "asked for other nodes when round 1 was repeated"),
        ("unnamed", "asks for a node named base, and another node has that name"),
        ("broken", "loop failed at loops.py:"),
        ("nested", "is nested in over 9 loops"),
        ("cyclic", "cycle"),
        ("wordy", "must yield a node or a list of nodes, not 'base'"),
        ("plain", "must be a generator"),
        ("absent", "loops.py has no function 'absent'"),
    ],
)
def test_a_faulty_loop_is_named(tmp_path, function, message):
    body = f"return {loop_of(function)}"
    outcome = with_loops(surface(tmp_path, body))(code=None)
    assert outcome.code in (1, 2) and message in outcome.err


def test_a_loop_that_returns_nothing_cannot_be_read(tmp_path):
    loop = loop_of("silent")
    experiment = with_loops(surface(tmp_path, f"return {loop}"))
    assert nodes(experiment())["loop"]["state"] == "done"
    rewrite(experiment, f'return made("read", "count", {{"text": {loop}}})')
    assert "read reads loop, which stands for no node" in experiment(code=2).err
