"""Docker and Pyxis, which cannot run here: the scripts call stand-ins for them."""

import json
import os

from support.launching import call

ODD = "/data/it's $(touch hacked) `x`"
NOTE_ARGUMENTS = '#!/bin/bash\nprintf "%s\\n" "$@"\n'
NAME_GPUS = '#!/bin/bash\nids=${1#--id=}; printf "GPU-of-%s\\n" ${ids//,/ }\n'


def arguments(experiment, runtime, script, tmp_path):
    cluster = experiment.profile(
        'backend = "slurm"\naccelerator = "H100:2"\nsecrets = ["MY_LOGIN"]\n[slurm.container]\n'
        f'runtime = "{runtime}"\nimage = "lab/image:1"\nmounts = [{json.dumps(ODD + ":/d:ro")}]\n'
        "limits = { stack = 4096 }"
    )
    job = experiment("plan", "--show", *cluster).run["submission"]
    os.makedirs(job["folder"])
    for name in ("docker", "srun"):
        (tmp_path / name).write_text(NOTE_ARGUMENTS)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "nvidia-smi").write_text(NAME_GPUS)
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "2,3"}
    env["MY_LOGIN"] = "planted-0123456789"
    found = call(["bash", "-c", job["files"][script]], tmp_path, env).expect(0).out
    assert "planted" not in found and not list(tmp_path.rglob("hacked"))
    return found.splitlines()


def test_docker(experiment, tmp_path):
    found, store = arguments(experiment, "docker", "task.sh", tmp_path), experiment.folder / "runs"
    expected = {f"--volume={ODD}:/d:ro", f"--volume={store}:{store}", "--env=MY_LOGIN"}
    assert expected | {
        '"device=GPU-of-2,GPU-of-3"',
        "--ulimit=stack=4194304",
        "--network=host",
    } <= set(found)
    assert found[-3:] == ["lab/image:1", "bash", "start.sh"]


def test_pyxis(experiment, tmp_path):
    found = arguments(experiment, "pyxis", "batch.sh", tmp_path)
    assert "--container-image=lab/image:1" in found and found[-2:] == ["bash", "task.sh"]
    assert any(one.startswith(f"--container-mounts={ODD}:/d:ro,") for one in found)
