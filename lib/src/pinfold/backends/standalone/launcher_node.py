"""A node's part of `pinfold run`: the experiment's own launcher trains one run, as on a laptop.

It has only what every harness that was ever pinned depends on, and uses only the launcher's fixed
options. The argument names the job's file.
"""

import contextlib
import hashlib
import io
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any, NoReturn

import fsspec
import psutil

Json = dict[str, Any]
_INTERRUPTED_EXIT_CODE = 76


def main(job: Json, scratch: Path) -> int:
    launcher, placement = job["launcher"], job["placement"]
    _enter(job)
    root = Path(launcher["root"]) if launcher["root"] else _unpack(job, scratch / "checkout")
    folder = root / launcher["working_folder"]
    folder.mkdir(parents=True, exist_ok=True)
    # So that the run's record says where it was trained.
    profile = scratch / "profile.toml"
    profile.write_text(f"name = {json.dumps(placement['cluster'], ensure_ascii=False)}\n", "utf-8")
    command = [sys.executable, str(root / launcher["script"]), *launcher["arguments"]]
    command += [f"--cluster={profile}", f"--store={job['store']}", f"--only={job['id']}", "--json"]

    planned = _Launch([*command, "plan"], folder)
    if not planned.signalled:
        hardware = planned.run("This is not the run that was submitted. ").get("hardware", {})
        if (wanted := placement["platform"]) and hardware.get("platform", wanted) != wanted:
            _fail(f"This job needs a {wanted.upper()}, and its node shows none.")
    last = planned if planned.signalled else _Launch([*command, *launcher["options"]], folder)
    if last.signalled and last.exit_code:
        if last.signalled == signal.SIGUSR1:
            Path("handover").touch()
        return _INTERRUPTED_EXIT_CODE
    if (run := last.run())["state"] == "failed":
        _fail(run["message"])
    return 0


class _Launch:
    """One call of the launcher, to its end."""

    def __init__(self, command: list[str], folder: Path) -> None:
        self.signalled: int | None = None
        # Slurm warns every process of the time limit, and the launcher is to ignore that.
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        self._process = psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE)
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, self._stop)
        self._output = self._process.communicate()[0]
        self.exit_code: int = self._process.returncode

    def run(self, on_error: str = "") -> Json:
        try:
            answer = json.loads(self._output)
        except ValueError:
            _fail(f"The launcher exited with code {self.exit_code}. `logs --job` says why.")
        if "runs" not in answer:
            _fail(on_error + answer["error"])
        run: Json = answer["runs"][-1]  # It comes after the runs that it depends on.
        return run

    def _stop(self, number: int, _: object) -> None:
        """Tell the worker to save and end. A second signal to its launcher would stop the save."""
        self.signalled = self.signalled or number
        with contextlib.suppress(psutil.Error):
            for process in self._process.children() or [self._process]:
                process.terminate()


def _enter(job: Json) -> None:
    placement = job["placement"]
    for name in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME", "PINFOLD_RANK", "PINFOLD_HOST"):
        os.environ.pop(name, None)
    os.environ.update(placement["environment"] or {}, PINFOLD_OWN_LAUNCHER="1")
    if placement["platform"] == "cpu":
        os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    if folder := os.environ.get("RIGGING_SECRETS_DIR"):  # Iris hands them over as files.
        files = [Path(folder, name) for name in job["secrets"]]
        os.environ.update({file.name: file.read_text() for file in files if file.exists()})
    if style := os.environ.get("PINFOLD_S3_ADDRESSING"):
        settings = {"config_kwargs": {"s3": {"addressing_style": style}}}
        os.environ["FSSPEC_S3"] = json.dumps(settings)
        fsspec.config.set_conf_env(fsspec.config.conf)


def _unpack(job: Json, folder: Path) -> Path:
    sha256 = job["launcher"]["snapshot"]
    try:
        fs, path = fsspec.core.url_to_fs(f"{job['store']}/objects/{sha256}")
        content = fs.cat_file(path)
    except Exception as error:  # Each file system has errors of its own.
        _fail(f"This node cannot read the experiment from {job['store']}: {error!r}")
    if hashlib.sha256(content).hexdigest() != sha256:
        _fail(f"{job['store']}/objects/{sha256} is damaged. Delete it, and launch again.")
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def _fail(message: str) -> NoReturn:
    sys.exit(f"pinfold: {' '.join(message.splitlines())}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="pinfold-") as name:
        sys.exit(main(json.loads(Path(sys.argv[1]).read_bytes()), Path(name)))
