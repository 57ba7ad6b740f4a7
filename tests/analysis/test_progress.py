from pinfold.analysis.progress import Progress
from pinfold.nodes.train.spec.job import RunJob
from pinfold.store.runs import Status

METRICS = {"step": 6, "train/loss": 3.0, "eval/loss": 4.0}
METRICS |= {"throughput/tokens_per_second": 11_588.0, "throughput/step_seconds": 20.0}
RECORD = {"attempts": [{"outcome": "running", "phase": "training", "submission": None}]}


def shown(run, capsys, status):
    job = RunJob(id="a", store="runs", run=run.replace(name="a-long-name-lr1e-3"), header={})
    Progress().show(job, status, ended=False)
    return capsys.readouterr().err


def test_a_narrow_terminal_keeps_loss_speed_and_time_left(run, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "82")
    line = "a-long-name-lr1e-3  training  step 6/12  loss 3.0000  2m00s left  11.6k tokens/s\n"
    assert line in shown(run, capsys, Status("running", METRICS, record=RECORD))


def test_a_killed_attempts_figures_are_not_shown_for_the_next_job(run, capsys):
    job = {"state": "running", "submission": 1}
    status = Status("running", METRICS, record=RECORD, job=job)
    assert shown(run, capsys, status) == "a-long-name-lr1e-3  starting\n"
