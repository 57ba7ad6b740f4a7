"""Run any experiment ever committed, in its own environment, through today's back ends.

EXP is a name or a folder. One that has been deleted is taken from history, as is EXP@COMMIT. The
launcher's verbs and options follow it. On a cluster, each run is a job on one node, in which the
experiment's own launcher trains it, so it has the id that it has here.

examples:
  pinfold run exp75 --scale smoke
  pinfold run exp75 --scale full --cluster slurm --detach
  pinfold run exp75 status --scale full --cluster slurm
  pinfold run exp108@87d10e0 plan
"""

import argparse
import os
from collections.abc import Sequence
from typing import NoReturn

from pinfold.analysis.runs import results_table
from pinfold.cli import training, watching
from pinfold.cli.command import Parser, Result
from pinfold.cli.options import Options
from pinfold.cli.pinned import PinnedSelection
from pinfold.cli.planning import show_submission
from pinfold.cli.verbs import VERBS
from pinfold.graph.describing import status_after
from pinfold.graph.scheduling.dependencies import find_awaited
from pinfold.graph.scheduling.executor import see_through
from pinfold.graph.scheduling.interrupts import Interrupts
from pinfold.graph.scheduling.jobs import describe_submission
from pinfold.graph.scheduling.starting import distinct, explain_skipped
from pinfold.project.pins.checkout import Checkout
from pinfold.spec.errors import InputError
from pinfold.store.documents import Document
from pinfold.store.runs import FINAL_STATES, Status
from pinfold.workspace.results import summarized

_PLACING = "cluster store nodes accelerator priority region max-runs stagger"
_WITH_A_VALUE = f"{_PLACING} only after stop-at from-step rank attempt"
_SWITCHES = "json detach force show job follow"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("experiment", metavar="EXP")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="as for its launch.py")


def run(options: argparse.Namespace) -> Result:
    given = [*options.arguments, *(["--json"] if options.json else [])]
    verb, ours, theirs = _split(given)
    is_sent = verb in ("run", "plan", "status", "logs", "stop") and not {"-h", "--help"} & {*given}
    placing = [word for word in ours if word[2:].partition("=")[0] in _PLACING.split()]
    parsed = Options(lambda scale: [], [verb, *ours] if is_sent else placing)
    selection = PinnedSelection(Checkout.find(options.experiment), parsed, theirs)
    store = f"--store={selection.store.location}"
    if not selection.cluster.has_queue:
        _hand_over(selection, [*given, store])
    if verb in ("benchmark", "tune"):
        raise InputError(f"`pinfold run` does not send `{verb}` to a cluster. Use its launch.py.")
    if not is_sent:
        _hand_over(selection, [verb, *theirs, *(w for w in ours if w not in placing), store])
    if verb in ("run", "plan"):
        return _train(selection) if verb == "run" else _plan(selection)
    selection.site.check_store()
    return {"status": watching.status, "logs": watching.logs, "stop": watching.stop}[verb](
        selection
    )


def _split(arguments: Sequence[str]) -> tuple[str, list[str], list[str]]:
    """The verb; the options that say where and how, each as one word; and those that say what."""
    parser = Parser(prog="pinfold run", add_help=False)
    for name in _WITH_A_VALUE.split():
        parser.add_argument(f"--{name}", dest=name, action="append", default=[])
    for name in _SWITCHES.split():
        parser.add_argument(f"--{name}", action="store_true")
    known, rest = parser.parse_known_args(arguments)
    ours = [f"--{name}={value}" for name in _WITH_A_VALUE.split() for value in vars(known)[name]]
    ours += [f"--{name}" for name in _SWITCHES.split() if vars(known)[name]]
    for at, word in enumerate(rest):
        is_a_value = at > 0 and rest[at - 1].startswith("--") and "=" not in rest[at - 1]
        if word in VERBS and not is_a_value:
            return word, ours, rest[:at] + rest[at + 1 :]
    for word in VERBS.keys() & rest:
        # After an option of the experiment's own, which may or may not take a value.
        raise InputError(
            f"{word!r} may be the verb or a value. Put the verb first, or write --X={word}."
        )
    return "run", ours, rest


def _hand_over(selection: PinnedSelection, arguments: list[str]) -> NoReturn:
    python = os.fspath(selection.python)
    os.execv(python, [python, os.fspath(selection.project.folder / "launch.py"), *arguments])


def _train(selection: PinnedSelection) -> Result:
    options, site, store = selection.options, selection.site, selection.store
    orders, interrupts = training.orders_of(options), Interrupts()
    if options["from_step"] is not None:
        raise InputError(
            "A job that is restarted would go back to --from-step again. Go back here first, with "
            "--from-step N --stop-at N+1 and the same --store, then launch without it."
        )
    plans = selection.plans()
    selection.refuse_unworkable(plans)
    site.check_store()
    after = [find_awaited(text, selection.cluster, store) for text in options["after"] or ()]
    if any(plan.provisional for plan in plans):
        plans = selection.plans("trust")
    pending = [plan for plan in distinct(plans) if plan.folder.status().state not in FINAL_STATES]
    explain_skipped(plans, pending, orders)
    if pending:
        store.check_writable()
    jobs = [selection.make_job(plan) for plan in pending]
    for plan in pending:
        store.clear_stop_request(plan.id, made_before=orders.launched)
    ended = see_through(site, jobs, after, interrupts, bool(options["detach"]))
    ended.plans = {plan.run.label: plan for plan in plans}
    nodes = [selection.describe(p, status_after(p, ended.failures.get(p.id))) for p in plans]
    return training.launch_result(ended, summarized(plans, nodes), options)


def _plan(selection: PinnedSelection) -> Result:
    runs: list[Document] = []
    shown = []
    for plan in selection.plans():
        # A remote store may need credentials, which planning must not.
        status = plan.folder.status() if plan.folder.location.local else Status("planned")
        described: Document = selection.describe(plan, status) | {
            "problems": selection.obstacles(plan),
            "provisional": plan.provisional,
            "spec": plan.run.to_dict(),
            "inputs": plan.inputs,
        }
        if selection.options["show"]:
            job = selection.make_job(plan, dry=True)
            described["submission"] = describe_submission(selection.site, plan, job)
            shown.append(show_submission(described["name"], described["submission"]))
        runs.append(described)
    problems = "\n".join(f"{run['name']}: {one}" for run in runs for one in run["problems"])
    return Result("\n\n".join([*shown, results_table(runs, problems)]), {"runs": runs})
