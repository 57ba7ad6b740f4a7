"""The process that `models/trials.py` starts. It answers the question on its standard input."""

import json
import os
import pkgutil
import sys
import traceback

from pinfold.guard import guarding
from pinfold.guard.policy import Policy
from pinfold.nodes.train.spec.rates import own_share
from pinfold.nodes.train.spec.schedule import Schedule
from pinfold.spec.errors import PinfoldError, describe_error
from pinfold.store.cache import cache_folder
from pinfold.store.records import SettingsJson
from pinfold.worker.environment import collect_garbage_rarely, keep_libraries_at_home

_SAMPLED_STEPS = 1000


def try_schedule(schedule: SettingsJson, steps: int) -> None:
    settings = Schedule.from_dict(schedule)
    for step in (*range(1, steps, -(-steps // _SAMPLED_STEPS)), steps):
        own_share(settings, step, steps)


def _explain(error: Exception, code: tuple[str, ...]) -> str:
    """Describe an error, with the last line of the experiment's own code in its traceback."""
    if isinstance(error, PinfoldError):
        return " ".join(str(error).split())
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if frame.filename.startswith(code)]
    where = (
        f"{os.path.basename(user_frames[-1].filename)}, line {user_frames[-1].lineno}: "
        if user_frames
        else ""
    )
    return where + (guarding.advice_for(error) or describe_error(error))


def _main(trial: str, policy_file: str = "") -> None:
    collect_garbage_rarely()
    keep_libraries_at_home()
    code: tuple[str, ...] = ()
    if policy_file:
        policy = Policy.load(policy_file)
        code = tuple(policy.code)
        sys.path[:0] = map(os.path.dirname, code)
        guarding.guard_this_process(policy, writable=[str(cache_folder(""))])
    # What the experiment's code prints is no part of the answer.
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        json.dump({"answer": pkgutil.resolve_name(trial)(**json.load(sys.stdin))}, answer)
    except Exception as error:
        sys.stdout.flush()
        print(f"\n{_explain(error, code)}", file=sys.stderr, flush=True)
        os._exit(1)
    answer.flush()
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
