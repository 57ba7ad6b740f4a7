import contextlib
import functools
import os
import pickle
import shutil
import time
import uuid

import filelock
import hypothesis
import psutil
import pytest

from pinfold.backends.local.warm import KEEP_VARIABLE
from pinfold.processes.messages import SERVER_VARIABLE
from pinfold.project.bytecode import keep_bytecode
from pinfold.store.documents import digest
from support import ROOT, tiny
from support.hooks import Hooks
from support.launching import Experiment
from support.repos import fresh_monorepo
from support.servers import Minio, need

_STARTED = time.monotonic()
keep_bytecode()
_SESSION = "PINFOLD_TEST_SESSION"
if "PYTEST_XDIST_WORKER" not in os.environ:
    # Not an inherited one: the pytest that the README's test starts would end our servers.
    os.environ[_SESSION] = uuid.uuid4().hex
# Tests that import Levanter or a cloud client themselves must not look for metadata servers.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true", WANDB_MODE="disabled")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", JAX_PLATFORMS="cpu")
# Tiny models spend their time compiling. Tests of real runs take `AS_USERS_RUN` instead.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
# Tests run side by side, so a thread that spins while it waits takes a core from another test.
os.environ.update(GOMP_SPINCOUNT="0", OPENBLAS_THREAD_TIMEOUT="4")
# Else torch.compile tries each vector instruction set, in a new process that imports torch.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache for all tests, so that each program is compiled once; never the user's own."""
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    os.environ.update(PINFOLD_CACHE=str(cache), MARIN_PREFIX=str(cache / "marin"))
    # The tests' launches share their fork servers, and so import each framework once.
    os.environ[KEEP_VARIABLE] = "400"
    os.environ["PYTHONPATH"] = str(ROOT / "tests/support/faster_imports")
    os.makedirs(os.environ.setdefault("SHARED_BYTECODE", f"{cache}-of-bytecode"), exist_ok=True)
    return cache


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session):
    """End the fork servers that this session's launches have left waiting."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        for process in psutil.process_iter(["environ"]):
            found = process.info["environ"] or {}
            if found.get(_SESSION) == os.environ[_SESSION] and SERVER_VARIABLE in found:
                with contextlib.suppress(psutil.Error):
                    process.kill()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PINFOLD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def run(tmp_path):
    tiny.write_data(tmp_path)
    return tiny.tiny_run(tmp_path)


@pytest.fixture
def framework(request):
    return "levanter" if request.node.get_closest_marker("engine") else "numpy"


@pytest.fixture
def experiment(tmp_path, framework):
    return Experiment.create(tmp_path / "exp", framework=framework)


@pytest.fixture(scope="session")
def trained_once(shared_cache):
    """Return a function that trains an experiment once for all of pytest's processes."""

    @functools.cache
    def train(framework, *options):
        home = shared_cache.with_name(f"finished-{digest([framework, *map(str, options)])[:8]}")
        with filelock.FileLock(f"{home}.lock"):
            if not (kept := home / "experiment.pickle").exists():
                done = Experiment.create(home / "an é [x] 100% #1", framework=framework)
                done.outcome = done(*options)
                kept.write_bytes(pickle.dumps(done))
        return pickle.loads(kept.read_bytes())

    return train


@pytest.fixture
def finished(trained_once, framework):
    """An experiment whose one run trained without a break. Tests leave its store as it is."""
    return trained_once(framework)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture(scope="module")
def browser():
    need("chromium", "chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking"]
    for flag in ("--headless", "--no-sandbox", "--window-size=1400,1400", *offline):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def hooks(tmp_path):
    made = Hooks(tmp_path / "hooks")
    yield made
    made.release()


@pytest.fixture
def s3(minio):
    """A fresh prefix on a real S3 server."""
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture
def monorepo(tmp_path):
    return fresh_monorepo(tmp_path / "monorepo")


def pytest_addoption(parser):
    text = "start no test after this many seconds, and list the rest as skipped"
    parser.addoption("--time-limit", type=float, metavar="SECONDS", help=text)


def pytest_runtest_setup(item):
    limit = item.config.getoption("--time-limit")
    if limit is not None and time.monotonic() - _STARTED > limit:
        pytest.skip("not run: past --time-limit")


_LONGEST_FILES = [
    *(
        "soak",
        "as_documented",
        "fresh_machine",
        "promises",
        "pinned",
        "slurm",
        "kubernetes",
        "iris",
        "doctor",
    ),
    *("bump", "new", "recovery", "ideas", "dpo", "long_runs", "exp16", "fast_steps", "sft"),
]
"""The test files that take longest. They start first, so that all processes end together."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "minio" in item.fixturenames:
            item.add_marker(pytest.mark.system)
    rank = {f"test_{name}": position for position, name in enumerate(_LONGEST_FILES)}
    items.sort(key=lambda item: rank.get(item.path.stem, len(rank)))
