"""Starting processes through a fork server, with a small program in place of a worker."""

import json
import os
import signal
import sys
import uuid

import pytest

from pinfold.processes.starting import Child, ForkServer, Program, channel_with
from support.launching import is_alive, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
PROGRAM = """
import json, os, sys, threading, time
from pinfold.processes.serving import serve_if_asked, take_channel

state = []
serve_if_asked(lambda channel: exec(channel.read(), globals()))
with open(take_channel()) as channel:
    exec(channel.read())
"""
REPORT = """
state.append("worked")
found = [state, os.getppid(), os.getsid(0) == os.getpid(), os.getcwd(), dict(os.environ)]
print(json.dumps([*found, len(os.listdir("/proc/self/fd"))]))
sys.exit(3)
"""
WARM = "state.append('warm')\n"


def program(**variables):
    return Program(["-c", PROGRAM], variables)


@pytest.fixture
def server():
    made = []

    def start(code=WARM, **options):
        made.append(ForkServer.start(program(BEFORE="1"), code.encode(), **options))
        return made[-1]

    yield start
    for started in made:
        started.close(at_once=True)


@pytest.fixture
def start(tmp_path):
    def child(server, code=REPORT):
        file = tmp_path / uuid.uuid4().hex
        with file.open("wb") as out, channel_with(code.encode()) as channel:
            output = (out.fileno(), 2)
            made = Child(program(OWN="2"), channel.fileno(), output, str(tmp_path), server)
        made.output = file
        return made

    return child


def report_of(child):
    assert child.wait() == 3
    child.close()
    return json.loads(child.output.read_text())


def test_a_forked_process_is_like_a_new_one_and_gets_nothing_from_the_last(server, start, tmp_path):
    warm = server()
    first, second = start(warm), start(warm)
    state, parent, *rest = report_of(start(None))
    assert (state, parent, rest[:2]) == (["worked"], os.getpid(), [True, str(tmp_path)])
    assert rest[2]["OWN"] == "2" and "BEFORE" not in rest[2]
    for child in (first, second, start(warm)):
        assert report_of(child) == [["warm", "worked"], warm.process.pid, *rest]


def test_files_that_a_forked_process_leaves_open_are_written_out(server, start, tmp_path):
    (tmp_path / "mine.py").write_text("file = open('left', 'w')\nfile.write('kept')\ndef f(): pass")
    code = "sys.path.append('.'); import mine; json.kept = mine.f; del mine"
    assert start(server(), code).wait() == 0
    assert (tmp_path / "left").read_text() == "kept"


@pytest.mark.parametrize(
    "unsafe",
    [
        "threading.Thread(target=time.sleep, args=[60], daemon=True).start()",
        "device = open('/dev/zero')",
    ],
    ids=["thread", "device"],
)
def test_a_server_that_cannot_fork_does_one_job_itself(server, start, unsafe):
    warm = server(WARM + unsafe)
    first, second = start(warm), start(warm)
    assert report_of(first)[:2] == [["warm", "worked"], os.getpid()]
    assert report_of(second)[0] == report_of(start(warm))[0] == ["worked"]


def test_a_server_that_dies_while_it_imports_costs_no_job(server, start):
    assert report_of(start(server("os.kill(os.getpid(), 9)")))[0] == ["worked"]


def test_a_request_that_is_withdrawn_never_runs(server, start, tmp_path):
    (gate := tmp_path / "gate").touch()
    warm = server(f"while os.path.exists({str(gate)!r}): time.sleep(0.01)")
    withdrawn = start(warm)
    withdrawn.send_signal(signal.SIGTERM)
    assert withdrawn.poll() == -signal.SIGTERM
    gate.unlink()
    report_of(start(warm))
    assert withdrawn.output.read_text() == ""


def test_closing_a_process_ends_what_it_started(server, start):
    child = start(server(), "print(os.fork() or '', flush=True); time.sleep(60)")
    child.wait_until_started()
    grandchild = int(wait_for(lambda: child.output.read_text().strip()))
    child.close()
    assert child.returncode == -signal.SIGKILL
    wait_for(lambda: not is_alive(grandchild), seconds=10)


def test_a_server_ends_with_its_client_unless_it_is_kept_for_others(server, start):
    name = uuid.uuid4().hex
    private, kept = server(), server(name=name, idle_seconds=1)
    for warm in (private, kept):
        report_of(start(warm))
    found = ForkServer.find(kept.program, name)
    private.close()
    kept.close()
    assert private.process.wait(10) == 0
    assert report_of(start(found))[:2] == [["warm", "worked"], kept.process.pid]
    found.close()
    assert kept.process.wait(10) == 0 and ForkServer.find(kept.program, name) is None
