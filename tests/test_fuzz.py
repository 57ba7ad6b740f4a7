"""The parsers that we wrote, on seeded nonsense: each gives a value, or a message for the user."""

import contextlib
import json
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pinfold as pf
from pinfold.data import tasks
from pinfold.data.layouts import read_pair
from pinfold.data.readers import is_unicode
from pinfold.data.records import Record, read_records
from pinfold.dispatch.profiles import load_cluster
from pinfold.preflight.fitting import fit
from pinfold.preflight.hardware import hardware_of
from pinfold.report.scaling import rows
from pinfold.spec.cluster import Cluster
from pinfold.spec.run import parse_overrides
from support.tiny import tiny_run

fuzzed = settings(max_examples=150, suppress_health_check=list(HealthCheck))
refused = contextlib.suppress(pf.InputError)
ODD = ["", " ", "0", "1", "-1", "2", "0.5", "1e400", "nan", "9" * 5000, "none", "true", "\u0663"]
ODD += [
    "\0",
    "\ud800",
    "a,b",
    "s3://b/k",
    "~no-one/x",
    "H100:8",
    "v5p-8",
    "olmo3",
    "wsds",
    "custom",
]
text = st.sampled_from(ODD) | st.text(max_size=6)
FIELDS = "chosen rejected prompt input system history messages role content from value text label "
FIELDS += "question choices answer Chosen"
TURNS = ["user", "assistant", "system", "Human: a\n\nAssistant: b", "\n\nAssistant:", "Human:", "A"]
values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | st.sampled_from(TURNS) | text,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(FIELDS.split()), inner, max_size=3)
    ),
    max_leaves=8,
)
turns = st.lists(st.fixed_dictionaries({"role": st.sampled_from(TURNS[:3]), "content": values}))
others = st.dictionaries(st.sampled_from(FIELDS.split()), values | turns, max_size=3)


def settings_of(spec):
    leaves = [path.replace("NAME", "a") for path in spec.paths()]
    return st.sampled_from(sorted({*leaves, *(path.rpartition(".")[0] for path in leaves)} - {""}))


@fuzzed
@given(st.lists(st.tuples(settings_of(pf.Run) | text, text).map("=".join), max_size=3))
def test_overrides(assignments):
    with refused:
        run = tiny_run().override(parse_overrides(assignments))
        assert pf.Run.from_dict(json.loads(json.dumps(run.to_dict(), allow_nan=False))) == run


toml_values = st.recursive(
    st.sampled_from(["true", "1", "0", "-1", "1.5", "inf", "nan", "9" * 30, "2026-01-01"])
    | text.map(json.dumps),
    lambda inner: inner.map("[{}]".format) | inner.map("{{ A = {} }}".format),
    max_leaves=2,
)


@fuzzed
@given(
    backend=st.sampled_from(["'local'", "'slurm'", "'modal'", "'iris'\niris.cluster = 'c'"]),
    lines=st.lists(st.tuples(settings_of(Cluster), toml_values).map(" = ".join), max_size=2),
)
def test_profiles(tmp_path, monkeypatch, backend, lines):
    monkeypatch.setattr("os.environ", {})  # A profile's S3 settings go there.
    (tmp_path / "a.toml").write_text("\n".join([f"backend = {backend}", *lines]))
    with refused:
        cluster = load_cluster(str(tmp_path / "a.toml"), tmp_path)
        assert Cluster.from_dict(json.loads(json.dumps(cluster.to_dict()))) == cluster
        assert fit(tiny_run(), hardware_of(cluster, tiny_run())).memory_gib > 0


@fuzzed
@given(others, values | turns, values | turns)
def test_preference_rows(fields, chosen, rejected):
    with refused:
        pair = read_pair(Record.of(fields | {"chosen": chosen, "rejected": rejected}, "row"))
        for turn in (*pair.prompt, *pair.chosen, *pair.rejected):
            assert is_unicode(turn["content"]) and turn["role"] in (*TURNS[:3], "tool")


@fuzzed
@given(text, st.lists(text, min_size=2) | values, values)
def test_task_rows(question, choices, answer):
    with refused:
        row = {"question": question, "choices": choices, "answer": answer}
        _, texts, number = tasks._read(Record.of(row, "row"))
        assert 0 <= number < len(texts)


@fuzzed
@given(st.lists(st.sampled_from([*'[]{},:\n" 1', '{"a": 1}', '"a"', "\ufeff"])).map("".join))
def test_json_rows(tmp_path, content):
    (tmp_path / "a.json").write_text(content)
    with refused:
        assert len(list(read_records(str(tmp_path / "a.json")))) <= content.count("}")


cells = st.text("0123456789.,e-kB' \"", max_size=9) | st.sampled_from(["1", "2,5", "nan", "1e999"])


@fuzzed
@given(
    st.lists(st.lists(cells, min_size=3, max_size=4), max_size=3), st.sampled_from(",;\t"), cells
)
def test_csv(tmp_path, table, separator, bound):
    lines = map(separator.join, [["params", "tokens", "loss"], *table])
    (tmp_path / "a.csv").write_text("\n".join(lines))
    with refused:
        chosen = rows.select(rows.read_csv(str(tmp_path / "a.csv")), [f"loss!={bound}"])
        points = rows.points_in(chosen, {name: name for name in ("params", "tokens", "loss")})
        assert all(0 < value < math.inf for point in points for value in point)


@pytest.mark.parametrize(
    ("line", "message"), [("mfu = 1e-320", "at least"), ('s3.region = "\\u0000"', "NUL")]
)
def test_profiles_that_once_got_through(tmp_path, line, message):
    (tmp_path / "a.toml").write_text(line)
    with pytest.raises(pf.InputError, match=message):
        load_cluster(str(tmp_path / "a.toml"), tmp_path)


def test_the_home_of_nobody_is_no_profile(tmp_path):
    with pytest.raises(pf.InputError, match="no cluster profile"):
        load_cluster("~no-one/x", tmp_path)
