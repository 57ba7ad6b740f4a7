"""Watching and holding every Python process of a launch, through `sitecustomize`."""

from pinfold.backends.local.warm import KEEP_VARIABLE
from support.launching import wait_for

_SITECUSTOMIZE = """
import os, socket, sys, time

folder = os.path.dirname(__file__)
steps = 0
own_names = os.environ.get("OWN_NAMES", "").split()

def note(line):
    with open(f"{folder}/sockets", "a") as log:
        print(line, file=log)

def caller_with(name):
    frame = sys._getframe()
    while not hasattr(caller := frame.f_locals.get("self"), name):
        frame = frame.f_back
    return caller

def is_held_at(path, link=f"{folder}/stop-at"):
    # A link, since opening a file here would call the hook again.
    return os.path.islink(link) and path.endswith(os.readlink(link))

def hook(event, arguments):
    global steps
    if event == "open" and str(arguments[0]).endswith("metrics.jsonl") and arguments[1] == "a":
        steps += 1
        if os.path.exists(f"{folder}/hold-{steps}"):
            caller_with("_await_checkpoint")._writer.wait()
            open(f"{folder}/held", "w").close()
            while os.path.exists(f"{folder}/hold-{steps}"):
                if caller_with("_stop")._stop.is_set():
                    open(f"{folder}/stopping-{steps}", "w").close()
                time.sleep(0.02)
    if event in ("open", "os.rename") and is_held_at(str(arguments[0])):
        open(f"{folder}/held", "w").close()
        time.sleep(600)
    host = None
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    if host not in (None, "localhost", "127.0.0.1", "::1", *own_names):
        note(f"reached for {host}")
        raise OSError("no network in this test")

def resolve(host, *rest, look_up=socket.getaddrinfo, **options):
    # As curl and systemd do, so that BUCKET.localhost needs no line in /etc/hosts.
    return look_up("127.0.0.1" if str(host).endswith(".localhost") else host, *rest, **options)

socket.getaddrinfo = resolve
sys.addaudithook(hook)
note("watching")
"""


class Hooks:
    """Python's sockets are refused beyond loopback, and noted. A worker can be held at a step."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        # A guarded worker may write where a variable of pinfold's own points.
        self.env = {"PYTHONPATH": str(folder), "PINFOLD_TEST_HOOKS": str(folder)}
        self.env[KEEP_VARIABLE] = "0"  # No other test could use a server with these variables.

    def hold(self, steps):
        """After an attempt has taken this many, before it logs the last of them.

        The checkpoints before that are whole. The next step has begun, unless this one needs the
        weights for an evaluation or a checkpoint.
        """
        (self.folder / "held").unlink(missing_ok=True)
        (self.folder / f"stopping-{steps}").unlink(missing_ok=True)
        (self.folder / f"hold-{steps}").touch()

    def holding_at(self, ending):
        """Variables with which a worker stops for good where it opens or renames such a path.

        A test's launches with these variables share a fork server.
        """
        for name in ("held", "stop-at"):
            (self.folder / name).unlink(missing_ok=True)
        (self.folder / "stop-at").symlink_to(ending)
        return self.env | {KEEP_VARIABLE: "15"}

    def await_held(self):
        wait_for((self.folder / "held").exists, pause=0.05)

    def await_stop(self, steps):
        """Until the worker held there has been told to stop: a scheduler's signal takes a while."""
        wait_for((self.folder / f"stopping-{steps}").exists, pause=0.05)

    def release(self):
        for file in self.folder.glob("hold-*"):
            file.unlink()

    def assert_stayed_home(self, processes):
        lines = (self.folder / "sockets").read_text().splitlines()
        assert len(lines) >= processes and set(lines) == {"watching"}
