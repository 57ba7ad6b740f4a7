"""A real Kubernetes of one node, used with only the manual's Role."""

import json
import re
import shlex
import sys
from pathlib import Path

import psutil
import pytest

from pinfold.backends import backend_for
from pinfold.backends.profiles import load_cluster
from support import ROOT
from support.kubernetes import IMAGE, S3, kubernetes_cluster
from support.launching import finish, wait_for
from support.maps import mapping
from support.pipeline import MANY, MIXED, nodes, pipeline, rewrite, see_array_through, states

pytestmark = pytest.mark.system
ONE_FUNCTION = 'return [made("words", "count", {"text": "words.txt"}, hold=hold)]'
NAMESPACES = ("default", "tight")


@pytest.fixture(scope="module")
def cluster():
    # The client is installed first, since the cluster's network reaches no index.
    list(backend_for(load_cluster("kubernetes", ROOT)).problems())
    role = re.search(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text())[1]
    with kubernetes_cluster() as running:
        running.kubectl("create", "namespace", "tight")
        for namespace in NAMESPACES:
            running.kubectl("apply", "-n", namespace, "-f", "-", given=role)
            binding = ["rolebinding", "pinfold", "--role", "pinfold", "--user", "researcher"]
            running.kubectl("create", "-n", namespace, *binding)
        keys = [f"--from-literal={name}={value}" for name, value in S3.items() if "_KEY" in name]
        running.kubectl("create", "secret", "generic", "pinfold", *keys)
        running.kubectl("create", "priorityclass", "batch", "--value=1")
        yield running


@pytest.fixture
def framework():
    return "numpy"


@pytest.fixture
def lab(cluster, tmp_path, framework):
    return Lab(cluster, pipeline(tmp_path / "exp", ONE_FUNCTION, framework))


class Lab:
    """An experiment whose launcher is on the cluster's network, and whose pods use our Python."""

    def __init__(self, cluster, experiment):
        self.experiment, folder = experiment, experiment.folder.parent
        environment = Path(experiment.python).parents[1]
        self.shared = {"/usr", sys.base_prefix, environment, ROOT}
        wrapper = folder / "inside"
        command = shlex.join([*cluster.inside, experiment.python])
        wrapper.write_text(f'#!/bin/bash\nexec {command} "$@"\n')
        wrapper.chmod(0o755)
        folder.chmod(0o777)
        experiment.python = str(wrapper)
        self.folder = folder
        self.env = S3 | {"KUBECONFIG": cluster.kubeconfig("researcher")}

    def options(self, top="", **settings):
        volumes = [f"{path}:{path}:ro" for path in self.shared] + [f"{self.folder}:{self.folder}"]
        usual = {"image": IMAGE, "secrets": ["pinfold"], "host_network": True, "volumes": volumes}
        lines = (f"{name} = {json.dumps(value)}\n" for name, value in (usual | settings).items())
        return self.experiment.profile(
            f'backend = "kubernetes"\nstore = "s3://bucket/{self.folder.name}"\n'
            f"install = false\nshared_filesystem = true\n{top}\n[kubernetes]\n{''.join(lines)}"
        )

    def __call__(self, *arguments, code=0):
        return self.experiment(*arguments, env=self.env, code=code)


def running_pods(cluster, job):
    pods = cluster.items("pods", "-l", f"job-name={job}", "--field-selector=status.phase=Running")
    return {
        pod["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"]: pod for pod in pods
    }


def evict(cluster, pod):
    name = pod["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    address = f"/api/v1/namespaces/default/pods/{name}/eviction"
    cluster.kubectl("create", "--raw", address, "-f", "-", given=eviction)


@pytest.mark.engine
@pytest.mark.parametrize("framework", ["transformers"])
def test_a_mixed_graph_survives_an_eviction_and_a_death_with_an_undisturbed_runs_bits(
    lab, cluster, hooks
):
    rewrite(lab.experiment, MIXED.replace('"train.steps": 3', '"train.steps": 9'))
    undisturbed = nodes(lab("--only", "tiny", "--nodes", 2, "--store", lab.folder / "local"))
    hooks.folder.chmod(0o777)
    (hooks.folder / "sockets").touch()
    (hooks.folder / "sockets").chmod(0o666)
    # Python reads these as it starts, before a worker could set the profile's.
    literals = (f"--from-literal={name}={value}" for name, value in hooks.env.items())
    cluster.kubectl("create", "secret", "generic", "hooks", *literals)
    options = lab.options("nodes = 2", secrets=["pinfold", "hooks"])
    hooks.hold(4)
    launcher = lab.experiment.start(*options, env=lab.env)
    hooks.await_held()
    job = nodes(lab("status", *options))["tiny"]["job"]["id"]
    first = running_pods(cluster, job)
    evict(cluster, first["1"])
    hooks.await_stop(4)
    hooks.hold(3)
    (hooks.folder / "hold-4").unlink()
    hooks.await_held()
    second = running_pods(cluster, job)
    uids = [[pods[rank]["metadata"]["uid"] for pods in (first, second)] for rank in "01"]
    assert uids[0][0] == uids[0][1] and uids[1][0] != uids[1][1]
    (worker,) = workers_of(cluster, rank=1)
    worker.kill()
    hooks.release()

    found = nodes(finish(launcher, seconds=900))
    assert {one["state"] for one in found.values()} == {"done"}
    assert found["tiny"]["weights_sha256"] == undisturbed["tiny"]["weights_sha256"]
    assert found["tiny"]["job"]["id"] == job and found["size"]["final"] == {"layers": 2}
    log = lab("logs", *options, "--only", "tiny").run["log"]
    assert re.findall(r"Starting after step (\d+)", log) == ["6"]
    everything = cluster.kubectl("get", "jobs,pods,configmaps", "-o", "json").stdout
    assert S3["AWS_SECRET_ACCESS_KEY"] not in everything


def workers_of(cluster, rank):
    processes = psutil.Process(cluster.pid).children(recursive=True)
    workers = (each for each in processes if "pinfold.worker" in each.cmdline())
    return [each for each in workers if each.environ()["PINFOLD_RANK"] == str(rank)]


def test_functions_travel_as_one_job_that_is_cleaned_up(lab, cluster):
    rewrite(lab.experiment, MANY)
    job = see_array_through(lab.experiment, lab.options(keep_hours=0.001), lab.env)
    assert (job["backend"], job["namespace"]) == ("kubernetes", "default")

    def left():
        everything = cluster.items("jobs,pods,configmaps")
        return [each for each in everything if each["metadata"]["name"].startswith(job["id"])]

    wait_for(lambda: not left(), seconds=60, pause=0.5)


def test_a_pod_unpacks_the_harness_and_says_why_it_cannot_install(lab):
    options = lab.options()
    options[1].write_text(options[1].read_text().replace("install = false", ""))
    message = nodes(lab(*options, code=1))["words"]["message"]
    assert re.search("has neither uv nor pip|Could not install the lock", message)
    assert message in lab("logs", "--job", *options).json["artifacts"][0]["log"]


def test_a_map_is_an_array_whose_tasks_share_its_files(cluster, tmp_path):
    lab = Lab(cluster, mapping(tmp_path / "exp"))
    kept = nodes(lab(*lab.options(), "--map-workers", 2))["kept"]
    assert kept["final"] == nodes(lab("--store", tmp_path / "local"))["kept"]["final"]
    (job,) = cluster.items("jobs", "--field-selector", f"metadata.name={kept['job']['id']}")
    assert job["spec"]["completions"] == 2


def test_the_shipped_profiles_job_needs_no_privileges_and_holds_no_secret(lab, cluster):
    text = (ROOT / "shared/clusters/kubernetes.toml").read_text()
    profile = lab.experiment.profile(re.sub(r"(?m)^# (?=\w+ = )", "", text))
    rewrite(lab.experiment, "return [tiny.override({'train.batch_size': 16})]")
    shown = lab("plan", "--show", *profile, "--nodes", 2, "--store", "s3://bucket/shown")
    assert S3["AWS_SECRET_ACCESS_KEY"] not in shown.out
    job = shown.run["submission"]["job"]
    pod = job["spec"]["template"]["spec"]
    assert job["spec"]["suspend"] and "gpus" in job["metadata"]["labels"].values()
    assert pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "8"
    cluster.kubectl("create", "namespace", "my-lab")
    cluster.kubectl("label", "namespace", "my-lab", "pod-security.kubernetes.io/enforce=restricted")
    wait_for(lambda: cluster.items("serviceaccounts", "-n", "my-lab"), pause=0.2)
    alone = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "one"}, "spec": pod}
    for manifest in (job, alone):
        cluster.kubectl("create", "-n", "my-lab", "--dry-run=server", "-f", "-", given=manifest)


@pytest.mark.parametrize(
    ("top", "settings", "message"),
    [
        ("", {"image": "localhost/absent:1"}, "cannot be pulled: .* Check kubernetes.image"),
        ("", {"secrets": ["absent"]}, 'secret "absent" not found. Create'),
        ("", {"volumes": ["absent:/data"]}, 'None of the nodes .*"absent" not found'),
        ("", {"volumes": ["/absent:/data"]}, "cannot start: .*/absent is not a directory"),
        ("", {"priority_class": "absent"}, "refuses its pods: no PriorityClass with name absent"),
        ("", {"namespace": "tight"}, "larger than its quota: .*pods=0"),
        ("", {"namespace": "other"}, "is forbidden: .* has the Role"),
    ],
    ids=["image", "secret", "claim", "path", "priority", "quota", "rights"],
)
def test_a_job_that_cannot_start_is_named_and_deleted(lab, cluster, top, settings, message):
    cluster.kubectl("create", "-n", "tight", "quota", "none", "--hard=pods=0", check=False)
    failed = nodes(lab(*lab.options(top, stuck_minutes=0.02, **settings), code=1))["words"]
    assert failed["state"] == "failed" and re.search(message, failed["message"])
    own = ["-A", "-l", f"job-name={failed['job'].get('id', 'none')}"]
    named = ["-A", "--field-selector", f"metadata.name={failed['job'].get('id', 'none')}"]
    wait_for(
        lambda: not cluster.items("jobs", *named) + cluster.items("pods", *own),
        seconds=60,
        pause=0.3,
    )


def test_a_pod_waits_for_busy_nodes_and_not_for_nodes_that_are_too_small(lab, cluster):
    asking = "return [made('words', 'count', {'text': 'words.txt'}).replace(resources=%s)]"
    options = lab.options(stuck_minutes=0.02)
    rewrite(lab.experiment, asking % "pf.Resources(cpus=4000)")
    message = nodes(lab(*options, code=1))["words"]["message"]
    assert re.search("None of the nodes can take its pod: .*Insufficient cpu", message)

    cores = cluster.items("nodes")[0]["status"]["allocatable"]["cpu"]
    container = {"name": "a", "image": IMAGE, "resources": {"requests": {"cpu": cores}}}
    spec = {"containers": [container], "hostNetwork": True, "terminationGracePeriodSeconds": 0}
    hog = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "hog"}, "spec": spec}
    cluster.kubectl("create", "-f", "-", given=hog)
    rewrite(lab.experiment, asking % "pf.Resources(cpus=1)")
    lab(*options, "--detach")
    wait_for(lambda: "busy" in nodes(lab("status", *options))["words"]["job"]["detail"], pause=1)
    reattached = lab.experiment.start(*options, env=lab.env)
    assert nodes(lab("status", *options))["words"]["job"]["state"] == "queued"
    cluster.kubectl("delete", "pod", "hog")
    done = nodes(finish(reattached))["words"]
    assert (done["state"], done["job"]["submission"]) == ("done", 2)


def test_running_out_of_memory_is_named_and_not_retried(lab):
    rewrite(lab.experiment, ONE_FUNCTION)
    message = nodes(lab(*lab.options("memory_gib = 0.03"), code=1))["words"]["message"]
    assert "ran out of memory at 31Mi. Raise memory_gib" in message


def test_a_job_in_a_queue_is_shown_and_stopped(lab, cluster):
    options = lab.options(queue="gpus", priority_class="batch", stuck_minutes=0.001)
    lab(*options, "--detach")
    job = nodes(lab("status", *options))["words"]["job"]
    assert (job["state"], job["detail"]) == ("queued", "It waits in Kueue's gpus.")
    assert states(lab("stop", *options)) == {"words": "stopped"}
    assert not cluster.items("jobs", "--field-selector", f"metadata.name={job['id']}")
