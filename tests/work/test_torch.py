"""What is the torch worker's own. Recovery, divergence, lineage and gangs test both frameworks."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest
from safetensors.numpy import load_file

import pinfold as pf
from pinfold.backends.slurm.profile import SlurmCluster
from pinfold.data.sources import files
from pinfold.nodes.train.plan.placement import sized_for
from pinfold.nodes.train.spec.job import RunJob
from pinfold.preflight.checks import software_problems
from pinfold.preflight.hardware import hardware_of
from pinfold.project.ids.modules import Modules
from pinfold.project.locks.lock import Lock
from pinfold.project.reproduce.verdict import usual_tolerance
from pinfold.spec.accelerators import peak_flops_of
from pinfold.spec.job import Placement
from pinfold.spec.startup import Startup
from support import tiny
from support.launching import (
    assert_same_but_for_rounding,
    curve,
    finish,
    is_alive,
    record,
    sets,
    wait_for,
)
from support.repos import replace_in

pytestmark = pytest.mark.engine
H100S = SlurmCluster(accelerator="H100:8")


@pytest.fixture
def framework():
    return "torch"


def test_accumulation_weighs_by_tokens_and_a_capture_and_a_trace_change_nothing(
    experiment, finished
):
    knobs = {"execution.capture_step": 2, "execution.profiler.start": 4}
    knobs |= {"execution.gradient_checkpointing": False, "execution.microbatch": 1}
    run = experiment(*sets(knobs)).run
    assert_same_but_for_rounding(run["path"], finished.outcome.run["path"])
    tensors = load_file(Path(run["path"], "capture/step-2.safetensors"))
    layer = "model.layers.0.mlp.up_proj"
    inputs, gradient = tensors[f"{layer}.input"][0], tensors[f"{layer}.output_gradient"][0]
    assert tensors[f"{layer}.output"][0] == pytest.approx(
        inputs @ tensors[f"{layer}.weight"].T, abs=1e-6
    )
    assert tensors[f"{layer}.weight_gradient"] == pytest.approx(gradient.T @ inputs, abs=1e-6)
    (trace,) = Path(run["path"], "profile").iterdir()
    names = [event.get("name", "") for event in json.loads(trace.read_text())["traceEvents"]]
    assert sorted(name for name in names if name.startswith("step ")) == ["step 4", "step 5"]


def test_a_runs_threads_do_not_follow_the_environment(run):
    def variables(engine, **placement):
        fields = {"run": run.replace(engine=engine), "placement": Placement(**placement)}
        return Startup.of(RunJob(id="a", store="/s", header={"inputs": {}}, **fields)).variables

    assert variables("torch", platform="cpu")["OMP_NUM_THREADS"] is None
    assert variables("torch")["MKL_NUM_THREADS"] is None
    assert "OMP_NUM_THREADS" not in variables("torch", platform="gpu") | variables("levanter")


def test_both_frameworks_see_the_same_rows_and_rates(finished, trained_once):
    ours, theirs = (record(one.outcome.run["path"]) for one in (finished, trained_once("levanter")))
    assert ours["data"] == theirs["data"] and ours["parameters"] == theirs["parameters"]
    assert ours["final"]["train/lr"] == pytest.approx(theirs["final"]["train/lr"])
    assert ours["exports"]["hf"]["logit_error"]["read_back"] < 1e-5


def test_a_step_that_is_not_finite_is_skipped_whole(experiment):
    poison = "        self.calls = getattr(self, 'calls', 0) + 1\n"
    poison += "        sums['loss'] = sums['loss'] * (torch.nan if self.calls == 3 else 1)\n"
    replace_in(
        experiment.folder / "decoder.py", "        if errors:\n", poison + "        if errors:\n"
    )
    changes = {"optimizer.skip_nonfinite": True, "checkpoints.every": 1, "checkpoints.keep": "none"}
    run = experiment(*sets(changes)).run
    assert [row["step"] for row in curve(run["path"]) if row["train/skipped"]] == [3]
    hashes = [Path(run["path"], f"checkpoints/step-{n}/checkpoint.json") for n in (2, 3, 4)]
    before, skipped, after = (json.loads(file.read_text())["weights_sha256"] for file in hashes)
    assert before == skipped != after and run["final"]["eval/loss"] < 3.4


def test_fsdp_on_s3_dies_whole_and_ddp_goes_on(experiment, finished, hooks, s3):
    from pinfold.store.location import Location

    options = ["--set", "execution.devices=2", "--store", s3]
    hooks.hold(5)
    launcher = experiment.start(*options, env=hooks.env)
    hooks.await_held()
    started = [process.pid for process in psutil.Process(launcher.pid).children(recursive=True)]
    workers = psutil.Process(launcher.pid).children()
    assert len(workers) == 2
    (second,) = (worker for worker in workers if worker.environ()["PINFOLD_PROCESS"] == "1")
    os.kill(second.pid, signal.SIGKILL)
    assert "Rank 1 on " in finish(launcher, code=1).run["message"]
    wait_for(lambda: not any(map(is_alive, started)), seconds=30)
    run = experiment(*options, "--set", "execution.mesh.fsdp=1", "--microbatch", 1).run
    with Location.parse(run["path"]).fetched() as path:
        attempts = record(path)["attempts"]
        assert [(a["mesh"], a["start_step"]) for a in attempts] == [([1, 2, 1], 0), ([2, 1, 1], 3)]
        assert_same_but_for_rounding(path, finished.outcome.run["path"])


def test_the_tasks_code_and_options_are_in_the_id_and_other_code_is_not(experiment):
    def planned(*options):
        return experiment("plan", *options).run["id"]

    usual, file = planned(), experiment.folder / "nvfp4.py"
    (experiment.folder / "notes.py").write_text("pass\n")
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert planned("--set", "torch.options.emulate_bfloat16=off") == usual
    assert planned("--set", "torch.options.emulate_bfloat16=on") != usual
    replace_in(file, "448", "440")
    assert planned() != usual


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "torch.options.rul=mse"], "Did you mean 'rule'?"),
        (["--set", "torch.options.rule=msq"], "Did you mean 'mse'?"),
        (["--set", "torch.options.rule=mse"], "model.mlp_width must be a multiple, not 40"),
        (["--set", "torch.task=recipe:Other"], "cannot load recipe:Other"),
        (["--set", "torch.task=launch:Other"], "cannot be in launch.py"),
        (["--set", "execution.devices=3"], "multiple of the 3 devices"),
        (["--set", "execution.capture_step=13"], "after the run's 12 steps"),
        (["--set", "model.width=65536", "--set", "model.mlp_width=65536"], "GiB a device"),
        (["--attention", "vanilla"], "does not apply to torch"),
        (["--compile", "on"], "torch.compile needs no-such-compiler"),
        (["plan", "--exact"], "`benchmark` measures memory"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(experiment, options, message):
    assert message in experiment(*options, code=2, env={"CXX": "no-such-compiler"}).err
    assert not (experiment.folder / "runs").exists()


def test_levanter_refuses_what_only_torch_follows():
    with pytest.raises(pf.InputError, match=r"execution\.compile needs torch"):
        tiny.tiny_run().override({"execution.compile": False})


def test_a_folder_of_modules_is_refused(tmp_path):
    (tmp_path / "layers").mkdir()
    (tmp_path / "layers/norm.py").touch()
    (tmp_path / "task.py").write_text("def build():\n    from layers.norm import Norm\n")
    with pytest.raises(pf.InputError, match="imports the folder layers/"):
        Modules(tmp_path).imported_by("task")


def test_the_locked_build_must_suit_the_cluster():
    def problems(lock):
        run = tiny.torch_run()
        return list(
            software_problems(run, H100S, hardware_of(H100S, run), Lock.parse(lock, "lock"))
        )

    assert "is a CPU build" in problems("torch==2.16.0+cpu")[0]
    assert problems("torch==2.16.0\nnvidia-cudnn-cu13==9") == []


def test_a_run_asks_for_just_its_devices():
    cluster = H100S.override({"slurm.gres": "gpu:h100:8,nvme:2"})
    one, many = (
        sized_for(cluster, tiny.torch_run().override({"execution.devices": n})) for n in (1, 16)
    )
    assert (one.accelerator, one.slurm.gres, one.node_count) == ("H100:1", "gpu:h100:1,nvme:2", 1)
    assert (many.accelerator, many.node_count) == ("H100:8", 2)


def test_a_gpu_is_known_by_its_drivers_name():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB", "NVIDIA A10", "Tesla T4"]
    assert list(map(peak_flops_of, names)) == [989e12, 312e12, 125e12, None]


def test_a_task_may_declare_its_tolerance():
    assert usual_tolerance({"facts": {"settings": {"torch.tolerance": 0.02}}}) == 0.02


def test_raw_data_counts_by_names_and_content_and_is_read_once(tmp_path, empty_cache, monkeypatch):
    monkeypatch.setattr(files, "_REMEMBER_FROM_BYTES", 4)
    for name in (".zarray", "0", "1"):
        (tmp_path / "store").mkdir(exist_ok=True)
        (tmp_path / "store" / name).write_text("abc")
    source = pf.Source(path=str(tmp_path / "store"), raw=True)
    digests = [files.content_digest(source)]
    (tmp_path / "store/1").rename(tmp_path / "store/2")
    digests.append(files.content_digest(source))
    (tmp_path / "store/.zarray").write_text("abcd")
    digests.append(files.content_digest(source))
    monkeypatch.delattr(files.DataFile, "sha256")
    assert len(set(digests)) == 3 and files.content_digest(source) == digests[-1]


def test_a_file_that_a_task_declares_is_in_the_id_and_reaches_it_from_the_store(experiment):
    (file := experiment.folder / "start.txt").write_text("0.5")
    (experiment.folder / "own.py").write_text(
        "from pathlib import Path\nfrom recipe import Recipe\n\n"
        "class Mine(Recipe):\n"
        "    def build(self, run):\n"
        "        print('read', Path(run.torch.inputs['start']).read_text())\n"
        "        return super().build(run)\n"
    )
    changes = {"torch.task": "own:Mine", "torch.options.precise_blocks": 1}
    options = sets(changes | {"torch.inputs.start": file})
    run = experiment(*options, "--stop-at", 1).run
    assert "read 0.5" in experiment("logs", *options).run["log"]
    assert list(record(run["path"])["closure"]["inputs.start"]) == ["file/start.txt"]
    file.write_text("0.7")
    assert "the input start changed" in experiment("plan", *options).run["why"][0]
