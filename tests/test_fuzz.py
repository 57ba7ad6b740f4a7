"""The parsers that we wrote, on seeded nonsense: each gives a value, or a message for the user.

Each test mixes the nonsense with input whose meaning it knows, and counts both outcomes.
"""

import collections
import json
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pinfold as pf
from pinfold.analysis.scaling import rows
from pinfold.backends import BACKENDS, cluster_from, profile_of
from pinfold.backends.profiles import load_cluster
from pinfold.data.formats.records import RowRecord, read_records
from pinfold.data.formats.streams import is_unicode
from pinfold.data.sets.choices import _question_in
from pinfold.data.sets.pair_layouts import read_pair
from pinfold.nodes.train.spec.run import parse_overrides
from pinfold.preflight.fitting import fit
from pinfold.preflight.hardware import hardware_of
from support.tiny import tiny_run


def fuzz(check, *strategies, naming=""):
    """`check` asserts on what is accepted. Neither outcome may be rare."""
    outcomes = collections.Counter()

    @settings(max_examples=150, suppress_health_check=list(HealthCheck))
    @given(st.tuples(*strategies))
    def attempt(arguments):
        try:
            check(*arguments)
        except pf.InputError as error:
            assert naming in str(error) and str(error).endswith(".")
            outcomes["refused"] += 1
        else:
            outcomes["accepted"] += 1

    attempt()
    assert min(outcomes["accepted"], outcomes["refused"]) >= 10, outcomes


def sometimes(strategy, otherwise):
    return st.booleans().flatmap(lambda noisy: strategy if noisy else st.just(otherwise))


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


def test_overrides():
    def check(noise, seed, rate, spelling):
        known = [f"train.seed={seed}", f" Optimizer.LR ={rate:{spelling}}"]
        run = tiny_run().override(parse_overrides([*noise, *known]))
        assert (run.train.seed, run.optimizer.lr) == (seed, rate)
        assert pf.Run.from_dict(json.loads(json.dumps(run.to_dict(), allow_nan=False))) == run

    noise = st.lists(st.tuples(settings_of(pf.Run) | text, text).map("=".join), max_size=2)
    rates = st.sampled_from([0.5, 2.0, 3e-4])
    fuzz(check, sometimes(noise, []), st.integers(0, 2**32 - 1), rates, st.sampled_from("efg"))


toml_values = st.recursive(
    st.sampled_from(["true", "1", "0", "-1", "1.5", "inf", "nan", "9" * 30, "2026-01-01"])
    | text.map(json.dumps),
    lambda inner: inner.map("[{}]".format) | inner.map("{{ A = {} }}".format),
    max_leaves=2,
)


def test_profiles(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {})  # A profile's S3 settings go there.

    def check(backend, most, lines):
        known = [f"backend = '{backend}'", f"max_runs = {most}"]
        known += ["iris.cluster = 'c'"] * (backend == "iris")
        (tmp_path / "a.toml").write_text("\n".join([*known, *lines]))
        cluster = load_cluster(str(tmp_path / "a.toml"), tmp_path)
        assert (cluster.backend, cluster.max_runs) == (backend, most)
        assert cluster_from(json.loads(json.dumps(cluster.to_dict()))) == cluster
        assert fit(tiny_run(), hardware_of(cluster, tiny_run())).memory_gib > 0

    settings = st.one_of(*(settings_of(profile_of(name)) for name in BACKENDS))
    lines = st.lists(st.tuples(settings, toml_values).map(" = ".join), max_size=2)
    backends = st.sampled_from(["local", "slurm", "modal", "iris"])
    fuzz(check, backends, st.integers(1, 999), sometimes(lines, []))


def test_preference_rows():
    def check(noise, words, as_turns):
        prompt, chosen, rejected = (f"{n}{word}" for n, word in zip("pcr", words, strict=True))
        row = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        if as_turns:
            asked = {"role": "user", "content": row.pop("prompt")}
            row = {k: [asked, {"from": "gpt", "value": reply}] for k, reply in row.items()}
        pair = read_pair(RowRecord.of(row | noise, "row"))
        for turn in (*pair.prompt, *pair.chosen, *pair.rejected):
            assert is_unicode(turn["content"]) and turn["role"] in (*TURNS[:3], "tool")
        if not noise.keys() & {*row, "Chosen"}:
            assert any(prompt in turn["content"] for turn in pair.prompt)
            assert [pair.chosen[-1]["content"], pair.rejected[-1]["content"]] == [chosen, rejected]

    fuzz(check, sometimes(others, {}), st.tuples(text, text, text), st.booleans(), naming="row: ")


def test_task_rows():
    def check(noise, question, count, right, spelling):
        choices, right = [f"choice {n}" for n in range(count)], right % count
        answer = [right, str(right), "abcde"[right], choices[right]][spelling]
        row = {"question": question, "choices": choices, "answer": answer}
        found = _question_in(RowRecord.of(row | noise, "row"), None, set)[:3]
        assert 0 <= found[2] < len(found[1])
        if not noise.keys() & row.keys():
            assert found == (question.rstrip(), choices, right)

    noise = st.dictionaries(st.sampled_from(["choices", "answer", "label"]), values, max_size=2)
    fuzz(check, sometimes(noise, {}), text, st.integers(2, 5), st.integers(0, 4), st.integers(0, 3))


def test_json_rows(tmp_path):
    def check(noise, numbers, between, in_list):
        body = between.join(json.dumps({"b": n}) for n in numbers)
        (tmp_path / "a.json").write_text((f"[{body}]" if in_list else body) + noise)
        found = [one.fields for one in read_records(pf.Source(path=str(tmp_path / "a.json")))]
        assert found[: len(numbers)] == [{"b": n} for n in numbers]
        assert len(found) == len(numbers) + noise.count("}")

    noise = st.lists(st.sampled_from([*'[]{},:\n" 1', '{"a": 1}', '"a"', "\ufeff"])).map("".join)
    numbers, between = st.lists(st.integers()), st.sampled_from(["\n", ",", "\r\n\r\n"])
    fuzz(check, sometimes(noise, ""), numbers, between, st.booleans())


cells = st.text("0123456789.,e-kB' \"", max_size=9) | st.sampled_from(["1", "2,5", "nan", "1e999"])


def test_csv(tmp_path):
    def check(noise, separator, millions, loss):
        first = [f"{millions}M", str(20 * millions), f"{loss / 10_000:.4f}"]
        lines = map(separator.join, [["params", "tokens", "loss"], first, *noise])
        (tmp_path / "a.csv").write_text("\n".join(lines))
        read = rows.read_csv(str(tmp_path / "a.csv"))
        points = rows.points_in(read, {name: name for name in ("params", "tokens", "loss")})
        assert points[0] == (millions * 1e6, 20 * millions, loss / 10_000)
        assert all(0 < value < math.inf for point in points for value in point)

    noise = st.lists(st.lists(cells, min_size=3, max_size=4), max_size=3)
    counts = st.integers(1, 99_999)
    fuzz(check, sometimes(noise, []), st.sampled_from(",;\t"), counts, counts, naming="a.csv")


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
