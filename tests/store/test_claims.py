import json
import subprocess
import sys
import time

import psutil
import pytest

from pinfold.store import claims
from pinfold.store.claims import Claim, ClaimLostError
from pinfold.store.location import Location

CONTEND = """
import sys
from pinfold.store.claims import Claim
from pinfold.store.location import Location
folder = Location.parse(sys.argv[1])
folder.names()
print("ready", flush=True)
sys.stdin.readline()
print(Claim.acquire(folder) is not None, flush=True)
sys.stdin.readline()
"""


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    return Location.parse(tmp_path if request.param == "disk" else request.getfixturevalue("s3"))


def test_one_of_many_processes_wins_and_its_death_frees_the_claim_at_once(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    for _ in range(2):
        command = [sys.executable, "-c", CONTEND, str(folder)]
        racers = [subprocess.Popen(command, **pipes) for _ in range(4)]
        try:
            assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 4
            for racer in racers:
                racer.stdin.write("\n")
            answers = [racer.stdout.readline() for racer in racers]
            assert sorted(answers) == ["False\n"] * 3 + ["True\n"]
            assert claims.holder(folder)["pid"] == racers[answers.index("True\n")].pid
        finally:
            for racer in racers:
                racer.kill()
                racer.communicate()


def test_a_released_claim_is_free(folder):
    claim = Claim.acquire(folder)
    assert Claim.acquire(folder) is None
    claim.release()
    assert Claim.acquire(folder)


def edit(file, **changes):
    file.write(json.dumps(json.loads(file.read()) | changes).encode())


def test_a_holder_elsewhere_keeps_the_run_until_its_lease_ends_and_is_then_fenced(folder):
    stalled = Claim.acquire(folder)
    edit(folder / "1", machine="elsewhere", pid=2**22 + 1)
    assert Claim.acquire(folder) is None
    stalled._renewed = time.time() - claims.LEASE_SECONDS - 1
    edit(folder / "1", renewed=stalled._renewed)
    assert Claim.acquire(folder)
    with pytest.raises(ClaimLostError):
        stalled.confirm()


def test_a_suspended_holder_keeps_the_run_but_a_stranger_with_its_pid_does_not(folder):
    Claim.acquire(folder)
    other = psutil.Process().parent()
    edit(folder / "1", renewed=0, pid=other.pid, started=other.create_time())
    assert Claim.acquire(folder) is None
    edit(folder / "1", started=1)
    assert Claim.acquire(folder)


def test_a_claim_whose_maker_died_while_writing_it_does_not_block(folder):
    (folder / "1").write(b"")
    assert Claim.acquire(folder)


def test_a_holder_that_renews_during_a_takeover_keeps_the_run(folder, monkeypatch):
    Claim.acquire(folder)
    edit(folder / "1", machine="elsewhere", renewed=0)
    create = type(folder).create

    def renew_then_create(file, content):
        edit(folder / "1", renewed=time.time())
        return create(file, content)

    monkeypatch.setattr(type(folder), "create", renew_then_create)
    assert Claim.acquire(folder) is None
    assert claims.holder(folder)["machine"] == "elsewhere"


def test_a_process_that_starts_again_in_place_succeeds_its_own_claim(folder, monkeypatch):
    assert Claim.acquire(folder) and not Claim.acquire(folder)
    monkeypatch.setattr(claims, "_PROGRAM_STARTED", time.time())
    assert Claim.acquire(folder) and not Claim.acquire(folder)
