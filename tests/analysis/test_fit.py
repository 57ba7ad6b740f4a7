import numpy as np
import pytest

from benchmarks import fit as published
from pinfold import InputError
from pinfold.analysis.scaling import law, rows
from pinfold.analysis.tables import as_csv
from support.repos import pinfold

TRUE = published.PUBLISHED
GRID = [(n, n * r, TRUE.loss(n, n * r)) for n in (1e7, 3e7, 1e8, 1e9) for r in (5, 20, 80)]
COLUMNS = {name: name for name in law.Point._fields}


def test_the_command_recovers_a_law_and_what_follows_from_it(tmp_path):
    lines = [f"{n:.0f},{d:.0f},{loss},a" for n, d, loss in GRID]
    (tmp_path / "runs.csv").write_text("\n".join(["params,tokens,loss,set", *lines, "x,y,z,b"]))
    flags = ["--where", "set=A", "--predict", "7B:1e12", "--budget", "1e22", "--plot", "fit.png"]
    found = pinfold(tmp_path, "fit", "runs.csv", *flags).json
    assert [found[name] for name in TRUE._fields] == pytest.approx(list(TRUE), rel=1e-4)
    assert found["prediction"]["loss"] == pytest.approx(TRUE.loss(7e9, 1e12), rel=1e-5)
    sizes = np.geomspace(1e8, 1e11, 10_000)
    best = sizes[np.argmin(TRUE.loss(sizes, 1e22 / 6 / sizes))]
    assert found["budget"]["params"] == pytest.approx(best, rel=1e-3)
    assert found["left_out"]["params"] == 1e9 and abs(found["left_out"]["error"]) < 1e-5
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
    few = pinfold(tmp_path, "fit", "runs.csv", "--where", "set!=b", "--where", "params<50M", code=2)
    assert list(few.json) == ["error"] and "2 different sizes" in few.err


@pytest.mark.parametrize("count", [15, 60])
def test_no_start_of_the_published_procedure_does_better(count):
    points = published.drawn(count, seed=count)
    ours, theirs = published.costs(points, law.fit(points, resamples=0).law, published.GRID[::47])
    assert ours <= theirs * (1 + 1e-6)


def test_an_interval_holds_the_truth_and_is_that_of_fitting_each_resample_afresh():
    points = published.drawn(80)
    low, high = law.fit(points, resamples=1000).interval(lambda one: one.alpha)
    picks = np.random.default_rng(1).integers(80, size=(20, 80))
    afresh = [law.fit([points[n] for n in pick], resamples=0).law.alpha for pick in picks]
    assert low < TRUE.alpha < high and (high - low) / 4 == pytest.approx(np.std(afresh), rel=0.4)


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (GRID[:5] * 3, "5 different points"),
        (
            [(n, d, TRUE.loss(n, d)) for n in (1e7, 1e8, 1e9) for d in (1e9, 1e10)],
            "2 different token",
        ),
        ([(n, 20 * n, TRUE.loss(n, 20 * n)) for n in np.geomspace(1e7, 1e9, 8)], "told apart"),
        ([(n, d, 3.0) for n, d, _ in GRID], "does not fall"),
        ([(n, d, 10 - loss) for n, d, loss in GRID], "does not fall"),
        ([(n, d, TRUE.loss(1e8, d)) for n, d, _ in GRID], "does not fall with size"),
    ],
)
def test_points_that_cannot_determine_the_law_get_no_numbers(points, message):
    with pytest.raises(InputError, match=message):
        law.fit(points)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff\r\n Params , TOKENS,Loss,\r\n\r\n1500000, 2.5e9,3.125,\r\n,,,\r\n".encode(),
        b"sep=;\nparams;tokens;loss\n1.500.000;2,5E+09;3,125",
        'params\ttokens\tloss\n"1,500,000"\t2.5B\t3.125'.encode("utf-16"),
        "name,params,tokens,loss\ncafé,1.5M,2_500_000_000,3.125".encode("cp1252"),
    ],
)
def test_a_csv_as_people_save_it(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content)
    assert rows.points_in(rows.read_csv(str(tmp_path / "a.csv")), COLUMNS) == [
        (1.5e6, 2.5e9, 3.125)
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rows"),
        ("params,tokens,val_loss\n1,2,3", "Did you mean 'val_loss'"),
        ("params,tokens,loss\n1,2,3\n\n1,2,nan", r"a.csv:4: loss is 'nan'"),
        ("params,tokens,loss\n1,2", "loss is ''"),
        ("params,tokens,loss\n1,2,3,5", "4 cells"),
        ("params,tokens,loss,Loss\n1,2,3,4", "is there twice"),
        ("params,tokens,loss\n0,2,3", "above 0"),
        ("params;tokens;loss\n1;2;3,512\n1;2;3.412", "Use one decimal mark"),
        ("params;tokens;loss\n125.000;2;3", "may group thousands"),
        ("run,params,tokens,loss\na,1,2,3\nTotal,1,2,3", "a.csv:3 sums up"),
        ("4,5,6\nparams,tokens,loss\n1,2,3", "above the column names"),
    ],
)
def test_a_bad_csv_is_named(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        rows.points_in(rows.read_csv(str(tmp_path / "a.csv")), COLUMNS)


def test_a_column_has_one_way_to_group_thousands(tmp_path):
    def sizes(*cells):
        lines = "".join(f"{cell};1;3\n" for cell in cells)
        (tmp_path / "a.csv").write_text(f"params;tokens;loss\n{lines}")
        return [p.params for p in rows.points_in(rows.read_csv(str(tmp_path / "a.csv")), COLUMNS)]

    assert sizes("125.000", "1.250.000") == sizes("125,000", "1,250k") == [125e3, 125e4]
    assert sizes("1.125", "0.5", "2.500M") == [1.125, 0.5, 2.5e6]


def test_rows_before_a_decay_are_left_out_however_that_is_said():
    said = ["FALSE", "0", "no", "True", "1", "", None]
    kept = rows.after_decay([{"decayed": word, rows.PLACE: "here"} for word in said])
    assert [row["decayed"] for row in kept] == said[3:]
    with pytest.raises(InputError, match="here: decayed must be true or false"):
        rows.after_decay([{"decayed": "FALSCH", rows.PLACE: "here"}])


def test_text_in_a_csv_stays_text():
    assert as_csv([{"a": "=1+1", "b": -1.5}, {"c": "x,y"}]) == 'a,b,c\n\'=1+1,-1.5,\n,,"x,y"\n'


@pytest.mark.parametrize(
    "title",
    [
        "Scaling runs,,\n,,\n",
        'He said "no\n\n',
        "sep=;\n",
        "Loss by params, tokens; 2026\n# a;b;c;d\n",
    ],
)
@pytest.mark.parametrize("separator", ",;\t")
def test_a_title_above_the_header_changes_nothing(tmp_path, title, separator):
    table = "Name,Params,Tokens,Loss\na,10,200,3.5\n".replace(",", separator)
    (tmp_path / "a.csv").write_text(title + table)
    read = rows.read_csv(str(tmp_path / "a.csv"))
    assert rows.points_in(read, COLUMNS) == [(10, 200, 3.5)]
    assert read[0][rows.PLACE].endswith(f":{title.count(chr(10)) + 2}")


def test_a_point_that_may_group_thousands_is_refused_in_any_column_of_counts(tmp_path):
    (tmp_path / "a.csv").write_text("n,d,steps,c4\n125.000,9,2.000,3.125\n350.000,9,4.000,2.250\n")
    read = rows.read_csv(str(tmp_path / "a.csv"), ["n", "d", "c4"])
    with pytest.raises(InputError, match=r"the point in n 125\.000 may group"):
        rows.points_in(read, {"params": "n", "tokens": "d", "loss": "c4"})
    with pytest.raises(InputError, match=r"the point in steps 2\.000 may group"):
        rows.select(read, ["steps>1000"], "c4")
    assert rows.select(read, ["c4<3"], "c4") == read[1:]
