"""What `plan` says, and `run` refuses, with no cluster, credentials or JAX."""

import os
import re

import pytest

import pinfold as pf
from pinfold.backends.profiles import load_cluster, secrets_for
from pinfold.backends.slurm.profile import SlurmCluster
from pinfold.preflight.devices import Hardware
from pinfold.preflight.fitting import fit, memory_problem
from pinfold.preflight.hardware import hardware_of
from pinfold.preflight.hosts import host_needs, node_problems
from pinfold.store.runs import Store
from support import ROOT, tiny
from support.launching import sets

PROFILES = ROOT / "shared/clusters"
NO_CREDENTIALS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "MODAL_TOKEN_ID": ""}
FULL = {"model.layers": 24, "model.width": 2816, "model.mlp_width": 11264, "model.heads": 44}
FULL |= {"model.kv_heads": 11, "model.head_size": 64, "train.seq_len": 8192, "train.steps": 71312}
FULL |= {"train.batch_size": 128, "train.precision": "bfloat16", "model.vocab_size": 2845}
DEEP = FULL | {"model.layers": 48, "model.width": 2048, "model.mlp_width": 8192}
DEEP |= {"model.heads": 32, "model.kv_heads": 8}
H100S = SlurmCluster(accelerator="H100:8", max_nodes=4)


@pytest.fixture
def launch(experiment, hooks):
    """With exp108's extras in the lock. Any reach beyond loopback, or for JAX, fails the test."""
    lock = experiment.folder / "requirements.lock"
    extras = "jax-cuda13-plugin==0 ; extra == 'gpu'\nlibtpu==0 ; extra == 'tpu'\n"
    lock.write_text(lock.read_text() + extras)
    with (hooks.folder / "sitecustomize.py").open("a") as file:
        file.write('sys.modules["jax"] = None\n')

    def run(*arguments, cluster, code=0, env=None):
        flags = ["--cluster", PROFILES / f"{cluster}.toml", *sets(FULL), *arguments]
        return experiment(*flags, code=code, env=hooks.env | NO_CREDENTIALS | (env or {}))

    yield run
    hooks.assert_stayed_home(processes=1)


@pytest.mark.parametrize(
    ("cluster", "devices"),
    [
        ("coreweave", 32),
        ("tpu-v5p-8", 4),
        ("tpu-v6e-8", 8),
        ("slurm", 8),
        ("modal", 8),
        ("kubernetes", 8),
    ],
)
def test_every_shipped_profile_plans_and_shows_its_job(launch, cluster, devices):
    run = launch("plan", "--show", cluster=cluster).run
    assert (run["fits"], run["problems"], run["hardware"]["devices"]) == (True, [], devices)
    assert run["memory_gib"] == pytest.approx(sum(run["memory"].values()), abs=1e-3)
    assert run["gpu_hours"] == pytest.approx(run["hours"] * devices)
    assert f'"cluster": "{cluster}"' in run["submission"]["files"]["job.json"]


def test_coreweave_is_32_h100s_at_batch_priority_and_the_published_speed(launch):
    env = {"JAX_PLATFORMS": "cpu", "NCCL_DEBUG": "INFO"}
    run = launch("plan", "--show", cluster="coreweave", env=env).run
    job = run["submission"]
    assert (job["replicas"], job["device"], job["priority"]) == (4, ["gpu", "H100", 8], "batch")
    sent = job["files"]["job.json"]
    assert "NCCL_DEBUG" in sent and "cwlota" in sent and "JAX_PLATFORMS" not in sent
    # The published runs made about 6,500 tokens a second a GPU.
    assert run["tokens"] / (run["gpu_hours"] * 3600) == pytest.approx(6500, rel=0.05)


@pytest.mark.parametrize(
    ("cluster", "arguments", "message", "fits"),
    [
        ("local", ["--nodes", 64], "No microbatch makes it fit", False),
        ("coreweave", ["--nodes", 1, "--microbatch", 16], "--microbatch 8 fits", False),
        ("coreweave", ["--nodes", 8], "at most 4 nodes", False),
        ("coreweave", ["--nodes", 3], "choose --nodes from: 1, 2, 4", False),
        ("tpu-v5p-8", ["--region", "us-east1"], "--region from: us-central1, us-east5", False),
        ("tpu-v5p-8", ["--accelerator", "v4-8"], "No region of tpu-v5p-8 has v4-8", False),
        ("tpu-v5p-8", ["--region", "us-central1"], "Pass --region us-east5, or a --store", False),
        ("coreweave", ["--store", "here"], "is a folder on this machine", True),
        ("coreweave", ["--attention", "nvte"], "which the lock does not have", True),
        ("coreweave", ["--attention", "splash"], "needs a TPU", True),
    ],
)
def test_plan_names_and_run_refuses(launch, experiment, cluster, arguments, message, fits):
    run = launch("plan", *arguments, cluster=cluster).run
    assert run["fits"] == fits and any(message in problem for problem in run["problems"])
    assert message in launch(*arguments, cluster=cluster, code=2).err
    assert not (experiment.folder / "runs").exists()


def test_a_node_with_iriss_default_memory_and_disk_does_not_hold_the_full_scale(launch, experiment):
    text = (PROFILES / "coreweave.toml").read_text()
    small = experiment.profile(re.sub(r"(memory|disk)_gib = .*", "", text))
    run = launch("plan", *small, cluster="coreweave").run
    assert not run["fits"] and [problem.split(", and ")[1] for problem in run["problems"]] == [
        "gets 4. Raise memory_gib in the profile.",
        "gets 10. Raise iris.disk_gib in the profile.",
    ]
    # Five checkpoints of three values a parameter, and an export.
    assert run["store_gib"] == pytest.approx(16 * 4 * run["parameters"] / 2**30, rel=1e-3)


@pytest.mark.parametrize(
    ("sizes", "billions"),
    [((32, 4096, 11008, 32, 32, 32_000), 7), ((48, 8192, 24576, 64, 8, 128_256), 38)],
)
@pytest.mark.parametrize("weights", [None, "s3://bucket/model"])
def test_large_llamas_on_torch_fit_coreweave(run, monkeypatch, sizes, billions, weights):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # A profile sets its S3 variables.
    names = ("layers", "width", "mlp_width", "heads", "kv_heads", "vocab_size")
    shape = dict(zip(names, sizes, strict=True))
    model = pf.Transformer(architecture="llama", weights=weights, **shape)
    training = {"train.seq_len": 4096, "train.batch_size": 256, "train.precision": "bfloat16"}
    run = run.override({"engine": "torch", "model": model} | training)
    cluster = load_cluster("coreweave", ROOT)
    found = fit(run, hardware_of(cluster, run))
    needs = host_needs(run, cluster, found.hardware, cluster.store)
    assert round(run.parameters / 1e9) == billions
    assert found.has_room and not found.layout_problem and not list(node_problems(needs, cluster))


def test_the_loss_kernel_is_counted(run):
    wide = run.override(FULL | {"model.vocab_size": 100_352, "execution.microbatch": 2})
    kernels = [
        wide.override({"execution.loss_kernel": k}) for k in ("auto", "batched_xla", "plain")
    ]
    logits = [fit(one, Hardware("gpu", 1, None)).memory["logits"] for one in kernels]
    assert logits == pytest.approx(
        [2.3 * 4 * n / 2**30 for n in (16384 * 8192, 8192 * 100_352, 16384 * 100_352)]
    )


def test_iris_takes_the_secrets_of_the_coreweave_profile(monkeypatch):
    from iris.cluster.backends.k8s.tasks import validate_coreweave_credentials

    monkeypatch.setattr("pinfold.store.s3.adopt", lambda _: None)
    secrets = load_cluster("coreweave", ROOT).secrets
    assert validate_coreweave_credentials(dict.fromkeys(secrets, "a key")) is None


def test_a_hub_login_goes_along_only_where_the_hub_is_read(monkeypatch, tmp_path, run):
    (tmp_path / "token").write_text("from-a-login")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setenv("HF_TOKEN", "")
    cluster, store = load_cluster("modal", ROOT), Store.open(str(tmp_path))
    assert "HF_TOKEN" not in secrets_for(cluster, run, store)
    from_hub = run.override({"data.train": f"hf://datasets/lab/corpus@{'a' * 40}/train"})
    assert "HF_TOKEN" in secrets_for(cluster, from_hub, store)
    assert os.environ["HF_TOKEN"] == "from-a-login"


def test_force_overrules_the_profile_and_not_what_is_missing(launch):
    error = launch("--nodes", 8, "--force", cluster="coreweave", code=2, env={"PATH": ""}).err
    assert "at most" not in error and "export AWS_ACCESS_KEY_ID" in error and "kubectl" in error
    no_login = {"GOOGLE_APPLICATION_CREDENTIALS": "/nonexistent"}
    assert "gcloud auth" in launch(cluster="tpu-v6e-8", code=2, env=no_login).err
    assert "sbatch" in launch(cluster="slurm", code=2, env={"PATH": ""}).err


def test_a_lock_without_the_accelerators_extra(experiment):
    unknown = experiment.profile('backend = "slurm"')
    assert "unknown and so unchecked" in experiment.text("plan", *unknown).out
    run = experiment("plan", "--cluster", PROFILES / "slurm.toml").run
    assert any("pinfold[gpu] as gpu under" in problem for problem in run["problems"])


def test_the_microbatch_is_picked_only_when_the_whole_share_is_too_much(run):
    full = run.override(FULL)
    assert fit(full, hardware_of(H100S.replace(nodes=4), full)).run.execution.microbatch is None
    picked = fit(full, hardware_of(H100S, full))
    assert picked.run.execution.microbatch == 8 and picked.has_room


def test_the_remedy_may_be_more_nodes(run):
    large = run.override(FULL | {"model.layers": 400})
    remedy = memory_problem(fit(large, hardware_of(H100S, large)), H100S)
    assert "--nodes 4 --microbatch 1 fits" in remedy
    assert fit(large, hardware_of(H100S.replace(nodes=4), large)).has_room


def test_the_published_692_gib(run):
    settings = DEEP | {"execution.gradient_checkpointing": False, "execution.microbatch": 8}
    found = fit(run.override(settings), Hardware("gpu", 16, None))
    assert found.memory_gib == pytest.approx(692, rel=0.05)


@pytest.mark.engine
def test_exact_asks_xla(experiment):
    shape = {"model.width": 384, "model.mlp_width": 1024, "model.layers": 6, "train.seq_len": 512}
    shape |= {"model.head_size": 96}
    run = experiment("plan", "--exact", "--nodes", 2, *sets(shape)).run
    assert run["exact"]["memory_gib"] != run["memory_gib"]
    assert run["memory_gib"] == pytest.approx(run["exact"]["memory_gib"], rel=0.15)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# Nothing.", "is empty"),
        ('backend = "SLURM"\nmax_nodes = 0', "max_nodes must be at least 1"),
        ('backend = "slrum"', "Did you mean 'slurm'?"),
        ('backend = "slurm"\n[slurm]\npartiton = "a"', "Did you mean 'partition'?"),
        ('backend = "slurm"\nnodes = "two"', "nodes must be a whole number"),
        ('backend = "slurm"\naccelerator = "H1000:8"', "Did you mean 'H100:8'?"),
        ('backend = "slurm"\naccelerator = "v5p-8"', "which slurm cannot ask for"),
        ('backend = "slurm"\npriority = "batch"', "would be ignored by the slurm"),
        ('[slurm]\nqos = "high"', "would be ignored by the local"),
        ('backend = "slurm"\n[slurm]\nqos = "a\\nrm -r ~"', "must be one word"),
        ('backend = "slurm"\n[slurm]\ntime = "12:00"', "HH:MM:SS"),
        ('backend = "slurm"\n[slurm]\ntime = "00:05:00"', "leaves nothing"),
        ('backend = "slurm"\n[slurm]\noptions = ["--nodes=9"]', "pinfold sets"),
        ('backend = "slurm"\n[slurm.container]\nruntime = "docker"', "slurm.container.image"),
        ('backend = "slurm"\npartition = "a"', "there is slurm.partition"),
        ('backend = "slurm"\naccelerator = "A100:8"', "from: A100-40GB:8, A100-80GB:8."),
        ('backend = "slurm"\naccelerator = "H100:8"\nslurm.gres = "gpu:4"', "Make them agree"),
        ('backend = "slurm"\ndevice_memory_gib = 80', "needs an accelerator"),
        ('[slurm]\npartition = "a"', "or set backend to slurm."),
        ('accelerator = "H100:8"', "or set backend to iris or slurm or modal or kubernetes."),
        ('backend = "iris"', "needs [iris]"),
        ('backend = "iris"\naccelerator = "v6e-16"\nnodes = 2\niris.cluster = "a"', "has 4 host"),
        ('backend = "modal"\nretries = 11', "at most 10"),
        ('backend = "modal"\nnodes = 2\naccelerator = "B200:4"', "whole hosts"),
        ('backend = "modal"\nmodal.hours = 48', "at most 24"),
        ('env.HF_TOKEN = "x"', "is a secret"),
        ('env.JAX_PLATFORMS = "cpu"', "set by the worker"),
        ("env = [1]", "must be a table"),
        ('s3.endpoint = "https://a.example/bucket"', "no bucket"),
        ('s3.addressing = "vhost"', "path, virtual"),
    ],
)
def test_a_profiles_mistakes_are_named(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(pf.InputError) as raised:
        load_cluster(str(tmp_path / "mine.toml"), tmp_path)
    assert message in str(raised.value) and "mine.toml" in str(raised.value)


def test_a_teachers_targets_take_room_only_if_they_are_cached(run, tmp_path):
    teacher = tiny.write_model(run, tmp_path / "teacher")

    def added_gib(run):
        needs = [
            host_needs(one, H100S, hardware_of(H100S, one), "runs").store_gib
            for one in (run, run.override({"distill.teacher": str(teacher)}))
        ]
        return needs[1] - needs[0]

    corpus = pf.Source(path=run.data.train.path, tokens=2**22)
    long = run.override({"data.train": corpus, "train.steps": 2**22 // run.train.tokens_per_step})
    assert added_gib(long) == pytest.approx(1, abs=0.002)
    assert added_gib(long.override({"train.steps": 1})) == 0
    only_scored = {"data.train": run.data.train, "data.texts": {"held_out": corpus}}
    assert added_gib(long.override(only_scored)) == 0
