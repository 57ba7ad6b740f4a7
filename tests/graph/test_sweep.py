"""The order and the limits in which jobs start, on a back end that lives in this process."""

import pytest

import pinfold as pf
from pinfold import backends
from pinfold.graph.context import LaunchContext
from pinfold.graph.scheduling.interrupts import Interrupts
from pinfold.graph.scheduling.scheduler import Scheduler
from pinfold.nodes.function.spec import ArtifactJob
from pinfold.nodes.train.spec.job import RunJob
from pinfold.project.project import Project
from pinfold.spec.cluster import Cluster
from pinfold.store.runs import Status, Store
from support import ROOT
from support.tiny import tiny_run


class Here(Cluster):
    @property
    def is_this_machine(self):
        return True


class InProcess:
    """A job ends at its tenth poll. The one named `bad` fails, and `busy` is put back once."""

    def __init__(self):
        self.live, self.together, self.started = set(), [], []

    def start(self, job, lock, folder, earlier):
        self.live.add(job.node.name)
        self.started.append(job.node.name)
        self.together.append(" ".join(sorted(self.live)))
        return Job(self, job)

    def show(self, job, status, ended):
        pass


class Job:
    def __init__(self, backend, job):
        self.backend, self.job, self.polls = backend, job, 0

    def poll(self):
        self.polls, name = self.polls + 1, self.job.node.name
        if self.polls < 10:
            return None
        self.backend.live.remove(name)
        is_put_back = name == "busy" and self.backend.started.count(name) == 1
        return backends.End("It broke." if name == "bad" else None, is_put_back)

    def status(self):
        return Status("running")


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    backend, store = InProcess(), Store.open(str(tmp_path))
    monkeypatch.setattr("pinfold.graph.scheduling.scheduler.backend_for", lambda _: backend)
    monkeypatch.setattr("pinfold.graph.scheduling.scheduler._POLL_SECONDS", 0)
    monkeypatch.setattr("pinfold.graph.scheduling.cores.usable_cores", lambda: 2)

    def job(name, resources):
        shared = {"id": f"{name:0<16}", "store": str(tmp_path), "header": {}}
        if resources is None:
            return RunJob(run=tiny_run().replace(name=name), **shared)
        resources = pf.Resources(**resources)
        artifact = pf.Artifact(name=name, function="own:f", resources=resources)
        return ArtifactJob(artifact=artifact, **shared)

    def run(cluster, **nodes):
        made = Scheduler(
            LaunchContext(Project.load(ROOT), cluster, store, "test"), Interrupts(), backend
        )
        made.run([job(name, resources) for name, resources in nodes.items()])
        backend.failures = made.failures
        return backend

    run.store = store
    return run


def test_this_machine_trains_one_run_beside_as_many_functions_as_it_has_cores(sweep):
    nodes = {"a": None, "b": None, "f": {}, "g": {}, "h": {}}
    together = sweep(Here(), **nodes).together
    assert together[:3] == ["a", "a f", "a f g"] and len(together) == 5
    assert not any({"a", "b"} <= set(one.split()) or "f g h" in one for one in together)


def test_a_function_with_an_accelerator_or_with_more_cores_than_there_are_goes_alone(sweep):
    nodes = {"a": None, "gpu": {"accelerator": "H100:1"}, "big": {"cpus": 8}, "f": {}}
    together = sweep(Here(), **nodes).together
    assert len(together) == 4 and not {"a gpu", "big f"} & set(together)


@pytest.mark.parametrize(("limit", "most"), [(None, 3), (2, 2)])
def test_a_cluster_takes_all_that_its_profile_allows(sweep, limit, most):
    together = sweep(Cluster(max_runs=limit), a=None, b=None, f={}).together
    assert max(len(one.split()) for one in together) == most


def test_a_failure_or_a_stop_holds_up_no_other_and_a_busy_node_is_tried_again(sweep):
    sweep.store.request_stop("stopped".ljust(16, "0"))
    backend = sweep(Here(), bad=None, stopped=None, busy=None, last=None)
    assert backend.started == ["bad", "busy", "busy", "last"]
    assert list(backend.failures.values()) == ["It broke."]
