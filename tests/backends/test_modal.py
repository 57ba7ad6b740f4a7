"""The real Modal client, against a stand-in for its server."""

import json
import pickle
import sys

import pytest
from modal_proto import api_pb2

from pinfold.backends.bundle import STANDALONE
from pinfold.project.locks.lock import Lock
from pinfold.store.location import Location
from support.fake_modal import FakeModal
from support.launching import call, is_alive, sets, wait_for
from support.maps import mapping
from support.pipeline import nodes, pipeline, states

pytestmark = pytest.mark.system
TOKEN = "planted-0123456789"
CONTAINER = """
import importlib, json, sys

module, function, arguments = json.load(open(sys.argv[1]))
sys.path.append(sys.argv[2])
try:
    print(getattr(importlib.import_module(module), function)(*arguments))
except InterruptedError:
    print("retry")
"""


@pytest.fixture
def modal():
    with FakeModal() as server:
        yield server


def spawned(modal):
    (request,) = modal.seen("FunctionMap")
    sent = request.pipelined_inputs[0].input
    arguments, _ = pickle.loads(sent.args or modal.blobs[sent.args_blob_id])
    return list(arguments)


def test_what_reaches_modal_and_watching_it_from_other_shells(experiment, modal, s3):
    lock = experiment.folder / "requirements.lock"
    extras = "jax-cuda13-plugin==0 ; extra == 'gpu'\nlibtpu==0 ; extra == 'tpu'\n"
    lock.write_text(lock.read_text() + extras)
    cluster = experiment.profile(
        f'backend = "modal"\nstore = "{s3}"\naccelerator = "B200:8"\nnodes = 2\nretries = 3\n'
        'secrets = ["MY_LOGIN"]\n[modal]\nvolume = "mine"\nsecrets = ["kept"]'
    )
    flags, env = [*cluster, "--set", "train.batch_size=16"], modal.env | {"MY_LOGIN": TOKEN}
    job = experiment(*flags, "--detach", env=env).run["job"]

    assert modal.seen("AppCreate")[0].app_state == api_pb2.APP_STATE_DETACHED
    assert job["id"].startswith("fc-") and job["app"].startswith("ap-")
    (function,) = (request.function for request in modal.seen("FunctionCreate"))
    assert (function.resources.gpu_config.gpu_type, function.resources.gpu_config.count) == (
        "B200",
        8,
    )
    assert (function.timeout_secs, function.retry_policy.retries) == (86_400, 3)
    assert function._experimental_group_size == 2 and not function.function_serialized
    assert [mount.mount_path for mount in function.volume_mounts] == ["/pinfold"]
    assert modal.seen("VolumeGetOrCreate")[0].deployment_name == "mine"
    images = [request.image for request in modal.seen("ImageGetOrCreate")]
    assert any("--require-hashes" in line for i in images for line in i.dockerfile_commands)
    (locked,) = (f.data for i in images for f in i.context_files if b"marin-levanter==" in f.data)
    assert b"jax-cuda13-plugin==0\n" in locked and b"libtpu" not in locked
    assert {name for name, request in modal.requests if TOKEN in str(request)} == {
        "SecretGetOrCreate"
    }
    assert "kept" in {request.deployment_name for request in modal.seen("SecretGetOrCreate")}
    assert spawned(modal)[1] == 86_400 - 600

    assert experiment(*flags, "--detach", env=env).run["job"]["id"] == job["id"]
    assert experiment("status", *flags, env=modal.env).run["state"] == "running"
    assert experiment("stop", *flags, env=modal.env).run["state"] == "stopped"
    assert modal.seen("FunctionCallCancel")[0].terminate_containers

    for end, how in ((modal.complete, 1), (modal.fail, ModuleNotFoundError("pinfold"))):
        end(experiment(*flags, "--detach", env=env).run["job"]["id"], how)
        run = experiment("status", *flags, env=modal.env).run
        assert (run["state"], run["message"]) == ("failed", "no luck")


def test_a_large_corpus_is_not_tokenized_here_and_any_machine_finds_its_run(
    experiment, modal, s3, tmp_path
):
    (Location.parse(s3) / "corpus/a.jsonl").upload(experiment.folder / "train.jsonl")
    flags = experiment.profile(f'backend = "modal"\nstore = "{s3}"')
    flags += sets({"data.train": f"{s3}/corpus", "data.train.tokens": 272})
    launched = experiment(*flags, "--detach", env=modal.env)
    assert "Tokenizing" not in launched.err
    elsewhere = modal.env | {"PINFOLD_CACHE": str(tmp_path / "another machine's")}
    stopped = experiment("stop", *flags, env=elsewhere)
    (tokens,) = stopped.json["artifacts"]
    assert (stopped.run["id"], stopped.run["job"]) == (launched.run["id"], None)
    assert (tokens["id"], tokens["state"]) == (launched.json["artifacts"][0]["id"], "stopped")
    wait_for(lambda: not is_alive(launched.json["launcher"]["pid"]), pause=0.2)


@pytest.mark.engine
def test_the_function_hands_over_at_its_time_limit_and_goes_on(
    experiment, finished, modal, s3, tmp_path
):
    cluster = experiment.profile(f'backend = "modal"\nstore = "{s3}"')
    job = experiment(*cluster, "--detach", env=modal.env).run["job"]
    (function,) = (request.function for request in modal.seen("FunctionCreate"))
    files, handover_after, *rest = spawned(modal)
    files["job.json"] = files["job.json"].replace('"/pinfold/', f'"{tmp_path}/volume/')
    mounted = {f.filename for request in modal.seen("MountGetOrCreate") for f in request.files}
    assert f"/root/{function.module_name}.py" in mounted
    experiment.folder.rename(away := tmp_path / "out of the container's sight")

    def container(seconds):
        what = [function.module_name, function.function_name, [files, seconds, *rest]]
        (tmp_path / "call.json").write_text(json.dumps(what))
        command = [sys.executable, "-c", CONTAINER, tmp_path / "call.json", STANDALONE]
        return call(command, "/", {"PINFOLD_CACHE": str(tmp_path / "c")}).expect(0).out.strip()

    assert container(5) == "retry"
    assert container(handover_after) == "0"
    modal.complete(job["id"], 0)
    away.rename(experiment.folder)
    run = experiment("status", *cluster, env=modal.env).run
    assert run["weights_sha256"] == finished.outcome.run["weights_sha256"]
    assert (Location.parse(s3) / "cache/tokens").names() and not (tmp_path / "c/corpora").exists()


def test_the_image_is_built_from_a_package_cache_in_the_store(experiment, modal, s3):
    sha256 = Lock.read(experiment.folder).packages[0].hashes[0].removeprefix("sha256:")
    (Location.parse(s3) / f"packages/{sha256}/absl_py-1-py3-none-any.whl").write(b"")
    experiment(*experiment.profile(f'backend = "modal"\nstore = "{s3}"'), "--detach", env=modal.env)
    images = [request.image for request in modal.seen("ImageGetOrCreate")]
    (image,) = (
        i for i in images if any("packages.html" in c and "RUN" in c for c in i.dockerfile_commands)
    )
    # The cache lacks the other packages, so the index is still needed.
    assert image.secret_ids and not any("--no-index" in one for one in image.dockerfile_commands)
    assert any("UV_S3_ENDPOINT_URL" in one.env_dict for one in modal.seen("SecretGetOrCreate"))


def test_no_token(experiment, modal, s3):
    cluster = experiment.profile(f'backend = "modal"\nstore = "{s3}"')
    error = experiment(*cluster, env=modal.env | {"MODAL_TOKEN_ID": ""}, code=2).err
    assert "modal setup" in error and modal.requests == []


def run_each_input(modal, folder):
    """Do what each of a call's containers would, and yield its number."""
    (function,) = (request.function for request in modal.seen("FunctionCreate"))
    sent = [one.input for request in modal.seen("FunctionPutInputs") for one in request.inputs]
    for index, one in enumerate(sent):
        arguments, _ = pickle.loads(one.args or modal.blobs[one.args_blob_id])
        order = folder / "call.json"
        order.write_text(json.dumps([function.module_name, function.function_name, arguments]))
        assert call([sys.executable, "-c", CONTAINER, order, STANDALONE], folder).out == "0\n"
        yield index


def test_a_map_is_one_call_with_an_input_for_each_task(tmp_path, modal, s3):
    experiment = mapping(tmp_path / "exp")
    text = f'backend = "modal"\nstore = "{s3}"\naccelerator = "H100:8"\nmap_workers = 2'
    cluster = experiment.profile(text)
    job = nodes(experiment(*cluster, "--detach", env=modal.env))["kept"]["job"]
    (function,) = (request.function for request in modal.seen("FunctionCreate"))
    assert not function.resources.gpu_config.count and function.retry_policy.retries == 10
    assert len(modal.seen("FunctionMap")) == 1
    seen = []
    for index in run_each_input(modal, tmp_path):
        modal.complete((job["id"], index), 0)
        seen.append(nodes(experiment("status", *cluster, env=modal.env))["kept"])
    assert [one["state"] for one in seen] == ["running", "done"]
    assert seen[-1]["final"]["rows_read"] == 48


def test_functions_are_one_call_with_an_input_for_each(tmp_path, modal, s3):
    body = 'return [made(f"f{n}", "upper", {"text": "words.txt"}, times=n) for n in (1, 2)]'
    experiment = pipeline(tmp_path / "exp", body)
    cluster = experiment.profile(f'backend = "modal"\nstore = "{s3}"')
    experiment(*cluster, "--detach", env=modal.env)
    assert len(modal.seen("FunctionMap")) == 1
    seen = []
    for _ in run_each_input(modal, tmp_path):
        seen.append(list(states(experiment("status", *cluster, env=modal.env)).values()))
    assert seen == [["done", "running"], ["done", "done"]]
