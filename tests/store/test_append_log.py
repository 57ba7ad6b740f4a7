"""Files that grow on an object store, and requests that are never answered."""

import random
import threading
import uuid

import pytest

from pinfold.store import append_log
from pinfold.store.append_log import AppendLog, appended
from pinfold.store.claims import Claim
from pinfold.store.location import Location, Remote
from pinfold.store.outages import StoreAwayError, riding_out
from support.relay import Relay


@pytest.fixture
def file():
    return Location.parse(f"memory://{uuid.uuid4().hex}/metrics.jsonl")


def append(log, content):
    with log.path.open("ab") as stream:
        stream.write(content)
    log.publish()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(30))
def test_a_reader_sees_all_that_was_published_wherever_a_writer_dies(file, monkeypatch, seed):
    draws, lives = random.Random(seed), [0]
    monkeypatch.setattr(append_log, "_MERGED_PARTS", 4)

    def mortal(request):
        def perhaps(*arguments):
            lives[0] -= 1
            if lives[0] == 0:
                raise Killed
            return request(*arguments)

        return perhaps

    for name in ("write", "remove"):
        monkeypatch.setattr(Remote, name, mortal(getattr(Remote, name)))
    reader, content = appended(file), b""
    for _ in range(12):
        lives[0], log = draws.randrange(1, 25), AppendLog(file)
        assert log.path.read_bytes() == content
        try:
            log.truncate(size := draws.randint(len(content) // 2, len(content)))
            content = content[:size]
            for _ in range(draws.randrange(12)):
                append(log, more := draws.randbytes(draws.randrange(1, 9)))
                content += more
            log.complete()
            assert file.read() == content and not reader.parts()
        except Killed:
            found = reader.read() if reader.exists() else b""
            assert found in (content, log.path.read_bytes())
            content = found
        if content:
            assert (reader.size(), reader.read(-5)) == (len(content), content[-5:])
            assert reader.read(start := draws.randrange(len(content))) == content[start:]


def test_what_a_dead_worker_sends_late_changes_nothing(file):
    append(dead := AppendLog(file), b"1\n2\n")
    (live := AppendLog(file)).truncate(2)
    append(live, b"two\n")
    append(dead, b"3\n")
    assert appended(file).read() == b"1\ntwo\n"
    live.complete()
    append(dead, b"4\n")
    assert appended(file).read() == b"1\ntwo\n"
    append(AppendLog(file), b"three\n")
    assert appended(file).read() == b"1\ntwo\nthree\n"


def test_the_bytes_sent_and_the_parts_follow_what_is_new(file, monkeypatch):
    sent, write = [], Remote.write
    monkeypatch.setattr(Remote, "write", lambda *given: sent.append(given[1]) or write(*given))
    log, draws = AppendLog(file), random.Random(0)
    for _ in range(510):
        append(log, draws.randbytes(500).hex().encode())
    assert len(appended(file).parts()) == 20
    log.complete()
    assert sum(map(len, sent)) < 2.2 * file.size()


@pytest.fixture
def relay(minio, monkeypatch):
    made = Relay(minio.port)
    monkeypatch.setattr("fsspec.config.conf", conf := {})
    monkeypatch.setattr("fsspec.spec.apply_config", lambda _, given: conf["s3"] | given)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{made.port}")
    monkeypatch.setenv("PINFOLD_STORE_DEADLINE", "0.5")
    yield made
    made.close()


def test_an_upload_that_is_never_answered_is_sent_again_and_at_last_given_up(relay, s3):
    ended, file = threading.Event(), Location.parse(s3) / "file"
    file.exists()
    hangs = [True]
    relay.before = lambda method, _: (
        method == "PUT" and hangs and hangs.pop() and ended.wait(60) and b"x"
    )
    with riding_out():
        file.write(b"content")
    assert file.read() == b"content" and not hangs
    hangs += [True] * 100
    with pytest.raises(StoreAwayError, match="does not answer"):
        file.write(b"other")
    ended.set()


def test_a_claim_whose_answer_was_lost_is_still_ours(file, monkeypatch):
    create = Remote.create
    monkeypatch.setattr(Remote, "create", lambda *given: create(*given) and False)
    assert Claim.acquire(file) is not None
    assert Claim.acquire(file) is None


def test_a_copy_on_a_disk_reads_the_same_and_can_be_gone_on_with(file, tmp_path):
    first = AppendLog(file)
    append(first, b"one\n")
    first.complete()
    second = AppendLog(file)
    append(second, b"two\n")
    append(second, b"three\n")
    file.fs.get(file.path.rpartition("/")[0] + "/", str(tmp_path), recursive=True)
    copy = Location.parse(tmp_path / file.name)
    assert copy.read() == b"one\n" and appended(copy).read() == b"one\ntwo\nthree\n"
    append(AppendLog(appended(copy)), b"four\n")
    assert copy.read() == appended(copy).read() == b"one\ntwo\nthree\nfour\n"
