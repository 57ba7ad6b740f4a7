import bz2
import gzip
import json
import lzma

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from pinfold import InputError, Source
from pinfold.data.formats import readers, streams
from pinfold.data.formats.records import read_records
from pinfold.data.sources import parts
from pinfold.data.sources.files import content_digest, list_files
from pinfold.store.location import Location

TEXTS = ["one two", "thrée\u2028four", "five"]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
CSV = "id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(TEXTS))
PLAIN = "\n".join(TEXTS) + "\n"


def read(path, **settings):
    source = Source(path=str(path), **settings)
    files = [(file, "") for file in list_files(source.path, format=source.format)]
    found = parts.parts_of(files, source.text_unit, splits=True)
    return [text for part in found for _, text in readers.read_documents(part, source)]


def arrow(columns, new=pa.ipc.new_stream):
    sink, table = pa.BufferOutputStream(), pa.table(columns)
    with new(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return sink.getvalue().to_pybytes()


def parquet(columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "plain.jsonl": JSONL.encode(),
        "a.jsonl.gz": gzip.compress(JSONL.encode()),
        "a.jsonl.zst": zstandard.compress(JSONL.encode()),
        "frames.jsonl.zst": b"".join(
            zstandard.compress(x) for x in JSONL.encode().splitlines(True)
        ),
        "unpacked-by-a-browser.jsonl.gz": JSONL.encode(),
        "UPPER.JSONL": JSONL.replace('"text"', '"Text"').encode(),
        "bom.jsonl": JSONL.encode("utf-8-sig"),
        "crlf-and-blanks.jsonl": ("\r\n \r\n" + JSONL.replace("\n", "\r\n\r\n")).encode(),
        "utf16.jsonl": JSONL.encode("utf-16"),
        "plain.txt": PLAIN.encode(),
        "no-last-newline.txt": PLAIN.strip().encode(),
        "cr.txt": PLAIN.replace("\n", "\r").encode("utf-8-sig"),
        "a.txt.gz": gzip.compress(PLAIN.encode()),
        "a.txt.bz2": bz2.compress(PLAIN.encode()),
        "a.jsonl.xz": lzma.compress(JSONL.encode()),
        "list.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
        "a.csv": CSV.encode(),
        "a.csv.gz": gzip.compress(CSV.encode()),
        "excel.csv": CSV.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        "typed.csv": CSV.replace(",", ", ").encode(),
        "hint.csv": f"sep=;\n{CSV.replace(',', ';')}".encode(),
        "title.csv": f"My corpus,\n,\n\n{CSV.replace('text', ' Text')},\n".encode(),
        "one-column.csv": f"My corpus\ntext\n{PLAIN}".encode(),
        "pandas.csv": pd.DataFrame({"text": TEXTS}).to_csv().encode(),
        "unicode.tsv": CSV.replace(",", "\t").encode("utf-16"),
        "stream.arrow": arrow({"id": [1, 2, 3], "text": TEXTS}),
        "file.feather": arrow({"text": TEXTS}, pa.ipc.new_file),
        "a.parquet": parquet({"id": [1, 2, 3], "text": TEXTS}),
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_way_of_saving_gives_the_same_documents(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == TEXTS


@pytest.mark.parametrize(
    ("unit", "documents"),
    [("line", ["a", "b", "c"]), ("paragraph", ["a\nb", "c"]), ("file", ["a\nb\n\n\nc"])],
)
def test_text_units(tmp_path, unit, documents):
    (tmp_path / "a.txt").write_bytes(b"\r\na\r\nb\r\n\r\n\r\nc\r\n\r\n")
    assert read(tmp_path / "a.txt", text_unit=unit) == documents


GOOD = b'{"text": "a"}\n\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + b'{"text": "b"\n', r"a.jsonl:3: this is not a whole JSON row"),
        ("a.jsonl", GOOD + b'{"text": null}\n', r"a.jsonl:3: 'text' must be text, not null"),
        ("a.jsonl", GOOD + b'{"body": "b"}\n', r"a.jsonl:3: there is no column 'text'.*body"),
        ("a.jsonl", GOOD + b'{"TEXT": "", "Text": ""}\n', r"a.jsonl:3: there is no column"),
        ("a.jsonl", GOOD + b'["b"]\n', r"a.jsonl:3: expected an object"),
        ("a.jsonl", GOOD + b'{"text": "\xe9"}\n', r"a.jsonl:3: this is not UTF-8"),
        ("a.jsonl", GOOD + b'{"text": "\\ud800"}\n', r"a.jsonl:3: .*surrogate"),
        ("a.jsonl", GOOD + b"[" * 100_000, r"a.jsonl:3: .*nested too deeply"),
        ("a.jsonl.gz", gzip.compress(GOOD * 999)[:-20], r"Cannot read .*a.jsonl.gz"),
        ("a.jsonl.zst", zstandard.compress(GOOD * 999)[:-3], r"Cannot read .*a.jsonl.zst"),
        ("a.parquet", parquet({"text": ["a", "b", None]}), r"a.parquet, row 3: .*not null"),
        ("a.parquet", parquet({"body": ["a"]}), r"no column 'text'.*body"),
        ("a.parquet", b"not parquet", r"Cannot read .*a.parquet"),
        ("a.dat", b"text\na\n", r"Cannot tell the format of .*a.dat.* the source's format"),
        ("a.txt.bz2", bz2.compress(GOOD * 999)[:-9], r"Cannot read .*a.txt.bz2"),
        ("a.txt.xz", lzma.compress(GOOD * 999)[:-9], r"Cannot read .*a.txt.xz"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', r"a.json:2: this is not a whole JSON row"),
        ("a.arrow", arrow({"text": ["a" * 99]})[:-40], r"Cannot read .*a.arrow"),
        ("a.csv", b"id,text\n1,a\n2,b, c\n", r"a.csv:3: this row has 3 cells"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,"c\n3,d\n', r"a.csv:4: this row cannot be read"),
        ("a.tsv", b'id\ttext\n1\t"Oh," he said\n', r"a.tsv:2: this row cannot be read"),
        ("a.csv", b"1,one\n2,two\n", r"no column 'text'.* needs a header"),
        ("a.csv", b",type,body\n0,text,hi\n1,image,a cat\n", r"no column 'text'.*body"),
        ("a.csv", b'a,b\n1,"x\ntext\ny"\n', r"no column 'text'"),
        ("a.tsv", b'id\ttext\n1\t"Late.\n2\tHe left.\n3\tNo."\n', r"a.tsv:2: .* look like rows"),
        ("a.csv", b"text,text\na,b\n", r"a.csv:1: two columns are named"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("unit", "content"), [("line", "a\n" + "b" * 99), ("file", "\n" + "b\n" * 9)]
)
def test_a_document_past_the_limit_is_refused(tmp_path, monkeypatch, unit, content):
    monkeypatch.setattr(streams, "MAX_DOCUMENT_CHARACTERS", 10)
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(InputError, match=r"a\.txt:2: .* at most 10 characters"):
        read(tmp_path / "a.txt", text_unit=unit)


def fill(folder):
    for name, text in {"b.txt": "2", "a.txt": "1", "in/c.txt": "3", "README.md": "no"}.items():
        (folder / name).write(text.encode())
    for litter in ("_SUCCESS", ".hidden/d.txt", "._a.txt"):
        (folder / litter).write(b"no")
    return folder


@pytest.mark.parametrize("where", ["disk", "file-url", "s3"])
def test_files_folders_and_globs(tmp_path, request, where):
    local = tmp_path / "_in [brackets]"
    url = (
        request.getfixturevalue("s3")
        if where == "s3"
        else "file://" * (where != "disk") + str(local)
    )
    fill(Location.parse(url))
    assert read(url) == ["1", "2", "3"]
    assert read(f"{url}/*.txt") == ["1", "2"]
    assert read(f"{url}/**/c.txt") == ["3"]
    assert read(f"{url}/b.txt") == ["2"]
    with pytest.raises(InputError, match="There is no data at"):
        read(f"{url}/missing.txt")
    elsewhere = fill(Location.parse(tmp_path / "elsewhere"))
    assert content_digest(Source(path=url)) == content_digest(Source(path=str(elsewhere)))
    Location.parse(f"{url}/a.txt").write(b"9")
    assert content_digest(Source(path=url)) != content_digest(Source(path=str(elsewhere)))


def test_data_that_no_longer_has_its_declared_digest_is_refused(tmp_path):
    fill(Location.parse(tmp_path))
    source = Source(path=str(tmp_path))
    source = source.replace(sha256=content_digest(source))
    (tmp_path / "a.txt").write_text("9")
    with pytest.raises(InputError, match="has changed"):
        content_digest(source)


def test_no_shard_is_left_out_in_silence(tmp_path):
    for name in ("_a.txt", "license.2020.txt", "manifest.txt"):
        (tmp_path / name).write_text(name)
    assert read(tmp_path) == ["_a.txt", "license.2020.txt", "manifest.txt"]
    (tmp_path / "b.txt").symlink_to("gone")
    for path in (tmp_path, tmp_path / "*.txt"):
        with pytest.raises(InputError, match=r"b\.txt is a link to a missing file"):
            read(path)


def test_a_format_is_said_where_the_name_does_not_say_it_or_says_another(tmp_path):
    for name in ("export", "export.txt"):
        (tmp_path / name).write_text(CSV)
        assert read(tmp_path / name, format="csv") == TEXTS


def test_a_folder_that_datasets_saved_is_read_without_its_cache(tmp_path):
    import datasets

    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "other"})
    assert list(tmp_path.glob("cache-*.arrow")) and read(tmp_path) == TEXTS


MANY = [f"line {number} {'é' * (number % 40)}" for number in range(300)]
MANY_ROWS = [{"text": text} for text in MANY]


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "a.jsonl": "".join(f"{json.dumps(row)}\r\n" for row in MANY_ROWS).encode("utf-8-sig"),
        "a.txt": "\n".join(MANY).encode(),
        "a.parquet": parquet({"text": MANY}),
        "list.json": json.dumps(MANY_ROWS, indent=1).encode(),
        "utf16.txt": "\n".join(MANY).encode("utf-16"),
        "cr.txt": "\r".join(MANY).encode(),
        "packed.txt": gzip.compress("\n".join(MANY).encode(), 0),
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("size", [17, 1000])
def test_the_parts_of_a_large_file_hold_each_row_once(tmp_path, monkeypatch, name, content, size):
    monkeypatch.setattr(parts, "PART_BYTES", size * (20 if name == "a.parquet" else 1))
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == MANY


@pytest.mark.parametrize("line", [2, 150, 151, 152, 300])
def test_a_bad_row_of_a_later_part_has_its_line_in_the_file(tmp_path, monkeypatch, line):
    monkeypatch.setattr(parts, "PART_BYTES", 100)
    rows = [{"text": None if number == line else "ten bytes"} for number in range(1, 301)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(InputError, match=rf"a\.jsonl:{line}: 'text' must be text"):
        read(tmp_path / "a.jsonl")


def test_pairs_and_tasks_come_out_of_a_table_as_they_went_in(tmp_path):
    turns = [{"role": "user", "content": "It's\n[1, 2]"}]
    rows = [{"prompt": turns, "chosen": "[1, 2]", "choices": ["a", "b, c"]}]
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv")
    pd.DataFrame(rows).map(lambda v: v if isinstance(v, str) else json.dumps(v)).to_csv(
        tmp_path / "a.tsv", sep="\t", index=False
    )
    (tmp_path / "a.arrow").write_bytes(arrow(pa.Table.from_pylist(rows)))
    for name in ("a.csv", "a.tsv", "a.arrow"):
        assert [one.fields for one in read_records(Source(path=str(tmp_path / name)))] == rows
    (tmp_path / "numpy.csv").write_text("question,choices\nq,['a' 'b']\n")
    with pytest.raises(InputError, match=r"numpy\.csv:2: 'choices' looks like a list"):
        list(read_records(Source(path=str(tmp_path / "numpy.csv"))))


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("a.tsv", "line\nOh, hi\nWell, no\n", [{"line": "Oh, hi"}, {"line": "Well, no"}]),
        ("a.csv", "line\na;b\nc;d\n", [{"line": "a;b"}, {"line": "c;d"}]),
        ("a.csv", "Results\n\na,b\n1,2\n", [{"a": "1", "b": "2"}]),
        ("a.csv", "Results;\na;b\n1,5;2\n", [{"a": "1,5", "b": "2"}]),
    ],
)
def test_a_header_is_found_with_no_name_to_go_by(tmp_path, name, content, rows):
    (tmp_path / name).write_text(content)
    source, (file,) = Source(path=str(tmp_path)), list_files(str(tmp_path))
    assert [row for _, row in readers.read_rows(parts.Part(file), source)] == rows
