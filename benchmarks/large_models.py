"""The torch engine on several ranks: its memory while loading, its step, and `plan`'s estimates.

The ranks run this checkout's harness, with exp5000's packages.
"""

import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import pinfold as pf
from benchmarks.timing import EXPERIMENT, Measure, take_turns, with_empty_cache
from pinfold.backends.slurm.profile import SlurmCluster
from pinfold.doctor.models import small_run, write_data
from pinfold.machine import TUNED_HEAP
from pinfold.models.export.writer import model_config
from pinfold.preflight.devices import GIB, Hardware
from pinfold.preflight.fitting import fit
from pinfold.preflight.hosts import host_needs
from pinfold.tools import uv_or_fail

_HOME = EXPERIMENT.with_name("exp5000")
_TOLERANCE = 0.15
_AS_ON_A_GPU: dict[str, object] = {"train.precision": "bfloat16", "execution.loss_kernel": "fused"}
_KEEP: dict[str, object] = {"execution.gradient_checkpointing": False}
# Layers, width, MLP width, heads, KV heads, vocabulary.
_LLAMAS = {
    "45M": (8, 512, 1408, 8, 8, 16384),
    "160M": (12, 768, 3072, 12, 12, 32000),
    "310M": (16, 1024, 4096, 16, 8, 32000),
    "1.7B": (24, 2048, 8192, 32, 32, 32000),
    "7B": (32, 4096, 11008, 32, 32, 32000),
    "8B": (32, 4096, 14336, 32, 8, 128256),
    "38B": (48, 8192, 24576, 64, 8, 32000),
}
# The model, the length, the ranks, and each rank's rows in a step; then the rest.
_FAKED: dict[str, tuple[str, int, int, int, dict[str, object]]] = {
    "7B": ("7B", 4096, 32, 2, {}),
    "7B, no checkpointing": ("7B", 4096, 32, 1, _KEEP),
    "7B, recomputing the MLP": ("7B", 4096, 32, 1, {"execution.recompute": "mlp"}),
    "8B, 4 copies, accumulating": (
        *("8B", 8192, 32, 2),
        {"execution.mesh.data": 4, "execution.microbatch": 1},
    ),
    "38B": ("38B", 4096, 32, 4, {}),
    "38B, tensor 4": ("38B", 4096, 32, 1, {"execution.mesh.tensor": 4}),
}
_REAL: dict[str, tuple[str, int, int, int, dict[str, object]]] = {
    "310M": ("310M", 256, 4, 1, {}),
    "310M, tensor 2": ("310M", 256, 4, 1, {"execution.mesh.tensor": 2}),
    "160M, 2 copies": ("160M", 512, 4, 1, {"execution.mesh.data": 2}),
    "45M, no checkpointing": ("45M", 1024, 2, 4, _KEEP),
}


def loading(scratch: Path) -> Iterator[Measure]:
    """A Llama of 1.7B parameters, stored in 16 bits, which trains in 32."""
    run = _run(folder := with_empty_cache(scratch), "1.7B", 512, 4, 1)
    (weights := folder / "model").mkdir()
    draws = np.random.default_rng(0).normal(0, 0.02, 2**20).astype(np.float16)
    # A file at a time, since a rank's peak starts from that of the process that forked it.
    files = {name: f"{name}.safetensors" for name in run.model.tensors}
    for name, tensor in run.model.tensors.items():
        save_file({name: np.resize(draws, tensor.shape)}, weights / files[name])
    (weights / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (weights / "config.json").write_text(json.dumps(model_config(run.model, 512)))
    run, whole = run.override({"model.weights": str(weights)}), 4 * run.parameters / GIB
    idle, peak = (_measured(measure, run, 4, folder) for measure in ("imported", "loading"))
    yield Measure("A rank of 4 as it loads, against the weights", peak, whole, "GiB", 0.4)
    yield Measure("The same, less its peak before it loads", peak - idle, whole, "GiB", 0.4)


def step(scratch: Path) -> Iterator[Measure]:
    """Both sides train on full rows in float32, and recompute nothing."""
    run = _run(folder := with_empty_cache(scratch), "45M", 512, 2, 2)
    run = run.override(_KEEP | {"execution.compile": True})
    ours, plain = take_turns(
        2,
        lambda: _measured("our_step", run, 2, folder),
        lambda: _measured("plain_step", run, 2, folder),
    )
    yield Measure("A step on 2 ranks, against a plain FSDP loop", ours, plain, "s", 0.9)


def faked_estimates(scratch: Path) -> Iterator[Measure]:
    """One of 32 ranks in torch's fake process group, with a GPU's precision and loss."""
    for number, (name, (model, length, ranks, rows, changes)) in enumerate(_FAKED.items()):
        folder = with_empty_cache(scratch / str(number))
        run = _run(folder, model, length, ranks, rows).override(_AS_ON_A_GPU | changes)
        planned = fit(run, Hardware("gpu", ranks, None)).memory_gib
        yield _error(f"{name}: a device", planned, _measured("faked_memory", run, ranks, folder))


def real_estimates(scratch: Path) -> Iterator[Measure]:
    """Real ranks on CPUs, where a process holds both the host's part and the device's."""
    for number, (name, (model, length, ranks, rows, changes)) in enumerate(_REAL.items()):
        folder = with_empty_cache(scratch / str(number))
        run = _run(folder, model, length, ranks, rows).override(
            changes | {"checkpoints.export_on": "cpu"}
        )
        hardware = Hardware("cpu", ranks, None)
        device = fit(run, hardware).memory_gib
        host = host_needs(run, SlurmCluster(), hardware, str(folder)).host_memory_gib / ranks
        whole = _measured("process_memory", run, ranks, folder)
        yield _error(f"{name}: a process", device + host, whole)


def _error(name: str, planned: float, measured: float) -> Measure:
    print(f"{name}: planned {planned:.2f} GiB, measured {measured:.2f}", flush=True)
    return Measure(
        f"{name}, the plan's error", abs(planned - measured), measured, "GiB", _TOLERANCE
    )


def _run(folder: Path, model: str, length: int, ranks: int, rows: int) -> pf.Run:
    names = ("layers", "width", "mlp_width", "heads", "kv_heads", "vocab_size")
    shape = pf.Transformer.from_dict(
        {"architecture": "llama", **dict(zip(names, _LLAMAS[model], strict=True))}
    )
    write_data(folder, 2 * length, shape.vocab_size)
    changes = {"model": shape, "data.packing": "chunks", "train.seq_len": length}
    return small_run(folder, "torch", "cpu", 1).override(
        changes | {"train.batch_size": ranks * rows}
    )


def _measured(measure: str, run: pf.Run, ranks: int, folder: Path) -> float:
    uv_or_fail(_HOME, "install the experiment", "sync")
    (folder / "run.json").write_text(json.dumps(run.to_dict()))
    (folder / "meeting").unlink(missing_ok=True)
    script = Path(__file__).with_name("ranks_once.py")
    command = [_HOME / ".venv/bin/python", "-P", script, folder, measure, str(ranks)]
    variables = os.environ | {"PYTHONPATH": str(Path(pf.__file__).parents[1])}
    if measure != "faked_memory":
        # A launcher starts a worker of this size so, and a careful user would tune the plain loop.
        variables |= TUNED_HEAP
    processes = [
        subprocess.Popen([*map(str, command), str(rank)], env=variables, stdout=subprocess.PIPE)
        for rank in range(1 if measure == "faked_memory" else ranks)
    ]
    printed = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        raise RuntimeError(f"A rank failed to measure {measure}.")
    return float(printed[0].splitlines()[-1])
