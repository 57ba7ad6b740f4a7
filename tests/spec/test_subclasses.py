"""Code that no worker would run is refused, or warned of."""

import ast

import pytest

import pinfold as pf
from pinfold.nodes.train.plan.refusals import idle_methods
from support.launching import LAUNCH
from support.tiny import tiny_run


class Lion(pf.AdamW):
    def update(self, gradient):
        return gradient


class Bare(pf.AdamW):
    pass


class WithField(pf.AdamW):
    momentum: float = 0.9


class Unannotated(pf.AdamW):
    beta2 = 0.99


class Preset(pf.AdamW):
    beta2: float = 0.99


@pytest.mark.parametrize(
    ("kind", "message"),
    [(Lion, "without update"), (Bare, "nothing"), (WithField, "momentum"), (Unannotated, "beta2")],
)
def test_a_subclass_that_a_worker_would_not_get_is_refused(kind, message):
    with pytest.raises(pf.InputError, match=f"{kind.__name__} is a subclass .*{message}"):
        tiny_run().replace(optimizer=kind(lr=1))


def test_one_that_only_has_other_defaults_keeps_them():
    assert tiny_run().replace(optimizer=Preset(lr=1)).optimizer == pf.AdamW(lr=1, beta2=0.99)


def test_a_subclass_of_the_run_itself_is_refused(experiment):
    own = "class Mine(Run):\n    def lr_at(self, step): return 1\n\n\ndef runs("
    launch = LAUNCH.replace("def runs(", own).replace("Run.from_dict", "Mine.from_dict")
    (experiment.folder / "launch.py").write_text(launch)
    assert "without lr_at" in experiment("plan", code=2).err


TASK = """
import pinfold as pf

class Mine(pf.Task):
    def build(self, run):
        return self.helper(run.optimizer.lr)

    def helper(self, rate): ...
    def optimizer(self, given): return given.optimizer.lr
    def decay(self, name, parameter): ...
"""


def test_only_methods_that_nothing_calls_are_idle():
    names = {}
    exec(TASK, names)
    assert idle_methods(names["Mine"], [ast.parse(TASK)]) == ["optimizer", "decay"]


def test_plan_refuses_them_and_lists_the_real_ones(experiment):
    (experiment.folder / "mine.py").write_text(TASK)
    said = experiment("plan", "--set", "torch.task=mine:Mine", code=2).err
    assert "Nothing calls Mine.optimizer, Mine.decay" in said and "build, examples" in said
