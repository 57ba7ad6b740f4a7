import functools
import os
import time
import uuid

import hypothesis
import pytest

from pinfold.project.bytecode import keep_bytecode
from support import ROOT, tiny
from support.hooks import Hooks
from support.launching import Experiment
from support.repos import fresh_monorepo
from support.servers import Minio

_STARTED = time.monotonic()
keep_bytecode()
# Tests that import Levanter or a cloud client themselves must not look for metadata servers.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true", WANDB_MODE="disabled")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", JAX_PLATFORMS="cpu")
# Tiny models spend their time compiling. Tests of real runs take `AS_USERS_RUN` instead.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache for all tests, so that each program is compiled once; never the user's own."""
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    os.environ.update(PINFOLD_CACHE=str(cache), MARIN_PREFIX=str(cache / "marin"))
    os.environ["PYTHONPATH"] = str(ROOT / "tests/support/shared_bytecode")
    os.makedirs(os.environ.setdefault("SHARED_BYTECODE", f"{cache}-of-bytecode"), exist_ok=True)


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
def trained_once(tmp_path_factory):
    @functools.cache
    def train(framework, *options):
        folder = tmp_path_factory.mktemp("finished") / "an é [x] 100% #1"
        done = Experiment.create(folder, framework=framework)
        done.outcome = done(*options)
        return done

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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest files start first, so that no process is left alone with one."""
    for item in (item for item in items if "minio" in item.fixturenames):
        item.add_marker(pytest.mark.system)
    longest = [
        "test_as_documented.py",
        "test_doctor.py",
        "test_soak.py",
        "test_promises.py",
        "test_fresh_machine.py",
        "test_bump.py",
        "test_sft.py",
        "test_ideas.py",
        "test_dpo.py",
        "test_inference.py",
        "test_slurm.py",
        "test_pinned.py",
        "test_torch.py",
        "test_recovery.py",
        "test_fast_steps.py",
        "test_long_runs.py",
        "test_exp46.py",
        "test_exp16.py",
        "test_gangs.py",
        "test_iris.py",
        "test_engine.py",
        "test_ladder.py",
        "test_new.py",
        "test_reproduce.py",
        "test_pipelines.py",
        "test_s3.py",
        "test_extending.py",
        "test_evaluations.py",
        "test_functions.py",
    ]
    rank = {name: position for position, name in enumerate(longest)}
    items.sort(key=lambda item: rank.get(item.path.name, len(longest)))
