import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from pinfold import InputError, Source
from pinfold.data import readers
from pinfold.data.files import content_digest, list_files
from pinfold.store.location import Location

TEXTS = ["one two", "thrée\u2028four", "five"]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
PLAIN = "\n".join(TEXTS) + "\n"


def read(path, **settings):
    source = Source(path=str(path), **settings)
    return [
        d.text for file in list_files(source.path) for d in readers.read_documents(file, source)
    ]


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
        ("a.jsonl", GOOD + b'{"text": "b"\n', r"a.jsonl:3: this is not JSON"),
        ("a.jsonl", GOOD + b'{"text": null}\n', r"a.jsonl:3: 'text' must be text, not null"),
        ("a.jsonl", GOOD + b'{"body": "b"}\n', r"a.jsonl:3: there is no column 'text'.*body"),
        ("a.jsonl", GOOD + b'{"TEXT": "", "Text": ""}\n', r"a.jsonl:3: there is no column"),
        ("a.jsonl", GOOD + b'["b"]\n', r"a.jsonl:3: each line must be an object"),
        ("a.jsonl", GOOD + b'{"text": "\xe9"}\n', r"a.jsonl:3: this is not UTF-8"),
        ("a.jsonl", GOOD + b'{"text": "\\ud800"}\n', r"a.jsonl:3: .*surrogate"),
        ("a.jsonl", GOOD + b"[" * 100_000, r"a.jsonl:3: .*nested too deeply"),
        ("a.jsonl.gz", gzip.compress(GOOD * 999)[:-20], r"Cannot read .*a.jsonl.gz"),
        ("a.jsonl.zst", zstandard.compress(GOOD * 999)[:-3], r"Cannot read .*a.jsonl.zst"),
        ("a.parquet", parquet({"text": ["a", "b", None]}), r"a.parquet, row 3: .*not null"),
        ("a.parquet", parquet({"body": ["a"]}), r"no column 'text'.*body"),
        ("a.parquet", b"not parquet", r"Cannot read .*a.parquet"),
        ("a.csv", b"text\na\n", r"Cannot tell the format of .*a.csv"),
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
    monkeypatch.setattr(readers, "MAX_DOCUMENT_CHARACTERS", 10)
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
