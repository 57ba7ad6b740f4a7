"""Real servers on loopback, each ended by its process id. A test is skipped without its own."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.launching import wait_for


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        # CI has installed them all, so there a skip would hide a broken install.
        stop = pytest.fail if os.environ.get("PINFOLD_NEEDS_SERVERS") else pytest.skip
        stop(f"needs {', '.join(missing)} on the PATH; .ci/run installs it")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Minio:
    def __init__(self, folder):
        need("minio")
        self.folder, self.port = folder, free_port()
        (folder / "data/bucket").mkdir(parents=True)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "testkey",
            "AWS_SECRET_ACCESS_KEY": "testsecret",
        }

    def __enter__(self):
        settings = {"MINIO_ROOT_USER": "testkey", "MINIO_ROOT_PASSWORD": "testsecret"}
        settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        settings |= {"MINIO_DOMAIN": "localhost", "HOME": str(self.folder)}
        self._process = subprocess.Popen(
            ["minio", "server", "--quiet", "data", "--address", f"127.0.0.1:{self.port}"],
            cwd=self.folder,
            env={"PATH": os.environ["PATH"], **settings},
        )
        wait_for(lambda: is_listening(self.port), seconds=60, pause=0.1)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()


_SLURM_CONF = """\
ClusterName=test
SlurmctldHost=localhost
SlurmctldPort={controller}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={d}/munge.sock,cred_expire=5
CredType=cred/munge
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={d}/state
SlurmdSpoolDir={d}/spool-%n
SlurmctldPidFile={d}/ctld.pid
SlurmdPidFile={d}/%n.pid
SlurmctldLogFile={d}/ctld.log
SlurmdLogFile={d}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=20
GresTypes=gpu
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={n1} CPUs=8 RealMemory=16000 Gres=gpu:2
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={n2} CPUs=8 RealMemory=16000 Gres=gpu:2
PartitionName=main Nodes=n1,n2 Default=YES MaxTime=INFINITE State=UP
PartitionName=closed Nodes=n1,n2 MaxTime=INFINITE State=DOWN
"""
_ACCOUNTING = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=localhost
AccountingStoragePort={dbd}
AccountingStoragePass={d}/munge.sock
"""
_SLURMDBD_CONF = """\
AuthType=auth/munge
AuthInfo=socket={d}/munge.sock
DbdHost=localhost
DbdPort={dbd}
SlurmUser=root
PidFile={d}/dbd.pid
LogFile={d}/dbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort={database}
StorageUser=root
"""


@contextlib.contextmanager
def slurm_cluster(accounting):
    """Two nodes. Yields the variables that reach them."""
    if os.geteuid():
        pytest.skip("Slurm's daemons need root")
    need("slurmctld", "slurmd", "sbatch", "munged", *["slurmdbd", "mariadbd"] * accounting)
    with contextlib.ExitStack() as stack:
        # Not pytest's folder: a socket's path has at most 107 bytes.
        d = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
        values = {name: free_port() for name in ("controller", "n1", "n2", "dbd", "database")}
        values |= {"d": d}
        env = {"SLURM_CONF": str(d / "slurm.conf")}

        def start(*command):
            log = stack.enter_context((d / "daemons.log").open("a"))
            process = subprocess.Popen(command, env=os.environ | env, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.kill)

        def ask(*command):
            return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)

        conf = (_SLURM_CONF + _ACCOUNTING * accounting).format(**values)
        (d / "slurm.conf").write_text(conf)
        # Slurm takes any character device for a GPU.
        (d / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (d / "munge.key").write_bytes(os.urandom(128))
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "-F", "-f", *(f"--{flag}={d}/munge.{end}" for flag, end in files.items()))
        wait_for((d / "munge.sock").exists, seconds=30)
        if accounting:
            (d / "slurmdbd.conf").write_text(_SLURMDBD_CONF.format(**values))
            (d / "slurmdbd.conf").chmod(0o600)
            own = ["--no-defaults", "--user=root", f"--datadir={d}/db"]
            ask("mariadb-install-db", *own, "--auth-root-authentication-method=normal")
            where = [f"--socket={d}/db.sock", "--bind-address=127.0.0.1"]
            start("mariadbd", *own, *where, f"--port={values['database']}")
            wait_for(lambda: is_listening(values["database"]), seconds=60, pause=0.1)
            start("slurmdbd", "-D")
            wait_for(lambda: is_listening(values["dbd"]), seconds=60, pause=0.1)
        start("slurmctld", "-D")
        for node in ("n1", "n2"):
            start("slurmd", "-D", "-N", node)
        idle = ["sinfo", "-h", "-p", "main", "-t", "idle", "-o", "%D"]
        wait_for(lambda: ask(*idle).stdout.strip() == "2", seconds=60, pause=0.2)
        try:
            yield env
        finally:
            ask("scancel", "--user=root")
            wait_for(lambda: not ask("squeue", "-h").stdout, seconds=60, pause=0.2)


# Regions, and a gang of two GPU hosts that Iris's in-memory cloud provides.
_FLEET = """
import sys
from pinfold.backends.standalone.iris_cluster import stay_on_loopback

stay_on_loopback()
from iris.cluster import local_cluster
from iris.cluster.config import IrisClusterConfig, make_local_config

def group(name, region, vms, **device):
    resources = dict(cpu=8, ram="64GB", disk="100GB", capacity_type="on-demand", **device)
    return dict(
        name=name, buffer_slices=1, max_slices=1, num_vms=vms, resources=resources,
        slice_template=dict(num_vms=vms, gcp=dict(zone=region + "-a")),
        worker=dict(attributes={"region": region, "leafgroup": name}),
    )

groups = {
    "cpu": group("cpu", "us-west1", 1, device_type="cpu"),
    "gpu": group("gpu", "us-east1", 2, device_type="gpu", device_variant="H100", device_count=8),
}
local_cluster.save_credentials = lambda _: None
config = make_local_config(IrisClusterConfig.model_validate({"scale_groups": groups}))
cluster = local_cluster.LocalCluster(config)
print(cluster.start(), flush=True)
sys.stdin.read()
cluster.close()
"""


@contextlib.contextmanager
def iris_controller(folder, env=None):
    """Yields its URL. Its tasks inherit its environment, which has none of the tests' secrets."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    variables = {k: v for k, v in os.environ.items() if "_ACCESS_KEY" not in k} | (env or {})
    command = [sys.executable, "-c", _FLEET]
    with subprocess.Popen(command, cwd=folder, env=variables, **pipes) as server:
        yield server.stdout.readline().strip()
