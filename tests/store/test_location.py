import concurrent.futures

import pytest

from pinfold.spec.errors import InputError
from pinfold.store.location import Location
from pinfold.store.metrics import MetricsWriter, latest_metrics, read_metrics
from pinfold.store.outages import is_transient
from pinfold.store.runs import NodeFolder, Store


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    url = str(tmp_path) if request.param == "disk" else request.getfixturevalue("s3")
    return Location.parse(url) / "a [b] é"


def test_files_are_written_read_listed_and_removed(place):
    assert place.names() == []
    (place / "x" / "one").write(b"0123456789")
    (place / "x2").write(b"")
    file = place / "x" / "one"
    assert place.names() == ["x", "x2"]
    assert [file.read(n) for n in (0, 7, -2, -99, 10)] == [
        b"0123456789",
        b"789",
        b"89",
        b"0123456789",
        b"",
    ]
    (place / "x").remove()
    assert place.names() == ["x2"]
    with pytest.raises(FileNotFoundError):
        file.read()


def test_of_many_creators_one_wins(place):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: (place / "once").create(bytes([n])), range(8)))
    assert won.count(True) == 1
    assert (place / "once").read() == bytes([won.index(True)])


def test_a_folder_is_replaced_only_by_a_whole_one(place):
    with place.building() as folder:
        (folder / "old").write_text("1")
    with pytest.raises(ZeroDivisionError), place.building() as folder:
        (folder / "half").write_text(str(1 / 0))
    assert place.names() == ["old"]
    with place.building() as folder:
        (folder / "in").mkdir()
        (folder / "in/new").write_text("2")
    assert place.names() == ["in"]
    with place.fetched() as folder:
        assert (folder / "in/new").read_text() == "2"


def test_resuming_drops_later_steps_and_a_torn_line(place):
    file = NodeFolder(place).metrics
    file.write(b'{"step": 1, "a": 5}\n{"step": 2}\n{"step": 3, "a": 6}\n{"step": 4, "a')
    assert latest_metrics(file) == {"step": 3, "a": 6}
    writer = MetricsWriter(file, resume_step=2)
    writer.append({"step": 3, "b": float("nan")})
    writer.publish()
    assert list(read_metrics(file)) == [{"step": 1, "a": 5}, {"step": 2}, {"step": 3, "b": None}]
    assert writer.final == {"step": 3, "a": 5, "b": None}


@pytest.mark.parametrize(
    ("url", "why"), [("memory://x", "one process"), ("nope://x", "nope"), ("", "not a path")]
)
def test_a_store_that_cannot_work_is_refused(url, why):
    with pytest.raises(InputError, match=why):
        Store.open(url)


@pytest.mark.parametrize(("status", "retries"), [(429, True), (503, True), (400, False)])
def test_a_busy_google_bucket_is_waited_for(status, retries):
    from gcsfs.retry import HttpError

    assert is_transient(HttpError({"code": status, "message": "no"})) == retries
