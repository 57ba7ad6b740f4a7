"""The checks that train, with pinfold's own workers and engines, and with no lock or launcher."""

import importlib.util
import itertools
import json
import subprocess
import sys
import time
import uuid
from typing import Any

from pinfold.backends.local.backend import LocalWorker
from pinfold.data.sources.files import content_digest
from pinfold.data.tokens.tokenizer import tokenizer_digest
from pinfold.doctor.check import ROUNDING, Figures, Setting, require
from pinfold.doctor.models import TIMED_STEPS, WARMUP_STEPS, small_run, wide_run, write_data
from pinfold.engines.engine import RankInfo, open_engine
from pinfold.machine import process_peak_gib
from pinfold.nodes.train.plan.kind import RunKind
from pinfold.nodes.train.spec.job import RunJob
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.base import objective_of
from pinfold.preflight.devices import GIB, Hardware
from pinfold.preflight.fitting import fit
from pinfold.spec.job import Placement
from pinfold.store.metrics import read_metrics
from pinfold.store.records import Record
from pinfold.store.runs import Store, folder_of
from pinfold.worker.environment import keep_libraries_at_home

_NEEDS = {"torch": ("transformers",), "jax": ("levanter",)}
_DEVICES = {
    "torch": "import torch; n = torch.cuda.device_count(); found = ['gpu', n] if n else ['cpu', 1]",
    "jax": "import jax; found = [jax.default_backend(), jax.local_device_count()]",
}


def recovery(setting: Setting) -> Figures:
    """Check that a killed run resumes correctly, on all devices with deterministic kernels."""
    run, placement = _small(setting)
    run = run.override({"execution.deterministic": True})
    whole, broken = (_job(run, placement, setting) for _ in range(2))
    worker, checkpoints = LocalWorker(broken), folder_of(broken).checkpoints
    while worker.poll() is None and max(checkpoints.steps(), default=0) == 0:
        time.sleep(0.005)
    why, was_running = worker.close(), folder_of(broken).record()["state"] == "running"
    require(was_running, f"The worker had ended before it was killed. {why}")
    resumed, uninterrupted = _train(broken), _train(whole)
    losses = [record["final"]["train/loss"] or float("nan") for record in (resumed, uninterrupted)]
    first = next(read_metrics(folder_of(whole).metrics))["train/loss"] or 0
    require(losses[1] < 0.8 * first, f"The loss went only from {first:.3g} to {losses[1]:.3g}.")
    is_near = abs(losses[0] / losses[1] - 1) < ROUNDING[run.train.precision]
    require(is_near, f"The resumed run ended at a loss of {losses[0]:.4g}, not {losses[1]:.4g}.")
    is_same = _are_same(resumed, uninterrupted)
    require(is_same, "With execution.deterministic, the resumed run ended with other weights.")
    return {
        "resumed_after_step": resumed["attempts"][-1]["start_step"],
        "same_bits": is_same,
        "export_error": resumed["exports"]["hf"]["logit_error"]["read_back"],
    }


def bits(setting: Setting) -> Figures:
    """Check whether two runs with the usual kernels end with identical weights."""
    run, placement = _small(setting)
    run = run.override({"train.steps": 10})
    return {"same_bits": _are_same(*(_train(_job(run, placement, setting)) for _ in range(2)))}


def speed(setting: Setting, precision: str | None = None) -> Figures:
    placement = _placement(setting)
    platform, devices = placement.platform or "cpu", placement.devices_per_node or 1
    if precision and platform != "gpu":
        return {"why": "It needs a GPU."}
    run = wide_run(setting.scratch, setting.framework, platform, devices)
    run = run.override({"train.precision": precision} if precision else {})
    write_data(setting.scratch, run.train.seq_len)
    with open_engine(run, RankInfo(placement)) as engine:
        engine.initialize()
        updates = engine.updates(objective_of(run).prepare(_inputs(run)))
        for count in (WARMUP_STEPS, TIMED_STEPS):
            started = time.perf_counter()
            last = dict(list(itertools.islice(updates, count))[-1])
        rate = TIMED_STEPS * run.train.tokens_per_step / (time.perf_counter() - started)
        memory, described = _peak_gib(setting, last), engine.describe()
    require(last["train/loss"] < float("inf"), "The loss is not finite.")
    peak = described["hardware"]["peak_flops"]
    return {
        "tokens_per_second": round(rate / devices),
        "mfu": peak and rate * run.flops_per_token / peak,
        "peak_memory_gib": memory,
        "planned_gib": fit(run, Hardware(platform, devices, None)).memory_gib,
        **{key: described[key] for key in ("attention", "loss_kernel")},
        "shape": run.model.to_dict() | {"seq_len": run.train.seq_len},
    }


def float8_speed(setting: Setting) -> Figures:
    return speed(setting, "float8")


def _peak_gib(setting: Setting, metrics: dict[str, float]) -> float:
    """Return the device's peak memory, or the whole process's on a CPU."""
    if setting.framework == "torch":
        return metrics["throughput/peak_memory_gib"]
    counts = sys.modules["jax"].local_devices()[0].memory_stats()
    return counts["peak_bytes_in_use"] / GIB if counts else process_peak_gib()


def _placement(setting: Setting) -> Placement:
    """Find the devices in a subprocess, since the first process to find a TPU holds it."""
    keep_libraries_at_home()
    for module in _NEEDS[setting.framework]:
        if not importlib.util.find_spec(module):
            raise ModuleNotFoundError(name=module)
    importlib.import_module("pinfold.nodes.train.work.attempt")
    code = f"{_DEVICES[setting.framework]}; import json; print(json.dumps(found))"
    result = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True)
    platform, devices = json.loads(result.stdout.splitlines()[-1])
    processes = devices if setting.framework == "torch" else 1
    return Placement(platform=platform, devices_per_node=devices, processes=processes)


def _small(setting: Setting) -> tuple[Run, Placement]:
    placement = _placement(setting)
    sizes = placement.platform or "cpu", placement.devices_per_node or 1
    run = small_run(setting.scratch, setting.framework, *sizes)
    write_data(setting.scratch, run.train.seq_len // 3)
    return run, placement


def _inputs(run: Run) -> dict[str, Any]:
    data = {"train": content_digest(run.data.train)}
    return data | {"tokenizer": tokenizer_digest(run.data.tokenizer), "lock": "", "harness": ""}


def _job(run: Run, placement: Placement, setting: Setting) -> RunJob:
    name, store = uuid.uuid4().hex[:16], str(setting.scratch / "runs")
    header = {
        "id": name,
        "name": run.name,
        "steps": run.train.total_steps,
        "spec": run.to_dict(),
        "inputs": _inputs(run),
        "harness": {"rev": None},
        "closure": RunKind().store_inputs(Store.open(store), run, {}),
    }
    return RunJob(id=name, store=store, run=run, header=header, placement=placement)


def _train(job: RunJob) -> Record:
    worker = LocalWorker(job.replace(placement=job.placement.replace(gang=uuid.uuid4().hex)))
    while worker.poll() is None:
        time.sleep(0.05)
    why, folder = worker.close(), folder_of(job)
    for log in folder.logs.names():
        print((folder.logs / log).read().decode(errors="replace"), file=sys.stderr)
    require(folder.status().state == "done", f"The run did not finish. {why}")
    return folder.record()


def _are_same(record: Record, other: Record) -> bool:
    is_same = record["weights_sha256"] == other["weights_sha256"]
    is_cpu = record["attempts"][-1]["hardware"]["platform"] == "cpu"
    require(is_same or not is_cpu, "Two runs on this CPU ended with different weights.")
    return is_same
