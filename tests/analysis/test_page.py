"""The report, in real Chromium."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pinfold as pf
from pinfold.analysis.curves import BUCKETS, extremes
from pinfold.store.location import Location
from support.launching import record
from support.repos import pinfold

HOSTILE = "=1|</script><img src=x onerror=alert(1)><b>x</b> %{y}"


@pytest.fixture(scope="module")
def store(tmp_path_factory, trained_once):
    """Copies of a real record: two rates by two seeds, one that diverged, and one still going."""
    folder, real = tmp_path_factory.mktemp("report") / "runs", trained_once("numpy").outcome.run
    for number, (lr, seed) in enumerate(
        [(1e-3, 0), (1e-3, 1), (1e-2, 0), (1e-2, 1), (1, 0), (2, 0)]
    ):
        stored, path = record(real["path"]), folder / f"{number:016x}"
        losses = 2 + number / 10 + np.exp(-np.arange(20_000) / 3000)
        losses[12_344] += 7 * (number == 0)
        rows = [{"step": step, "train/loss": loss} for step, loss in enumerate(losses.tolist(), 1)]
        stored["spec"]["optimizer"]["lr"], stored["spec"]["train"]["seed"] = lr, seed
        stored["final"] |= rows[-1] | {"eval/loss": 12.0 - number}
        stored["name"] = HOSTILE if number == 1 else f"run{number}"
        stored["state"] = {4: "diverged", 5: "running"}.get(number, "done")
        stored["attempts"] += [stored["attempts"][0] | {"start_step": 500}] * (number == 2)
        del stored["sha256"], stored["curve"]  # They are of the real run.
        path.mkdir(parents=True)
        (path / "record.json").write_text(json.dumps(stored))
        unfinished = '{"step": 20' * (number == 5)
        (path / "metrics.jsonl").write_text(
            "".join(json.dumps(r) + "\n" for r in rows) + unfinished
        )
    return folder


@pytest.mark.system
def test_the_page(store, browser):
    from selenium.webdriver import ActionChains

    browser.get(Path(pinfold(store.parent, "report").json["output"]).as_uri())

    def texts(selector):
        return [one.text for one in browser.find_elements("css selector", selector)]

    def of_plot(number, expression):
        return browser.execute_script(
            f"return document.querySelectorAll('.plot')[{number}].{expression}"
        )

    assert texts("#runs th")[7:] == ["optimizer.lr", "train.seed"]
    assert HOSTILE in texts("#runs td") and not browser.find_elements("css selector", "img, b")
    assert "uv run pinfold reproduce runs/0000000000000003" in texts("#pins code")
    for wanted in (["7", "8", "9", "10", "11", "12"], ["12", "11", "10", "9", "8", "7"]):
        browser.find_element("xpath", "//button[text()='eval/loss']").click()
        assert texts("#runs td:nth-child(6)") == wanted

    traces = {one["name"]: one for one in of_plot(0, "data")}
    spiky = traces["run0"]
    assert len(spiky["x"]) <= 2 * BUCKETS + 2 and spiky["x"][np.argmax(spiky["y"])] == 12_345
    assert (traces["resumed"]["x"], traces["diverged"]["x"]) == ([500], [20_000])
    assert traces["run5"]["x"][-1] == 20_000
    means = next(
        f for f in browser.execute_script("return figures") if "optimizer.lr" in f["title"]
    )
    assert means["data"][0]["y"] == [11.5, 9.5]

    browser.execute_script(
        "const plot = document.querySelector('.plot');"
        "Plotly.Fx.hover(plot, [{curveNumber: 0, pointNumber: 9}]);"
    )
    assert HOSTILE in browser.find_element("css selector", ".hovertext").get_attribute(
        "textContent"
    )
    area = browser.find_element("css selector", ".nsewdrag")
    ActionChains(browser).drag_and_drop_by_offset(area, 100, 60).perform()
    assert of_plot(0, "layout.xaxis.range")[0] > 5000
    browser.find_element("css selector", "input").click()
    assert of_plot(0, "layout.yaxis.type") == "log"
    assert browser.get_log("browser") == []


def test_the_same_table_as_csv_markdown_and_a_frame_and_from_s3(store, tmp_path, s3):
    for file in store.rglob("*.json*"):
        (Location.parse(s3) / str(file.relative_to(store))).upload(file)
    pinfold(tmp_path, "report", s3, "--output", "a.csv")
    pinfold(tmp_path, "report", store, "--output", "a.md")
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert rows[0]["name"] == f"'{HOSTILE}" and [row["state"] for row in rows][-2:] == [
        "diverged",
        "stopped",
    ]
    lines = (tmp_path / "a.md").read_text().splitlines()
    assert lines[0] == f"| {' | '.join(rows[0])} |" and r"=1\|\</script\>" in lines[2]
    frame = pf.load_runs(store)
    assert frame.groupby("optimizer.lr")["eval/loss"].mean()[1e-3] == 11.5
    assert frame["model.layers"].tolist() == [2] * 6


def test_a_damaged_run_is_named_and_the_others_are_shown(store, tmp_path):
    copy = shutil.copytree(store, tmp_path / "runs")
    (copy / f"{0:016x}/record.json").write_text("{")
    (copy / f"{2:016x}/metrics.jsonl").write_text("nonsense\n")
    assert len(pinfold(tmp_path, "report").json["table"]) == 6
    assert (tmp_path / "report.html").read_text().count("is damaged") == 2
    assert "one of: .html" in pinfold(tmp_path, "report", "--output", "a.txt", code=2).err
    assert "holds no run" in pinfold(tmp_path, "report", "elsewhere", code=2).err


def test_the_launcher_reports_its_own_runs(finished, experiment, tmp_path):
    assert finished("report", "--output", tmp_path / "a.svg").run["state"] == "done"
    assert "tiny-lr1e-2" in (tmp_path / "a.svg").read_text()
    assert "have not started" in experiment("report", code=2).err


@given(st.integers(1, 30_000), st.integers(0, 2**32 - 1))
def test_no_spike_or_dip_is_lost(length, seed):
    values = np.random.default_rng(seed).normal(size=length)
    kept = extremes(values)
    assert {0, length - 1, values.argmax(), values.argmin()} <= set(kept.tolist())
    assert len(kept) <= 2 * BUCKETS + 2 and kept[-1] < length
