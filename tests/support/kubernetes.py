"""A real Kubernetes of one node, in namespaces of its own, with MinIO beside it.

Its network has only a loopback interface, so whatever talks to it runs under `Cluster.inside`.
kubelet would change settings of the whole machine, and here sees files in their place.
"""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from support import notes
from support.launching import wait_for
from support.servers import need

IMAGE = "localhost/host-tools:1"
S3 = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9000",
    "AWS_ACCESS_KEY_ID": "clusterkey",
    "AWS_SECRET_ACCESS_KEY": "cluster-0123456789",
}
_KERNEL_SETTINGS = {"vm/overcommit_memory": 1, "kernel/panic": 10, "kernel/panic_on_oops": 1}
_CGROUPS = Path("/sys/fs/cgroup")
_PROGRAMS = ("etcd", "kube-apiserver", "kubelet", "kubectl", "containerd", "runc", "busybox")

# As the first process of its namespaces, so that all others end with it.
_BOOT = """\
set -e
mount --make-rprivate /
for folder in /run /var/lib /var/log; do mount -t tmpfs none $folder; done
{bind_settings}
umount -R /sys/fs/cgroup
{mount_cgroups}
busybox ip link set lo up
start() {{ "$@" >"$1.log" 2>&1 & }}
start etcd --data-dir /var/lib/etcd --listen-client-urls http://127.0.0.1:2379 \\
    --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380
start containerd --config containerd.toml
start minio server --quiet s3 --address 127.0.0.1:9000
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 \\
    --advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir certificates \\
    --token-auth-file tokens.csv --authorization-mode RBAC \\
    --service-cluster-ip-range 10.96.0.0/24 \\
    --service-account-issuer https://127.0.0.1 --service-account-key-file accounts.key \\
    --service-account-signing-key-file accounts.key
until kubectl --kubeconfig admin get --raw /readyz; do sleep 0.3; done
ctr -n k8s.io images import --snapshotter native image.tar
start kube-controller-manager --kubeconfig admin --secure-port 0 --leader-elect=false
start kube-scheduler --kubeconfig admin --secure-port 0 --leader-elect=false
start kubelet --kubeconfig admin --config kubelet.json --hostname-override 127.0.0.1
read -r || true
"""
_CONTAINERD = """\
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/containerd/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
disable_apparmor = true
containerd.snapshotter = "native"
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni" }}
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": "127.0.0.1",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "protectKernelDefaults": True,
    "cgroupDriver": "cgroupfs",
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "failSwapOn": False,
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,
    "volumePluginDir": "/var/lib/kubelet/plugins-for-volumes",
    "resolvConf": "",
}


@dataclass
class Cluster:
    folder: Path
    pid: int

    @property
    def network(self):
        return f"/proc/{self.pid}/ns/net"

    @property
    def inside(self):
        """The start of a command that runs in the cluster's network."""
        return ["nsenter", f"--net={self.network}"]

    def kubectl(self, *arguments, given=None, check=True):
        """Run kubectl as the administrator. `given` is a manifest, as text or as a dict."""
        own = ["--kubeconfig", self.folder / "admin", "--cache-dir", self.folder / "kubectl"]
        text = json.dumps(given) if isinstance(given, dict) else given
        command = [*self.inside, "kubectl", *own, *arguments]
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done

    def items(self, kind, *arguments):
        return json.loads(self.kubectl("get", kind, *arguments, "-o", "json").stdout)["items"]

    def kubeconfig(self, user, namespace="default"):
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {
                    "name": "test",
                    "cluster": {
                        "server": "https://127.0.0.1:6443",
                        "certificate-authority": str(self.folder / "certificates/apiserver.crt"),
                    },
                }
            ],
            "users": [{"name": user, "user": {"token": f"token-of-{user}"}}],
            "contexts": [
                {
                    "name": "test",
                    "context": {"cluster": "test", "user": user, "namespace": namespace},
                }
            ],
            "current-context": "test",
        }
        file = self.folder / (user if namespace == "default" else f"{user}-in-{namespace}")
        file.write_text(json.dumps(config))
        return str(file)


@contextlib.contextmanager
def kubernetes_cluster():
    """Yield a cluster with the users `admin` and `researcher`. The second has no rights yet."""
    if sys.platform != "linux" or os.geteuid():
        pytest.skip("kubelet needs root on Linux")
    need(*_PROGRAMS, "minio")
    settings = _kernel_settings()
    with tempfile.TemporaryDirectory(prefix="kubernetes-") as name, _own_cgroups() as cgroups:
        folder = Path(name)
        _write_files(folder)
        joining = "".join(f"echo $$ >{cgroup}/cgroup.procs; " for cgroup in cgroups)
        private = "--net --mount --pid --cgroup --uts --ipc --mount-proc --fork --kill-child"
        minio = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        minio["MINIO_ROOT_USER"] = S3["AWS_ACCESS_KEY_ID"]
        minio["MINIO_ROOT_PASSWORD"] = S3["AWS_SECRET_ACCESS_KEY"]
        with (
            (folder / "boot.log").open("w") as log,
            subprocess.Popen(
                ["bash", "-ec", f"{joining}exec unshare {private} bash boot.sh"],
                cwd=folder,
                env={"PATH": os.environ["PATH"], "HOME": name, **minio},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            ) as boot,
        ):
            try:
                (first,) = wait_for(psutil.Process(boot.pid).children, seconds=10)
                cluster = Cluster(folder, first.pid)
                wait_for(lambda: _is_ready(cluster, boot), seconds=240, pause=0.5)
                notes.listen(cluster.network)
                yield cluster
            finally:
                boot.kill()
    assert _kernel_settings() == settings


def _is_ready(cluster, boot):
    assert boot.poll() is None, (cluster.folder / "boot.log").read_text()
    if not (cluster.folder / "kubelet.log").exists():
        return False
    return any(not node["spec"].get("taints") for node in cluster.items("nodes"))


def _kernel_settings():
    return {name: Path("/proc/sys", name).read_text() for name in _KERNEL_SETTINGS}


def _cgroup_mounts():
    """Return the folder, type and options of each hierarchy: one for version 2, many for 1."""
    mounts = (line.split()[1:4] for line in Path("/proc/self/mounts").read_text().splitlines())
    return [mount for mount in mounts if mount[1] in ("cgroup", "cgroup2")]


@contextlib.contextmanager
def _own_cgroups():
    """Yield a new child of our cgroup in each hierarchy, and remove them all afterwards."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    ours = {controllers: path for _, controllers, path in lines}
    name, made = f"pinfold-test-{uuid.uuid4().hex[:8]}", []
    try:
        for mount, kind, options in _cgroup_mounts():
            has = set(options.split(","))
            key = "" if kind == "cgroup2" else next(c for c in ours if set(c.split(",")) <= has)
            made.append(child := Path(mount + ours[key], name))
            child.mkdir()
            for setting in ("cpuset.cpus", "cpuset.mems") if "cpuset" in has else ():
                (child / setting).write_text((child.parent / setting).read_text())
        yield made
    finally:
        for child in made:
            wait_for(lambda child=child: _remove_cgroup(child), seconds=60, pause=0.2)


def _remove_cgroup(cgroup):
    for folder, _, _ in os.walk(cgroup, topdown=False):
        with contextlib.suppress(OSError):  # Its processes have yet to end.
            os.rmdir(folder)
    return not cgroup.exists()


def _write_files(folder):
    for number, value in enumerate(_KERNEL_SETTINGS.values()):
        (folder / f"setting-{number}").write_text(f"{value}\n")
    binding = (
        f"mount --bind setting-{number} /proc/sys/{name}"
        for number, name in enumerate(_KERNEL_SETTINGS)
    )
    mounting = [f"mount -t tmpfs none {_CGROUPS}"] + [
        f"mkdir -p {mount}; mount -t {kind} -o {options} none {mount}"
        for mount, kind, options in _cgroup_mounts()
    ]
    loopback = {"cniVersion": "0.4.0", "name": "lo", "plugins": [{"type": "loopback"}]}
    files = {
        "boot.sh": _BOOT.format(
            bind_settings="\n".join(binding), mount_cgroups="\n".join(mounting)
        ),
        "containerd.toml": _CONTAINERD.format(image=IMAGE, folder=folder),
        "kubelet.json": json.dumps(_KUBELET),
        "cni/lo.conflist": json.dumps(loopback),
        "tokens.csv": "token-of-admin,admin,1,system:masters\ntoken-of-researcher,researcher,2\n",
    }
    for name in ("cni", "s3/bucket"):
        (folder / name).mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key"], check=True)
    Cluster(folder, 0).kubeconfig("admin")
    _write_image(folder)


def _write_image(folder):
    """Write an image of busybox, whose /bin and /lib lead into a /usr that pods mount."""
    (root := folder / "image").mkdir()
    shutil.copy(shutil.which("busybox"), root / "busybox")
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)
    with tarfile.open(folder / "layer.tar", "w") as layer:
        layer.add(root, ".")
    digest = hashlib.sha256((folder / "layer.tar").read_bytes()).hexdigest()
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
        "os": "linux",
        "config": {"Entrypoint": ["/busybox", "sleep", "1000000"], "Env": ["PATH=/usr/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    listing = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "manifest.json").write_text(json.dumps(listing))
    with tarfile.open(folder / "image.tar", "w") as image:
        for name in ("config.json", "manifest.json", "layer.tar"):
            image.add(folder / name, name)
