"""Maps over Arrow batches, and maps with several outputs."""

import datetime
import decimal
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pinfold.nodes.map.work.frames import Framer, frames_in
from pinfold.store.location import Location
from support.launching import record
from support.pipeline import nodes, pipeline, rewrite

FUNCTIONS = """\
import pyarrow as pa
import pyarrow.compute as pc


def same(batches):
    yield from batches


def by_parity(batches):
    for batch in batches:
        is_odd = pc.equal(pc.bit_wise_and(batch["id"], 1), 1)
        yield "odd", batch.filter(is_odd)
        yield "even", pa.table({"id": batch.filter(pc.invert(is_odd))["id"]})


def route(rows):
    for row in rows:
        yield "long" if len(row["text"]) > 3 else "short", row


def wrong(batches, how: str):
    for batch in batches:
        first = batch["id"][0].as_py()
        if how == "types":
            yield pa.table({"x": [first] if first else ["none"]})
        elif first:
            yield {"rows": batch.to_pylist()[0], "raises": None}[how] or 1 / 0
"""


def table(first, count):
    ids = range(first, first + count)
    atom = pa.struct([("name", pa.string()), ("xyz", pa.list_(pa.float32(), 3))])
    return pa.table(
        {
            "id": pa.array(ids, pa.uint32()),
            "atoms": pa.array(
                [[{"name": "CA", "xyz": [n, 0.5, 0]}] * (n % 3) for n in ids], pa.list_(atom)
            ),
            "tags": pa.array(
                [[("k", n)] if n % 2 else None for n in ids], pa.map_(pa.string(), pa.int16())
            ),
            "at": pa.array(
                [datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)] * count,
                pa.timestamp("ns", "Asia/Tokyo"),
            ),
            "price": pa.array([decimal.Decimal("0.10")] * count, pa.decimal128(9, 2)),
            "raw": pa.array([b"\xff\0"] * count, pa.binary()),
            "kind": pa.array(["a"] * count, pa.dictionary(pa.int32(), pa.string())),
            "big": pa.array([2**63 + 1] * count, pa.uint64()),
        }
    )


@pytest.fixture
def experiment(tmp_path):
    made = pipeline(tmp_path / "exp")
    (made.folder / "mine.py").write_text(FUNCTIONS)
    (made.folder / "raw").mkdir()
    for name, first, count in (("a", 0, 3000), ("b", 3001, 1), ("c", 0, 0)):
        pq.write_table(table(first, count), made.folder / f"raw/{name}.parquet", row_group_size=500)
    return made


def mapping(experiment, function, **settings):
    settings = {"source": "raw", "batches": True} | settings
    rewrite(experiment, f"return pf.Map(name='made', function='mine:{function}', **{settings})")


def test_types_and_nested_columns_come_through_however_the_files_are_split(experiment):
    for settings in ({}, {"split": True, "part_bytes": 8000}):
        mapping(experiment, "same", **settings)
        made = nodes(experiment())["made"]
        assert made["final"] == {"rows_read": 3001, "rows": 3001}
        for file in (experiment.folder / "raw").iterdir():
            assert pq.read_table(Path(made["path"], file.name)).equals(pq.read_table(file))


def test_each_output_is_a_folder_with_one_schema_and_the_same_bytes_on_any_workers(experiment):
    mapping(experiment, "by_parity", outputs=["odd", "even", "none"])
    made = nodes(experiment())["made"]
    counts = {"rows/odd": 1501, "rows/even": 1500, "rows/none": 0}
    assert made["final"] == {"rows_read": 3001, "rows": 3001, **counts}
    out = Path(made["path"])
    assert pq.read_table(out / "even")["id"].to_pylist() == list(range(0, 3000, 2))
    assert pq.read_schema(out / "even/b.parquet").names == ["id"]
    assert pq.read_table(out / "odd/b.parquet").to_pylist() == table(3001, 1).to_pylist()
    other = nodes(experiment("--store", "other", "--map-workers", 1))["made"]
    hashes = [
        {name: file["sha256"] for name, file in record(Path(node["path"]).parent)["files"].items()}
        for node in (made, other)
    ]
    assert hashes[0] == hashes[1] and len(hashes[0]) == 9


def test_tables_on_s3(experiment, s3):
    mapping(experiment, "by_parity", outputs=["odd", "even"])
    with Location.parse(nodes(experiment("--store", s3))["made"]["path"]).fetched() as out:
        assert pq.read_table(out / "even")["id"].to_pylist() == list(range(0, 3000, 2))


def test_rows_go_to_several_outputs_and_json_becomes_parquet(experiment):
    rows = [{"text": "ab", "n": 1}, {"text": "abcd", "n": 2.5, "more": {"x": [1]}}]
    (experiment.folder / "rows.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
    body = """
        routed = pf.Map(name="routed", function="mine:route", source="rows.jsonl", outputs=["short", "long"])
        return pf.Map(name="typed", function="mine:same", source=routed / "long", batches=True)
    """  # noqa: E501
    rewrite(experiment, body)
    made = nodes(experiment())
    assert json.loads(Path(made["routed"]["path"], "short/rows.jsonl").read_text()) == rows[0]
    assert pq.read_table(made["typed"]["path"]).to_pylist() == rows[1:]
    rewrite(experiment, body.replace(' / "long"', ""))
    assert "would mix all the outputs of routed" in experiment(code=2).err
    mapping(experiment, "same", source="rows.jsonl")
    typed = pq.read_table(nodes(experiment())["made"]["path"]).to_pylist()
    assert typed == [rows[0] | {"more": None}, rows[1]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"how": "raises"}}, "a.parquet, row 501: mine.py, line 27: ZeroDivisionError"),
        ({"options": {"how": "rows"}}, "yields pyarrow's RecordBatch or Table, not a dict"),
        ({"options": {"how": "types"}}, "The batches of made do not fit one table"),
        ({"options": {"how": "types"}, "outputs": ["x"]}, "must yield pairs"),
    ],
)
def test_a_fault_is_named(experiment, settings, message):
    mapping(experiment, "wrong", source="raw/a.parquet", **settings)
    assert message in nodes(experiment(code=1))["made"]["message"]


def test_frames_are_read_back_wherever_their_bytes_are_cut():
    items = [("b", {"n": 1}), ("a", {"text": "x" * 30}), ("b", {})]
    written = b"".join(Framer(["a", "b"], False).frames(items))
    for size in range(1, len(written) + 1):
        chunks = [written[start : start + size] for start in range(0, len(written), size)]
        assert [("ab"[n], json.loads(line)) for n, line in frames_in(chunks)] == items
