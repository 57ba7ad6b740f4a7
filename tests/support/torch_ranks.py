"""Training many runs on one set of real torch ranks, which import torch only once."""

import itertools
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from pinfold.engines.engine import RankInfo, open_engine
from pinfold.models.export.verify import probe_tokens
from pinfold.spec.job import Placement
from support import tiny

STEPS = 2
_CODE = "tests"
"""A stand-in for the harness's hash, without which the engine caches no proof of packing."""


def outcome(run, place=None, load=None, save=None):
    """The first weights' hash, the metrics of some steps and of an evaluation, and some logits."""
    with open_engine(run, place or RankInfo(code=_CODE)) as engine:
        first, data = engine.weights_sha256(), tiny.prepared(run)
        engine.load(load, "state") if load else engine.initialize()
        rows = [dict(row) for row in itertools.islice(engine.updates(data), STEPS)]
        rows.append(engine.evaluate(data))
        if save:
            engine.save(save)()
        parts = [getattr(p, "_local_tensor", p).numel() for p in engine.model.parameters()]
        with engine._precision():
            autocast = torch.is_autocast_enabled("cpu"), torch.is_autocast_cache_enabled()
        return {
            "autocast and its cache": autocast,
            "first": first,
            "metrics": {
                f"{number} {name}": value
                for number, row in enumerate(rows)
                for name, value in row.items()
                if "throughput" not in name
            },
            "logits": engine.logits(probe_tokens(32, 16)),
            "share": sum(parts) / sum(p.numel() for p in engine.model.parameters()),
        }


def on_ranks(ranks, cases, folder):
    """Return rank 0's `outcome` for each case, which holds that function's arguments."""
    (folder / "cases").write_bytes(pickle.dumps(cases))
    command = [sys.executable, "-m", __name__, folder, str(ranks)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    # Linux shares the cores among sessions, and in one the ranks would wait long for each other.
    options = {"env": env, "start_new_session": True}
    processes = [subprocess.Popen([*command, str(rank)], **options) for rank in range(ranks)]
    try:
        assert [process.wait(1200) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    return pickle.loads((folder / "outcomes").read_bytes())


def _serve(folder, ranks, rank):
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=ranks, rank=rank)
    # Tracing is what can fail with sharded tensors, and building kernels takes a minute.
    torch.compiler.set_stance(force_backend="aot_eager")
    place, outcomes = RankInfo(Placement(processes=ranks), rank, code=_CODE), {}
    for name, case in pickle.loads((folder / "cases").read_bytes()).items():
        try:
            outcomes[name] = outcome(place=place, **case)
        except Exception:
            outcomes[name] = {"error": traceback.format_exc()}
    if rank == 0:
        (folder / "outcomes").write_bytes(pickle.dumps(outcomes))
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
